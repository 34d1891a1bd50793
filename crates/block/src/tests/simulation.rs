//! Random clients under random crashes, torn writes, partitions and corruption, against the model. Then
//! the faults end, and the volume has to become healthy with everything in it.
//!
//! `SEEDS=FIRST..END` runs other seeds than the usual ones.

use std::rc::Rc;

use rand::Rng;

use super::cluster::{Cluster, Slot, spawn};
use super::disk::{Disk, SECTOR};
use super::model::{Marks, Model, contents};
use crate::blocks::UNIT_BYTES;
use crate::export::{Export, Operation, Outcome};
use crate::image::Kind;
use crate::report::{CacheMode, State};
use crate::volume::Fault;

/// Five units and a part of a block.
const SIZE: u64 = 5 * UNIT_BYTES + 1024;
const SECTORS: usize = SIZE as usize / SECTOR;
const STEPS: usize = 2500;
const MODES: [CacheMode; 4] =
    [CacheMode::WriteBack, CacheMode::WriteBack, CacheMode::WriteThrough, CacheMode::PassThrough];

/// The worst that happens in a run.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Weather {
    /// Processes die and links fail. No acknowledged write may be lost, flushed or not.
    Kills,
    /// Machines lose power, and a store its disk.
    PowerCuts,
    /// Bits flip, so a read may fail.
    Corruption,
}

enum Intent {
    Read(Marks),
    Write {
        marks: Marks,
        durable: bool,
    },
    Flush(Marks),
    /// A write through a server that has been fenced.
    Forbidden,
}

struct Pending {
    server: usize,
    intent: Intent,
    outcome: Slot<Outcome>,
}

struct Run {
    cluster: Cluster,
    weather: Weather,
    model: Model,
    /// The stores that the volume is made on. There is one more.
    stores: usize,
    shape: (u64, u8, u8),
    cache: Option<Disk>,
    /// The newest server that has opened the volume.
    active: usize,
    pending: Vec<Pending>,
    writes: u64,
    /// A store that has lost its disk, and how many volumes had been made on it.
    wiped: Option<(usize, usize)>,
    has_replaced: bool,
    reads_checked: usize,
}

impl Run {
    fn new(seed: u64, weather: Weather) -> Self {
        let (stores, stripes, replicas) =
            [(2, 1, 2), (3, 1, 3), (2, 1, 2), (3, 2, 2), (2, 2, 1), (4, 2, 2), (1, 1, 1)]
                [seed as usize % 7];
        Self {
            cluster: Cluster::new(seed, stores + 1),
            weather,
            model: Model::new(SECTORS),
            stores,
            shape: (SIZE, stripes, replicas),
            cache: seed.is_multiple_of(3).then(|| Disk::new(Kind::Cache, "v", 2 << 20)),
            active: 0,
            pending: Vec::new(),
            writes: 0,
            wiped: None,
            has_replaced: false,
            reads_checked: 0,
        }
    }

    fn below(&mut self, end: usize) -> usize {
        self.cluster.random.random_range(0..end)
    }

    fn loses_power(&mut self) -> bool {
        self.weather >= Weather::PowerCuts && self.below(2) == 0
    }

    fn lost_store(&self) -> Option<usize> {
        self.wiped
            .filter(|&(node, creations)| self.cluster.nodes[node].creations == creations)
            .map(|wiped| wiped.0)
    }

    fn start_server(&mut self) {
        let mut plan = self.cluster.plan(self.stores + usize::from(self.active > 0), self.shape);
        plan.without.extend(self.lost_store().map(|node| self.cluster.nodes[node].name.clone()));
        let (mode, threshold) = (MODES[self.below(4)], [0, 20, 100][self.below(3)]);
        self.cluster.start_server(plan, self.cache.as_ref().map(|disk| (disk, mode, threshold)));
    }

    fn kill_server(&mut self, server: usize) {
        self.cluster.kill_server(server);
        for pending in self.pending.extract_if(.., |pending| pending.server == server) {
            if let Intent::Write { marks, .. } = pending.intent {
                self.model.end_write(&marks);
            }
        }
        if let Some(cache) = self.cache.clone().filter(|_| self.loses_power()) {
            cache.lose_power(&mut self.cluster.random);
        }
    }

    fn issue(&mut self, server: usize, export: Rc<Export>, operation: Operation, intent: Intent) {
        let outcome =
            spawn(&export.volume.world.clone(), async move { export.perform(operation).await });
        self.pending.push(Pending { server, intent, outcome });
    }

    fn act_as_client(&mut self) {
        let Some(export) = self.cluster.export(self.active).filter(|_| self.pending.len() < 8)
        else {
            return;
        };
        // Most requests meet around the end of a unit.
        let start = if self.below(3) == 0 { self.below(SECTORS) } else { 490 + self.below(50) };
        let (start, len) = match self.below(24) {
            0 => (start, 1 + self.below(700)),
            1..12 => (start / 8 * 8, 8),
            _ => (start, 1 + self.below(20)),
        };
        let range = start..SECTORS.min(start + len);
        let (offset, len, durable) =
            ((start * SECTOR) as u64, (range.len() * SECTOR) as u32, self.below(6) == 0);
        self.writes += 1;
        let (operation, intent) = match self.below(20) {
            0 => (Operation::Flush, Intent::Flush(self.model.visible(0..SECTORS))),
            1..9 => (Operation::Read { offset, len }, Intent::Read(self.model.visible(range))),
            kind => {
                let write = if kind < 11 { 0 } else { self.writes };
                let Some(marks) = self.model.start_write(range.clone(), write) else { return };
                let data =
                    || range.map(|sector| contents(write, sector)).collect::<Vec<_>>().concat();
                let operation = match write {
                    0 => Operation::Zero { offset, len, durable },
                    _ => Operation::Write { offset, data: data(), durable },
                };
                (operation, Intent::Write { marks, durable })
            }
        };
        self.issue(self.active, export, operation, intent);
    }

    fn take_outcomes(&mut self) {
        for Pending { server, intent, outcome } in
            self.pending.extract_if(.., |one| one.outcome.borrow().is_some())
        {
            let outcome = outcome.take().unwrap();
            assert!(
                outcome != Err(Fault::Corrupt) || self.weather == Weather::Corruption,
                "a block is corrupt"
            );
            if let Intent::Write { marks, .. } = &intent {
                self.model.end_write(marks);
            }
            match (intent, outcome) {
                (_, Err(_)) => {}
                (Intent::Forbidden, Ok(_)) => {
                    panic!("server {server} has written after it was fenced")
                }
                (Intent::Read(marks), Ok(data)) => {
                    self.model.check(&marks, &data.concat());
                    self.reads_checked += 1;
                }
                (Intent::Write { durable: false, .. }, _)
                    if server != self.active && self.weather > Weather::Kills => {}
                (Intent::Write { marks, durable }, _) => self.model.acknowledge(&marks, durable),
                (Intent::Flush(marks), _) => self.model.acknowledge(&marks, true),
            }
        }
    }

    /// Notices the servers that have opened the volume, and those that have stopped.
    fn watch_servers(&mut self) {
        for server in self.cluster.servers.keys().copied().collect::<Vec<_>>() {
            let stopped = match &*self.cluster.servers[&server].opened.borrow() {
                None => None,
                Some(Ok(export)) => export.volume.stopped(),
                Some(Err(error)) => Some(format!("{error:#}")),
            };
            if let Some(why) = stopped {
                let is_blown = self.cache.as_ref().is_some_and(Disk::is_blown);
                let is_expected = why.contains("taken the volume over")
                    || why.contains("the stores are away")
                    || why.contains("no longer has the volume") && self.has_replaced
                    || why.contains("was the last current replica")
                        && self.weather > Weather::Kills;
                assert!(is_expected || is_blown, "server {server} has stopped: {why}");
                self.cluster.note(format!("server {server} has stopped: {why}"));
                self.kill_server(server);
            } else if server > self.active && self.cluster.export(server).is_some() {
                if self.weather > Weather::Kills {
                    self.model.forget();
                }
                let old = std::mem::replace(&mut self.active, server);
                if let Some(export) = self.cluster.export(old) {
                    let write =
                        Operation::Write { offset: 0, data: vec![0xee; 4096], durable: false };
                    self.issue(old, export, write, Intent::Forbidden);
                }
            }
        }
    }

    fn step(&mut self) {
        if let Some(node) = self.cluster.step() {
            let lose_power = self.loses_power();
            self.cluster.kill_store(node, lose_power);
        }
        self.take_outcomes();
        self.watch_servers();
    }

    fn misbehave(&mut self) {
        let (node, export) =
            (self.below(self.cluster.nodes.len()), self.cluster.export(self.active));
        let (newest, count) =
            (self.cluster.servers.keys().last().copied(), self.cluster.servers.len());
        match self.below(1500) {
            0..3 => {
                let lose_power = self.loses_power();
                self.cluster.kill_store(node, lose_power);
            }
            3..8 => {
                let fuse = self.below(12) as u32;
                self.cluster.nodes[node].disk.set_fuse(Some(fuse));
            }
            8..10 => self.cluster.nodes[node].cut_off.extend(newest),
            10..12 => newest.into_iter().for_each(|server| self.kill_server(server)),
            12 => {
                self.cluster
                    .servers
                    .keys()
                    .copied()
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|one| self.kill_server(one));
                (0..self.cluster.nodes.len())
                    .for_each(|node| self.cluster.kill_store(node, self.weather > Weather::Kills));
            }
            13..15
                if export.is_some()
                    && count == 1
                    && self.cache.is_none()
                    && self.lost_store().is_none() =>
            {
                self.start_server()
            }
            15..17 if export.is_some() => {
                let fuse = self.below(12) as u32;
                self.cache.iter().for_each(|cache| cache.set_fuse(Some(fuse)));
            }
            17..21 => {
                let (mode, threshold) = (MODES[self.below(4)], self.below(101) as u8);
                export
                    .iter()
                    .flat_map(|one| &one.cache)
                    .for_each(|cache| cache.configure(Some(mode), Some(threshold)));
            }
            21 => export.iter().for_each(|export| export.volume.start_scrub()),
            22..24 if node < self.stores && !self.has_replaced && self.wiped.is_none() => {
                let Some(export) = export else { return };
                let [old, new] =
                    [node, self.stores].map(|node| self.cluster.nodes[node].name.clone());
                spawn(&export.volume.world.clone(), async move {
                    export.volume.replace(&old, &new).await
                });
                self.has_replaced = true;
            }
            24..26
                if self.weather == Weather::PowerCuts
                    && self.shape.2 > 1
                    && count == 1
                    && self.wiped.is_none()
                    && !self.has_replaced
                    && export.as_ref().is_some_and(|it| it.status().state == State::Healthy) =>
            {
                self.cluster.wipe(node);
                self.wiped = Some((node, self.cluster.nodes[node].creations));
            }
            26..40 if self.weather == Weather::Corruption => {
                // The stamps, the table and the first slots of a store, or the first slots of the cache.
                let (in_store, in_cache) =
                    ((260 << 10) + self.below(400 << 10), (320 << 10) + self.below(200 << 10));
                self.cluster.nodes[node].disk.flip(in_store);
                self.cache.iter().for_each(|cache| cache.flip(in_cache));
            }
            40..70 => self.cluster.nodes[node].cut_off.clear(),
            70..130 => self.cluster.start_store(node),
            130..250 if count == 0 => self.start_server(),
            _ => {}
        }
    }

    fn perform(&mut self, operation: Operation) -> Outcome {
        let export = self.cluster.export(self.active).unwrap();
        let outcome =
            spawn(&export.volume.world.clone(), async move { export.perform(operation).await });
        self.cluster.until("a request is done", |_| outcome.take())
    }

    /// Everything, block by block if some are corrupt.
    fn read_all(&mut self) -> Vec<Outcome> {
        let step = if self.weather == Weather::Corruption { 8 } else { SECTORS };
        let read = |start: usize| {
            let range = start..SECTORS.min(start + step);
            let (offset, len) = ((start * SECTOR) as u64, (range.len() * SECTOR) as u32);
            let outcome = self.perform(Operation::Read { offset, len });
            match &outcome {
                Ok(data) => self.model.check(&self.model.visible(range), &data.concat()),
                Err(fault) => {
                    assert_eq!((*fault, self.weather), (Fault::Corrupt, Weather::Corruption))
                }
            }
            outcome
        };
        (0..SECTORS).step_by(step).map(read).collect()
    }

    fn converge(&mut self) {
        self.cache.iter().for_each(|cache| cache.set_fuse(None));
        for node in 0..self.cluster.nodes.len() {
            self.cluster.nodes[node].cut_off.clear();
            self.cluster.nodes[node].disk.set_fuse(None);
            self.cluster.start_store(node);
        }
        let mut calm_since = self.cluster.now;
        for _ in 0..50_000 {
            let status = self.cluster.export(self.active).map(|export| export.status());
            if self.cluster.servers.is_empty() {
                self.start_server();
            } else if self.cluster.servers.len() > 1
                || !self.pending.is_empty()
                || status.is_none_or(|it| it.state != State::Healthy)
            {
                calm_since = self.cluster.now;
            } else if (self.cluster.now - calm_since).as_secs() >= 3 {
                return;
            }
            self.step();
        }
        panic!("the volume has not become healthy");
    }

    fn run(mut self) -> usize {
        self.start_server();
        for _ in 0..STEPS {
            self.misbehave();
            if self.below(5) == 0 {
                self.act_as_client();
            }
            self.step();
        }
        self.converge();
        let before = self.read_all();
        // The stores alone have all of it, and so does any one replica.
        let export = self.cluster.export(self.active).unwrap();
        let members = export.status().stores;
        let closed = spawn(&export.volume.world.clone(), async move { export.close().await });
        self.cluster.until("the server has closed", |_| closed.take()).unwrap();
        self.model.acknowledge(&self.model.visible(0..SECTORS), true);
        self.kill_server(self.active);
        (self.cache, self.wiped) = (None, None);
        (0..self.cluster.nodes.len()).for_each(|node| self.cluster.kill_store(node, true));
        self.converge();
        if self.weather < Weather::Corruption {
            for _ in 1..self.shape.2 {
                let store = &members[self.below(members.len())].name;
                self.cluster.kill_store(usize::from(store.as_bytes()[0] - b'a'), true);
            }
        }
        let after = self.read_all();
        assert!(before == after || self.weather == Weather::Corruption, "the replicas differ");
        self.reads_checked
    }
}

fn simulate(weather: Weather) {
    let chosen = std::env::var("SEEDS").unwrap_or_else(|_| "0..42".into());
    let (first, end) = chosen.split_once("..").expect("SEEDS is FIRST..END");
    let seeds: std::ops::Range<u64> = first.parse().unwrap()..end.parse().unwrap();
    let run = |seed| {
        let run = std::panic::catch_unwind(|| Run::new(seed, weather).run());
        run.unwrap_or_else(|_| panic!("repeat this with SEEDS={seed}..{}", seed + 1))
    };
    let reads: usize = seeds.clone().map(run).sum();
    assert!(
        reads >= 10 * (seeds.count() - 1),
        "only {reads} reads have succeeded among the faults"
    );
}

#[test]
fn deaths_and_partitions_lose_no_acknowledged_write() {
    simulate(Weather::Kills);
}

#[test]
fn power_cuts_and_torn_writes_lose_no_flushed_write() {
    simulate(Weather::PowerCuts);
}

#[test]
fn corruption_never_gives_wrong_data() {
    simulate(Weather::Corruption);
}

//! Particular orders of deaths and returns.

use std::rc::Rc;

use super::cluster::{Cluster, spawn};
use super::disk::Disk;
use crate::blocks::{BLOCK, Blocks, Span};
use crate::export::{Export, Operation, Outcome};
use crate::image::Kind;
use crate::protocol::{Reply, Request};
use crate::record::Term;
use crate::report::{CacheMode, State, Status};
use crate::volume::Fault;
use crate::volume::open::Plan;

const A: usize = 0;
const B: usize = 1;

/// A volume of 1 MiB with a replica on each of the stores a and b.
struct Pair {
    cluster: Cluster,
    server: usize,
}

impl Pair {
    fn new() -> Self {
        let mut pair = Self { cluster: Cluster::new(1, 2), server: 0 };
        pair.serve(|_| {}, None).unwrap();
        pair
    }

    fn start(&mut self, change: impl FnOnce(&mut Plan), cache: Option<(&Disk, CacheMode, u8)>) {
        let mut plan = self.cluster.plan(2, (1 << 20, 1, 2));
        change(&mut plan);
        self.server = self.cluster.start_server(plan, cache);
    }

    fn opened(&mut self) -> Result<(), String> {
        let opened = self.cluster.servers[&self.server].opened.clone();
        self.cluster.until("it has opened", |_| {
            Some(opened.borrow().as_ref()?.as_ref().map(drop).map_err(|error| format!("{error:#}")))
        })
    }

    fn serve(
        &mut self,
        change: impl FnOnce(&mut Plan),
        cache: Option<(&Disk, CacheMode, u8)>,
    ) -> Result<(), String> {
        self.start(change, cache);
        self.opened()
    }

    fn kill_server(&mut self) {
        self.cluster.kill_server(self.server);
    }

    fn export(&self) -> Rc<Export> {
        self.cluster.export(self.server).expect("the volume is open")
    }

    fn perform(&mut self, operation: Operation) -> Outcome {
        let export = self.export();
        let outcome =
            spawn(&export.volume.world.clone(), async move { export.perform(operation).await });
        self.cluster.until("it is done", |_| outcome.take())
    }

    fn write(&mut self, block: u64, byte: u8, durable: bool) -> Result<(), Fault> {
        self.perform(Operation::Write {
            offset: block * BLOCK as u64,
            data: vec![byte; BLOCK],
            durable,
        })
        .map(drop)
    }

    fn read(&mut self, block: u64) -> Result<u8, Fault> {
        let data = self
            .perform(Operation::Read { offset: block * BLOCK as u64, len: BLOCK as u32 })?
            .concat();
        assert_eq!(data, [data[0]; BLOCK]);
        Ok(data[0])
    }

    fn status_when(&mut self, wanted: impl Fn(&Status) -> bool) -> Status {
        let export = self.export();
        self.cluster.until("the status is as wanted", |_| Some(export.status()).filter(&wanted))
    }

    fn healthy(&mut self) -> Status {
        self.status_when(|status| status.state == State::Healthy)
    }

    fn corrupt(&self, node: usize, byte: u8) {
        let disk = &self.cluster.nodes[node].disk;
        disk.flip(disk.find(&[byte; BLOCK]) + 99);
    }
}

#[test]
fn a_returning_store_is_sent_only_what_it_missed() {
    let mut pair = Pair::new();
    (0..200).for_each(|block| pair.write(block, 1, false).unwrap());
    pair.cluster.kill_store(A, false);
    [3, 4, 150].into_iter().for_each(|block| pair.write(block, 2, false).unwrap());
    pair.kill_server();
    pair.serve(|_| {}, None).unwrap();
    pair.cluster.start_store(A);
    assert_eq!(pair.healthy().stores[A].copied_bytes, 3 * BLOCK as u64);
    pair.cluster.kill_store(B, true);
    assert_eq!([3, 5, 150].map(|block| pair.read(block)), [Ok(2), Ok(1), Ok(2)]);
}

#[test]
fn a_stale_store_that_returns_first_is_not_served() {
    let mut pair = Pair::new();
    pair.write(0, 1, true).unwrap();
    pair.cluster.kill_store(A, false);
    pair.write(0, 2, true).unwrap();
    pair.cluster.kill_store(B, true);
    pair.cluster.start_store(A);
    assert_eq!(pair.read(0), Err(Fault::Unavailable));

    pair.kill_server();
    pair.start(|_| {}, None);
    pair.cluster.idle(5);
    assert!(pair.cluster.export(pair.server).is_none());
    assert!(
        pair.cluster.log.last().unwrap().contains("waiting for store b, which may have newer data")
    );
    pair.cluster.start_store(B);
    pair.opened().unwrap();
    assert_eq!(pair.read(0), Ok(2));
}

#[test]
fn a_store_that_was_given_up_never_wins_again() {
    let mut pair = Pair::new();
    pair.cluster.kill_store(A, false);
    for _ in 0..3 {
        pair.write(0, 2, true).unwrap();
        pair.kill_server();
        pair.serve(|_| {}, None).unwrap();
    }
    pair.kill_server();
    pair.cluster.kill_store(B, false);
    pair.cluster.start_store(A);
    pair.serve(|plan| plan.without.push("b".into()), None).unwrap();
    pair.write(0, 3, true).unwrap();
    pair.kill_server();
    pair.cluster.start_store(B);
    pair.serve(|_| {}, None).unwrap();
    pair.healthy();
    pair.cluster.kill_store(A, false);
    assert_eq!(pair.read(0), Ok(3));
}

#[test]
fn a_store_whose_file_was_put_back_from_a_copy_loses() {
    let mut pair = Pair::new();
    pair.write(0, 1, true).unwrap();
    let copy = pair.cluster.nodes[A].disk.0.borrow().bytes.clone();
    pair.write(0, 2, true).unwrap();
    pair.kill_server();
    pair.cluster.kill_store(A, false);
    pair.cluster.nodes[A].disk = Disk::of(copy);
    pair.cluster.start_store(A);
    pair.serve(|_| {}, None).unwrap();
    assert_eq!(pair.read(0), Ok(2));
}

#[test]
fn a_server_stops_when_every_replica_has_lost_an_acknowledged_write() {
    let mut pair = Pair::new();
    pair.write(0, 1, true).unwrap();
    let copies = [A, B].map(|node| pair.cluster.nodes[node].disk.0.borrow().bytes.clone());
    pair.write(0, 2, false).unwrap();
    for (node, copy) in copies.into_iter().enumerate() {
        pair.cluster.kill_store(node, false);
        pair.cluster.nodes[node].disk = Disk::of(copy);
        pair.cluster.start_store(node);
    }
    assert_eq!(pair.perform(Operation::Flush), Err(Fault::Unavailable));
    assert!(pair.export().volume.stopped().unwrap().contains("has lost writes"));
}

#[test]
fn a_second_server_fences_the_first() {
    let mut pair = Pair::new();
    let first = pair.server;
    pair.write(0, 1, false).unwrap();
    pair.serve(|_| {}, None).unwrap();
    let second = std::mem::replace(&mut pair.server, first);
    assert_eq!(
        (pair.write(0, 2, false), pair.read(0)),
        (Err(Fault::Unavailable), Err(Fault::Unavailable))
    );
    pair.server = second;
    assert_eq!(pair.read(0), Ok(1));
}

#[test]
fn corrupt_blocks_are_repaired_or_fail() {
    let mut pair = Pair::new();
    (1..=3).for_each(|byte| pair.write(byte.into(), byte, true).unwrap());
    [(A, 1), (B, 2), (A, 3), (B, 3)].into_iter().for_each(|(node, byte)| pair.corrupt(node, byte));
    assert_eq!((pair.read(1), pair.read(3)), (Ok(1), Err(Fault::Corrupt)));
    assert_eq!(pair.healthy().repaired_blocks, 1);
    pair.export().volume.start_scrub();
    let scrub = pair.status_when(|status| !status.scrub.unwrap().running).scrub.unwrap();
    assert_eq!((scrub.repaired_blocks, scrub.lost_blocks), (1, 1));

    let part = Operation::Write { offset: 3 * BLOCK as u64, data: vec![9; 512], durable: false };
    assert_eq!(pair.perform(part), Err(Fault::Corrupt));
    pair.write(3, 4, false).unwrap();
    pair.cluster.kill_store(A, false);
    assert_eq!([1, 2, 3].map(|block| pair.read(block)), [Ok(1), Ok(2), Ok(4)]);
}

#[test]
fn a_warm_cache_keeps_only_what_is_still_right() {
    let (mut pair, disk) = (Pair::new(), Disk::new(Kind::Cache, "v", 2 << 20));
    let cache = Some((&disk, CacheMode::WriteThrough, 50));
    pair.serve(|_| {}, cache).unwrap();
    (0..4).for_each(|block| pair.write(block, 1, false).unwrap());
    pair.kill_server();
    pair.serve(|_| {}, None).unwrap();
    pair.write(2, 2, false).unwrap();
    pair.serve(|_| {}, cache).unwrap();
    assert_eq!([0, 1, 2, 3].map(|block| pair.read(block).unwrap()), [1, 1, 2, 1]);
    let status = pair.healthy().cache.unwrap();
    assert_eq!((status.hits, status.misses), (3, 1));
}

#[test]
fn a_dirty_cache_is_needed_until_it_is_abandoned() {
    let (mut pair, disk) = (Pair::new(), Disk::new(Kind::Cache, "v", 2 << 20));
    let cache = Some((&disk, CacheMode::WriteBack, 50));
    pair.write(0, 1, true).unwrap();
    pair.serve(|_| {}, cache).unwrap();
    pair.write(0, 2, true).unwrap();
    pair.kill_server();
    assert!(pair.serve(|_| {}, None).unwrap_err().contains("--abandon-cache"));
    pair.serve(|_| {}, cache).unwrap();
    assert_eq!(pair.read(0), Ok(2));
    pair.kill_server();
    pair.serve(|plan| plan.abandon_cache = true, None).unwrap();
    assert_eq!(pair.read(0), Ok(1));
    pair.write(0, 3, true).unwrap();
    pair.serve(|_| {}, cache).unwrap();
    assert_eq!(pair.read(0), Ok(3));
}

#[test]
fn dirty_blocks_are_written_back_above_the_threshold() {
    let (mut pair, disk) = (Pair::new(), Disk::new(Kind::Cache, "v", 2 << 20));
    pair.serve(|_| {}, Some((&disk, CacheMode::WriteBack, 25))).unwrap();
    let dirty = |pair: &mut Pair| {
        pair.cluster.idle(2);
        pair.healthy().cache.unwrap().dirty_bytes / BLOCK as u64
    };
    (0..64).for_each(|block| pair.write(block, 1, false).unwrap());
    assert_eq!(dirty(&mut pair), 64);
    (64..200).for_each(|block| pair.write(block, 1, false).unwrap());
    assert!((1..=64).contains(&dirty(&mut pair)));
    pair.export().cache.as_ref().unwrap().configure(Some(CacheMode::PassThrough), None);
    assert_eq!((dirty(&mut pair), pair.healthy().needs_cache), (0, false));
}

#[test]
fn a_store_refuses_other_tenants_and_impossible_requests() {
    let mut pair = Pair::new();
    let id = pair.export().volume.id();
    let store = pair.cluster.nodes[A].store.as_mut().unwrap();
    let claim = || Request::Claim { id, term: Term { era: 9, ..Term::default() } };
    let mut stranger = store.open("other");
    assert!(
        matches!(store.answer(&mut stranger, Request::Survey), Reply::Survey(it) if it.volumes.is_empty())
    );
    for request in [claim(), Request::Delete { id }, Request::Read(Span::whole(0))] {
        let mut stranger = store.open("other");
        assert!(matches!(store.answer(&mut stranger, request), Reply::Refused(_)));
    }
    let damaged = Blocks { sums: vec![77], data: vec![1; BLOCK] };
    for request in [
        Request::Read(Span::whole(4)),
        Request::Read(Span { unit: 0, start: 255, len: 255 }),
        Request::Digests { first: u32::MAX, count: 2 },
        Request::Write(Span::of_block(0), damaged.into()),
        Request::Write(Span::whole(0), Blocks::of(vec![1; BLOCK]).into()),
    ] {
        let mut owner = store.open("");
        assert!(matches!(store.answer(&mut owner, claim()), Reply::Claimed(_)));
        assert!(matches!(store.answer(&mut owner, request), Reply::Refused(_)));
        assert!(matches!(store.answer(&mut owner, Request::Ping), Reply::Refused(_)));
    }
}

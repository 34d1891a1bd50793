//! Looking at and changing volumes from outside their servers.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cordage_fabric::{Device, Options};

use super::control::{Answer, Order, obey};
use super::driver::Driver;
use crate::blocks::UNIT_BYTES;
use crate::export::Export;
use crate::fabric::{Address, Card, Dialler, Line, Role};
use crate::protocol::Request;
use crate::record::Record;
use crate::report::{
    CacheMode, Listing, Progress, Scrub, State, Status, StoreListing, StoreState, StoreStatus,
};
use crate::volume::open::{Findings, Plan};

/// How long a store may be silent, and how long a server may.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
const SERVER_TIMEOUT: Duration = Duration::from_secs(50);
/// How often long work is looked at.
const LOOK: Duration = Duration::from_millis(50);

/// Whoever has a volume open.
enum Holder {
    Server(Box<(Line, Dialler)>),
    /// This process, since the volume has no server.
    Here(Rc<Export>),
}

/// Some stores, and the caller's volumes on them.
pub struct Admin {
    device: Device,
    stores: Vec<Address>,
    driver: Driver,
}

impl Admin {
    /// Uses these stores, or if there are none, all of this host's.
    pub fn open(fabric: &Options, stores: &[Address]) -> Result<Self> {
        let (device, mut stores) = (Device::open(fabric)?, stores.to_vec());
        if stores.is_empty() {
            let cards = Card::all(&device, "", STORE_TIMEOUT)?.into_iter();
            let names: BTreeSet<_> =
                cards.filter(|card| card.role == Role::Store).map(|card| card.name).collect();
            stores.extend(names.into_iter().map(|name| Address { name, host: String::new() }));
        }
        Ok(Self { driver: Driver::new(&device, &stores, STORE_TIMEOUT)?, device, stores })
    }

    fn store_names(&self) -> Vec<String> {
        self.stores.iter().map(|store| store.name.clone()).collect()
    }

    fn gather(&mut self, volume: Option<&str>) -> Result<Findings> {
        let (world, stores, volume) =
            (self.driver.world.clone(), self.store_names(), volume.map(String::from));
        self.driver.run(async move { Findings::gather(&world, &stores, volume.as_deref()).await })
    }

    /// The stores, and what they know of their volumes.
    pub fn list(&mut self) -> Result<Listing> {
        let findings = self.gather(None)?;
        let stores = findings.0.iter().map(|(name, answer)| {
            let (size, free) =
                answer.as_ref().map_or((0, 0), |(_, survey)| (survey.capacity, survey.free));
            StoreListing {
                name: name.clone(),
                size_bytes: u64::from(size) * UNIT_BYTES,
                free_bytes: u64::from(free) * UNIT_BYTES,
                reason: answer.as_ref().err().map(ToString::to_string),
            }
        });
        let held = findings.0.values().flatten().flat_map(|(_, survey)| &survey.volumes);
        let names: BTreeSet<_> = held.map(|held| &held.record.name).collect();
        let volumes = names.into_iter().filter_map(|name| findings.newest(name));
        Ok(Listing {
            stores: stores.collect(),
            volumes: volumes.map(|record| describe(&findings, record)).collect(),
        })
    }

    /// What a volume's server says of it, or else its stores.
    pub fn status(&mut self, volume: &Address) -> Result<Status> {
        if let Some((_, status)) = self.find_server(volume)? {
            return Ok(status);
        }
        let findings = self.gather(Some(&volume.name))?;
        Ok(describe(
            &findings,
            findings.newest(&volume.name).context("no store that answers has it")?,
        ))
    }

    fn find_server(&mut self, volume: &Address) -> Result<Option<(Holder, Status)>> {
        let cards = Card::all(&self.device, &volume.host, STORE_TIMEOUT)?.into_iter();
        for card in cards.filter(|card| card.role == Role::Server && card.name == volume.name) {
            let dialler = Dialler::new(&self.device)?;
            let Ok(line) = dialler.dial(&volume.host, card.port, 0) else { continue };
            let mut holder = Holder::Server(Box::new((line, dialler)));
            // Another tenant's server refuses, and so does one that has just been fenced.
            if let Ok(status) = self.order(&mut holder, Order::Status) {
                return Ok(Some((holder, status)));
            }
        }
        Ok(None)
    }

    fn hold(&mut self, volume: &Address) -> Result<Holder> {
        if let Some((holder, _)) = self.find_server(volume)? {
            return Ok(holder);
        }
        let (volume, stores, world) =
            (volume.name.clone(), self.store_names(), self.driver.world.clone());
        let plan =
            Plan { volume, stores, maintenance: true, patience: STORE_TIMEOUT, ..Plan::default() };
        self.driver.run(async move { Export::open(&world, plan, None).await })?.map(Holder::Here)
    }

    fn order(&mut self, holder: &mut Holder, order: Order) -> Result<Status> {
        let (line, dialler) = match holder {
            Holder::Here(export) => {
                return self.driver.run(obey(export.clone(), self.driver.hosts.clone(), order))?;
            }
            Holder::Server(server) => &mut **server,
        };
        line.put(&order);
        loop {
            line.flush()?;
            dialler
                .wait(SERVER_TIMEOUT)
                .and_then(|completion| line.complete(&completion))
                .context("its server")?;
            match line.take()? {
                Some(Answer::Done(status)) => return Ok(*status),
                Some(Answer::Failed(why)) => bail!(why),
                Some(Answer::NotYours) => bail!("it is another tenant's"),
                None => {}
            }
        }
    }

    /// Gives an order, and then shows `look` the status until that has a result.
    fn watch<T>(
        &mut self,
        holder: &mut Holder,
        order: Order,
        mut look: impl FnMut(Status) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut status = self.order(holder, order)?;
        loop {
            if let Some(result) = look(status)? {
                return Ok(result);
            }
            let world = self.driver.world.clone();
            self.driver.run(async move { world.tasks.sleep(LOOK).await })?;
            status = self.order(holder, Order::Status)?;
        }
    }

    /// Checks every block on every current store, and repairs what it can.
    pub fn scrub(&mut self, volume: &Address, mut show: impl FnMut(Progress)) -> Result<Scrub> {
        let mut holder = self.hold(volume)?;
        self.watch(&mut holder, Order::Scrub, |status| {
            let scrub = status.scrub.context("the scrub has not started")?;
            show(scrub.progress);
            let is_whole = scrub.progress.done_bytes == scrub.progress.total_bytes;
            ensure!(scrub.running || is_whole, "the stores went away during the scrub");
            Ok((!scrub.running).then_some(scrub))
        })
    }

    /// Copies a store's part of a volume to another store, and then leaves the first out.
    pub fn replace(
        &mut self,
        volume: &Address,
        old: &Address,
        new: &Address,
        mut show: impl FnMut(Progress),
    ) -> Result<Status> {
        let mut holder = self.hold(volume)?;
        let order =
            Order::Replace { old: old.name.clone(), new: new.name.clone(), host: new.host.clone() };
        let mut absences = 0;
        self.watch(&mut holder, order, |status| {
            let store = status.stores.iter().find(|store| store.name == new.name);
            let store = store.with_context(|| format!("store {new} has itself been replaced"))?;
            store.progress.into_iter().for_each(&mut show);
            let is_stuck = store.state == StoreState::Away || status.state == State::Unavailable;
            absences = if is_stuck { absences + 1 } else { 0 };
            ensure!(
                LOOK * absences < 3 * STORE_TIMEOUT,
                "a store is away; a server goes on with the copy when it returns"
            );
            let is_done = store.state == StoreState::Current
                && store.replaces.is_none()
                && status.stores.iter().all(|store| store.state != StoreState::Leaving);
            Ok(is_done.then_some(status))
        })
    }

    /// Changes a running server's cache. On leaving write-back, it waits until the stores have everything.
    pub fn cache(
        &mut self,
        volume: &Address,
        mode: Option<CacheMode>,
        threshold: Option<u8>,
        mut show: impl FnMut(Progress),
    ) -> Result<Status> {
        let (mut holder, _) = self.find_server(volume)?.context("it has no server on that host")?;
        let mut total_bytes = 0;
        self.watch(&mut holder, Order::Cache { mode, threshold }, |status| {
            let cache = status.cache.context("its server has no cache")?;
            if status.needs_cache == (cache.mode == CacheMode::WriteBack) {
                return Ok(Some(status));
            }
            ensure!(
                status.state != State::Unavailable,
                "the stores are away; the change ends when they return"
            );
            total_bytes = cache.dirty_bytes.max(total_bytes);
            show(Progress { done_bytes: total_bytes - cache.dirty_bytes, total_bytes });
            Ok(None)
        })
    }

    /// Deletes a volume from its stores, but for those in `without`. Returns the stores that had it.
    pub fn delete(&mut self, volume: &Address, without: &[String]) -> Result<Vec<String>> {
        let name = &volume.name;
        let findings = self.gather(Some(name))?;
        ensure!(findings.newest(name).is_some(), "no store that answers has it");
        for (store, answer) in findings.0.iter().filter(|(store, _)| !without.contains(store)) {
            if let Err(end) = answer {
                bail!(
                    "store {store}: {end}; to delete the volume from the others, add --without {store}"
                );
            }
        }
        let doomed =
            || findings.holdings(name).filter(|(_, survey, _)| !without.contains(&survey.store));
        ensure!(
            !doomed().any(|(_, _, held)| held.served),
            "it is being served; stop its server first"
        );
        let mut stores = Vec::new();
        for (link, survey, held) in doomed() {
            let deleted = self.driver.run(link.order(Request::Delete { id: held.record.id }))?;
            deleted.with_context(|| format!("store {}", survey.store))?;
            stores.push(survey.store.clone());
        }
        Ok(stores)
    }
}

/// A volume as its stores know it.
fn describe(findings: &Findings, record: &Record) -> Status {
    let served = findings.holdings(&record.name).any(|(_, _, held)| held.served);
    let (mut stores, mut state) = (Vec::new(), State::Healthy);
    for member in &record.members {
        let reason = findings.holder(&member.store, record).err();
        if reason.is_some() && member.current {
            state = State::Unavailable;
        } else if !member.current && state == State::Healthy {
            state = State::Degraded;
        }
        let state = match () {
            () if reason.is_some() => StoreState::Away,
            () if member.current => StoreState::Current,
            () if served => StoreState::Copying,
            () => StoreState::Stale,
        };
        let replaces = member.replaces.clone();
        stores.push(StoreStatus { reason, replaces, ..StoreStatus::new(&member.store, state) });
    }
    Status { served, ..Status::new(record, state, stores) }
}

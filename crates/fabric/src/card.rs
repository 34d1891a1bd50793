//! An endpoint that stands beside a real device and carries nothing. It shows what the process does
//! with the device, and brings it the fault rules and its tenant's limits.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use cordage_fault::Op;
use cordage_link::calls::{Quota, Reply, Request};
use cordage_link::clock;
use cordage_link::inbox::Record;
use cordage_transport::{Attributes, Counter, Lock, Service, State};

use crate::endpoint::Attachment;
use crate::error::{Error, Result};
use crate::options::Options;

/// How long the daemon's word holds. A suspension or a new rate is noticed within it.
const TERM: Duration = Duration::from_millis(10);
/// What a message costs at least, as on cordage's own devices.
const MIN_CHARGE: u64 = 8;

/// Messages and bytes: those that the daemon has not been told of, and how far they may go.
#[derive(Default)]
struct Allowance {
    used: [u64; 2],
    most: [u64; 2],
    until: Duration,
}

/// The endpoint. A forked child must not use its parent's.
pub struct Card {
    pub(crate) endpoint: Attachment,
    allowance: Lock<Allowance>,
}

/// Moves a real queue pair to the error state, and says whether it has.
pub type Breaker = Box<dyn Fn() -> bool + Send + Sync>;

/// The real queue pairs that rules can kill, each with its number, by their records' indices.
pub(crate) type Victims = Lock<HashMap<usize, (u32, Arc<Breaker>)>>;

impl Card {
    /// Joins a fabric under the name of a real device.
    pub fn open(options: Options, name: &str) -> Result<Self> {
        // It carries nothing, so its thread has no use for a core.
        let options = Options { card: Some(name.into()), progress_cpu: None, ..options };
        let endpoint = Attachment::new(&options)?;
        Ok(Self { endpoint, allowance: Lock::default() })
    }

    /// Whether it was opened by a process that this one was forked from.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.endpoint.generation.is_inherited()
    }

    /// Whether its daemon has ended or has cut it off. It then limits nothing.
    pub fn is_orphaned(&self) -> bool {
        self.endpoint.is_orphaned()
    }

    /// Whether posts must [wait their turn](Self::await_turn). A rate and a suspension both end the
    /// direct mode.
    #[inline]
    pub fn is_paced(&self) -> bool {
        !self.endpoint.is_direct() && !self.is_orphaned()
    }

    /// Blocks until the tenant may post.
    pub fn await_turn(&self) {
        loop {
            let mut allowance = self.allowance.lock();
            let Allowance { used, most, until } = *allowance;
            if used[0] < most[0] && used[1] < most[1] && clock::now() < until {
                return;
            }
            let Some((wait, most)) = self.report(used) else { return };
            *allowance = Allowance { used: [0; 2], most, until: clock::now() + TERM };
            drop(allowance);
            if wait == 0 {
                return;
            }
            std::thread::sleep(Duration::from_nanos(wait));
        }
    }

    fn report(&self, used: [u64; 2]) -> Option<(u64, [u64; 2])> {
        match self.endpoint.fabric.daemon()?.call(&Request::Spend(used)).ok()?.0 {
            Reply::Allowance { wait, most } => Some((wait, most)),
            _ => None,
        }
    }

    /// Notes requests that the device has taken, for the tenant's rates.
    pub fn spend(&self, posted: &Posted) {
        if self.is_paced() {
            let used = &mut self.allowance.lock().used;
            *used = [used[0] + posted.messages, used[1].saturating_add(posted.cost)];
        }
    }

    /// Only a quota refuses: no other trouble of the fabric's may stop the device.
    fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error @ Error::Daemon(libc::ENOMEM, _)) => Err(error),
            result => Ok(result.ok()),
        }
    }

    /// Counts memory that is about to be registered, unless that exceeds the quota.
    pub fn pin(self: &Arc<Self>, bytes: u64) -> Result<Option<Pinned>> {
        let charged = Self::unless_refused(self.endpoint.charge(Quota::RegisteredBytes, bytes))?;
        Ok(charged.map(|()| Pinned(self.clone(), bytes)))
    }

    /// Counts a queue pair that is about to be made, unless that exceeds the quota.
    pub fn shadow(self: &Arc<Self>) -> Result<Option<Shadow>> {
        let place = Self::unless_refused(self.endpoint.new_number())?;
        let shown = Lock::default();
        Ok(place.map(|(_, index)| Shadow { card: self.clone(), index, service: None, shown }))
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let used = self.allowance.lock().used;
            if used != [0; 2] {
                self.report(used);
            }
        }
    }
}

/// A sum of send requests.
#[derive(Clone, Copy, Default)]
pub struct Posted {
    messages: u64,
    pushed: u64,
    pulled: u64,
    cost: u64,
}

impl Posted {
    /// Adds a request. One that stays within the device counts for nothing.
    pub fn add(&mut self, op: Op, bytes: u64) {
        match op {
            Op::Bind => return,
            Op::Read | Op::Atomic => self.pulled += bytes,
            _ => self.pushed += bytes,
        }
        self.messages += 1;
        self.cost += bytes.max(MIN_CHARGE);
    }
}

/// Registered memory, which counts until this is dropped.
pub struct Pinned(Arc<Card>, u64);

impl Drop for Pinned {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.endpoint.refund(Quota::RegisteredBytes, self.1);
        }
    }
}

/// The record of a real queue pair.
pub struct Shadow {
    card: Arc<Card>,
    index: usize,
    /// Its type, if cordage has that type too.
    service: Option<Service>,
    shown: Lock<Attributes>,
}

impl Shadow {
    fn record(&self) -> &Record {
        &self.card.endpoint.inbox.records[self.index]
    }

    /// Shows the queue pair, now that the device has made it.
    pub fn publish(&mut self, number: u32, service: Option<Service>, breaker: Breaker) {
        self.service = service;
        self.card.endpoint.faults.victims.lock().insert(self.index, (number, Arc::new(breaker)));
        if service.is_some() {
            self.show(|_| {});
            self.record().number.store(number, Ordering::Release);
        }
    }

    /// Changes what is shown of its state and its peer.
    pub fn show(&self, change: impl FnOnce(&mut Attributes)) {
        let mut shown = self.shown.lock();
        change(&mut shown);
        if shown.state == State::Reset {
            *shown = Attributes::default();
        }
        if let Some(service) = self.service {
            self.record().show(service, &shown);
        }
    }

    /// One that is not listed still counts for its process.
    fn count(&self, counter: Counter, amount: u64) {
        let counts = match self.service {
            Some(_) => &self.record().counts,
            None => &self.card.endpoint.inbox.head.retired,
        };
        if amount > 0 {
            counts.0[counter as usize].fetch_add(amount, Ordering::Relaxed);
        }
    }

    /// Counts requests that the device has taken.
    pub fn posted(&self, posted: &Posted) {
        self.count(Counter::Requests, posted.messages);
        self.count(Counter::BytesPushed, posted.pushed);
        self.count(Counter::BytesPulled, posted.pulled);
    }

    /// Counts a receive that has succeeded.
    pub fn received(&self, bytes: u32) {
        self.count(Counter::Served, 1);
        self.count(Counter::BytesAccepted, bytes.into());
    }
}

impl Drop for Shadow {
    fn drop(&mut self) {
        if self.card.is_inherited() {
            return;
        }
        let endpoint = &self.card.endpoint;
        endpoint.faults.victims.lock().remove(&self.index);
        self.record().number.store(0, Ordering::Release);
        endpoint.inbox.head.retired.absorb(&self.record().counts);
        endpoint.release_number(self.index);
    }
}

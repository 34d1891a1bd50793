//! The rules that concern one endpoint, and asking them about an occasion.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_fault::{Action, Host, Kind, Occasion, Op, Rule, Site, Tally};
use cordage_link::board::{Board, Notice};
use cordage_link::clock;
use cordage_ring::Segment;
use cordage_ring::fork::PerProcess;
use cordage_transport::Lock;

use crate::endpoint::Endpoint;

/// A rule's or a capture's counts on its board.
pub(super) struct Score {
    pub(super) board: Arc<Segment<Board>>,
    pub(super) slot: usize,
    pub(super) id: u64,
}

impl Score {
    pub(super) fn add(&self, fired: bool) {
        let slot = &self.board.slots[self.slot];
        if slot.id.load(Ordering::Relaxed) == self.id {
            // Read in the opposite order, they never show a miss that was none.
            slot.fired.fetch_add(fired.into(), Ordering::SeqCst);
            slot.matched.fetch_add(1, Ordering::SeqCst);
        }
    }
}

/// What a process's devices share of a rule, however often they are opened and closed.
pub(super) struct Shared {
    /// The notice's id and time, which tell it from another board's.
    pub(super) key: (u64, u64),
    of_run: bool,
    /// When its clock started: when it was added, or for a run's, when the process first saw it.
    since: Duration,
    tally: Lock<Tally>,
}

/// A forked child counts for itself, and leaves its parent's list untouched, lock and all.
fn share(notice: &Notice) -> Arc<Shared> {
    static PROCESS: PerProcess<Lock<Vec<Arc<Shared>>>> = PerProcess::new();
    let mut all = PROCESS.get().lock();
    let (key, of_run) = ((notice.id, notice.added), notice.run != 0);
    all.iter().find(|shared| shared.key == key).cloned().unwrap_or_else(|| {
        all.retain(|shared| shared.of_run || Arc::strong_count(shared) > 1);
        let now = clock::now();
        let since = if of_run { now } else { now.min(Duration::from_nanos(notice.added)) };
        let shared = Arc::new(Shared { key, of_run, since, tally: Lock::default() });
        all.push(shared.clone());
        shared
    })
}

pub(super) struct Armed {
    pub(super) rule: Rule,
    pub(super) score: Score,
    pub(super) shared: Arc<Shared>,
    /// When the change of state that it makes last began.
    pub(super) began: Option<Duration>,
    /// The queue pairs whose operations have set off a change that has yet to be made.
    pub(super) culprits: Vec<u32>,
    /// For a cap: when what has been sent will have been earned.
    pub(super) paid_until: Duration,
}

impl Armed {
    pub(super) fn new(rule: Rule, notice: &Notice, score: Score) -> Self {
        let (shared, paid_until) = (share(notice), Duration::ZERO);
        Self { rule, score, shared, began: None, culprits: Vec::new(), paid_until }
    }

    pub(super) fn opens(&self) -> Duration {
        self.shared.since + self.rule.after()
    }

    /// When it stops applying. With a trigger it never does: then it is each change that ends.
    pub(super) fn closes(&self) -> Option<Duration> {
        let lasts = self.rule.lasts().filter(|_| !self.rule.has_trigger());
        lasts.map(|lasts| self.opens() + lasts)
    }

    pub(super) fn is_open(&self, now: Duration) -> bool {
        now >= self.opens() && self.closes().is_none_or(|closes| now < closes)
    }

    /// When the state that it has changed goes back.
    pub(super) fn ends(&self) -> Option<Duration> {
        Some(self.began? + self.rule.lasts()?)
    }

    pub(super) fn is_in_force(&self, now: Duration) -> bool {
        self.began.is_some() && self.ends().is_none_or(|ends| now < ends)
    }

    /// Counts an occasion that it matches. If it fires, returns for how long a frame is to be held.
    pub(super) fn picks(&self, occasion: &Occasion<'_>) -> Option<Duration> {
        let mut tally = self.shared.tally.lock();
        let picked = self.rule.picks(&mut tally, occasion);
        self.score.add(picked);
        picked.then(|| self.rule.delay(&tally))
    }
}

/// An [`Occasion`] whose peer is still a LID.
#[derive(Clone, Copy)]
pub(super) struct Event<'a> {
    pub(super) occasion: Occasion<'a>,
    pub(super) lid: Option<u16>,
}

impl<'a> Event<'a> {
    pub(super) fn new(kind: Kind<'a>, op: Option<Op>, qp: Option<u32>, lid: Option<u16>) -> Self {
        Self { occasion: Occasion { qp, ..Occasion::new(kind, op) }, lid }
    }

    pub(super) fn of_kind(self, kind: Kind<'a>) -> Self {
        Self { occasion: Occasion { kind, ..self.occasion }, ..self }
    }
}

/// The ports that have been asked about.
#[derive(Default)]
pub(super) struct Hosts(HashMap<u16, Host>);

impl Hosts {
    pub(super) fn resolve<'a>(&'a mut self, endpoint: &Endpoint, event: Event<'a>) -> Occasion<'a> {
        /// LIDs from here on are multicast groups, which are on no host.
        const MULTICAST: u16 = 0xc000;
        let peer = event.lid.filter(|lid| (1..MULTICAST).contains(lid));
        let peer = peer.map(|lid| {
            let host = self.0.entry(lid).or_default();
            // One without a name may have got one since.
            if host.names.is_empty() {
                *host = endpoint.host_with(lid);
            }
            &*host
        });
        Occasion { peer, ..event.occasion }
    }
}

#[derive(Default)]
pub(super) struct Rules {
    pub(super) site: Site,
    pub(super) hosts: Hosts,
    /// Oldest first.
    pub(super) armed: Vec<Armed>,
    /// When the endpoint joined the fabric.
    pub(super) joined: Duration,
}

impl Endpoint {
    /// Shows `each` the rules that apply now and match.
    pub(super) fn matching(
        &self,
        event: Event<'_>,
        mut each: impl FnMut(&mut Armed, &Occasion<'_>, Duration),
    ) {
        let Rules { site, hosts, armed, .. } = &mut *self.faults.rules.lock();
        let (occasion, now) = (hosts.resolve(self, event), clock::now());
        for armed in armed {
            if armed.is_open(now) && armed.rule.matches(site, &occasion) {
                each(armed, &occasion, now);
            }
        }
    }

    /// Has every rule that matches count the event, and returns the oldest that fires.
    pub(super) fn fire(&self, event: Event<'_>) -> Option<(u64, Action)> {
        let mut first = None;
        self.matching(event, |armed, occasion, _| {
            let fired = armed.picks(occasion).map(|_| (armed.score.id, armed.rule.action()));
            first = first.or(fired);
        });
        first
    }
}

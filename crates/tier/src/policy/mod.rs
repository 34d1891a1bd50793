//! What the policies share: the table of batches, the epochs, the budget and the transactions.

mod clock;
mod sol;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use cordage_agent::{Agent, Event, Policy, QueueId, Result, Stamp, Wake};

pub use self::clock::Clock;
pub use self::sol::Sol;
use crate::protocol::{Decision, Pages, Settings, State, Tiering};
use crate::{BATCH_PAGES, PAGE};

/// The migrations that may wait at the pager, which makes them one at a time.
const OUTSTANDING: usize = 256;
/// A batch whose chance of being used is below the first is cold, and above the second hot.
const THRESHOLDS: (f32, f32) = (0.4, 0.8);

/// How a policy judges batches.
pub trait Judge: Send {
    /// What it knows of one.
    type Belief: Default + Send;

    /// Learns from a scan whose period was `share` of the longest, and returns whether to stretch that.
    /// Otherwise it goes back to the shortest.
    fn learn(&mut self, belief: &mut Self::Belief, used: bool, share: f32) -> bool;

    /// The chance that the batch will be used before its next scan, unless too little is known.
    fn heat(&mut self, belief: &Self::Belief) -> Option<f32>;

    /// Ends an epoch.
    fn age(&mut self, belief: &mut Self::Belief);
}

struct Batch<B> {
    stamp: Stamp,
    pages: Pages,
    period: Duration,
    belief: B,
}

/// A policy for an agent, or for the pager's fallback.
pub struct Decider<J: Judge> {
    judge: J,
    host: Option<(QueueId, Settings)>,
    batches: BTreeMap<u64, Batch<J::Belief>>,
    paces: Vec<(u64, Duration)>,
    /// The migrations that have not been sent, and how many transactions have not been answered.
    plan: VecDeque<(Stamp, Decision)>,
    outstanding: usize,
    /// When the epoch began, and when the budget was last looked at.
    times: Option<(Instant, Instant)>,
}

impl<J: Judge> Decider<J> {
    /// One that knows nothing yet.
    pub fn new(judge: J) -> Self {
        let (batches, paces, plan) = Default::default();
        Self { judge, host: None, batches, paces, plan, outstanding: 0, times: None }
    }

    fn learn(&mut self, settings: &Settings, resource: u64, used: bool) {
        let Some(batch) = self.batches.get_mut(&resource) else { return };
        let before = batch.period.max(settings.shortest);
        let period = match self.judge.learn(
            &mut batch.belief,
            used,
            before.div_duration_f32(settings.longest),
        ) {
            true => settings.longest.min(2 * before),
            false => settings.shortest,
        };
        if std::mem::replace(&mut batch.period, period) != period {
            self.paces.push((resource, period));
        }
    }

    /// Plans to evict the coldest batches down to the budget and, if `migrating`, all that are cold.
    fn make_plan(&mut self, settings: &Settings, migrating: bool) {
        let bytes = |pages: u8| u64::from(pages) * PAGE;
        let mut hot: u64 = self.batches.values().map(|batch| bytes(batch.pages.hot)).sum();
        let budget = settings.budget.unwrap_or(u64::MAX);
        if !migrating && hot <= budget {
            return;
        }
        let resident = self.batches.values().filter(|batch| batch.pages.hot > 0);
        let mut ranked: Vec<_> =
            resident.map(|it| (self.judge.heat(&it.belief).unwrap_or(0.5), it)).collect();
        ranked.sort_by(|one, other| one.0.total_cmp(&other.0));
        self.plan.clear();
        for (heat, &Batch { stamp, pages, .. }) in ranked {
            // Pages come back one by one. Where half have, the rest are likely to.
            let is_returning = pages.cold > 0 && usize::from(pages.hot) >= BATCH_PAGES / 2;
            if hot > budget || migrating && heat < THRESHOLDS.0 {
                hot -= bytes(pages.hot);
                self.plan.push_back((stamp, Decision::Evict));
            } else if migrating
                && heat > THRESHOLDS.1
                && is_returning
                && hot + bytes(pages.cold) <= budget
            {
                hot += bytes(pages.cold);
                self.plan.push_back((stamp, Decision::Fetch));
            }
        }
    }

    fn end_epoch(&mut self, settings: &Settings) {
        self.make_plan(settings, true);
        self.batches.values_mut().for_each(|batch| self.judge.age(&mut batch.belief));
    }
}

impl<J: Judge> Policy<Tiering> for Decider<J> {
    fn observe(&mut self, event: Event<Tiering>) {
        match (event, self.host) {
            (Event::Published { queue, state: State::Settings(settings), .. }, _) => {
                self.host = settings.check().is_ok().then_some((queue, settings));
            }
            (Event::Published { stamp, state: State::Batch(pages), .. }, _) => {
                let new =
                    || Batch { stamp, pages, period: Duration::ZERO, belief: Default::default() };
                let batch = self.batches.entry(stamp.resource).or_insert_with(new);
                // Pages that have had to come back show its use as a scan would.
                if pages.cold < batch.pages.cold && pages.hot > batch.pages.hot {
                    self.judge.learn(&mut batch.belief, true, 1.0);
                }
                (batch.stamp, batch.pages) = (stamp, pages);
            }
            (Event::Retracted(resource), _) => _ = self.batches.remove(&resource),
            (Event::Message { message, .. }, Some((_, settings))) => {
                message.into_iter().for_each(|(batch, used)| self.learn(&settings, batch, used));
            }
            (Event::Outcome { .. }, _) => self.outstanding = self.outstanding.saturating_sub(1),
            _ => {}
        }
    }

    fn decide(&mut self, agent: &mut Agent<Tiering>) -> Result<Option<Instant>> {
        let Some((queue, settings)) = self.host else { return Ok(None) };
        let now = Instant::now();
        let (mut epoch, mut checked) = self.times.unwrap_or((now, now));
        if now >= checked + settings.shortest {
            checked = now;
            if now >= epoch + settings.epoch {
                epoch = now;
                self.end_epoch(&settings);
            } else if self.plan.is_empty() && self.outstanding == 0 {
                self.make_plan(&settings, false);
            }
        }
        self.times = Some((epoch, checked));

        let before = self.outstanding;
        for paces in std::mem::take(&mut self.paces).chunks(16 << 10) {
            agent.create(queue, &[], &Decision::Pace(paces.into()))?;
            self.outstanding += 1;
        }
        while self.outstanding < OUTSTANDING
            && let Some((stamp, decision)) = self.plan.pop_front()
        {
            agent.create(queue, &[stamp], &decision)?;
            self.outstanding += 1;
        }
        if self.outstanding != before {
            agent.commit(queue, Wake::No)?;
        }
        Ok(Some(checked + settings.shortest))
    }
}

#[cfg(test)]
mod tests {
    use cordage_fuzz::fuzz;
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const SETTINGS: Settings = Settings {
        shortest: Duration::from_millis(300),
        longest: Duration::from_millis(9600),
        epoch: Duration::from_millis(38_400),
        budget: None,
    };

    fn decider<J: Judge>(judge: J, pages: Pages) -> Decider<J> {
        let mut decider = Decider::new(judge);
        for resource in 1..=1000 {
            let (stamp, state) = (Stamp { resource, version: 0 }, State::Batch(pages));
            decider.observe(Event::Published { queue: QueueId(0), stamp, state });
        }
        decider
    }

    /// Scans for an epoch. Returns the scans, and the evictions among the hot batches and the others.
    fn epoch<J: Judge>(decider: &mut Decider<J>, is_hot: impl Fn(u64) -> bool) -> (u32, [u32; 2]) {
        let (mut random, mut scans, mut evicted) = (SmallRng::seed_from_u64(1), 0, [0; 2]);
        for resource in 1..=1000 {
            let mut time = Duration::ZERO;
            while time < SETTINGS.epoch {
                decider.learn(&SETTINGS, resource, is_hot(resource) && random.random_bool(0.98));
                (time, scans) = (time + decider.batches[&resource].period, scans + 1);
            }
        }
        decider.end_epoch(&SETTINGS);
        let evictions = decider.plan.iter().filter(|(_, decision)| *decision == Decision::Evict);
        evictions.for_each(|(stamp, _)| evicted[usize::from(!is_hot(stamp.resource))] += 1);
        (scans, evicted)
    }

    #[test]
    fn both_policies_find_the_cold_batches_and_follow_a_move_and_sol_scans_less() {
        fn scans<J: Judge>(judge: J) -> u32 {
            let mut decider = decider(judge, Pages { hot: 64, cold: 0 });
            let (scans, [hot, cold]) = epoch(&mut decider, |resource| resource <= 100);
            assert!(hot <= 1 && cold >= 850, "{hot} {cold}");
            let later = [(); 3].map(|()| epoch(&mut decider, |resource| resource > 900).1);
            assert!(later[2][0] <= 2 && later[2][1] >= 850, "{later:?}");
            scans
        }
        assert!(2 * scans(Sol::new(7)) < scans(Clock));
    }

    #[test]
    fn the_budget_takes_the_coldest_at_any_time_and_bounds_what_is_fetched() {
        let mut decider = decider(Clock, Pages { hot: 32, cold: 32 });
        for resource in (1..=1000).flat_map(|resource| [resource; 8]) {
            decider.learn(&SETTINGS, resource, resource > 10);
        }
        let mut plan = |batches: u64, migrating| {
            decider
                .make_plan(&Settings { budget: Some(batches * 32 * PAGE), ..SETTINGS }, migrating);
            let planned = decider.plan.drain(..);
            planned.map(|(stamp, it)| (stamp.resource <= 10, it)).collect::<Vec<_>>()
        };
        assert_eq!(plan(1000, false), []);
        assert_eq!(plan(995, false), vec![(true, Decision::Evict); 5]);
        let both = [vec![(true, Decision::Evict); 10], vec![(false, Decision::Fetch); 5]].concat();
        assert_eq!(plan(995, true), both);
    }

    #[test]
    fn fuzz_no_event_makes_a_policy_overflow() {
        fn observe(mut decider: Decider<impl Judge>, events: Vec<Event<Tiering>>) -> bool {
            events.into_iter().for_each(|event| decider.observe(event));
            let Some((_, settings)) = decider.host else { return false };
            assert!(Instant::now().checked_add(settings.longest.max(settings.epoch)).is_some());
            decider.end_epoch(&settings);
            assert!(decider.paces.iter().all(|(_, period)| !period.is_zero()));
            true
        }
        let published = |resource, state| Event::Published {
            queue: QueueId(0),
            stamp: Stamp { resource, version: 1 },
            state,
        };
        let scans = || Event::Message {
            queue: QueueId(0),
            message: vec![(1, false), (1, false), (2, true)],
        };
        let events = vec![
            published(0, State::Settings(Settings { budget: Some(PAGE), ..SETTINGS })),
            published(1, State::Batch(Pages { hot: 3, cold: 9 })),
            published(2, State::Batch(Pages { hot: 64, cold: 0 })),
            scans(),
            published(1, State::Batch(Pages { hot: 40, cold: 1 })),
            scans(),
        ];
        fuzz(3000, |mutator| match mutator.one_in(2) {
            true => observe(Decider::new(Clock), mutator.value(&events)),
            false => observe(Decider::new(Sol::new(1)), mutator.value(&events)),
        });
    }

    #[test]
    fn settings_that_would_overflow_the_clock_are_ignored() {
        let mut decider = Decider::new(Clock);
        let (stamp, state) = (
            Stamp { resource: 0, version: 1 },
            State::Settings(Settings { epoch: Duration::MAX, ..SETTINGS }),
        );
        decider.observe(Event::Published { queue: QueueId(0), stamp, state });
        assert!(decider.host.is_none());
    }
}

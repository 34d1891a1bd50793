//! Rules about a real device. Its peers are on a network of their own, so no event names one.

use cordage_fault::{Host, Kind, Op, Rule};
use cordage_transport::Status;

use super::armed::Event;
use crate::card::Card;
use crate::endpoint::Endpoint;

impl Card {
    /// Whether any rule applies.
    #[inline]
    pub fn has_rules(&self) -> bool {
        self.endpoint.faults.is_on()
    }

    /// Counts a call, and returns the error number with which a rule fails it.
    pub fn injected_errno(&self, call: &str, op: Option<Op>, qp: Option<u32>) -> Option<i32> {
        let event = Event::new(Kind::Call(call), op, qp, None);
        self.has_rules().then(|| self.endpoint.refuse(event).err())?.map(|error| error.errno())
    }

    /// Counts a request that is being posted or a receive that has completed, and kills its queue pair
    /// if a rule says so.
    pub fn work(&self, op: Op, qp: u32) {
        self.endpoint.trigger(Event::new(Kind::Work, Some(op), Some(qp), None));
        self.endpoint.follow_triggers();
    }

    /// The status with which a rule ends that request or receive.
    pub fn doom(&self, op: Op, qp: u32) -> Option<Status> {
        self.endpoint.status(Event::new(Kind::Completion, Some(op), Some(qp), None))
    }
}

impl Endpoint {
    /// Kills the culprit, or else the real queue pairs that a rule names. Returns how many died.
    pub(super) fn kill_on_card(&self, rule: &Rule, culprit: Option<u32>) -> usize {
        let is_named = |number: u32| match culprit {
            Some(culprit) => number == culprit,
            None => rule.covers(Some(number)) && rule.reaches(&Host::default()),
        };
        let victims = self.faults.victims.lock();
        let named: Vec<_> = victims.values().filter(|it| is_named(it.0)).cloned().collect();
        drop(victims);
        named.into_iter().filter(|(_, kill)| kill()).count()
    }
}

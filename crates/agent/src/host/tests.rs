//! Each side of the protocol against records that are well-formed and wrong.

use std::sync::Arc;
use std::time::Duration;

use cordage_fuzz::fuzz;

use super::HostOptions;
use super::state::{Entries, State};
use crate::pipe::Pipe;
use crate::wait::Bell;
use crate::wire::{Read, ToAgent, ToHost};
use crate::{
    Agent, Delay, Event, Outcome, Protocol, QueueId, QueueKind, Stamp, TransactionId, Wake,
};

struct Words;

impl Protocol for Words {
    const NAME: &'static str = "words/1";
    type State = String;
    type Message = String;
    type Decision = String;
    type Reply = String;
}

const QUEUE: QueueId = QueueId(0);
const STAMP: Stamp = Stamp { resource: 5, version: 3 };

#[test]
fn fuzz_a_host_stages_only_what_it_has_published() {
    let create = |id| ToHost::Create {
        queue: QUEUE,
        id: TransactionId(id),
        guards: vec![STAMP],
        decision: "go".into(),
    };
    let records: [Read<Words>; 4] =
        [ToHost::Pong, create(1), create(2), ToHost::Commit { queue: QUEUE, wake: Wake::Yes }];
    let bell = Arc::new(Bell::new().unwrap());
    fuzz(2000, |mutator| {
        let (mut state, (near, mut far)) =
            (State::<Words>::new(HostOptions::default(), bell.clone()), Pipe::pair().unwrap());
        state.queues.insert(QUEUE, Entries::new(QueueKind::InPlace));
        (state.queues_made, state.version) = (2, STAMP.version);
        state.attach(near, Some(None));
        for record in &records {
            let damaged = mutator.one_in(2).then(|| mutator.value(record));
            far.push(damaged.as_ref().unwrap_or(record)).unwrap();
        }
        far.flush(Wake::No);
        state.pump();
        let staged = &state.queues[&QUEUE].staged;
        assert!(
            staged.iter().flat_map(|it| &it.guards).all(|guard| guard.version <= STAMP.version)
        );
        assert!(
            state.session.is_some() || staged.is_empty() && state.status.last_dismissal.is_some()
        );
        state.session.is_some()
    });
}

/// Whether an agent takes these records, each as it comes.
fn takes(records: impl IntoIterator<Item = ToAgent<Words>>) -> bool {
    let (mut near, far) = Pipe::pair().unwrap();
    let mut agent = Agent::<Words>::over(far, Duration::ZERO);
    records.into_iter().all(|record| {
        near.push(&record).unwrap();
        near.flush(Wake::No);
        agent.keep_alive().and_then(|()| agent.poll()).is_ok()
    })
}

#[test]
fn fuzz_an_agent_takes_events_or_leaves() {
    let (queue, outcome) = (QUEUE, Outcome::Applied("done".into()));
    let records = [
        ToAgent::Welcome(Delay::PCIE),
        ToAgent::Event(Event::Queue { queue, kind: QueueKind::BatchedSync, core: Some(1) }),
        ToAgent::Event(Event::Published { queue, stamp: STAMP, state: "ready".into() }),
        ToAgent::Ping,
        ToAgent::Event(Event::Outcome { queue, transaction: TransactionId(1), outcome }),
    ];
    fuzz(2000, |mutator| takes(records.iter().map(|record| mutator.value(record))));
}

#[test]
fn an_agent_refuses_a_delay_that_no_host_may_have() {
    assert!(takes([ToAgent::Welcome(Delay::uniform(Delay::LONGEST)), ToAgent::Ping]));
    assert!(!takes([ToAgent::Welcome(Delay::uniform(Duration::MAX)), ToAgent::Ping]));
}

//! Holds the news of a peer's disconnect until the program has polled what came before it.
//!
//! A card has long completed a request when the kernel reports the disconnect that followed. Here both
//! can arrive between two of a program's calls, and libfabric, for one, would then destroy the queue
//! pair and report the request as flushed.

use std::collections::BTreeMap;
use std::time::Duration;

use cordage_cm::{ConnectionId, Event};

use crate::endpoint::Endpoint;

/// The longest hold, for a program that never polls those completions.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Farewells {
    /// Each connection's own queue pair.
    pairs: BTreeMap<ConnectionId, u32>,
    /// A disconnect and the events behind it, and when they are let go at the latest.
    held: BTreeMap<ConnectionId, (Duration, Vec<Event>)>,
}

impl Farewells {
    pub fn note(&mut self, connection: ConnectionId, pair: u32) {
        self.pairs.insert(connection, pair);
    }

    pub fn forget(&mut self, connection: ConnectionId) {
        self.pairs.remove(&connection);
        self.held.remove(&connection);
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Gives the event back, unless it has to wait.
    pub fn admit(
        &mut self,
        (endpoint, now): (&Endpoint, Duration),
        connection: ConnectionId,
        event: Event,
    ) -> Option<Event> {
        let is_early = matches!(event, Event::Disconnected { .. })
            && is_unpolled(endpoint, self.pairs.get(&connection));
        if !is_early && !self.held.contains_key(&connection) {
            return Some(event);
        }
        self.held.entry(connection).or_insert((now + PATIENCE, Vec::new())).1.push(event);
        None
    }

    /// Passes on the events that have waited enough, each connection's in order.
    pub fn release(
        &mut self,
        (endpoint, now): (&Endpoint, Duration),
        mut each: impl FnMut(ConnectionId, Event),
    ) {
        self.held.retain(|connection, (until, events)| {
            let stays = now < *until && is_unpolled(endpoint, self.pairs.get(connection));
            if !stays {
                events.drain(..).for_each(|event| each(*connection, event));
            }
            stays
        });
    }
}

fn is_unpolled(endpoint: &Endpoint, pair: Option<&u32>) -> bool {
    pair.and_then(|number| endpoint.pair(*number)).is_some_and(|pair| pair.has_unpolled_success())
}

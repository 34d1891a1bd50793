//! Runs an endpoint's protocol machine: carries its datagrams, keeps its time and hands out its events.

use std::any::Any;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cordage_cm::{Config, ConnectionId, Event, ListenerId};
use cordage_transport::Lock;

use super::farewell::Farewells;
use super::ports::{self, Target};
use super::terms;
use crate::endpoint::Endpoint;
use crate::management::{DATAGRAM_LEN, Manager};
use cordage_link::EndpointId;
use cordage_link::clock;

/// Links rarely lose a datagram, but a full backlog drops requests, and they should not wait for seconds.
const FIRST_REPEAT: Duration = Duration::from_millis(100);
/// How long a request waits for somebody to listen, and how often it looks. perftest and qperf tell their
/// client to connect before they listen, and rely on a card's taking milliseconds to get there.
const GRACE: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_millis(2);
/// How much longer it waits for a host that is out of reach.
const PARTITION: Duration = Duration::from_secs(5);

/// A request's peer is `None` until its listener has been found.
pub(super) type Machine = cordage_cm::Manager<Option<EndpointId>>;

/// Takes an [`Id`](super::Id)'s events, in order, each with the connection that it is about.
///
/// It is called on any thread, with the connection manager locked. It should only queue the event: it
/// must not block, call the device, or own anything made from the device.
pub type Sink = Arc<dyn Fn(ConnectionId, Event) + Send + Sync>;

pub(super) struct Driver {
    state: Lock<State>,
    /// Counts up from a random start.
    serial: AtomicU64,
}

pub(super) struct State {
    pub machine: Machine,
    pub listeners: BTreeMap<ListenerId, Sink>,
    pub connections: BTreeMap<ConnectionId, Sink>,
    pub farewells: Farewells,
    /// The requests that have no peer yet: where each is going, and when its grace ends.
    seeking: BTreeMap<ConnectionId, (Target, Duration)>,
}

impl State {
    /// Keeps looking for the listener of a request that was made without a peer.
    pub fn seek(&mut self, now: Duration, request: ConnectionId, to: Target) {
        self.seeking.insert(request, (to, now + GRACE));
    }

    fn look_again(&mut self, endpoint: &Endpoint, now: Duration) {
        self.seeking.retain(|&request, &mut (to, until)| {
            let found = ports::listener(endpoint, to);
            if to.host.is_some() && !matches!(found, Ok(Some(_))) {
                let is_over = now >= if found.is_ok() { until } else { until + PARTITION };
                // That fails if the request has been given up meanwhile.
                let _ = is_over.then(|| self.machine.abandon(request, found.is_ok()));
                return !is_over;
            }
            // In the end this endpoint answers for the host, with the rejection that is due.
            let peer = found.ok().flatten().or((now >= until).then_some(endpoint.id));
            let Some(peer) = peer else { return true };
            let lid = endpoint.peer(peer).ok().flatten().map_or(endpoint.port.lid, |peer| peer.lid);
            // The request may have been given up meanwhile.
            if let Some((_, &route)) = self.machine.peer(request) {
                let _ = self.machine.redirect(request, Some(peer), terms::towards(route, lid));
            }
            false
        });
    }

    fn deadline(&self, now: Duration) -> Option<Duration> {
        let looks = !self.seeking.is_empty() || self.farewells.is_holding();
        let next_look = looks.then_some(now + LOOK_EVERY);
        self.machine.deadline().into_iter().chain(next_look).min()
    }
}

impl Driver {
    /// The endpoint's driver, which is installed on first use.
    pub fn of(endpoint: &Endpoint) -> &Self {
        let manager: &dyn Any = &**endpoint.manager.get_or_init(|| Arc::new(Self::new(endpoint)));
        manager.downcast_ref().expect("no other manager is ever installed")
    }

    fn new(endpoint: &Endpoint) -> Self {
        let seed = RandomState::new().hash_one(endpoint.id);
        let mut config = Config::new(endpoint.port.guid, seed);
        config.first_repeat = FIRST_REPEAT;
        let machine = cordage_cm::Manager::new(config);
        let state = State {
            machine,
            listeners: BTreeMap::new(),
            connections: BTreeMap::new(),
            farewells: Farewells::default(),
            seeking: BTreeMap::new(),
        };
        Self { state: Lock::new(state), serial: seed.into() }
    }

    /// A number that this endpoint has not had before, and that another is unlikely to have.
    pub fn unique(&self) -> u64 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }

    /// Runs `act` with the time, then does whatever the machine has come to owe.
    pub fn with<T>(&self, endpoint: &Endpoint, act: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let now = clock::now();
        let result = act(&mut state, now);
        while let Some((peer, datagram)) = state.machine.poll_transmit() {
            let Some(peer) = peer else { continue };
            // A failure to send counts as a loss. The end of a known peer is reported in due course,
            // after its last datagrams.
            if matches!(endpoint.send_management(peer, &datagram), Ok(false))
                && endpoint.known_peer(peer).is_none()
            {
                state.machine.peer_died(now, &Some(peer));
            }
        }
        let State { machine, listeners, connections, farewells, .. } = &mut *state;
        let report = |connection, event| {
            let sink = match &event {
                Event::Requested { listener, .. } => listeners.get(listener),
                _ => connections.get(&connection),
            };
            if let Some(sink) = sink {
                sink(connection, event);
            }
        };
        farewells.release((endpoint, now), report);
        while let Some((connection, event)) = machine.poll_event() {
            if let Some(event) = farewells.admit((endpoint, now), connection, event) {
                report(connection, event);
            }
        }
        if let Some(deadline) = state.deadline(now) {
            endpoint.tick_manager_by(deadline);
        }
        result
    }
}

impl Manager for Driver {
    fn datagram(&self, endpoint: &Endpoint, from: EndpointId, datagram: &[u8; DATAGRAM_LEN]) {
        // One that cannot be read changes nothing, and there is nobody to tell.
        let _ = self.with(endpoint, |state, now| state.machine.receive(now, Some(from), datagram));
    }

    fn peer_died(&self, endpoint: &Endpoint, peer: EndpointId) {
        self.with(endpoint, |state, now| state.machine.peer_died(now, &Some(peer)));
    }

    fn time_out(&self, endpoint: &Endpoint, request: u32) {
        self.with(endpoint, |state, now| state.machine.time_out(now, request));
    }

    fn tick(&self, endpoint: &Endpoint, _: Duration) -> Option<Duration> {
        self.with(endpoint, |state, now| {
            state.look_again(endpoint, now);
            state.machine.tick(now, |peer| peer.is_none_or(|peer| endpoint.is_unread_by(peer)));
            state.deadline(now)
        })
    }
}

//! Why a send request failed, or is not getting through.

use std::time::Duration;

use cordage_link::calls::{Reply, Request};
use cordage_link::verdict::{Cause, PeerView};
use cordage_link::{EndpointId, clock};
use cordage_transport::{Access, Attempt, Attributes, Opcode, Operation, Remote, Service, Status};

use super::Log;
use super::causes::{self, bytes};
use super::names::{STATUSES, TYPES, counted};
use super::scene::{HERE, Scene};
use crate::endpoint::Endpoint;
use crate::engine::Pair;
use crate::home::Met;

/// A wait for a receive is reported when it has lasted this long, and then whenever it has doubled.
const LONG_WAIT: Duration = Duration::from_secs(2);
const UNSEEN: &str =
    "The peer is in another tenant, on another host, or gone, so no more can be said";

/// What a queue pair remembers for the sake of explanations.
#[derive(Default)]
pub(crate) struct Memo {
    /// The peer's process, which cannot be asked for once it has ended.
    place: Option<String>,
    /// The sequence number that waits for a receive, since when, and after how long to say so.
    wait: Option<(u32, Duration, Duration)>,
    /// The first send request that a fault rule has picked, and `None` if one has picked a receive.
    doomed: Vec<Option<u64>>,
}

impl Pair {
    /// Notes that a fault rule has picked the send request with this id, or else a receive.
    #[cold]
    pub(crate) fn note_doom(&self, id: Option<u64>) {
        let mut memo = self.memo.lock();
        let doomed = &mut memo.get_or_insert_default().doomed;
        if doomed.iter().all(|earlier| earlier.is_some() != id.is_some()) {
            doomed.push(id);
        }
    }
}

fn place(view: &PeerView) -> String {
    format!("process {} ({})", view.pid, view.name.escape_debug())
}

fn remote(operation: Operation) -> Option<Remote> {
    use Operation::*;
    match operation {
        Write(at) | WriteWithImmediate(at, _) | Read(at) => Some(at),
        CompareSwap(at, ..) | FetchAdd(at, _) | AtomicWrite(at, _) => Some(at),
        _ => None,
    }
}

impl Scene<'_> {
    /// The peer's process and queue pair, if this process may know of them.
    fn view(&self, lid: u16, number: u32) -> Option<PeerView> {
        // An inbox that is already mapped outlasts its process.
        let mapped = self.peer.and_then(|peer| peer.neighbour.get());
        if let Some(door) = mapped.filter(|door| door.inbox.record_index(number).is_some()) {
            return Some(PeerView::of(&door.inbox, usize::MAX, number));
        }
        let fabric = Some(&self.endpoint.fabric).filter(|it| it.directory.is_local(lid))?;
        let Some(daemon) = fabric.daemon() else {
            let Met::Neighbour(_, door, _) = fabric.meet(fabric.directory.owner(number)?).ok()?
            else {
                return None;
            };
            return Some(PeerView::of(&door.inbox, usize::MAX, number));
        };
        match daemon.call(&Request::Inspect(number)).ok()?.0 {
            Reply::Peer(view) => Some(view),
            _ => None,
        }
    }

    /// Starts afresh with a queue pair that has just been given its peer, which `owner` has.
    #[cold]
    pub(crate) fn note_connection(
        endpoint: &Endpoint,
        pair: &Pair,
        owner: Option<EndpointId>,
        to: &Attributes,
    ) {
        if !pair.is_stand_in(endpoint) {
            pair.record().verdict.set(None);
        }
        *pair.memo.lock() = Log::explanations().map(|_| {
            let peer = owner.and_then(|owner| endpoint.known_peer(owner));
            let scene = Scene { endpoint, pair, peer: peer.as_deref() };
            let place = scene.view(to.address.lid, to.peer_qp).as_ref().map(place);
            Box::new(Memo { place, ..Memo::default() })
        });
    }

    /// Whether a fault rule has picked the send request with this id, or else a receive.
    pub(super) fn is_doomed(&self, id: Option<u64>) -> bool {
        self.pair.memo.lock().as_ref().is_some_and(|memo| memo.doomed.contains(&id))
    }

    fn request(&self, attempt: &Attempt<'_>) -> String {
        let size = bytes(attempt.len);
        let what = match attempt.opcode {
            Opcode::Send | Opcode::Write | Opcode::Read => {
                let name = format!("{:?}", attempt.opcode).to_uppercase();
                let sized = attempt.len > 0 || attempt.list.iter().all(|piece| piece.len == 0);
                if sized { format!("a {name} of {size}") } else { format!("a {name}") }
            }
            Opcode::Bind => "a window's binding".into(),
            Opcode::Invalidate => "an invalidation".into(),
            _ => "an atomic".into(),
        };
        format!("{what} (wr_id {}) on QP {:#08x}", attempt.id, self.pair.number())
    }

    fn without_receive(&self, attempt: &Attempt<'_>) -> String {
        let to = attempt.to;
        let place = self.view(to.lid, to.qp).map(|view| format!(" in {}", place(&view)));
        format!("the peer, QP {:#08x}{}, has posted no receive", to.qp, place.unwrap_or_default())
    }

    pub(super) fn long_wait(&self, attempt: &Attempt<'_>) -> Option<String> {
        let (now, mut memo) = (clock::now(), self.pair.memo.lock());
        let wait = &mut memo.get_or_insert_default().wait;
        wait.take_if(|(psn, ..)| *psn != attempt.psn);
        let (_, since, patience) = wait.get_or_insert((attempt.psn, now, LONG_WAIT));
        let waited = Some(now - *since).filter(|waited| waited >= patience)?;
        *patience = 2 * Duration::from_secs(waited.as_secs());
        drop(memo);
        let (request, peer) = (self.request(attempt), self.without_receive(attempt));
        Some(format!("{request} is still waiting: {peer} for {} s", waited.as_secs()))
    }

    pub(super) fn failure(&self, attempt: &Attempt<'_>, status: Status) -> String {
        let why = match status {
            _ if self.is_doomed(Some(attempt.id)) => "a fault rule picked it".into(),
            Status::LocalLength => self.too_long(attempt),
            Status::LocalProtection => self.bad_piece(attempt),
            Status::WindowBind => self.bad_window(attempt),
            Status::RemoteInvalidRequest | Status::RemoteAccess | Status::RemoteOperation => {
                self.refused(attempt, status)
            }
            Status::RetryExceeded => self.unanswered(attempt),
            Status::RnrRetryExceeded => {
                let (peer, retries) = (self.without_receive(attempt), attempt.rnr_retries);
                format!(
                    "{peer}, and an rnr_retry of {retries} allows no further try (7 waits for ever)"
                )
            }
            _ => {
                "the peer's response has the wrong length or place, as when the two ends' path_mtu \
                  differ"
                    .into()
            }
        };
        format!("{} failed with {}: {why}", self.request(attempt), STATUSES.full(status as u32))
    }

    fn too_long(&self, attempt: &Attempt<'_>) -> String {
        let total: u64 = attempt.list.iter().map(|piece| u64::from(piece.len)).sum();
        let limit = match self.pair.service() {
            Service::Ud => "a datagram has at most 4096",
            _ => "a message has at most 2147483648",
        };
        format!("it has {}, and {limit}", bytes(total))
    }

    fn bad_piece(&self, attempt: &Attempt<'_>) -> String {
        let fetches =
            matches!(attempt.opcode, Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd);
        let need = if fetches { Access::LOCAL_WRITE } else { Access::empty() };
        match self.first_denial(self.pair.machine.config().domain, attempt.list, need) {
            Some(denial) => causes::denial(denial, "its buffer", HERE),
            None => "its buffer was unmapped or not registered at that moment".into(),
        }
    }

    fn bad_window(&self, attempt: &Attempt<'_>) -> String {
        let bind = match attempt.operation {
            Operation::Bind(bind) => bind,
            Operation::Invalidate(key) => {
                return format!(
                    "{key:#x} is not the key of a window of type 2 in the queue pair's domain"
                );
            }
            _ => return "it names no window".into(),
        };
        let mut need = Access::BIND;
        need.set(Access::LOCAL_WRITE, bind.access.intersects(Access::REMOTE_CHANGE));
        let (domain, at) =
            (self.pair.machine.config().domain, Remote { addr: bind.addr, key: bind.region });
        let fault = self.endpoint.keys.fault((domain, self.pair.number()), at, bind.len, need);
        match fault.filter(|_| bind.len > 0) {
            Some(_) => {
                let len = bind.len.try_into().unwrap_or(u32::MAX);
                causes::denial(self.denial(domain, at, len, need), "the window", HERE)
            }
            None => format!(
                "the window with key {:#x} is in another domain, or it is of type 2 and is still bound \
                 or has been given no bytes, or it is of type 1 and cannot be zero-based",
                bind.window
            ),
        }
    }

    fn refused(&self, attempt: &Attempt<'_>, status: Status) -> String {
        let to = attempt.to;
        if let Some((cause, view)) = self.view(to.lid, to.qp).and_then(|it| Some((it.cause?, it))) {
            return causes::cause(cause, to.qp, &place(&view));
        }
        let what = match (status, remote(attempt.operation)) {
            (Status::RemoteAccess, Some(Remote { addr, key })) => {
                format!("does not allow it at {addr:#x} with the key {key:#x}")
            }
            (Status::RemoteOperation, _) => "could not carry it out".into(),
            _ => "does not accept such a request".into(),
        };
        format!("the peer, QP {:#08x}, {what}. {UNSEEN}", to.qp)
    }

    fn unanswered(&self, attempt: &Attempt<'_>) -> String {
        let (to, config, fabric) = (attempt.to, self.pair.machine.config(), &self.endpoint.fabric);
        let known = self.pair.memo.lock().as_ref().and_then(|memo| memo.place.clone());
        if let Some(place) = known.filter(|_| self.peer.is_none_or(|peer| peer.is_gone()))
            && fabric.directory.owner(to.qp).is_none_or(|owner| !self.endpoint.is_alive(owner))
        {
            return format!("{place}, which had QP {:#08x}, has ended or closed its device", to.qp);
        }
        let period = attempt.timeout.map(|time| format!(", {time:.1?} apart")).unwrap_or_default();
        let tries = counted(u32::from(attempt.retries) + 1, "attempt");
        let silence = format!("QP {:#08x} at LID {} did not answer {tries}{period}", to.qp, to.lid);
        let Some(view) = self.view(to.lid, to.qp) else {
            return match fabric.is_managed() {
                true => format!("{silence}. {UNSEEN}"),
                false => format!("{silence}, since no process on the fabric has that address"),
            };
        };
        let (place, own) = (place(&view), (config.lid, config.number));
        let cause = |cause| causes::cause(cause, to.qp, &place);
        let why = match view.pair {
            _ if view.lid != to.lid => {
                format!("{place}, which has that number, has LID {}", view.lid)
            }
            None => format!("{place} has destroyed it, or never made it"),
            Some(pair) if !pair.state.receives() => cause(Cause::State(pair.state)),
            Some(pair) if pair.service.counterpart() != config.service => {
                format!("it is of the type {}, in {place}", TYPES.short(pair.service as u32))
            }
            Some(pair) if pair.peer != own => {
                let stranger = cause(Cause::Stranger { lid: pair.peer.0, qp: pair.peer.1 });
                format!("{stranger} of this one, at LID {}", own.0)
            }
            Some(pair) => match pair.expected.filter(|expected| *expected != attempt.psn) {
                Some(expected) => format!(
                    "{place} expects the sequence number {expected:#x} and this is {:#x}: rq_psn there \
                     must equal sq_psn here, unless answers were lost",
                    attempt.psn
                ),
                None => {
                    format!("the request is not reaching {place}: a fault rule or policy drops it")
                }
            },
        };
        format!("{silence}, since {why}")
    }
}

//! Those who call a port.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cordage_link::EndpointId;
use cordage_link::calls::{Reply, Request};

use crate::api::{Device, ProtectionDomain, QueuePair, handle};
use crate::endpoint::{Endpoint, Peer};
use crate::engine::Pair;

/// Who a caller is. Under a daemon, the daemon vouches for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// Its port's local identifier.
    pub lid: u16,
    /// Its user's id. Like the rest, it is `None` if the caller had ended before it was asked after.
    pub user: Option<u32>,
    /// Its process's id: in its own PID namespace, or under a daemon in the daemon's.
    pub process: Option<u32>,
    /// Under a daemon, its tenant.
    pub tenant: Option<String>,
}

impl Identity {
    pub(super) fn unknown(lid: u16) -> Self {
        Self { lid, user: None, process: None, tenant: None }
    }
}

/// What the daemon has said of a peer.
#[derive(Clone)]
pub(crate) struct Acquaintance {
    identity: Arc<Identity>,
    /// Whether this endpoint may ask anything of it, and whether it may READ from this one.
    pub(super) is_reachable: bool,
    pub(super) may_read: bool,
}

impl Endpoint {
    /// Asks the daemon, unless `suffices` is true of its last answer.
    pub(super) fn acquaintance(
        &self,
        peer: &Peer,
        suffices: impl Fn(&Acquaintance) -> bool,
    ) -> Option<Acquaintance> {
        if let Some(known) = peer.acquaintance.lock().clone().filter(suffices) {
            return Some(known);
        }
        let ask = || Some(self.fabric.daemon()?.call(&Request::Identify(peer.id)).ok()?.0);
        let reply = self.introduction(peer.id).or_else(ask)?;
        let Reply::Identity { user, process, tenant, is_reachable, may_read } = reply else {
            return None;
        };
        let (user, process, tenant) = (Some(user), Some(process), Some(tenant));
        let identity = Arc::new(Identity { lid: peer.lid, user, process, tenant });
        Some(
            peer.acquaintance
                .lock()
                .insert(Acquaintance { identity, is_reachable, may_read })
                .clone(),
        )
    }

    /// Who has sent a frame from this LID.
    pub(crate) fn identify(&self, from: EndpointId, lid: u16) -> Arc<Identity> {
        let peer = self.known_peer(from);
        if self.fabric.is_managed() {
            let known = peer.and_then(|peer| self.acquaintance(&peer, |_| true));
            return known.map_or_else(|| Arc::new(Identity::unknown(lid)), |known| known.identity);
        }
        // An embedded fabric has one user.
        let door = peer.as_ref().and_then(|peer| peer.neighbour.get());
        let mailbox = peer.as_ref().and_then(|peer| peer.mailbox.as_ref());
        let by_mail =
            || mailbox.map(|it| it.owner().1).filter(|_| mailbox.is_some_and(|it| it.is_own()));
        let process = door.map(|door| door.inbox.head.pid.load(Ordering::Relaxed)).or_else(by_mail);
        let user = Some(self.user);
        Arc::new(Identity { lid, user, process, tenant: None })
    }
}

/// The port's end of a connection: a queue pair that can reply. Clones share it, and dropping them
/// does not hang up.
///
/// Its send requests complete as [`Event::Completed`](super::Event::Completed). It has no receives of
/// its own.
#[derive(Clone)]
pub struct Caller(pub(super) Arc<Line>);

handle!(Caller);

pub(super) struct Line {
    pub(super) handle: QueuePair,
    pub(super) pair: Arc<Pair>,
    pub(super) identity: Arc<Identity>,
}

fn handle_to(pair: &Arc<Pair>, device: &Device) -> QueuePair {
    pair.handles.fetch_add(1, Ordering::Relaxed);
    QueuePair::of(pair.clone(), device.clone(), Vec::new())
}

impl Caller {
    pub(super) fn new(domain: &ProtectionDomain, pair: Arc<Pair>, identity: Arc<Identity>) -> Self {
        Self(Arc::new(Line { handle: handle_to(&pair, domain.device()), pair, identity }))
    }

    /// Another handle to the queue pair, for code that must own one.
    pub fn to_queue_pair(&self) -> QueuePair {
        handle_to(&self.0.pair, &self.0.handle.device)
    }

    /// The queue pair. Its number is no other live caller's.
    pub fn queue_pair(&self) -> &QueuePair {
        &self.0.handle
    }

    /// Who it is.
    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// Ends the connection. Requests that have not completed are flushed, at both ends.
    pub fn hang_up(&self) {
        let endpoint = &self.0.handle.device.endpoint;
        if endpoint.check().is_ok() {
            self.0.pair.hang_up(endpoint);
            endpoint.send_backlog();
        }
    }
}

impl Deref for Caller {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        self.queue_pair()
    }
}

/// A message that is still in its sender's memory, for [`Bound::fetch`](super::Bound::fetch). The
/// caller's later requests wait behind it. Dropping it hangs up.
#[derive(Debug)]
pub struct Large {
    pub(super) caller: Option<Caller>,
    pub(super) len: u32,
}

impl Large {
    /// Its length in bytes.
    #[allow(clippy::len_without_is_empty, reason = "it never is")]
    pub fn len(&self) -> u32 {
        self.len
    }
}

impl Drop for Large {
    fn drop(&mut self) {
        if let Some(caller) = &self.caller {
            caller.hang_up();
        }
    }
}

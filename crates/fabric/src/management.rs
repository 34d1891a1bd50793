//! Queue pair 1: the datagrams that connection managers exchange.

use std::any::Any;
use std::time::Duration;

use crate::endpoint::{Endpoint, Task};
use crate::error::Result;
use cordage_link::EndpointId;

pub(crate) use cordage_link::record::DATAGRAM_LEN;

/// What an endpoint's connection manager is told. It is installed in [`Endpoint::manager`].
///
/// The calls come on the progress thread or inside any call of the application's, possibly with an
/// inbound link locked. They may send datagrams and ask for ticks. They must not poll, nor hold or drop
/// a [`Device`](crate::Device), which would keep the endpoint attached or detach it from within.
pub(crate) trait Manager: Any + Send + Sync {
    /// A datagram has arrived. Its sender's death will be reported.
    fn datagram(&self, endpoint: &Endpoint, from: EndpointId, datagram: &[u8; DATAGRAM_LEN]);

    /// An endpoint that was sent to or heard from has ended, and all its datagrams have arrived.
    fn peer_died(&self, endpoint: &Endpoint, peer: EndpointId);

    /// A fault rule says that the request which carried this number has waited long enough.
    fn time_out(&self, endpoint: &Endpoint, request: u32);

    /// A time asked for has come, on [`clock::now`](cordage_link::clock::now). Returns the next.
    fn tick(&self, endpoint: &Endpoint, now: Duration) -> Option<Duration>;
}

impl Endpoint {
    /// Sends a datagram, behind every frame that this endpoint has sent to `to`. False if `to` has
    /// ended.
    pub(crate) fn send_management(
        &self,
        to: EndpointId,
        datagram: &[u8; DATAGRAM_LEN],
    ) -> Result<bool> {
        let Some(peer) = self.reach(to)?.filter(|peer| !peer.has_stopped()) else {
            return Ok(false);
        };
        match self.faults.is_on() {
            true => self.send_datagram_under_rules(&peer, datagram),
            false => self.post_datagram(&peer, datagram),
        }
        Ok(true)
    }

    /// Has the manager ticked no later than `time`.
    pub(crate) fn tick_manager_by(&self, time: Duration) {
        self.tick_by(Task::Manager, time);
    }

    /// Whether `peer` is alive and has yet to read something that was sent to it.
    pub(crate) fn is_unread_by(&self, peer: EndpointId) -> bool {
        self.known_peer(peer).filter(|peer| !peer.has_stopped()).is_some_and(|peer| {
            let drained = peer.sending.lock().link.is_drained();
            !drained || self.backlog_with(&peer).may_hold(None)
        })
    }
}

//! Sending a frame while a fault rule or a capture applies.

use cordage_link::outbound::copy_of;
use cordage_ring::Space;
use cordage_transport::frame::{BASE_PAYLOAD, Header};
use cordage_transport::{Denied, Sent};

use super::Turn;
use super::route::Route;
use crate::faults::Verdict;

impl Turn<'_> {
    #[cold]
    #[inline(never)]
    pub(super) fn send_under_rules(
        &self,
        route: &mut Route,
        header: &Header,
        len: usize,
        fill: impl FnOnce(Space<'_>) -> Result<(), Denied>,
    ) -> Sent {
        let mut fill = Some(fill);
        let mut read = || {
            let mut payload = vec![0; len];
            fill.take().ok_or(Denied)?((&mut *payload).into()).map(|()| payload)
        };
        self.judge_and_send(route, header, len, &mut read)
    }

    fn judge_and_send(
        &self,
        route: &mut Route,
        header: &Header,
        len: usize,
        read: &mut dyn FnMut() -> Result<Vec<u8>, Denied>,
    ) -> Sent {
        let endpoint = self.endpoint;
        match endpoint.judge_departure(header, len) {
            Verdict::Wait => return Sent::Later,
            Verdict::Pass => {}
            // It was cut before the rule came, for a ring that may be gone by the time it is due.
            Verdict::Hold(_) if len > BASE_PAYLOAD => {}
            verdict => {
                let Ok(payload) = read() else { return Sent::Denied };
                let peer = route.resolve(endpoint, self.pair, header.into());
                endpoint.divert(verdict, peer, header, &payload);
                return Sent::Done;
            }
        }
        let sent = self.send_plainly(route, header, len, |into| {
            let payload = read()?;
            endpoint.record_departure(header, payload[..].into());
            into.fill(payload[..].into());
            Ok(())
        });
        if sent == Sent::Later {
            endpoint.excuse(header);
        }
        sent
    }

    /// Sends a datagram that was held, to those of its group that have room for it.
    pub(crate) fn send_once(&self, header: &Header, payload: &[u8]) {
        self.endpoint.record_departure(header, payload.into());
        self.send_plainly(&mut Route::default(), header, payload.len(), copy_of(payload.into()));
    }
}

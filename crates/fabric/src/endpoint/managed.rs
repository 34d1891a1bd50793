//! What an endpoint does only under a daemon: take its news, keep to quotas, and receive from gates.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use cordage_link::EndpointId;
use cordage_link::calls::{Quota, Reply, Request};
use cordage_link::inbox::{DEDICATED, GATES};
use cordage_ring::{Attention, Consumer, gate};
use cordage_transport::{Lock, State};

use super::Endpoint;
use super::watched::Source;
use crate::engine::AsyncEvent;
use crate::error::{Error, Result};

/// The receiving ends of gates.
#[derive(Default)]
pub(super) struct Gates(Lock<[Option<gate::Receiver>; GATES]>);

impl Endpoint {
    /// Whether policy lets it write its neighbours' inboxes, and take shortcuts to them.
    #[inline]
    pub(crate) fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Relaxed)
    }

    /// Whether its daemon has ended, or has cut it off.
    pub(crate) fn is_orphaned(&self) -> bool {
        self.orphaned.load(Ordering::SeqCst)
    }

    /// Refuses to make anything new on a device that has failed.
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.check()?;
        match self.is_orphaned() {
            true => Err(Error::Daemon(
                libc::EIO,
                "the daemon has ended, or has cut this process off".into(),
            )),
            false if self.faults.is_dead() => Err(Error::Injected(libc::EIO)),
            false => Ok(()),
        }
    }

    /// Adds to what the endpoint uses, unless that takes its tenant past the quota.
    pub(crate) fn charge(&self, quota: Quota, amount: u64) -> Result<()> {
        self.check_usable()?;
        self.inbox.usage(quota).fetch_add(amount, Ordering::SeqCst);
        let daemon =
            self.fabric.daemon().filter(|_| self.inbox.head.metered.load(Ordering::SeqCst) != 0);
        let checked =
            daemon.map_or(Ok(()), |daemon| daemon.call(&Request::CheckQuota(quota)).map(drop));
        checked.inspect_err(|_| self.refund(quota, amount))
    }

    pub(crate) fn refund(&self, quota: Quota, amount: u64) {
        self.inbox.usage(quota).fetch_sub(amount, Ordering::SeqCst);
    }

    /// Asks for the news, if the daemon has any.
    pub(super) fn take_news(&self) {
        let news = &self.inbox.head.news;
        let Some(daemon) = self.fabric.daemon().filter(|_| news.load(Ordering::SeqCst) != 0) else {
            return;
        };
        news.store(0, Ordering::SeqCst);
        let _meeting = self.peers.meeting.lock();
        let Ok((Reply::News { ended, direct }, _)) = daemon.call(&Request::News) else { return };
        ended.into_iter().for_each(|id| self.note_ended(id));
        if !direct && self.direct.swap(false, Ordering::SeqCst) {
            for peer in self.peers.all() {
                let mut sending = peer.sending.lock();
                sending.closing = sending.lane.is_some() && !self.is_mediated(&sending);
            }
            self.request_upkeep();
        }
    }

    pub(super) fn note_ended(&self, id: EndpointId) {
        if let Some(peer) = self.known_peer(id) {
            peer.ended.store(true, Ordering::Release);
        }
        self.mourning.store(true, Ordering::SeqCst);
    }

    /// Fails as a card does that has been pulled out.
    pub(super) fn lose_daemon(&self) {
        let meeting = self.peers.meeting.lock();
        self.orphaned.store(true, Ordering::SeqCst);
        drop(meeting);
        self.numbers.all().for_each(|pair| pair.force(self, State::Error));
        self.peers.all().for_each(|peer| self.note_ended(peer.id));
        self.announce(AsyncEvent::DeviceFailed);
    }

    /// Fetches the ring that a marker from `source` has announced, and gives it a number.
    #[cold]
    pub(super) fn open_gate(&self, source: EndpointId) -> Option<(usize, Consumer)> {
        let daemon = self.fabric.daemon()?;
        let [ring, bell] =
            daemon.descriptors(daemon.call(&Request::TakeGate(source)).ok()?.1).ok()?;
        let receiver = gate::Receiver::new(ring.as_fd(), bell).ok()?;
        let mut gates = self.gates.0.lock();
        let place = gates.iter().position(Option::is_none)?;
        self.watched.add(&receiver, Source::Gate).ok()?;
        // If somebody is attending after all, the first ring puts that right.
        receiver.attention().nap();
        Some((DEDICATED + place, gates[place].insert(receiver).ring().consumer()))
    }

    pub(super) fn close_gate(&self, slot: usize) {
        if let Some(receiver) = self.gates.0.lock()[slot - DEDICATED].take() {
            self.watched.remove(&receiver);
        }
    }

    pub(super) fn silence_gates(&self) {
        self.gates.0.lock().iter().flatten().for_each(gate::Receiver::silence);
    }

    /// Applies `change` to the inbox's attention word, and to the mailbox's and the gates' copies.
    pub(super) fn set_attention(&self, change: fn(&Attention)) {
        change(&self.inbox.head.attention);
        self.mail.iter().for_each(|mail| change(mail.mailbox.attention()));
        if self.outbox.is_some() {
            self.gates.0.lock().iter().flatten().for_each(|gate| change(gate.attention()));
        }
    }
}

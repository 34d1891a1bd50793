//! Peers that are reached through their mailbox, without mapping anything of theirs.
//!
//! Only connections to ports start so. Anything else that needs the peer, and a link that outgrows the
//! mailbox, [meets](Endpoint::peer) it properly.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_link::mailbox::{Correspondence, Mailbox};
use cordage_link::{EndpointId, clock};
use cordage_transport::Lock;

use super::receive::Found;
use super::recipient::Recipient;
use super::upkeep::PERIOD;
use super::watched::Source;
use super::{Endpoint, Pace, Peer, Task};
use crate::error::Result;

/// Most correspondents are gone again within this time, so their lifelines are not worth opening.
const UNWATCHED: Duration = Duration::from_secs(5);

/// A letter is never lost, so a request's timer need not look at it as soon as it would at a frame.
pub(crate) const FIRST_TICK: Duration = Duration::from_millis(250);

/// An endpoint's own mailbox.
pub(crate) struct Mail {
    pub(super) mailbox: Mailbox,
    /// Held while letters are delivered. It comes after an inbound link's lock.
    reading: Lock<Vec<(u64, usize)>>,
}

impl Mail {
    pub(super) fn new(mailbox: Mailbox) -> Self {
        Self { mailbox, reading: Lock::default() }
    }
}

impl Endpoint {
    /// The same as [`Endpoint::reach`], but by mailbox if both have one and there is no lane yet.
    pub(crate) fn write_to(&self, id: EndpointId) -> Result<Option<Arc<Peer>>> {
        match self.glimpse(id)? {
            Some(peer) if peer.sending.lock().link.mail().is_some() => Ok(Some(peer)),
            _ => self.reach(id),
        }
    }

    /// The same as [`Endpoint::peer`], but makes no system call if both have a mailbox.
    #[inline]
    pub(crate) fn glimpse(&self, id: EndpointId) -> Result<Option<Arc<Peer>>> {
        if let Some(peer) = self.known_peer(id) {
            return Ok(Some(peer));
        }
        let own = self.mail.as_ref().map(|mail| &mail.mailbox).filter(|_| id != self.id);
        match own.and_then(|own| own.of(id)) {
            Some(mailbox) if mailbox.has_stopped() => Ok(None),
            Some(mailbox) => {
                self.note_correspondent(id, mailbox.owner().0, Some(mailbox)).map(Some)
            }
            None => self.peer(id),
        }
    }

    /// Adds a peer that has a mailbox, or else has ended.
    fn note_correspondent(
        &self,
        id: EndpointId,
        lid: u16,
        mailbox: Option<Mailbox>,
    ) -> Result<Arc<Peer>> {
        let _meeting = self.peers.meeting.lock();
        if let Some(peer) = self.known_peer(id) {
            return Ok(peer);
        }
        let peer = self.add_peer(|slot| {
            let mut peer = Peer::new(id, lid, slot, None, None);
            if let Some((own, theirs)) = self.mail.as_ref().zip(mailbox.clone()) {
                peer.sending.lock().link.set_mail(Correspondence::new(&own.mailbox, theirs));
            }
            (peer.ended, peer.mailbox) = (mailbox.is_none().into(), mailbox);
            peer
        })?;
        let due = clock::nanos(clock::now() + PERIOD);
        let _ = self.upkeep_due.compare_exchange(0, due, Ordering::SeqCst, Ordering::SeqCst);
        // The progress thread may be asleep with no plan to wake. This comes before a request's timer
        // would, which then need not be set.
        self.tick_by(Task::Backlog, peer.met + FIRST_TICK);
        Ok(peer)
    }

    /// Has a correspondent's end wake the progress thread. False if its pulse is to be taken again
    /// instead: while it is new, or if there is no descriptor to spare.
    pub(super) fn watch_correspondent(&self, peer: &Peer, now: Duration) -> bool {
        let mut watch = peer.watch.lock();
        if peer.mailbox.is_none() || watch.is_some() {
            return true;
        }
        if now < peer.met + UNWATCHED && !peer.has_stopped() {
            return false;
        }
        match self.fabric.watch(peer.id) {
            _ if peer.has_stopped() => self.mourn(),
            Ok(Some(new)) if self.watched.add(&new, Source::Lifeline(peer.id)).is_ok() => {
                *watch = Some(new);
            }
            Ok(None) => {
                peer.ended.store(true, Ordering::Release);
                self.mourn();
            }
            _ => return false,
        }
        true
    }

    /// Moves a link from the mailbox to a lane. If there is no room for one, its frames are lost.
    #[cold]
    pub(super) fn outgrow_mailbox(&self, peer: &Peer) {
        let _ = self.reach(peer.id);
        peer.sending.lock().link.end_mail();
    }

    #[inline(always)]
    pub(super) fn receive_mail(&self, pace: Pace, found: &mut Found) {
        if let Some(mail) = &self.mail
            && (pace == Pace::Thorough || mail.mailbox.has_mail())
        {
            self.read_mail(mail, pace, found);
        }
    }

    #[inline(never)]
    fn read_mail(&self, mail: &Mail, pace: Pace, found: &mut Found) {
        let order =
            if pace == Pace::Poll { mail.reading.try_lock() } else { Some(mail.reading.lock()) };
        let Some(mut order) = order else { return };
        mail.mailbox.collect(&mut order, |(from, lid), header, payload| {
            // The end of one that has ended already must still be noticed.
            let sender = self.glimpse(from).ok().flatten();
            if sender.as_ref().is_none_or(|peer| peer.has_stopped()) {
                if !self.is_alive(from) {
                    let _ = self.note_correspondent(from, lid, None);
                }
                self.mourn();
            }
            let mut recipient = Recipient::default();
            recipient.deliver(self, from, header, payload);
            recipient.acknowledge_letter(self);
            found.frames += 1;
        });
    }

    /// Waits until the letters that are being delivered have been acknowledged. A sender cannot see the
    /// acknowledgement in the record, so this comes before whatever may make the program exit.
    pub(crate) fn settle_mail(&self) {
        drop(self.mail.as_ref().map(|mail| mail.reading.lock()));
    }
}

//! Meeting other endpoints, and burying them.

use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use cordage_link::calls::{Backlog, Reply, Request};
use cordage_link::inbox::LANES;
use cordage_link::{EndpointId, clock};
use cordage_transport::Lock;

use super::peer::{Peer, Sending};
use super::watched::Source;
use super::{Endpoint, Pace};
use crate::error::{Error, Result};
use crate::home::Met;
use crate::table::{NumberMap, Table};

type ById = NumberMap<EndpointId, Arc<Peer>>;

pub(super) struct Peers {
    by_id: RwLock<ById>,
    by_slot: Table<Lock<Option<Arc<Peer>>>>,
    /// Held from asking after an endpoint until it is in the table, and while taking the daemon's news,
    /// so that no news is of a peer that is half met.
    pub(super) meeting: Lock<()>,
}

impl Peers {
    pub(super) fn new() -> Self {
        Self { by_id: RwLock::default(), by_slot: Table::new(LANES), meeting: Lock::default() }
    }

    fn read(&self) -> RwLockReadGuard<'_, ById> {
        self.by_id.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, ById> {
        self.by_id.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn at(&self, slot: usize) -> Option<Arc<Peer>> {
        self.by_slot.get(slot)?.lock().clone()
    }

    /// Allocates nothing, because upkeep calls it for as long as a link is busy.
    pub(super) fn all(&self) -> impl Iterator<Item = Arc<Peer>> {
        (0..LANES).filter_map(|slot| self.at(slot))
    }
}

impl Endpoint {
    /// The endpoint `id`, met now if it has not been before; `None` if it has ended.
    pub(crate) fn peer(&self, id: EndpointId) -> Result<Option<Arc<Peer>>> {
        match self.known_peer(id) {
            Some(peer) if peer.mailbox.is_some() && peer.neighbour.get().is_none() => {
                self.map_correspondent(&peer).map(|()| Some(peer))
            }
            Some(peer) => Ok(Some(peer)),
            None => self.meet(id),
        }
    }

    /// Maps the inbox of a peer that has been known by its mailbox.
    #[cold]
    fn map_correspondent(&self, peer: &Peer) -> Result<()> {
        if let Met::Neighbour(_, door, lifeline) = self.fabric.meet(peer.id)? {
            let mut watch = peer.watch.lock();
            if let Some(lifeline) = lifeline.filter(|_| watch.is_none()) {
                self.watched.add(&lifeline, Source::Lifeline(peer.id))?;
                *watch = Some(lifeline);
            }
            peer.neighbour.get_or_init(|| Arc::new(door));
        } else {
            peer.ended.store(true, Ordering::Release);
            self.mourn();
        }
        Ok(())
    }

    /// Takes the page faults that the first caller of the port with this record would have to wait for.
    pub(crate) fn expect_callers(&self, port: usize) {
        self.numbers.set(port, None);
        self.peers.by_slot.slot(0);
        // The allocator keeps it for the caller's queue pair.
        drop(std::hint::black_box(vec![1u8; 12 << 10]));
    }

    /// Puts a peer in the tables. The caller holds [`Peers::meeting`].
    pub(super) fn add_peer(&self, make: impl FnOnce(usize) -> Peer) -> Result<Arc<Peer>> {
        // The table fills from the front, so the place after the last is usually free.
        let count = self.peers.read().len();
        let is_free = |slot: &usize| self.peers.by_slot.slot(*slot).lock().is_none();
        let slot = (count..LANES).chain(0..count).find(is_free);
        let peer = Arc::new(make(slot.ok_or(Error::full("the table of peers"))?));
        *self.peers.by_slot.slot(peer.slot).lock() = Some(peer.clone());
        self.peers.write().insert(peer.id, peer.clone());
        Ok(peer)
    }

    fn meet(&self, id: EndpointId) -> Result<Option<Arc<Peer>>> {
        let meeting = self.peers.meeting.lock();
        if self.known_peer(id).is_some() {
            drop(meeting);
            return self.peer(id);
        }
        if self.is_orphaned() {
            return Ok(None);
        }
        let (lid, neighbour, watch) =
            match (id != self.id).then(|| self.fabric.meet(id)).transpose()? {
                None => (self.port.lid, Some(self.door.clone()), None),
                Some(Met::Neighbour(lid, door, watch)) => (lid, Some(Arc::new(door)), watch),
                Some(Met::Distant(lid)) => (lid, None, None),
                Some(Met::Gone) => return Ok(None),
            };
        if let Some(watch) = &watch {
            self.watched.add(watch, Source::Lifeline(id))?;
        }
        self.add_peer(|slot| Peer::new(id, lid, slot, neighbour, watch)).map(Some)
    }

    #[inline]
    pub(crate) fn known_peers(&self) -> impl Iterator<Item = Arc<Peer>> {
        self.peers.all()
    }

    pub(crate) fn known_peer(&self, id: EndpointId) -> Option<Arc<Peer>> {
        self.peers.read().get(&id).cloned()
    }

    /// The same as [`Endpoint::peer`], with a lane to send on.
    pub(crate) fn reach(&self, id: EndpointId) -> Result<Option<Arc<Peer>>> {
        let Some(peer) = self.peer(id)? else { return Ok(None) };
        let mut sending = peer.sending.lock();
        if sending.lane.is_none() && !peer.has_stopped() {
            match self.claim_lane(&peer, &mut sending) {
                Err(error) if error.errno() == libc::ENOENT => return Ok(None),
                claimed => claimed?,
            }
        }
        drop(sending);
        Ok(Some(peer))
    }

    /// Claims a lane in the peer's inbox if that is allowed, and otherwise one for it in the outbox.
    pub(super) fn claim_lane(&self, peer: &Peer, sending: &mut Sending) -> Result<()> {
        let direct = peer.neighbour.get().filter(|_| self.is_direct());
        let (door, owner) = match (direct, &self.outbox) {
            (Some(door), _) => (door, self.id),
            (None, Some(outbox)) => (outbox, peer.id),
            (None, None) => return Err(Error::invalid("there is no way to the peer")),
        };
        let lane = door.inbox.claim_lane(owner).ok_or(Error::full("the peer's inbox"))?;
        let reserved = self.fabric.reserve(peer.id, &door.inbox, &door.inbox.lanes[lane]);
        reserved.inspect_err(|_| door.inbox.head.lane_owners[lane].store(0, Ordering::Release))?;
        if direct.is_some() {
            peer.direct_lane.get_or_init(|| lane);
        }
        sending.lane = Some(lane);
        sending.link.set_lane(door.clone(), lane);
        Ok(())
    }

    /// Whether frames for a peer go into the outbox, or through a gate.
    pub(super) fn is_mediated(&self, sending: &Sending) -> bool {
        sending
            .link
            .door()
            .zip(self.outbox.as_ref())
            .is_some_and(|(door, outbox)| Arc::ptr_eq(door, outbox))
    }

    /// Whether an endpoint is running.
    pub(crate) fn is_alive(&self, id: EndpointId) -> bool {
        self.known_peer(id).map_or_else(|| self.fabric.is_alive(id), |peer| !peer.has_stopped())
    }

    /// What the daemon or a gate has on its way to or from a peer.
    pub(crate) fn backlog_with(&self, peer: &Peer) -> Backlog {
        match self.fabric.daemon().map(|daemon| daemon.call(&Request::IsHeld(peer.id))) {
            Some(Ok((Reply::Held(backlog), _))) => backlog,
            _ => Backlog::default(),
        }
    }

    /// Wakes a peer's progress thread, if its application may be holding a stale lease.
    pub(crate) fn nudge(&self, peer: &Peer) {
        match (peer.neighbour.get(), self.fabric.daemon()) {
            (Some(door), _) if door.is_attended() => door.ring(),
            // A proxy's own daemon sees to that.
            (None, Some(daemon)) if !peer.id.is_proxy() => daemon.nudge(peer.id),
            (None, None) => {
                peer.mailbox
                    .iter()
                    .filter(|it| it.attention().is_attended())
                    .for_each(|it| _ = it.ring());
            }
            _ => {}
        }
    }

    /// Has the progress thread bury the peers that have stopped.
    pub(crate) fn mourn(&self) {
        if !self.mourning.swap(true, Ordering::SeqCst) {
            self.door.ring();
        }
    }

    /// Receives what ended peers had sent, frees their rings, and fails what was waiting for them.
    pub(super) fn bury_the_dead(&self) {
        let dead: Vec<_> = self.peers.all().filter(|peer| peer.has_stopped()).collect();
        self.receive(Pace::Thorough);

        for peer in &dead {
            self.peers.write().remove(&peer.id);
            *self.peers.by_slot.slot(peer.slot).lock() = None;
            if let Some(watch) = peer.watch.lock().take() {
                self.watched.remove(&watch);
            }
            self.fabric.remove(peer.id);
        }
        let ended: Vec<_> = self.inbox.senders().filter(|(_, id)| !self.is_alive(*id)).collect();
        for &(lane, id) in &ended {
            self.close_lane(lane, id);
            self.fabric.remove(id);
        }
        for peer in &dead {
            peer.set_gone();
            peer.mapped.lock().clear();
            self.xrc.forget(peer.id);
            let mut sending = peer.sending.lock();
            let own_lane =
                self.outbox.as_ref().zip(sending.lane).filter(|_| self.is_mediated(&sending));
            sending.link.abandon();
            sending.closing = false;
            if let Some((outbox, lane)) = own_lane {
                outbox.free_lane(lane, peer.id);
            }
            let waiting = std::mem::take(&mut sending.waiting);
            drop(sending);
            waiting.into_iter().for_each(|number| _ = self.serve(peer, number));
            if let Some(manager) = self.manager.get() {
                manager.peer_died(self, peer.id);
            }
        }
        let all = dead.iter().map(|peer| peer.id).chain(ended.into_iter().map(|(_, id)| id));
        self.end_calls_with(&all.collect::<Vec<_>>());
        self.hasten_timers(clock::now());
    }
}

//! Meeting other endpoints, and burying them.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use cordage_ring::{Bell, Watch};
use cordage_transport::Lock;
use rustix::event::{Timespec, epoll};

use super::{Endpoint, Pace};
use crate::clock;
use crate::error::{Error, Result};
use crate::link::peer::Peer;
use crate::shared::EndpointId;
use crate::shared::inbox::{self, LANES};
use crate::table::Table;

pub(super) struct Peers {
    by_id: RwLock<HashMap<EndpointId, Arc<Peer>>>,
    by_slot: Table<Lock<Option<Arc<Peer>>>>,
}

impl Peers {
    pub(super) fn new() -> Self {
        Self { by_id: RwLock::default(), by_slot: Table::new(LANES) }
    }

    fn read(&self) -> RwLockReadGuard<'_, HashMap<EndpointId, Arc<Peer>>> {
        self.by_id.read().unwrap_or_else(PoisonError::into_inner)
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
        if let Some(peer) = self.known_peer(id) {
            return Ok(Some(peer));
        }
        let folder = self.fabric.folder();
        let (inbox, watch) = if id == self.id {
            (self.inbox.clone(), None)
        } else {
            let watch =
                Watch::open(folder, &id.file("life")).map_err(|e| self.fabric.failure(e))?;
            match (watch, self.fabric.map_inbox(id)?) {
                (Some(watch), Some(inbox)) if !inbox.head.pulse.has_stopped() => {
                    (Arc::new(inbox), Some(watch))
                }
                _ => return Ok(None),
            }
        };
        let bell = match Bell::open(folder, &id.file("bell")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bell => bell.map_err(|e| self.fabric.failure(e))?,
        };

        let mut by_id = self.peers.by_id.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(peer) = by_id.get(&id) {
            return Ok(Some(peer.clone()));
        }
        let slot = (0..LANES).find(|slot| self.peers.by_slot.slot(*slot).lock().is_none());
        let slot = slot.ok_or(Error::full("the table of peers"))?;
        if let Some(watch) = &watch {
            let data = epoll::EventData::new_u64(id.get().into());
            epoll::add(&self.lifelines, watch, data, epoll::EventFlags::ONESHOT)?;
        }
        let peer = Arc::new(Peer::new(id, slot, inbox, bell, watch));
        *self.peers.by_slot.slot(slot).lock() = Some(peer.clone());
        by_id.insert(id, peer.clone());
        Ok(Some(peer))
    }

    pub(crate) fn known_peer(&self, id: EndpointId) -> Option<Arc<Peer>> {
        self.peers.read().get(&id).cloned()
    }

    /// The same as [`Endpoint::peer`], with a lane to send on.
    pub(crate) fn reach(&self, id: EndpointId) -> Result<Option<Arc<Peer>>> {
        let Some(peer) = self.peer(id)? else { return Ok(None) };
        if peer.lane.get().is_none() {
            match self.claim_lane(&peer) {
                Err(error) if error.errno() == libc::ENOENT => return Ok(None),
                claimed => claimed?,
            }
        }
        Ok(Some(peer))
    }

    fn claim_lane(&self, peer: &Peer) -> Result<()> {
        let mut outbound = peer.outbound.lock();
        if peer.lane.get().is_some() {
            return Ok(());
        }
        let head = &peer.inbox.head;
        let lane =
            inbox::claim(&head.lane_owners, self.id).ok_or(Error::full("the peer's inbox"))?;
        head.lane_count.fetch_max(lane as u32 + 1, Ordering::AcqRel);
        let reserved = self.fabric.reserve(peer.id, &peer.inbox, &peer.inbox.lanes[lane]);
        reserved.inspect_err(|_| head.lane_owners[lane].store(0, Ordering::Release))?;
        outbound.set_lane(lane, inbox::lane_ring(&peer.inbox, lane).producer());
        peer.lane.get_or_init(|| lane);
        // The peer meets this endpoint when it next looks, and from then on will notice its death.
        head.marks.add(lane);
        Ok(())
    }

    /// Whether an endpoint is running. One that cannot be looked at counts as running.
    pub(crate) fn is_alive(&self, id: EndpointId) -> bool {
        match self.known_peer(id) {
            Some(peer) => !peer.has_stopped(),
            None => !matches!(Watch::open(self.fabric.folder(), &id.file("life")), Ok(None)),
        }
    }

    /// Has the progress thread bury the peers whose pulse has stopped.
    pub(crate) fn mourn(&self) {
        if !self.mourning.swap(true, Ordering::SeqCst) {
            self.bell.ring();
        }
    }

    /// Receives what ended peers had sent, frees their rings, and fails what was waiting for them.
    pub(super) fn bury_the_dead(&self) {
        let mut events = Vec::with_capacity(64);
        let _ = epoll::wait(
            &self.lifelines,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Timespec::default()),
        );
        let hung_up =
            |peer: &Peer| events.iter().any(|event| event.data.u64() == u64::from(peer.id.get()));
        let mut dead: Vec<_> = self.peers.all().collect();
        dead.retain(|peer| peer.has_stopped() || hung_up(peer));
        self.receive(Pace::Thorough);

        for peer in &dead {
            self.peers.by_id.write().unwrap_or_else(PoisonError::into_inner).remove(&peer.id);
            *self.peers.by_slot.slot(peer.slot).lock() = None;
            if let Some(watch) = peer.watch.lock().take() {
                // Closing it is not enough if a forked child has a copy.
                let _ = epoll::delete(&self.lifelines, &watch);
            }
            self.fabric.remove(peer.id);
        }
        let strangers: Vec<_> =
            self.inbox.senders().filter(|(_, id)| !self.is_alive(*id)).collect();
        for &(lane, id) in &strangers {
            self.close_lane(lane, id);
            self.fabric.remove(id);
        }
        for peer in &dead {
            peer.set_gone();
            self.xrc.forget(&peer.inbox);
            let waiting = peer.outbound.lock().abandon();
            waiting.into_iter().for_each(|number| _ = self.serve(peer, number));
            if let Some(manager) = self.manager.get() {
                manager.peer_died(self, peer.id);
            }
        }
        self.hasten_timers(clock::now());
    }
}

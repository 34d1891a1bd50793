//! Keeping in touch with the members, and changing who they are.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Fault, Peer, Standing, Volume};
use crate::protocol::Request;
use crate::record::{Member, check_name};
use crate::world::{End, Link, TICK};

/// The longest that a write stays unflushed, as in Linux's page cache.
const FLUSH_AFTER: Duration = Duration::from_secs(30);
/// How often an idle store is asked whether it is there.
const HEARTBEAT: Duration = Duration::from_secs(1);

impl Volume {
    pub(super) fn start(self: &Rc<Self>) {
        let tasks = &self.world.tasks;
        tasks.spawn(self.clone().supervise());
        tasks.spawn(self.clone().keep_time());
        self.peers.borrow().iter().for_each(|peer| tasks.spawn(self.clone().attend(peer.clone())));
    }

    async fn keep_time(self: Rc<Self>) {
        while self.stopped().is_none() {
            self.world.tasks.sleep(HEARTBEAT).await;
            for idle in self.contacts(|_| true).iter().filter(|one| one.link.outstanding() == 0) {
                drop(idle.link.order(Request::Ping));
            }
            // Requests that have waited too long for the gate find out.
            self.changes.raise();
            let unflushed = self.unflushed.borrow();
            let is_old = !unflushed.fresh.is_empty()
                && self.world.tasks.now() >= unflushed.since + FLUSH_AFTER;
            if is_old && !unflushed.in_flush {
                let volume = self.clone();
                self.world.tasks.spawn(async move { _ = volume.flush().await });
            }
        }
    }

    fn is_member(&self, peer: &Rc<Peer>) -> bool {
        self.peers.borrow().iter().any(|other| Rc::ptr_eq(other, peer))
    }

    /// Keeps a link to a member, for as long as it is one.
    async fn attend(self: Rc<Self>, peer: Rc<Peer>) {
        let mut pause = TICK;
        while self.stopped().is_none() && self.is_member(&peer) {
            if let Some(contact) = peer.contact() {
                let since = self.world.tasks.now();
                self.world.ends.until(|| contact.link.end().is_some()).await;
                self.note_losses();
                // A store that keeps failing as soon as it is back is tried less and less often.
                let lasted = self.world.tasks.now() >= since + HEARTBEAT;
                pause = if lasted { TICK } else { (pause * 2).min(2 * HEARTBEAT) };
            } else if let Err(end) = self.rejoin(&peer).await {
                self.note_absence(&peer, &end);
                pause = pause.max((pause * 2).min(HEARTBEAT / 2));
            } else {
                continue;
            }
            self.world.tasks.sleep(pause).await;
        }
    }

    async fn rejoin(&self, peer: &Rc<Peer>) -> Result<(), End> {
        let link = self.world.dial(&peer.store);
        let survey = link.survey().await?;
        let record = self.record.borrow().clone();
        match survey.volume(&record.name) {
            Some(held) if held.record.id == record.id => {}
            Some(_) => {
                self.distrust(peer, "it has another volume of this name");
                return Err(End::Refused("it has another volume of this name".into()));
            }
            None => {
                self.distrust(peer, "it no longer has the volume");
                // An empty replica must never carry, or be named by, a record that calls it current.
                let is_outsider = record.member(&peer.store).is_some_and(|member| !member.current);
                if !is_outsider || !self.gate.get() || !self.is_member(peer) {
                    return Err(End::Refused("it does not have the volume yet".into()));
                }
                link.order(Request::Create(record.clone())).await?;
            }
        }
        let held =
            link.claim(Request::Claim { id: record.id, term: self.epoch.get().term }).await?;
        peer.stamp.set(held.stamp);
        peer.absence.take();
        peer.link.replace(Some(link).filter(|_| self.is_member(peer)));
        peer.standing.set(Standing::Returned);
        self.changes.raise();
        Ok(())
    }

    /// Has the record name a write-back cache, or none.
    pub async fn set_cache(&self, cache: Option<u64>) -> Result<(), Fault> {
        if self.cache.replace(cache) != cache {
            self.shut_gate();
        }
        self.pass_gate().await
    }

    /// Makes `new` a member. `old` stays one until `new` is current, so no redundancy is given up.
    pub async fn replace(self: &Rc<Self>, old: &str, new: &str) -> Result<()> {
        check_name(new)?;
        let survey = self.world.dial(new).survey().await.with_context(|| format!("store {new}"))?;
        let peers = self.peers.borrow().clone();
        let find = |store: &str| peers.iter().find(|peer| peer.store == store);
        if find(new).is_some_and(|peer| peer.replaces.borrow().as_deref() == Some(old)) {
            return Ok(());
        }
        let leaving =
            find(old).with_context(|| format!("store {old} is not one of the volume's"))?;
        ensure!(find(new).is_none(), "store {new} is one of the volume's already");
        ensure!(self.stranded_since.get().is_none(), "there is no current replica to copy from");
        let name = self.record.borrow().name.clone();
        ensure!(
            survey.volume(&name).is_none(),
            "store {new} has a volume {name}; delete that first"
        );
        super::open::check_room(&survey, self.shape.replica_units(leaving.stripes))?;
        let mut replaces = old.to_owned();
        if let Some(busy) = peers.iter().find(|peer| peer.replaces.borrow().is_some()) {
            // A replacement that never became current can itself be replaced.
            let unfinished = busy.store == old && !busy.trusted.get() && self.gate.get();
            ensure!(unfinished, "store {} is still replacing another", busy.store);
            replaces = busy.replaces.borrow().clone().expect("it replaces one");
            self.dismiss(busy);
        }
        let (store, stripes) = (new.to_owned(), leaving.stripes);
        let peer = Peer::new(&Member { store, stripes, current: false, replaces: Some(replaces) });
        self.peers.borrow_mut().push(peer.clone());
        self.shut_gate();
        let recorded = self.pass_gate().await;
        self.world.tasks.spawn(self.clone().attend(peer));
        recorded.ok().context("the stores are away")
    }

    /// Ends a membership. Once the record says so, the store is asked to delete its replica.
    pub(super) fn dismiss(self: &Rc<Self>, peer: &Rc<Peer>) {
        self.peers.borrow_mut().retain(|other| !Rc::ptr_eq(other, peer));
        for other in self.peers.borrow().iter() {
            other.replaces.borrow_mut().take_if(|replaced| *replaced == peer.store);
        }
        self.shut_gate();
        peer.standing.set(Standing::Away);
        let (volume, store, link) = (self.clone(), peer.store.clone(), peer.link.take());
        self.leaving.borrow_mut().push(store.clone());
        self.world.tasks.spawn(async move {
            let deleted = volume.delete_from(link.as_ref()).await;
            link.inspect(|link| link.hang_up("it has been replaced"));
            volume.leaving.borrow_mut().retain(|other| *other != store);
            let remark = if deleted.is_some() { "" } else { ", and keeps its stale replica" };
            volume.world.log(format!("store {store} has been replaced{remark}"));
        });
    }

    async fn delete_from(&self, link: Option<&Rc<Link>>) -> Option<()> {
        self.pass_gate().await.ok()?;
        link?.order(Request::Delete { id: self.id() }).await.ok()
    }
}

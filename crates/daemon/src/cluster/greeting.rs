//! Streams that have been accepted, until they have said who they are and what they are for.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::net::IpAddr;

use cordage_trunk::Wire;
use cordage_trunk::message::{Identity, Message, Purpose};

use super::Trunks;
use crate::fabric::Fabric;
use crate::{MILLISECOND, log};

/// The most streams that wait, of which the oldest makes way, and how long one may.
const MAX_WAITING: usize = 256;
pub(super) const PATIENCE: u64 = 10_000 * MILLISECOND;
/// A refusal is logged once in this time, and only so many are.
const QUIET: u64 = 60_000 * MILLISECOND;
const MAX_LINES: usize = 32;

struct Guest {
    wire: Wire,
    source: Option<IpAddr>,
    deadline: u64,
}

#[derive(Default)]
pub(super) struct Lobby {
    guests: BTreeMap<u32, Guest>,
    told: HashSet<String>,
    told_since: u64,
    pub(super) refusals: u64,
    /// When to try again after the listener has failed.
    retry: Option<u64>,
}

impl Lobby {
    fn refuse(&mut self, now: u64, source: Option<IpAddr>, why: &str) {
        self.refusals += 1;
        if now > self.told_since + QUIET {
            (self.told, self.told_since) = (HashSet::new(), now);
        }
        let source = source.map_or("a peer that has gone".into(), |ip| ip.to_string());
        let line = format!("refused a trunk from {source}: {why}");
        if self.told.len() < MAX_LINES && !self.told.contains(&line) {
            log!("{line}");
            self.told.insert(line);
        }
    }
}

impl Trunks {
    pub(super) fn accept(&mut self, now: u64) {
        for _ in 0..MAX_WAITING / 4 {
            let accepted = self.shared.carrier.accept().map(Wire::new);
            match accepted.and_then(|wire| Ok((self.shared.watch(0, &wire)?, wire))) {
                Ok((serial, wire)) => {
                    let source = wire.source().map(|address| address.ip());
                    self.lobby
                        .guests
                        .insert(serial, Guest { wire, source, deadline: now + PATIENCE });
                    self.due = self.due.min(now + PATIENCE);
                    if self.lobby.guests.len() > MAX_WAITING {
                        self.lobby.guests.pop_first();
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    self.lobby.refuse(now, None, &format!("cannot accept it: {error}"));
                    break;
                }
            }
        }
        // The listener has no new edge for those that are still waiting.
        self.lobby.retry = Some(now + 10 * MILLISECOND);
        self.due = self.due.min(now + 10 * MILLISECOND);
    }

    pub(super) fn sweep_lobby(&mut self, now: u64) {
        if self.lobby.retry.take_if(|time| now >= *time).is_some() {
            self.accept(now);
        }
        let late: Vec<_> =
            self.lobby.guests.extract_if(.., |_, guest| now >= guest.deadline).collect();
        for (_, guest) in late {
            self.lobby.refuse(now, guest.source, "it did not finish its greeting in 10 s");
        }
        let times = self.lobby.guests.values().map(|guest| guest.deadline).chain(self.lobby.retry);
        self.due = times.fold(self.due, u64::min);
    }

    pub(super) fn greet(&mut self, now: u64, fabric: &mut Fabric, serial: u32, hung_up: bool) {
        let Some(mut guest) = self.lobby.guests.remove(&serial) else { return };
        guest.wire.stir(hung_up);
        let (peer, purpose) = match guest.wire.exchange() {
            Ok(None) => return drop(self.lobby.guests.insert(serial, guest)),
            Ok(Some(Message::Hello(peer, purpose))) => (peer, purpose),
            Ok(Some(_)) => {
                return self.lobby.refuse(now, guest.source, "it did not start with a greeting");
            }
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                return self.lobby.refuse(now, guest.source, &error.to_string());
            }
            // A check that the port is open, or a dialler that has lost patience.
            Err(_) => return,
        };
        let Guest { mut wire, source, .. } = guest;
        let checked = self.check(&wire, &peer, purpose);
        match &checked {
            Ok(()) => wire.say(&Message::Welcome(self.shared.own.clone())),
            Err(why) => {
                self.lobby.refuse(now, source, why);
                wire.say(&Message::Refused(why.clone()));
            }
        }
        if wire.flush().is_ok()
            && checked.is_ok()
            && let Some((host, shared)) = self.stir(peer.lid)
            && shared.assign(peer.lid, serial, &wire).is_ok()
        {
            host.receive_guest(now, fabric, (serial, wire), peer.incarnation, purpose);
        }
    }

    /// Whether a dialler is the member that it says it is, and if not, why.
    fn check(&self, wire: &Wire, peer: &Identity, purpose: Purpose) -> Result<(), String> {
        let Identity { name, lid, incarnation } = peer;
        let shown: String = name.escape_debug().take(80).collect();
        let own = &self.shared.own;
        let holder = self.hosts.get(lid);
        let owner = holder.map(|host| &host.entry.name).or((*lid == own.lid).then_some(&own.name));
        let host = match (holder, owner) {
            (Some(host), Some(owner)) if owner == name => host,
            (_, Some(owner)) => {
                return Err(format!(
                    "duplicate LID: host {shown} claims LID {lid}, which belongs to host {owner} at another address"
                ));
            }
            _ => {
                return Err(format!(
                    "host {shown} with LID {lid} is not a member, as host {} knows them",
                    own.name
                ));
            }
        };
        wire.check_identity(&host.entry)?;
        let source = wire.source().map(|address| address.ip());
        match (&host.session, purpose) {
            (Some(session), _) if !host.is_run(*incarnation) && session.source != source => {
                Err(format!(
                    "duplicate LID: host {shown} with LID {lid} is connected already, from another address"
                ))
            }
            (_, Purpose::Trunk { .. }) if *lid > own.lid => Err("the lower LID dials".into()),
            _ => Ok(()),
        }
    }
}

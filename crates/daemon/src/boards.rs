//! Each tenant's board of fault rules and captures.
//!
//! The daemon decides who gets a board, and never reads one. The tenant's own processes apply what it
//! says.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;

use cordage_link::board::{Answer, Board, Call};
use cordage_link::calls::Reply;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::SealFlags;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType};

use crate::connection::Caller;
use crate::fabric::{Fabric, Refusal};
use crate::member::{Member, sealed};
use crate::requests::Outcome;

/// The captures of one tenant at a time.
const MAX_CAPTURES: usize = 4;
/// Beyond this many boards, those of tenants that have no process are given up.
const MAX_BOARDS: usize = 256;

struct Kept {
    /// Who belonged to the tenant when it was made. Those who no longer do may still have it mapped.
    membership: String,
    file: OwnedFd,
    /// The sending end of each capture's socket.
    captures: Vec<(u64, OwnedFd)>,
}

#[derive(Default)]
pub(crate) struct Boards(HashMap<String, Kept>);

fn tenant_of<'a>(fabric: &'a Fabric, member: &Member) -> Option<&'a str> {
    fabric.governor.tenant_of(member.seat).ok().map(|(_, tenant)| &*tenant.name)
}

fn membership(fabric: &Fabric, name: &str) -> String {
    let tenant = fabric.governor.config().tenants.iter().find(|tenant| tenant.name == name);
    format!("{:?}", tenant.map(|tenant| (&tenant.users, &tenant.groups, &tenant.socket)))
}

fn is_heard(socket: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) == Ok(0)
}

fn answer(answer: Answer, fd: Option<OwnedFd>) -> Result<Outcome, Refusal> {
    Ok(Outcome::Answer((Reply::Board(answer), fd.into_iter().collect())))
}

impl Boards {
    /// `tenant` is the caller's own unless it is given. Only an operator may name another.
    pub(crate) fn serve(
        &mut self,
        fabric: &Fabric,
        (caller, is_operator): (&Caller, bool),
        tenant: Option<String>,
        call: Call,
    ) -> Result<Outcome, Refusal> {
        let own = match caller.endpoint.and_then(|id| fabric.members.get(&id)) {
            Some(member) => tenant_of(fabric, member).map(str::to_owned),
            None => fabric.governor.tenant_name(&caller.identity),
        };
        let mut allowed = BTreeSet::from_iter(own.clone());
        if is_operator && (tenant.is_some() || matches!(call, Call::Tenants)) {
            allowed.extend(fabric.governor.accounts().into_iter().map(|account| account.name));
            allowed.extend(self.0.keys().cloned());
        }
        let name = match (tenant.or(own), call) {
            (_, Call::Tenants) => return answer(Answer::Tenants(Vec::from_iter(allowed)), None),
            (Some(name), _) if allowed.contains(&name) => name,
            (Some(name), _) if is_operator => {
                let known = Vec::from_iter(allowed).join(", ");
                let why = format!("there is no tenant {name:?}; the tenants are {known}");
                return Err(Refusal(libc::ENOENT, why));
            }
            (Some(_), _) => {
                let why = "only root and the daemon's own user may name another tenant";
                return Err(Refusal(libc::EACCES, why.into()));
            }
            (None, _) => return Err(cordage_policy::Refusal::Stranger.into()),
        };
        let membership = membership(fabric, &name);
        if self.0.get(&name).is_some_and(|kept| kept.membership != membership) {
            self.0.remove(&name);
        }
        if matches!(call, Call::Open { create: true }) && !self.0.contains_key(&name) {
            self.make_room(fabric)?;
            let (_, file) = sealed::<Board>("cordage-board", SealFlags::empty())?;
            self.0.insert(name.clone(), Kept { membership, file, captures: Vec::new() });
        }
        match (call, self.0.get_mut(&name)) {
            (Call::Open { .. }, kept) => {
                let file = kept.map(|kept| kept.file.try_clone()).transpose()?;
                answer(Answer::Board(caller.pid), file)
            }
            (Call::Rouse(generation), _) => {
                let behind = fabric.members.values().filter(|member| {
                    member.leaving.is_none()
                        && tenant_of(fabric, member) == Some(&name)
                        && member.door.rouse(generation)
                });
                answer(Answer::Behind(behind.map(|member| member.pid).collect()), None)
            }
            (Call::Listen(id), Some(kept)) => answer(Answer::Socket, Some(kept.listen(id)?)),
            (Call::Tap(id), Some(kept)) => {
                let found = kept.captures.iter().find(|(other, _)| *other == id);
                answer(Answer::Socket, found.map(|(_, fd)| fd.try_clone()).transpose()?)
            }
            _ => Err(Refusal(libc::ENOENT, "the tenant has no board".into())),
        }
    }

    fn make_room(&mut self, fabric: &Fabric) -> Result<(), Refusal> {
        if self.0.len() >= MAX_BOARDS {
            let present = fabric.members.values().filter_map(|member| tenant_of(fabric, member));
            let present = BTreeSet::from_iter(present);
            self.0.retain(|name, _| present.contains(&**name));
        }
        let why = || Refusal(libc::ENOMEM, format!("{MAX_BOARDS} tenants have rules already"));
        (self.0.len() < MAX_BOARDS).then_some(()).ok_or_else(why)
    }
}

impl Kept {
    fn listen(&mut self, id: u64) -> Result<OwnedFd, Refusal> {
        self.captures.retain(|(_, socket)| is_heard(socket));
        if self.captures.len() >= MAX_CAPTURES {
            let why = format!("a tenant may have {MAX_CAPTURES} captures at a time");
            return Err(Refusal(libc::EBUSY, why));
        }
        let pair = || {
            let (heard, fed) = net::socketpair(
                AddressFamily::UNIX,
                SocketType::SEQPACKET,
                SocketFlags::CLOEXEC,
                None,
            )?;
            // Nothing can be left queued on the end that the daemon keeps.
            net::shutdown(&fed, Shutdown::Read)?;
            std::io::Result::Ok((heard, fed))
        };
        let (heard, fed) = pair()?;
        self.captures.push((id, fed));
        Ok(heard)
    }
}

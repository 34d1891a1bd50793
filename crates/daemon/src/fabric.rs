//! The managed fabric's state: who is on it, and under which policy.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;

use anyhow::{Result, anyhow};
use cordage_link::calls::{Mode, Reply, Wish};
use cordage_link::directory::Directory;
use cordage_link::ethernet::{self, Ethernet};
use cordage_link::status::Traffic;
use cordage_link::{EndpointId, MAGIC};
use cordage_policy::{self as policy, Config, Governor, Priority, Seat, State};
use cordage_ring::Segment;
use cordage_transport::frame::{self, Header, Op};
use cordage_transport::{Counter, Service};
use rustix::fs::SealFlags;

use crate::authority::Authority;
use crate::connection::Caller;
use crate::gateway::Gateways;
use crate::ledger::Ledger;
use crate::member::{Member, sealed};
use crate::{MILLISECOND, config, status};

/// How long the frames that an ended endpoint left in its outbox are still delivered.
const LEAVING: u64 = 1000 * MILLISECOND;

/// The virtual hosts that one user may name, so that nobody can use them all up.
const MAX_USER_HOSTS: usize = 256;

/// An error number, and a sentence for the client.
pub(crate) struct Refusal(pub(crate) i32, pub(crate) String);

impl From<policy::Refusal> for Refusal {
    fn from(refusal: policy::Refusal) -> Self {
        let errno = match refusal {
            policy::Refusal::Full { .. } | policy::Refusal::Quota { .. } => libc::ENOMEM,
            _ => libc::EACCES,
        };
        Self(errno, refusal.to_string())
    }
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        Self(libc::ENOMEM, format!("the daemon is short of resources: {error}"))
    }
}

pub(crate) struct Fabric {
    pub(crate) authority: Authority,
    pub(crate) governor: Governor<Authority>,
    pub(crate) directory: Segment<Directory>,
    /// Clients can map it only for reading.
    pub(crate) directory_file: OwnedFd,
    pub(crate) members: HashMap<EndpointId, Member>,
    pub(crate) gateways: Gateways,
    /// The RoCEv2 device, if the config has one.
    pub(crate) ethernet: Option<Ethernet>,
    /// A proxy has been given a seat, so the device is to be divided anew.
    pub(crate) has_newcomer: bool,
    /// The members whose outboxes the relay is watching, the latency class first.
    pub(crate) warm: Vec<EndpointId>,
    /// The member to which something was last forwarded.
    pub(crate) last_recipient: Option<EndpointId>,
    /// One of them has had its turn at a rate, and is to go to the back.
    pub(crate) reorder: bool,
    /// By tenant, what its ended endpoints had reported, and the bytes relayed for them.
    pub(crate) retired: HashMap<String, (Traffic, u64)>,
    pub(crate) ledger: Ledger,
    /// By user, how many virtual hosts it has been the first to name.
    hosts_named: HashMap<u32, usize>,
    /// The operator's BPF object that is in force.
    function: Option<Vec<u8>>,
}

impl Fabric {
    pub(crate) fn new() -> Result<Self> {
        let (directory, directory_file) =
            sealed::<Directory>("cordage-directory", SealFlags::FUTURE_WRITE)?;
        directory.magic.store(MAGIC, Ordering::Release);
        let authority = Authority::new();
        let governor = Governor::new(authority.clone());
        let (members, warm, retired) = Default::default();
        Ok(Self {
            authority,
            governor,
            directory,
            directory_file,
            members,
            gateways: Gateways::default(),
            ethernet: None,
            has_newcomer: false,
            warm,
            last_recipient: None,
            reorder: false,
            retired,
            ledger: Ledger::default(),
            hosts_named: HashMap::new(),
            function: None,
        })
    }

    /// The index of a member's tenant.
    pub(crate) fn tenant(&self, member: &Member) -> Option<u8> {
        self.governor.tenant_of(member.seat).ok().map(|(index, _)| index)
    }

    pub(crate) fn is_urgent(&self, member: &Member) -> bool {
        self.governor
            .tenant_of(member.seat)
            .is_ok_and(|(_, tenant)| tenant.priority == Priority::Latency)
    }

    /// Whether a seat may use a mode now, and if not, why.
    pub(crate) fn allows(
        &self,
        seat: Seat,
        mode: Mode,
        no_gate: Option<&str>,
    ) -> Result<(), Refusal> {
        let impossible =
            |why: &str| Refusal(libc::EOPNOTSUPP, format!("mode gate is not possible: {why}"));
        self.governor.permits(seat, mode)?;
        if mode != Mode::Gate {
            return Ok(());
        }
        self.authority.loader().map_err(impossible)?;
        no_gate.map_or(Ok(()), |why| Err(impossible(why)))
    }

    /// The mode asked for, or else the fastest that is allowed and possible.
    fn choose(&self, seat: Seat, wish: &Wish) -> Result<Mode, Refusal> {
        let allows = |mode| self.allows(seat, mode, wish.no_gate.as_deref()).map(|()| mode);
        match wish.mode {
            Some(mode) => allows(mode),
            // If none is, the gate's obstacle is the one worth telling.
            None => allows(Mode::Direct).or_else(|_| {
                allows(Mode::Gate).or_else(|why| allows(Mode::Relay).map_err(|_| why))
            }),
        }
    }

    /// The LID of the port that a caller asks for.
    fn port(&mut self, caller: &Caller, wish: &Wish) -> Result<u16, Refusal> {
        if wish.device == ethernet::DEVICE && self.ethernet_for_caller(caller).is_some() {
            return Ok(ethernet::LID);
        }
        let hosts = &self.directory.virtual_hosts;
        if let Some(name) = wish.host.as_ref().filter(|name| hosts.find(name).is_none()) {
            let named = self.hosts_named.entry(caller.uid).or_default();
            if *named == MAX_USER_HOSTS || hosts.claim(name).is_none() {
                let why = "this user has named as many virtual hosts as it may; reuse a name";
                return Err(Refusal(libc::ENOMEM, why.into()));
            }
            *named += 1;
        }
        let lid = self.directory.lid_of(wish.host.as_ref(), wish.device);
        lid.ok_or_else(|| Refusal(libc::ENODEV, format!("there is no device {}", wish.device)))
    }

    /// Admits a caller and returns its id, its [`Reply::Joined`] and its descriptors. A trial leaves no
    /// trace but its virtual host's name.
    pub(crate) fn join(
        &mut self,
        now: u64,
        caller: &Caller,
        wish: &Wish,
        trial: bool,
    ) -> Result<(EndpointId, Reply, Vec<OwnedFd>), Refusal> {
        let (id, lid) = (self.directory.next_endpoint(), self.port(caller, wish)?);
        let seat = self.governor.admit(now, &caller.identity, id.get(), lid)?;
        let joined = self.choose(seat, wish).and_then(|mode| {
            let reply = Reply::Joined { id, mode, lid };
            if trial {
                return Ok((id, reply, Vec::new()));
            }
            let takes_gates = mode != Mode::Relay && wish.no_gate.is_none();
            let (member, fds) = Member::new((id, seat, lid), caller, mode, takes_gates)?;
            self.meter(&member);
            self.members.insert(id, member);
            status::find_cgroup(self, now, id);
            self.equip(id);
            Ok((id, reply, fds))
        });
        if trial || joined.is_err() {
            self.governor.release(now, seat);
        }
        joined
    }

    fn meter(&self, member: &Member) {
        let tenant = self.governor.tenant_of(member.seat);
        let metered =
            tenant.is_ok_and(|(_, tenant)| tenant.max_queue_pairs.or(tenant.max_memory).is_some());
        member.door.inbox.head.metered.store(metered.into(), Ordering::SeqCst);
    }

    /// Notes that an endpoint's connection has ended. It is removed once its outbox is empty.
    pub(crate) fn leave(&mut self, now: u64, id: EndpointId) {
        if let Some(member) = self.members.get_mut(&id) {
            member.leaving = Some(now + LEAVING);
            self.flush_exits(id);
            self.wake(now, id);
        }
    }

    pub(crate) fn remove(&mut self, now: u64, id: EndpointId) {
        let Some(mut member) = self.members.remove(&id) else { return };
        member.routes.values_mut().for_each(|route| route.close_gate());
        for header in last_words(&member) {
            if !self.directory.is_local(header.lid) {
                self.send_abroad_for(now, id, &header);
            } else if let Some(route) =
                self.directory.owner(header.qp).and_then(|to| member.routes.get_mut(&to))
            {
                route.send_for(&self.authority, now, &header);
            }
        }
        if let Ok((_, tenant)) = self.governor.tenant_of(member.seat)
            && member.door.inbox.head.card.get().is_none()
        {
            let ended = status::describe(self, &member, member.records());
            self.ledger.retire(now, &tenant.name, &ended);
            let (reported, relayed) = self.retired.entry(tenant.name.clone()).or_default();
            *reported += ended.traffic;
            *relayed += member.relayed_bytes;
        }
        self.governor.release(now, member.seat);
        self.directory.release_blocks(id);
        member.names.keys().for_each(|ticket| self.directory.names.withdraw(*ticket));
        member.names.values().for_each(|name| self.announce_name(name));
        self.announce_end(now, id);
        // Nobody is told while the daemon could still write to a lane that they would then free.
        drop(member);
        self.members.values_mut().for_each(|other| other.forget(id));
    }

    /// Puts a config in force, or changes nothing.
    pub(crate) fn apply(&mut self, now: u64, config: Config) -> Result<()> {
        let read = |path: &std::path::PathBuf| config::read(path, cordage_gate::MAX_OBJECT_BYTES);
        let function = config.daemon.bpf_policy.as_ref().map(read).transpose()?;
        let changed = function != self.function;
        if changed {
            self.set_function(function.as_deref())?;
        }
        let applied = self.governor.apply(now, config).inspect_err(|_| {
            if changed {
                // It has been loaded before.
                let _ = self.set_function(self.function.clone().as_deref());
            }
        });
        let moved = applied.map_err(|refusal| anyhow!("{refusal}"))?.moved;
        self.function = function;
        self.review(&moved);
        self.review_gateways(now, &moved);
        Ok(())
    }

    fn set_function(&mut self, object: Option<&[u8]>) -> Result<()> {
        let loader =
            self.authority.loader().map_err(|why| anyhow!("bpf_policy needs the gate: {why}"))?;
        loader.set_function(object)?;
        self.members
            .values_mut()
            .flat_map(|member| member.routes.values_mut())
            .for_each(|route| route.close_gate());
        Ok(())
    }

    /// Brings every member into line after a change of policy, by which those in `moved` have another
    /// tenant. One that loses `direct` does not get it back.
    pub(crate) fn review(&mut self, moved: &[Seat]) {
        let has_moved = |id: &EndpointId| moved.iter().any(|seat| seat.id == id.get());
        let ids: Vec<_> = self.members.keys().copied().collect();
        for id in ids {
            let member = &self.members[&id];
            self.meter(member);
            let gate = member.takes_gates && self.allows(member.seat, Mode::Gate, None).is_ok();
            let direct = member.mode == Mode::Direct
                && self.allows(member.seat, Mode::Direct, None).is_ok()
                && !(has_moved(&id) || member.met.iter().any(has_moved));
            let Some(member) = self.members.get_mut(&id) else { continue };
            if !gate {
                member.routes.values_mut().for_each(|route| route.close_gate());
            }
            if !direct {
                member.mode = if gate { Mode::Gate } else { Mode::Relay };
                member.alert();
            }
        }
    }

    pub(crate) fn is_cut_off(&self, id: EndpointId) -> bool {
        self.members.get(&id).is_some_and(|member| {
            !matches!(self.governor.state(member.seat), Ok(State::Running | State::Suspended))
        })
    }
}

/// The acknowledgements that an endpoint may have owed when it ended.
fn last_words(member: &Member) -> Vec<Header> {
    let owed = member.records().iter().filter_map(|record| {
        let connection =
            record.connection().filter(|connection| connection.service == Service::Rc)?;
        Some(Header {
            version: frame::VERSION,
            kind: (Service::Rc as u8) << 4 | Op::Ack as u8,
            source_lid: member.lid,
            lid: record.peer_lid.load(Ordering::Relaxed) as u16,
            source_qp: Some(record.number.load(Ordering::Acquire)).filter(|number| *number != 0)?,
            qp: connection.peer_qp,
            ack: record.standing_ack()?,
            total: record.counts.0[Counter::Served as usize].load(Ordering::Relaxed) as u32,
            ..Header::default()
        })
    });
    owed.collect()
}

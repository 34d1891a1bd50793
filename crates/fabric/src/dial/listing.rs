//! Ports and published regions in the fabric's table of names.
//!
//! A listing is one name, or for a region several, which share their space and number and so lie
//! together. The first says which queue pair number to call. The others hold a region's length and
//! rights, and then its name in full.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use cordage_link::EndpointId;
use cordage_link::names::{Name, Space, Ticket, Unclaimed};
use cordage_link::ports::place_of;
use cordage_transport::{Access, Config};

use crate::api::Device;
use crate::endpoint::Endpoint;
use crate::engine::completions::Completions;
use crate::engine::dial::{Callee, Listener, Stamp};
use crate::engine::shared_receives::SharedReceives;
use crate::error::{Error, Result};

/// The longest name of a published region, in bytes.
pub const MAX_NAME: usize = 64;
/// The ports that are given to those who ask for any.
const EPHEMERAL: RangeInclusive<u16> = 49152..=65535;
/// A name's flags are its place in its listing, and above that a serial number of the listing's.
const PART: u16 = 0xf;

/// A published region, as a listing describes it.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub(super) key: u32,
    pub(super) len: u64,
    pub(super) access: Access,
}

fn pack(long: u64, first: u32, second: u32) -> [u8; 16] {
    (u128::from(long) | u128::from(first) << 64 | u128::from(second) << 96).to_le_bytes()
}

fn unpack(name: &Name) -> (u64, u32, u32) {
    let all = u128::from_le_bytes(name.address);
    (all as u64, (all >> 64) as u32, (all >> 96) as u32)
}

fn port_number(lid: u16, port: u16) -> u32 {
    u32::from(lid) << 16 | u32::from(port)
}

/// FNV-1a, which every build computes alike.
fn name_number(lid: u16, name: &str) -> Result<u32> {
    if !(1..=MAX_NAME).contains(&name.len()) {
        return Err(Error::invalid("a region's name has from 1 to 64 bytes"));
    }
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x100_0193);
    Ok(name.bytes().fold(0x811c_9dc5, step) ^ u32::from(lid))
}

fn pieces(name: &str) -> impl Iterator<Item = [u8; 16]> {
    name.as_bytes().chunks(16).map(|chunk| {
        let mut piece = [0; 16];
        piece[..chunk.len()].copy_from_slice(chunk);
        piece
    })
}

/// A port that is open and listed. Dropping it withdraws the names, and then hangs up on every caller.
pub(super) struct Listed {
    pub(super) device: Device,
    listener: Arc<Listener>,
    index: usize,
    tickets: Vec<Ticket>,
}

impl Listed {
    pub(super) fn open(
        device: &Device,
        config: Config,
        queues: Option<(Arc<SharedReceives>, Arc<Completions>)>,
    ) -> Result<Self> {
        let (listener, index) = Listener::open(&device.endpoint, config, queues)?;
        Ok(Self { device: device.clone(), listener, index, tickets: Vec::new() })
    }

    pub(super) fn listener(&self) -> &Listener {
        &self.listener
    }

    /// False if somebody else has it.
    fn add(&mut self, name: &Name) -> Result<bool> {
        let first = |name: &Name| name.flags & PART == 0;
        match self.device.endpoint.publish(name, |other| first(name) && first(&other.name)) {
            Ok(ticket) => self.tickets.push(ticket),
            Err(Unclaimed::Taken) => return Ok(false),
            Err(Unclaimed::Full) => return Err(Error::full("the fabric's table of names")),
        }
        Ok(true)
    }

    /// Lists it under a port, or for zero under any that is free, and returns which.
    pub(super) fn list_port(&mut self, port: u16, receive_size: u32) -> Result<u16> {
        let Listener { number, stamp, .. } = *self.listener;
        let (lid, address) = (self.device.port().lid, pack(stamp.0, number, receive_size));
        let (start, count) = (stamp.0 as usize % EPHEMERAL.len(), EPHEMERAL.len());
        let any = EPHEMERAL.cycle().skip(start).take(if port == 0 { count } else { 0 });
        for port in any.chain((port != 0).then_some(port)) {
            let number = port_number(lid, port);
            if self.add(&Name { space: Space::Dial, number, flags: 0, address })? {
                return Ok(port);
            }
        }
        let why = match port {
            0 => "every port that is handed out is in use".into(),
            _ => format!("port {port} is in use"),
        };
        Err(Error::Address(libc::EADDRINUSE, why))
    }

    pub(super) fn list_region(&mut self, name: &str, extent: &Extent) -> Result<()> {
        let number = name_number(self.device.port().lid, name)?;
        let serial = self.device.endpoint.dials.next_serial() as u16;
        let front = [
            pack(self.listener.stamp.0, self.listener.number, extent.key),
            pack(extent.len, extent.access.bits(), name.len() as u32),
        ];
        for (part, address) in (0..).zip(front.into_iter().chain(pieces(name))) {
            let flags = serial << PART.count_ones() | part;
            if !self.add(&Name { space: Space::Region, number, flags, address })? {
                let why = format!("the name {name:?} is in use");
                return Err(Error::Address(libc::EADDRINUSE, why));
            }
        }
        Ok(())
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let endpoint = &self.device.endpoint;
        if endpoint.check().is_ok() {
            self.tickets.drain(..).for_each(|ticket| endpoint.fabric.withdraw_name(ticket));
            self.listener.close(endpoint, self.index);
        }
    }
}

impl Endpoint {
    /// The LID of a host that is given by name, IP address or LID. An empty name is this one's.
    #[inline]
    fn host(&self, name: &str) -> Result<u16> {
        if name.is_empty() { Ok(self.port.lid) } else { self.named_host(name.trim()) }
    }

    fn named_host(&self, name: &str) -> Result<u16> {
        let device = place_of(self.port.lid).1;
        let virtual_host = || self.fabric.directory.lid_of(Some(&name.parse().ok()?), device);
        if name.is_empty() || name.eq_ignore_ascii_case("localhost") {
            Ok(self.port.lid)
        } else if let Some(lid) = virtual_host().or_else(|| name.parse().ok()) {
            Ok(lid)
        } else if let Ok(ip) = name.parse() {
            // An address that is known to be another host's needs no system call to show that it is not ours.
            let own =
                || crate::connection::is_local(SocketAddr::new(ip, 0)).then_some(self.port.lid);
            let lid = self.known_host_at(ip).or_else(own).or_else(|| self.host_at(ip));
            lid.ok_or_else(|| unreachable(name))
        } else {
            self.host_named(name).ok_or_else(|| unreachable(name))
        }
    }

    /// Checks a listing's holder: `None` if it has ended, and otherwise whether it may READ from here.
    fn approach(&self, holder: EndpointId) -> Result<Option<bool>> {
        if self.fabric.directory.mailroom.is_running(holder) {
            return Ok(Some(true));
        }
        let Some(peer) = self.glimpse(holder)?.filter(|peer| !peer.has_stopped()) else {
            return Ok(None);
        };
        if !self.fabric.is_managed() {
            return Ok(Some(true));
        }
        match self.acquaintance(&peer, |known| known.is_reachable) {
            Some(known) if known.is_reachable => Ok(Some(known.may_read)),
            _ if !self.fabric.is_alive(holder) => Ok(None),
            _ => Err(Error::Address(
                libc::EACCES,
                "it belongs to a tenant that policy does not let this one reach".into(),
            )),
        }
    }

    #[inline]
    pub(super) fn find_port(&self, host: &str, port: u16) -> Result<Callee> {
        let lid = self.host(host)?;
        let (directory, number) = (&self.fabric.directory, port_number(lid, port));
        let callee = |name: &Name, may_read| {
            let (stamp, qp, size) = unpack(name);
            let largest_send = Some(if may_read { size } else { u32::MAX });
            Callee { lid, qp, stamp: Stamp(stamp), largest_send }
        };
        if directory.is_local(lid) {
            for held in directory.names.find(Space::Dial, number) {
                if let Some(may_read) = self.approach(held.holder)? {
                    return Ok(callee(&held.name, may_read));
                }
            }
        } else if let Some((holder, name)) =
            (self.find_at(lid, (Space::Dial, number), |_| true)).map_err(|_| unreachable(host))?
            && let Some(may_read) = self.approach(holder)?
        {
            return Ok(callee(&name, may_read));
        }
        let why = format!("nobody has bound port {port} on {}", describe(host));
        Err(Error::Address(libc::ECONNREFUSED, why))
    }

    pub(super) fn find_region(&self, host: &str, name: &str) -> Result<(Callee, Extent)> {
        let lid = self.host(host)?;
        let (directory, number) = (&self.fabric.directory, name_number(lid, name)?);
        let choose = |all: &[Part]| {
            let firsts = all.iter().filter(|(_, first)| first.flags & PART == 0);
            let mut whole = firsts.filter_map(|first| Some((first, extent(all, first, name)?)));
            whole.find_map(|((holder, first), extent)| {
                let (stamp, qp, _) = unpack(first);
                let callee = Callee { lid, qp, stamp: Stamp(stamp), largest_send: None };
                Some(self.approach(*holder).transpose()?.map(|_| (callee, extent)))
            })
        };
        let chosen = if directory.is_local(lid) {
            let held = directory.names.find(Space::Region, number);
            choose(&held.map(|held| (held.holder, held.name)).collect::<Vec<_>>())
        } else {
            self.choose_at(lid, (Space::Region, number), choose).map_err(|_| unreachable(host))?
        };
        chosen.unwrap_or_else(|| {
            let why = format!("nobody has published {name:?} on {}", describe(host));
            Err(Error::Address(libc::ENOENT, why))
        })
    }
}

/// One of the names of a listing, and its holder.
type Part = (EndpointId, Name);

fn unreachable(host: &str) -> Error {
    let why = format!("the fabric has no host {host:?}, or its trunk is down");
    Error::Address(libc::EHOSTUNREACH, why)
}

/// The region whose listing starts with `first`, if that is complete and has this name.
fn extent(all: &[Part], (holder, first): &Part, name: &str) -> Option<Extent> {
    let part = |place: u16| {
        let wanted = (*holder, first.flags | place);
        all.iter().find(|(holder, part)| (*holder, part.flags) == wanted).map(|(_, part)| part)
    };
    let (len, access, name_len) = unpack(part(1)?);
    let spelt = |(place, piece)| part(place).is_some_and(|held| held.address == piece);
    let (key, access) = (unpack(first).2, Access::from_bits_truncate(access));
    (name_len as usize == name.len() && (2..).zip(pieces(name)).all(spelt)).then_some(Extent {
        key,
        len,
        access,
    })
}

fn describe(host: &str) -> String {
    if host.is_empty() { "this host".into() } else { format!("the host {host:?}") }
}

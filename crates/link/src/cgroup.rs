//! Accounting by control group, for a bounded number of them.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::inbox::{Counts, Inbox};
use crate::latency::{Lasting, Latency};
use crate::status::{EndpointStatus, Traffic};

/// The control groups that are told apart, in one tenant or on a fabric without a daemon.
pub const MAX_CGROUPS: usize = 32;
/// What further ones are counted as, with those that cannot be found out. Real names start with `/`.
pub const OTHER: &str = "other";
const MAX_NAME: usize = 240;

/// The control group of the process whose directory in `/proc` is named `process`.
pub fn of(process: &str) -> Option<String> {
    parse(&String::from_utf8_lossy(&std::fs::read(format!("/proc/{process}/cgroup")).ok()?))
}

/// Where version 1 is in use too, the unified hierarchy may have every process in its root.
fn parse(text: &str) -> Option<String> {
    let entries = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, path) =
        entries.filter(|(_, path)| path.starts_with('/')).min_by_key(|&(controllers, path)| {
            (path == "/", !controllers.is_empty(), controllers != "name=systemd")
        })?;
    if path.len() <= MAX_NAME {
        return Some(path.to_owned());
    }
    // The end is what tells one container from the next.
    let tail = (path.len() - MAX_NAME + 4..).find_map(|start| path.get(start..))?;
    Some(format!("/...{tail}"))
}

/// What the processes of one tenant in one control group have and have done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CgroupStatus {
    /// Under a daemon, the tenant.
    pub tenant: Option<String>,
    /// The group's path, or `other`.
    pub name: String,
    /// Its endpoints now.
    pub endpoints: u64,
    /// Their queue pairs.
    pub queue_pairs: u64,
    /// Their registered bytes.
    pub registered_bytes: u64,
    /// Its traffic, that of ended processes included.
    pub traffic: Traffic,
    /// Its requests' latency, likewise.
    pub latency: Latency,
}

impl CgroupStatus {
    /// Adds what an endpoint has done, and if it is `present` what it has.
    #[doc(hidden)]
    pub fn add(&mut self, endpoint: &EndpointStatus, present: bool) {
        self.traffic += endpoint.traffic;
        self.latency += &endpoint.latency;
        if present {
            self.endpoints += 1;
            self.queue_pairs += endpoint.queue_pairs.len() as u64;
            self.registered_bytes = self.registered_bytes.saturating_add(endpoint.registered_bytes);
        }
    }
}

#[repr(C)]
struct Place {
    /// The name's hash, or zero if the place is free.
    claim: AtomicU64,
    /// Set once the name is complete.
    len: AtomicU32,
    name: [AtomicU8; MAX_NAME],
    counts: Counts,
    latency: Lasting,
}

/// Without a daemon: the counts of the endpoints that have ended. The first place is [`OTHER`]'s.
#[repr(C)]
pub struct Cgroups([Place; 1 + MAX_CGROUPS]);

impl Cgroups {
    /// Gives a new endpoint its control group's place.
    pub fn enrol(&self, inbox: &Inbox, name: &str) {
        let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = name.bytes().fold(0xcbf2_9ce4_8422_2325, fnv) | 1;
        let takes = |(_, place): &(usize, &Place)| {
            let claim = place.claim.compare_exchange(0, hash, Ordering::AcqRel, Ordering::Acquire);
            claim.is_ok() || claim == Err(hash)
        };
        let Some((index, place)) = self.0.iter().enumerate().skip(1).find(takes) else { return };
        // Every member writes the same name, so the first may die half-way.
        place
            .name
            .iter()
            .zip(name.bytes())
            .for_each(|(to, byte)| to.store(byte, Ordering::Relaxed));
        place.len.store(name.len() as u32, Ordering::Release);
        inbox.head.cgroup.store(index as u32, Ordering::Release);
    }

    fn index(inbox: &Inbox) -> usize {
        Some(inbox.head.cgroup.load(Ordering::Acquire) as usize)
            .filter(|index| *index <= MAX_CGROUPS)
            .unwrap_or(0)
    }

    /// Takes over the counts of an endpoint that has ended.
    pub fn retire(&self, inbox: &Inbox) {
        if inbox.head.card.get().is_some() {
            return;
        }
        let place = &self.0[Self::index(inbox)];
        inbox.records().iter().for_each(|record| place.counts.absorb(&record.counts));
        place.counts.absorb(&inbox.head.retired);
        place.latency.absorb(&inbox.head.latency);
    }

    /// The control group that an endpoint is counted in.
    pub fn name_of(&self, inbox: &Inbox) -> String {
        self.0[Self::index(inbox)].name()
    }

    /// It changes whenever counts are taken over.
    pub fn retired(&self) -> Traffic {
        let mut sum = Traffic::default();
        self.0.iter().for_each(|place| sum += Traffic::of(&place.counts));
        sum
    }

    /// The groups that have been used, with the `present` endpoints added to those that have ended.
    pub fn read(&self, present: &[EndpointStatus]) -> Vec<CgroupStatus> {
        let named = self.0[1..].iter().filter(|place| place.len.load(Ordering::Acquire) != 0);
        let groups = named.chain(&self.0[..1]).map(|place| {
            let (traffic, latency) = (Traffic::of(&place.counts), place.latency.read());
            let mut group =
                CgroupStatus { name: place.name(), traffic, latency, ..Default::default() };
            for endpoint in present {
                if endpoint.cgroup == group.name && endpoint.card.is_none() {
                    group.add(endpoint, true);
                }
            }
            group
        });
        let used =
            |group: &CgroupStatus| group.endpoints > 0 || group.traffic != Traffic::default();
        groups.filter(|group| group.name != OTHER || used(group)).collect()
    }
}

impl Place {
    fn name(&self) -> String {
        let bytes = self.name.iter().take(self.len.load(Ordering::Acquire) as usize);
        let bytes: Vec<_> = bytes.map(|byte| byte.load(Ordering::Relaxed)).collect();
        if bytes.is_empty() { OTHER.into() } else { String::from_utf8_lossy(&bytes).into_owned() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_telling_hierarchy_is_chosen() {
        for (text, name) in [
            ("0::/system.slice/a:b.service\n", Some("/system.slice/a:b.service")),
            ("4:memory:/m\n1:name=systemd:/s\n0::/u\n", Some("/u")),
            ("4:memory:/m\n1:name=systemd:/s\n0::/\n", Some("/s")),
            ("4:memory:/m\n1:name=systemd:/\n0::/\n", Some("/m")),
            ("0::/\n", Some("/")),
            ("", None),
        ] {
            assert_eq!(parse(text).as_deref(), name, "{text}");
        }
    }

    #[test]
    fn a_long_name_keeps_its_end() {
        let name = parse(&format!("0::/{}/end", "é".repeat(500))).unwrap();
        assert!(name.len() <= MAX_NAME && name.starts_with("/...é") && name.ends_with("/end"));
    }
}

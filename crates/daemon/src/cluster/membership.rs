//! Which hosts there are: those of the config file, and those that etcd lists.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use cordage_policy::config::cluster::{Cluster, Host as Entry};
use cordage_trunk::etcd::Registration;
use rustix::event::{EventfdFlags, eventfd};

use super::Trunks;
use super::host::Host;
use crate::fabric::Fabric;
use crate::log;

pub(super) struct Membership {
    /// This host, with its LID.
    pub(super) own: Entry,
    registration: Option<Registration>,
    /// What etcd last listed. Its thread sends each new list, and writes the eventfd.
    listed: Vec<Entry>,
    lists: Option<mpsc::Receiver<Vec<Entry>>>,
    signal: OwnedFd,
    /// The entries that have been refused, so that each is told once.
    refused: Vec<Entry>,
}

/// Refuses the changes that a running daemon cannot follow.
pub(crate) fn check_reload(old: Option<&Cluster>, new: Option<&Cluster>) -> Result<()> {
    let fixed = |it: &Cluster| {
        (it.own().clone(), it.listen, it.tls.is_some(), it.rdma.clone(), it.etcd.clone())
    };
    ensure!(
        old.map(fixed) == new.map(fixed),
        "this host's own entry, and its listen, security, rdma and etcd, cannot change without a restart"
    );
    Ok(())
}

impl Membership {
    pub(super) fn join(cluster: &Cluster) -> Result<Self> {
        let join = |etcd| Registration::join(cluster, etcd, |line| log!("{line}"));
        let registration = cluster.etcd.as_ref().map(join).transpose()?;
        let lid = registration.as_ref().map(Registration::lid).or(cluster.own().lid);
        Ok(Self {
            own: Entry { lid, ..cluster.own().clone() },
            registration,
            listed: Vec::new(),
            lists: None,
            signal: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            refused: Vec::new(),
        })
    }

    pub(super) fn lid(&self) -> u16 {
        self.own.lid.expect("a host without etcd has a LID in its config")
    }

    /// Starts the thread that talks to etcd, so that the daemon's own never waits for it.
    pub(super) fn follow(&mut self) -> Result<()> {
        let Some(registration) = self.registration.clone() else { return Ok(()) };
        let ((sender, lists), signal) = (mpsc::channel(), self.signal.try_clone()?);
        self.lists = Some(lists);
        let report = move |hosts| {
            let _ = sender.send(hosts);
            let _ = rustix::io::write(&signal, &1u64.to_ne_bytes());
        };
        let thread = std::thread::Builder::new().name("etcd".into());
        thread.spawn(move || registration.follow(report)).map(drop).context("cannot start a thread")
    }

    /// The other hosts. Of two that claim the same, the config's stands, and then the one known first.
    fn others(&mut self, configured: &[Entry], is_known: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        if let Some(newest) = self.lists.as_ref().and_then(|lists| lists.try_iter().last()) {
            self.listed = newest;
        }
        let mut hosts = vec![self.own.clone()];
        let configured = configured.iter().filter(|entry| entry.name != self.own.name);
        let (known, new): (Vec<_>, Vec<_>) = self.listed.iter().partition(|entry| is_known(entry));
        let mut refused = Vec::new();
        for entry in configured.chain(known).chain(new) {
            match hosts.iter().find_map(|other| Some((entry.clash(other)?, other))) {
                None => hosts.push(entry.clone()),
                Some((_, other)) if other == entry => {}
                Some((what, other)) => {
                    if !self.refused.contains(entry) {
                        log!("refused host {}: {what} belongs to host {}", entry.name, other.name);
                    }
                    refused.push(entry.clone());
                }
            }
        }
        self.refused = refused;
        hosts.split_off(1)
    }
}

impl AsFd for Membership {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.registration.iter().for_each(Registration::leave);
    }
}

impl Trunks {
    /// Brings the hosts into line with the config and with etcd.
    pub(super) fn update_hosts(&mut self, now: u64, fabric: &mut Fabric) {
        let configured = fabric.governor.config().cluster.as_ref().map_or(&[][..], |it| &it.hosts);
        let is_known = |entry: &Entry| {
            entry.lid.and_then(|lid| self.hosts.get(&lid)).is_some_and(|host| host.entry == *entry)
        };
        let wanted = self.membership.others(configured, is_known);
        for host in self.hosts.values_mut() {
            let same = |entry: &&Entry| {
                (entry.lid, &entry.name, entry.address)
                    == (host.entry.lid, &host.entry.name, host.entry.address)
            };
            let entry = wanted.iter().find(same);
            // A lease can run out because etcd was away, so only a host that is gone too is dropped for it.
            let is_displaced = || wanted.iter().any(|entry| entry.clash(&host.entry).is_some());
            host.is_lapsed = entry.is_none();
            host.is_unwanted = entry.is_none() && (host.is_configured || is_displaced());
            host.entry = entry.unwrap_or(&host.entry).clone();
            host.is_configured = configured.contains(&host.entry);
        }
        let fresh = wanted
            .into_iter()
            .filter_map(|entry| Some((entry.lid?, configured.contains(&entry), entry)));
        let fresh: Vec<_> = fresh.collect();
        self.drop_departed(now, fabric);
        for (lid, is_configured, entry) in fresh {
            self.hosts.entry(lid).or_insert_with(|| Host::new(lid, entry, is_configured));
        }
        fabric.directory.abroad.forget_host(0);
        self.due = now;
    }

    pub(super) fn drop_departed(&mut self, now: u64, fabric: &mut Fabric) {
        for (_, mut host) in self.hosts.extract_if(.., |_, host| host.has_departed()) {
            host.dismiss(now, fabric);
            fabric.directory.abroad.forget_host(0);
            log!("host {} has left the cluster", host.entry.name);
        }
    }
}

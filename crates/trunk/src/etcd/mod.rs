//! Membership in etcd.
//!
//! `PREFIX/lids/LID` holds the name of that LID's host for good, so a host that returns has its LID again.
//! `PREFIX/hosts/NAME` holds a running host's entry, under a lease that its daemon renews. Every daemon
//! watches the latter.

mod gateway;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cordage_policy::config::cluster::{Cluster, Etcd, Host, MAX_HOSTS, MAX_LID};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::gateway::{Gateway, PATIENCE, decode, encode};

/// The version of a host's entry.
const VERSION: u32 = 1;
/// A host whose daemon has said nothing for this many seconds leaves the list.
const LEASE_SECONDS: u32 = 15;
const RETRY: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
struct Entry {
    version: u32,
    lid: u16,
    address: SocketAddr,
    aliases: Vec<IpAddr>,
}

/// What trying again cannot put right.
#[derive(Debug)]
struct Conflict(String);

impl std::fmt::Display for Conflict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Conflict {}

/// This host's place in etcd.
#[derive(Clone)]
pub struct Registration {
    gateway: Gateway,
    prefix: String,
    own: Host,
    /// The LIDs of the config's other hosts.
    reserved: Vec<u16>,
    standing: Arc<Mutex<Standing>>,
    trouble: Option<String>,
    log: fn(&str),
}

#[derive(Default)]
struct Standing {
    lease: Option<Value>,
    has_left: bool,
}

fn read_entry(name: &str, text: &str) -> Option<Host> {
    let Entry { version, lid, address, aliases } = serde_json::from_str(text).ok()?;
    let name = Host::check_name(name).ok()?;
    let is_sound =
        version == VERSION && (1..=MAX_LID).contains(&lid) && !address.ip().is_unspecified();
    is_sound.then_some(Host { name, lid: Some(lid), address, aliases })
}

impl Registration {
    /// Gets this host a LID and lists it, waiting for as long as no server answers.
    pub fn join(cluster: &Cluster, etcd: &Etcd, log: fn(&str)) -> Result<Self> {
        let others = cluster.hosts.iter().filter(|host| host.name != cluster.name);
        let mut this = Self {
            gateway: Gateway::new(etcd)?,
            prefix: etcd.prefix.clone(),
            own: cluster.own().clone(),
            reserved: others.filter_map(|host| host.lid).collect(),
            standing: Arc::default(),
            trouble: None,
            log,
        };
        loop {
            match this.register() {
                Ok(()) => return Ok(this),
                Err(error) if error.is::<Conflict>() => return Err(error),
                Err(error) => this.pause(&error, "waiting for etcd"),
            }
        }
    }

    pub fn lid(&self) -> u16 {
        self.own.lid.expect("joining has got one")
    }

    /// Keeps this host listed until it [leaves](Self::leave), and reports the list whenever it changes.
    pub fn follow(mut self, mut report: impl FnMut(Vec<Host>)) {
        while !self.standing().has_left {
            if let Err(error) = self.watch(&mut report) {
                self.pause(&error, "going on with the hosts that are known, without etcd");
            }
        }
    }

    /// Takes this host off the list, if etcd can be reached.
    pub fn leave(&self) {
        let mut standing = self.standing();
        standing.has_left = true;
        // Otherwise the lease runs out.
        let _ = self.gateway.call("lease/revoke", &json!({ "ID": standing.lease }));
    }

    fn standing(&self) -> std::sync::MutexGuard<'_, Standing> {
        self.standing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pause(&mut self, error: &anyhow::Error, what: &str) {
        // Each server's failure is another sentence, so only the first is told.
        if self.trouble.is_none()
            || error.is::<Conflict>() && self.trouble != Some(error.to_string())
        {
            (self.log)(&format!("{what} at {}: {error:#}", self.gateway.server()));
            self.trouble = Some(error.to_string());
        }
        self.gateway.try_another();
        std::thread::sleep(RETRY);
    }

    /// The request for every key in a folder.
    fn range(&self, folder: &str) -> Value {
        // The character after the slash.
        let (start, end) =
            (format!("{}{folder}/", self.prefix), format!("{}{folder}0", self.prefix));
        json!({ "key": encode(start), "range_end": encode(end) })
    }

    /// The last part of a key, and its value.
    fn pair(pair: &Value) -> Option<(String, String)> {
        let name = decode(&pair["key"])?.rsplit_once('/')?.1.to_owned();
        Some((name, decode(&pair["value"]).unwrap_or_default()))
    }

    /// A folder's keys and values, and the revision that they are of.
    fn list(&self, folder: &str) -> Result<(BTreeMap<String, String>, u64)> {
        let reply = self.gateway.call("kv/range", &self.range(folder))?;
        let revision = reply["header"]["revision"].as_str().and_then(|it| it.parse().ok());
        let pairs = reply["kvs"].as_array().into_iter().flatten().filter_map(Self::pair);
        Ok((pairs.collect(), revision.context("it is not etcd's JSON gateway")?))
    }

    fn claim_lid(&self) -> Result<u16> {
        let name = &self.own.name;
        loop {
            let (holders, _) = self.list("lids")?;
            let holder = |lid: u16| holders.get(&lid.to_string());
            let earlier =
                holders.iter().find(|(_, it)| *it == name).and_then(|(lid, _)| lid.parse().ok());
            let free =
                || (1..=MAX_LID).find(|lid| holder(*lid).is_none() && !self.reserved.contains(lid));
            let lid = self.own.lid.or(earlier).or_else(free);
            let lid = lid.filter(|lid| (1..=MAX_LID).contains(lid));
            let lid = lid.ok_or_else(|| Conflict("etcd has no LID left to give".into()))?;
            match holder(lid) {
                Some(holder) if holder == name => return Ok(lid),
                Some(other) => bail!(Conflict(format!(
                    "duplicate LID: in etcd, LID {lid} belongs to host {other:?}"
                ))),
                None => {}
            }
            let key = encode(format!("{}lids/{lid}", self.prefix));
            let claim = json!({
                "compare": [{ "key": key, "target": "CREATE", "create_revision": "0" }],
                "success": [{ "request_put": { "key": key, "value": encode(name) } }],
            });
            if self.gateway.call("kv/txn", &claim)?["succeeded"] == true {
                return Ok(lid);
            }
        }
    }

    fn register(&mut self) -> Result<()> {
        let key = encode(format!("{}hosts/{}", self.prefix, self.own.name));
        let listed = self.gateway.call("kv/range", &json!({ "key": key }))?;
        let listed =
            Self::pair(&listed["kvs"][0]).and_then(|(name, text)| read_entry(&name, &text));
        if let Some(other) = listed.filter(|other| other.address != self.own.address) {
            bail!(Conflict(format!(
                "in etcd, the name {} belongs to a running host at {}; if that has died, it is free within {LEASE_SECONDS} s",
                other.name, other.address
            )));
        }
        let lid = self.claim_lid()?;
        self.own.lid = Some(lid);
        let lease =
            self.gateway.call("lease/grant", &json!({ "TTL": LEASE_SECONDS }))?["ID"].take();
        let Host { address, aliases, .. } = self.own.clone();
        let entry = serde_json::to_string(&Entry { version: VERSION, lid, address, aliases })?;
        let mut standing = self.standing();
        if !standing.has_left {
            self.gateway
                .call("kv/put", &json!({ "key": key, "value": encode(entry), "lease": lease }))?;
            standing.lease = Some(lease);
        }
        Ok(())
    }

    fn renew(&mut self) -> Result<()> {
        let lease = self.standing().lease.clone();
        let renewed = self.gateway.call("lease/keepalive", &json!({ "ID": lease }))?;
        match renewed["TTL"].as_str().is_some_and(|seconds| seconds != "0") {
            true => Ok(()),
            false => self.register(),
        }
    }

    fn watch(&mut self, report: &mut impl FnMut(Vec<Host>)) -> Result<()> {
        self.renew()?;
        let (mut entries, revision) = self.list("hosts")?;
        let mut request = self.range("hosts");
        request["start_revision"] = revision.saturating_add(1).to_string().into();
        let mut replies = self.gateway.open("watch", &json!({ "create_request": request }))?;
        if self.trouble.take().is_some() {
            (self.log)(&format!("etcd answers at {}", self.gateway.server()));
        }
        let (mut renewed, mut has_changed) = (Instant::now(), true);
        while !self.standing().has_left {
            if std::mem::take(&mut has_changed) {
                let hosts = entries.iter().filter_map(|(name, text)| read_entry(name, text));
                report(hosts.take(MAX_HOSTS).collect());
                if !entries.contains_key(&self.own.name) {
                    self.register()?;
                }
            }
            let reply = replies.next()?.unwrap_or_default();
            ensure!(reply["canceled"] != true, "it has ended the watch");
            for event in reply["events"].as_array().into_iter().flatten() {
                let Some((name, text)) = Self::pair(&event["kv"]) else { continue };
                has_changed = true;
                match event["type"] == "DELETE" {
                    true => entries.remove(&name),
                    false => entries.insert(name, text),
                };
            }
            if renewed.elapsed() >= PATIENCE {
                self.renew()?;
                renewed = Instant::now();
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;

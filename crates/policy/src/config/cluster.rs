//! The sections `[cluster]` and `[host.NAME]`.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use serde::Serialize;
use toml::de::DeValue;

use super::units;
use super::value::{Result, Value, quote};

/// The port of trunks, where an address names none.
pub const TRUNK_PORT: u16 = 7470;
/// The highest LID of a host. Those above it are for virtual hosts and multicast.
pub const MAX_LID: u16 = 0x7fff;
/// The most hosts.
pub const MAX_HOSTS: usize = 4096;
const MAX_ALIASES: usize = 16;
const DEFAULT_TIMEOUT_MS: u64 = 2000;

/// This host's part in a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cluster {
    /// This host's name, which is that of one of the hosts.
    pub name: String,
    /// Where trunks are accepted.
    pub listen: SocketAddr,
    /// `None` for plain TCP.
    pub tls: Option<Credentials>,
    /// The cap on all that leaves the host, which weights divide, in bits a second.
    #[serde(rename = "bits_per_second")]
    pub rate: Option<u64>,
    /// How long a trunk may be silent before it counts as broken.
    pub timeout_ms: u64,
    /// Where further hosts are listed.
    pub etcd: Option<Etcd>,
    /// The device that carries the trunks, if TCP does not.
    pub rdma: Option<Rdma>,
    /// In the file's order.
    pub hosts: Vec<Host>,
}

/// PEM files. A relative path starts at the config file's directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Credentials {
    /// The certificates that peers' must be signed by.
    pub authority: PathBuf,
    /// This host's certificate.
    pub certificate: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

/// The `[cluster.etcd]` section.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Etcd {
    /// Each server's `HOST:PORT`.
    pub servers: Vec<String>,
    /// What this cluster's keys start with. It ends with a slash.
    pub prefix: String,
    /// For `https`.
    pub tls: Option<Credentials>,
}

/// The `[cluster.rdma]` section.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Rdma {
    /// As `ibv_devices` lists it.
    pub device: String,
    /// From one.
    pub port: u8,
    /// `None` for the GID of this host's address on Ethernet, and for none on InfiniBand.
    pub gid_index: Option<u8>,
}

/// A host of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Host {
    /// In lower case.
    pub name: String,
    /// `None` if etcd is to choose.
    pub lid: Option<u16>,
    /// Where its daemon accepts trunks.
    pub address: SocketAddr,
    /// Further addresses by which programs name it.
    pub aliases: Vec<IpAddr>,
}

impl Host {
    /// The name in its usual form, or else what a name must be like.
    pub fn check_name(name: &str) -> std::result::Result<String, String> {
        let is_label = |label: &str| {
            let is_edge = |c: char| c.is_ascii_alphanumeric();
            label.starts_with(is_edge)
                && label.ends_with(is_edge)
                && label.chars().all(|c| is_edge(c) || c == '-')
        };
        let name = name.trim();
        let fits = name.len() <= 63 && name.split('.').all(is_label);
        // A number would be taken for a LID or an address.
        let is_word =
            name.rsplit('.').next().is_some_and(|last| last.contains(char::is_alphabetic));
        match fits && is_word && !name.eq_ignore_ascii_case("local") {
            true => Ok(name.to_ascii_lowercase()),
            false => Err(format!(
                "{} cannot name a host; use up to 63 ASCII letters and digits, with - and . between \
                 them, other than a number or \"local\"",
                quote(name)
            )),
        }
    }

    /// Reads an IP address, with or without a port.
    pub fn parse_address(text: &str) -> Option<SocketAddr> {
        let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
        let portless = || bare.parse().ok().map(|ip: IpAddr| (ip, TRUNK_PORT).into());
        let mut address: SocketAddr = text.trim().parse().ok().or_else(portless)?;
        address.set_ip(address.ip().to_canonical());
        (address.port() != 0).then_some(address)
    }

    /// The addresses by which programs name it.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        std::iter::once(self.address.ip()).chain(self.aliases.iter().copied())
    }

    /// What it has that only one host can, and `other` has too.
    pub fn clash(&self, other: &Self) -> Option<String> {
        // Daemons that share a machine differ in their ports, and are reached by LID alone.
        let shared = self.aliases.iter().copied().find(|ip| other.ips().any(|it| it == *ip));
        let shared = shared.or(other.aliases.iter().copied().find(|ip| *ip == self.address.ip()));
        match self.lid {
            _ if self.name == other.name => Some(format!("the name {}", self.name)),
            Some(lid) if self.lid == other.lid => Some(format!("LID {lid}")),
            _ if self.address == other.address => Some(format!("the address {}", self.address)),
            _ => shared.map(|ip| format!("the address {ip}")),
        }
    }
}

impl Cluster {
    /// Makes its relative paths start at `directory`.
    pub fn anchor(&mut self, directory: &Path) {
        let etcd = self.etcd.as_mut().and_then(|etcd| etcd.tls.as_mut());
        for Credentials { authority, certificate, key } in self.tls.iter_mut().chain(etcd) {
            [authority, certificate, key]
                .into_iter()
                .for_each(|path| *path = directory.join(&path));
        }
    }

    /// This host's own entry.
    pub fn own(&self) -> &Host {
        self.hosts.iter().find(|host| host.name == self.name).expect("parsing has checked it")
    }
}

pub(super) fn parse(
    cluster: Option<Value<'_>>,
    hosts: Option<Value<'_>>,
) -> Result<Option<Cluster>> {
    let Some(section) = cluster else {
        let alone =
            |hosts: Value<'_>| hosts.error("hosts need a section [cluster] that names this one");
        return hosts.map_or(Ok(None), |hosts| Err(alone(hosts)));
    };
    #[rustfmt::skip]
    let [name, listen, security, authority, certificate, key, rate, timeout, etcd, rdma] = section.fields(
        "in [cluster]",
        ["name", "listen", "security", "authority", "certificate", "key", "rate", "timeout", "etcd", "rdma"],
    )?;
    let name = name.ok_or_else(|| section.error("[cluster] needs this host's name"))?;
    let own = host_name(name, name.string("a host's name")?)?;
    let etcd = etcd.map(parse_etcd).transpose()?;
    let hosts = parse_hosts(hosts, etcd.as_ref().map(|_| &*own))?;
    let Some(entry) = hosts.iter().find(|host| host.name == own) else {
        return Err(name.error(format!("this host needs a section [host.{own}] with its address")));
    };
    let plain = security.map(|word| word.word(&[("tls", false), ("plain", true)])).transpose()?;
    let tls = match (plain, credentials(section, [authority, certificate, key])?) {
        (Some(true), _) => None,
        (_, Some(tls)) => Some(tls),
        (_, None) => {
            return Err(section.error(
                "[cluster] needs an authority, a certificate and a key, which `cordage cluster init` \
                 makes; on a trusted network, security = \"plain\" does without",
            ));
        }
    };
    Ok(Some(Cluster {
        listen: listen.map_or(Ok(entry.address), address)?,
        rate: rate.map(|rate| rate.quantity(units::rate)).transpose()?,
        timeout_ms: timeout.map_or(Ok(DEFAULT_TIMEOUT_MS), |it| it.quantity(milliseconds))?,
        rdma: rdma.map(parse_rdma).transpose()?,
        name: own,
        tls,
        etcd,
        hosts,
    }))
}

/// The host that an entry of `reach` names.
pub(super) fn reached_host(value: Value<'_>, cluster: Option<&Cluster>) -> Result<String> {
    let name = value.string("a host's name")?.to_ascii_lowercase();
    let listed = cluster.into_iter().flat_map(|cluster| &cluster.hosts).map(|host| &*host.name);
    let choices: Vec<_> = std::iter::once("local").chain(listed).collect();
    match choices.contains(&&*name) {
        true => Ok(name),
        false if cluster.is_some_and(|cluster| cluster.etcd.is_some()) => host_name(value, &name),
        false => {
            Err(value.expected(&format!("one of {}", choices[..choices.len().min(20)].join(", "))))
        }
    }
}

fn host_name(at: Value<'_>, name: &str) -> Result<String> {
    Host::check_name(name).map_err(|why| at.error(why))
}

fn address(value: Value<'_>) -> Result<SocketAddr> {
    let what = "an IP address with or without a port, such as \"192.0.2.1:7470\"";
    Host::parse_address(value.string(what)?).ok_or_else(|| value.expected(what))
}

fn milliseconds(text: &str) -> std::result::Result<u64, String> {
    let time = units::duration(text)?.as_millis() as u64;
    (100..=60_000)
        .contains(&time)
        .then_some(time)
        .ok_or_else(|| "is not from 100 ms to 60 s".into())
}

fn credentials(section: Value<'_>, files: [Option<Value<'_>>; 3]) -> Result<Option<Credentials>> {
    let path = |value: Value<'_>| value.string("a file's path").map(PathBuf::from);
    match files {
        [None, None, None] => Ok(None),
        [Some(authority), Some(certificate), Some(key)] => Ok(Some(Credentials {
            authority: path(authority)?,
            certificate: path(certificate)?,
            key: path(key)?,
        })),
        _ => Err(section.error("authority, certificate and key go together; give all three")),
    }
}

fn parse_rdma(section: Value<'_>) -> Result<Rdma> {
    let [device, port, gid_index] =
        section.fields("in [cluster.rdma]", ["device", "port", "gid_index"])?;
    let device =
        device.ok_or_else(|| section.error("[cluster.rdma] needs a device, such as \"mlx5_0\""))?;
    let byte = |value: Option<Value<'_>>, least| {
        value.map(|it| Ok(it.between(least, 255)? as u8)).transpose()
    };
    Ok(Rdma {
        device: device.string("a device's name")?.into(),
        port: byte(port, 1)?.unwrap_or(1),
        gid_index: byte(gid_index, 0)?,
    })
}

fn parse_etcd(section: Value<'_>) -> Result<Etcd> {
    let [servers, prefix, authority, certificate, key] = section
        .fields("in [cluster.etcd]", ["servers", "prefix", "authority", "certificate", "key"])?;
    let tls = credentials(section, [authority, certificate, key])?;
    let server = |item: Value<'_>| {
        let scheme = if tls.is_some() { "https://" } else { "http://" };
        let what = match tls {
            Some(_) => "https://HOST:PORT, since there are certificates",
            None => "http://HOST:PORT, or https with an authority, a certificate and a key",
        };
        let url = item.string(what)?.to_ascii_lowercase();
        let server = url.strip_prefix(scheme).unwrap_or(&url).trim_end_matches('/');
        let (host, port) = server.rsplit_once(':').ok_or_else(|| item.expected(what))?;
        let is_sound = |c: char| c.is_ascii_alphanumeric() || ".-:[]".contains(c);
        match port.parse::<u16>().is_ok() && !host.is_empty() && host.chars().all(is_sound) {
            true => Ok(server.to_owned()),
            false => Err(item.expected(what)),
        }
    };
    let servers: Vec<_> =
        servers.into_iter().flat_map(Value::items).map(server).collect::<Result<_>>()?;
    if servers.is_empty() {
        return Err(
            section.error("[cluster.etcd] needs servers, such as [\"http://192.0.2.1:2379\"]")
        );
    }
    let prefix = prefix.map_or(Ok("/cordage"), |prefix| prefix.string("a key's start"))?;
    Ok(Etcd { servers, prefix: format!("{}/", prefix.trim_end_matches('/')), tls })
}

/// `assigned` names the host whose LID etcd can choose.
fn parse_hosts(hosts: Option<Value<'_>>, assigned: Option<&str>) -> Result<Vec<Host>> {
    let sections = hosts.map_or(Ok(Vec::new()), |hosts| match hosts.inner {
        DeValue::Table(_) => hosts.entries(),
        _ => Err(hosts.error("write each host as a section [host.NAME]")),
    })?;
    if let Some(extra) = sections.get(MAX_HOSTS) {
        return Err(extra.error(format!("there are more than the limit of {MAX_HOSTS} hosts")));
    }
    let mut hosts = Vec::<Host>::new();
    for &section in &sections {
        let name = host_name(section, section.key)?;
        let [lid, place, aliases] =
            section.fields(&format!("in [host.{name}]"), ["lid", "address", "aliases"])?;
        let missing = |what| section.error(format!("host {name} needs {what}"));
        let lid = lid.map(|lid| lid.between(1, MAX_LID.into())).transpose()?.map(|lid| lid as u16);
        if lid.is_none() && assigned != Some(&name) {
            return Err(missing("a lid"));
        }
        let place = place.ok_or_else(|| missing("an address"))?;
        let address = address(place)?;
        if address.ip().is_unspecified() || address.ip().is_multicast() {
            return Err(place.expected("an address at which the other hosts reach this one"));
        }
        let alias = |item: Value<'_>| {
            let ip = item.string("an IP address")?.parse::<IpAddr>();
            ip.map(|ip| ip.to_canonical()).map_err(|_| item.expected("an IP address"))
        };
        let aliases: Vec<_> =
            aliases.into_iter().flat_map(Value::items).map(alias).collect::<Result<_>>()?;
        if aliases.len() > MAX_ALIASES {
            return Err(section.error(format!("a host may have {MAX_ALIASES} aliases")));
        }
        let host = Host { name, lid, address, aliases };
        let clash =
            hosts.iter().zip(&sections).find_map(|(it, at)| Some((host.clash(it)?, it, at)));
        if let Some((what, other, at)) = clash {
            let (other, line) = (&other.name, at.line());
            return Err(
                section.error(format!("{what} already belongs to host {other}, on line {line}"))
            );
        }
        hosts.push(host);
    }
    Ok(hosts)
}

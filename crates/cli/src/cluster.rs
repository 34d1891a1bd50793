//! `cordage cluster`: makes the certificates and the config files of a cluster's hosts.
//!
//! A cluster's directory has its authority, and a folder for each host with all that its daemon needs.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cordage_policy::Config;
use cordage_policy::config::cluster::{Cluster, Host, MAX_LID, TRUNK_PORT};
use cordage_trunk::certificates;

const CONFIG: &str = "cordage.toml";
const AUTHORITY: &str = "authority.pem";
const AUTHORITY_KEY: &str = "authority.key";

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start a cluster with its first host
    Init {
        #[command(flatten)]
        host: NewHost,
        /// Use plain TCP, for a network on which everybody is trusted
        #[arg(long)]
        plain: bool,
        /// List the hosts in etcd at this URL, and not in each other's config files
        #[arg(long, value_name = "URL", value_delimiter = ',')]
        etcd: Vec<String>,
    },
    /// Add a host, with the first one's policy
    Add(NewHost),
}

#[derive(clap::Args)]
struct NewHost {
    /// The host's name
    name: String,
    /// Where the other hosts reach it: an IP address or a DNS name, with or without a port
    /// [default port: 7470]
    address: String,
    /// Its LID [default: the lowest that is free]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_LID)))]
    lid: Option<u16>,
    /// The cluster's directory
    #[arg(long, value_name = "DIR", default_value = "cordage-cluster")]
    dir: PathBuf,
}

/// A host's folder.
struct Member {
    file: PathBuf,
    text: String,
    cluster: Cluster,
}

pub fn cluster(options: Options) -> Result<()> {
    let advice = match options.action {
        Action::Init { host, plain, etcd } => init(&host, plain, &etcd)?,
        Action::Add(host) => add(&host)?,
    };
    Ok(io::stdout().write_all(advice.as_bytes())?)
}

impl NewHost {
    fn entry(&self, lid: Option<u16>) -> Result<Host> {
        let name = Host::check_name(&self.name).map_err(|why| anyhow!(why))?;
        let text = self.address.trim();
        let look_up = || -> io::Result<Vec<SocketAddr>> {
            let found = text.to_socket_addrs().or_else(|_| (text, TRUNK_PORT).to_socket_addrs());
            Ok(found?.collect())
        };
        let address = match Host::parse_address(text) {
            Some(address) => address,
            None => {
                let found = look_up()
                    .with_context(|| format!("{text:?} is no IP address or known name"))?;
                let best = found.into_iter().min_by_key(|it| (it.ip().is_loopback(), it.is_ipv6()));
                best.with_context(|| format!("{text:?} has no address"))?
            }
        };
        Ok(Host { name, lid: self.lid.or(lid), address, aliases: Vec::new() })
    }
}

fn section(host: &Host) -> String {
    let lid = host.lid.map_or_else(String::new, |lid| format!("lid = {lid}\n"));
    format!("\n[host.{:?}]\n{lid}address = \"{}\"\n", host.name, host.address)
}

/// Reads a config that is meant for another machine, whose users are not known here.
fn parse(text: &str) -> Result<Cluster> {
    let mut unknown = u32::MAX;
    let config = Config::parse(text, |_| {
        unknown -= 1;
        Some(unknown)
    });
    config?.cluster.context("it has no section [cluster]")
}

fn create(path: &Path, mode: u32, text: &str) -> Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {path:?}"))
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))
}

/// Makes a host's folder, and says what to do with it.
fn make_folder(directory: &Path, name: &str, config: &str, tls: bool) -> Result<String> {
    let credentials = tls.then(|| -> Result<_> {
        let host = certificates::new_host(&read(&directory.join(AUTHORITY_KEY))?, name)?;
        Ok((read(&directory.join(AUTHORITY))?, host))
    });
    let (credentials, folder) = (credentials.transpose()?, directory.join(name));
    fs::create_dir(&folder).with_context(|| format!("cannot make {folder:?}"))?;
    if let Some((authority, host)) = credentials {
        create(&folder.join(AUTHORITY), 0o644, &authority)?;
        create(&folder.join("host.pem"), 0o644, &host.certificate)?;
        create(&folder.join("host.key"), 0o600, &host.key)?;
    }
    create(&folder.join(CONFIG), 0o644, config)?;
    Ok(format!(
        "Copy {folder:?} to {name}, and run there:\n    cordage daemon --config {name}/{CONFIG}\n"
    ))
}

fn init(new: &NewHost, plain: bool, etcd: &[String]) -> Result<String> {
    let (host, directory) = (new.entry(etcd.is_empty().then_some(1))?, &new.dir);
    let security = match plain {
        true => "security = \"plain\"\n".to_owned(),
        false => {
            format!("authority = {AUTHORITY:?}\ncertificate = \"host.pem\"\nkey = \"host.key\"\n")
        }
    };
    let etcd = if etcd.is_empty() {
        String::new()
    } else {
        format!("\n[cluster.etcd]\nservers = {etcd:?}\n")
    };
    let config = format!("[cluster]\nname = {:?}\n{security}{etcd}{}", host.name, section(&host));
    parse(&config).context("that does not make a config")?;
    let is_empty = directory.read_dir().map_or(true, |mut entries| entries.next().is_none());
    ensure!(
        is_empty,
        "{directory:?} is not empty; `cordage cluster add` adds a host to a cluster there"
    );
    let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
    made.with_context(|| format!("cannot make {directory:?}"))?;
    let mut warning = String::new();
    if !plain {
        let (authority, key) = (certificates::new_authority()?, directory.join(AUTHORITY_KEY));
        create(&key, 0o600, &authority.key)?;
        create(&directory.join(AUTHORITY), 0o644, &authority.certificate)?;
        warning = format!("Keep {key:?} to yourself: it signs hosts' certificates.\n");
    }
    Ok(make_folder(directory, &host.name, &config, !plain)? + &warning)
}

/// The hosts' folders, by LID and name.
fn members(directory: &Path) -> Result<Vec<Member>> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let files = entries.map(|entry| entry.path().join(CONFIG)).filter(|file| file.exists());
    let member = |file: PathBuf| {
        let text = read(&file)?;
        let cluster = parse(&text).with_context(|| format!("{file:?}"))?;
        Ok(Member { file, text, cluster })
    };
    let mut members = files.map(member).collect::<Result<Vec<_>>>()?;
    members.sort_by_key(|member| (member.cluster.own().lid, member.cluster.name.clone()));
    Ok(members)
}

/// Another host's config, made into that of the host `name`. Its section is not there yet.
fn adapt(model: &Member, name: &str) -> String {
    let (mut config, mut place) = (String::new(), String::new());
    let own = format!("[host.{}]", model.cluster.name);
    for line in model.text.lines() {
        let bare: String = line.split('#').next().unwrap_or("").split_whitespace().collect();
        let bare = bare.replace(['"', '\'', '\u{feff}'], "").to_ascii_lowercase();
        if bare.starts_with('[') {
            place.clone_from(&bare);
        }
        match (&*place, bare.split('=').next()) {
            ("[cluster]", Some("name")) => config += &format!("name = {name:?}\n"),
            ("[cluster]", Some("listen")) => {}
            _ if place == own && model.cluster.etcd.is_some() => {}
            _ => config += &format!("{line}\n"),
        }
    }
    config
}

fn add(new: &NewHost) -> Result<String> {
    let members = members(&new.dir)?;
    let Some(model) = members.first() else {
        bail!("there is no cluster in {:?}; `cordage cluster init` starts one", new.dir);
    };
    let known: Vec<_> = members.iter().flat_map(|member| &member.cluster.hosts).collect();
    let is_listed = model.cluster.etcd.is_none();
    let free = (1..=MAX_LID).find(|lid| known.iter().all(|host| host.lid != Some(*lid)));
    let host = new.entry(free.filter(|_| is_listed))?;
    if let Some((what, other)) =
        known.iter().find_map(|other| Some((host.clash(other)?, &other.name)))
    {
        bail!("{what} already belongs to host {other}");
    }
    // Every file is checked before any is written.
    let config = adapt(model, &host.name) + &section(&host);
    let is_own = parse(&config).is_ok_and(|cluster| cluster.name == host.name);
    ensure!(
        is_own,
        "cannot adapt {:?}; write [cluster] and each [host.NAME] there as sections",
        model.file
    );
    let changed = members.iter().filter(|_| is_listed).map(|member| {
        let text = format!("{}\n{}", member.text.trim_end(), section(&host));
        parse(&text).with_context(|| format!("cannot add to {:?}", member.file))?;
        Ok((&member.file, text))
    });
    let changed = changed.collect::<Result<Vec<_>>>()?;
    let mut advice = make_folder(&new.dir, &host.name, &config, model.cluster.tls.is_some())?;
    for (file, text) in &changed {
        let draft = file.with_extension("new");
        let replaced = fs::write(&draft, text).and_then(|()| fs::rename(&draft, file));
        replaced.with_context(|| format!("cannot write {file:?}"))?;
    }
    if !changed.is_empty() {
        advice += &format!(
            "Each other host's {CONFIG} now lists it. Where a daemon runs already, copy that again and run:\n    \
             cordage policy reload\n"
        );
    }
    Ok(advice)
}

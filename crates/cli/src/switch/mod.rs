//! `cordage switch`: an Ethernet switch for containers and virtual machines.

mod capture;
mod text;

use std::io::{self, Write};
use std::path::{self, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use cordage_policy::Config;
use cordage_switch::{Address, Admin, Attach, Mac, PortOptions, Share, SwitchOptions, Vlans};

use crate::FabricOption;

#[derive(Args)]
#[command(mut_arg("fabric", |option| option.global(true)))]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// The switch's name, if a host has several
    #[arg(long, global = true, value_name = "NAME", default_value = "main")]
    switch: String,

    /// The user who runs the switch, unless that is you, root or the fabric's owner
    #[arg(long, global = true)]
    user: Option<String>,

    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Be the switch, until SIGTERM or SIGINT
    Run(Run),
    /// Add a port
    Add(Box<Add>),
    /// Remove a port, with its TAP device or socket
    Remove {
        /// The port
        port: String,
    },
    /// Show the ports, with their states and counters
    List(Format),
    /// Show which Ethernet address is on which port
    Addresses(Format),
    /// Have the switch read its policy again
    Reload,
    /// Record a port's frames as pcapng, for Wireshark and tshark
    Capture(capture::Options),
}

#[derive(Args)]
struct Format {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct Run {
    /// The policy, as for `cordage daemon` [default: for root, /etc/cordage/cordage.toml if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How senders share an uplink: by their tenants' weight, or round-robin by port
    #[arg(long, value_name = "WAY", default_value = "weight")]
    share: Share,
    /// How long a learnt address outlasts its last frame
    #[arg(long, value_name = "TIME", default_value = "5min", value_parser = cordage_units::duration)]
    ageing: Duration,
}

#[derive(Args)]
#[command(group(ArgGroup::new("kind").required(true)))]
struct Add {
    /// The port's name
    port: String,
    /// Make a TAP device of this name
    #[arg(long, group = "kind", value_name = "INTERFACE")]
    tap: Option<String>,
    /// Put it in this network namespace: a name of `ip netns`, a process's id or a path
    #[arg(long, value_name = "NAMESPACE", conflicts_with_all = ["vhost_user", "uplink", "peer"])]
    netns: Option<String>,
    /// Make a vhost-user socket, for a virtual machine's virtio-net device
    #[arg(long, group = "kind", value_name = "SOCKET")]
    vhost_user: Option<PathBuf>,
    /// Share this interface of the host
    #[arg(long, group = "kind", value_name = "INTERFACE")]
    uplink: Option<String>,
    /// Join a switch on the fabric, which must add this one too: HOST for the switch of the same
    /// name there, SWITCH@HOST, or SWITCH@ on this host
    #[arg(long, group = "kind", value_name = "HOST")]
    peer: Option<String>,
    /// The tenant whose rates, weight and reach apply [default: none, so it reaches every port]
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// The VLAN of its untagged frames; 0 refuses those
    #[arg(long, value_name = "ID", default_value_t = 1)]
    vlan: u16,
    /// The VLANs that it carries with tags, such as 10,20-29 or all [default: none; for a peer, all]
    #[arg(long, value_name = "IDS")]
    tagged: Option<Vlans>,
    /// Its own Ethernet addresses [default: for a TAP device, a random one; for a machine, the
    /// first that it sends from]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    mac: Vec<Mac>,
    /// How many other addresses it may learn [default: 0; for an uplink or a peer, 4096]
    #[arg(long, value_name = "N")]
    addresses: Option<u32>,
    /// Its MTU, up to 9216 [default: 1500; for an uplink, the interface's; for a peer, 9216]
    #[arg(long, value_name = "BYTES")]
    mtu: Option<u32>,
    /// The cap on what it is given, such as 10Gbit/s [default: for an uplink, the policy's device rate]
    #[arg(long, value_parser = cordage_units::rate)]
    rate: Option<u64>,
    /// The services that its frames pass, the nearest first, each NAME or NAME@HOST
    #[arg(long, value_name = "SERVICES", value_delimiter = ',')]
    chain: Vec<Address>,
    /// Let frames go round a service that is missing or has stalled
    #[arg(long, requires = "chain")]
    fail_open: bool,
    /// How long a service may leave a frame unanswered before it counts as stalled
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = cordage_units::duration)]
    chain_timeout: Duration,
}

impl Add {
    fn options(self, switch: &str) -> Result<PortOptions> {
        let attach = match (self.tap, self.vhost_user, self.uplink, self.peer) {
            (Some(interface), ..) => Attach::Tap { interface, netns: self.netns },
            (_, Some(socket), ..) => Attach::Vm(path::absolute(socket)?),
            (.., Some(interface), _) => Attach::Uplink(interface),
            (.., Some(peer)) if peer.contains('@') => Attach::Peer(peer.parse()?),
            (.., host) => Attach::Peer(format!("{switch}@{}", host.unwrap_or_default()).parse()?),
        };
        let Self { tenant, vlan, tagged, addresses, mtu, rate, chain, .. } = self;
        Ok(PortOptions {
            name: self.port,
            attach,
            tenant,
            vlan,
            tagged,
            macs: self.mac,
            addresses,
            mtu,
            rate,
            chain,
            fail_open: self.fail_open,
            chain_timeout: self.chain_timeout,
        })
    }
}

pub fn switch(options: Options) -> Result<()> {
    let Options { fabric, switch: name, user, action } = options;
    let fabric = fabric.options()?;
    let admin = || Admin::connect(&fabric.directory(), &name, user.as_deref());
    let text = match action {
        Action::Run(Run { config, share, ageing }) => {
            anyhow::ensure!(user.is_none(), "--user is for the commands to a running switch");
            let policy = Box::new(move || match crate::daemon::config_file(config.as_deref()) {
                Some(file) => cordage_daemon::read_config(file),
                None => Ok(Config::default()),
            });
            return cordage_switch::run(SwitchOptions { name, fabric, ageing, share, policy });
        }
        Action::Add(add) => return admin()?.add_port(add.options(&name)?),
        Action::Remove { port } => return admin()?.remove_port(&port),
        Action::Reload => return admin()?.reload(),
        Action::Capture(options) => return capture::capture(admin()?, options),
        Action::List(Format { json }) => text::ports(&admin()?.ports()?, json)?,
        Action::Addresses(Format { json }) => text::stations(&admin()?.stations()?, json)?,
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

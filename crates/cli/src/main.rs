//! The `cordage` command.

mod block;
mod capture;
mod cluster;
mod daemon;
mod doctor;
mod fault;
mod manual;
mod metrics;
mod policy;
mod run;
mod sched;
mod sdk;
mod status;
mod switch;
mod table;
mod tier;
mod top;

use std::io::{self, Write};
use std::path::{self, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

/// An RDMA network card made of software.
#[derive(Parser)]
#[command(name = "cordage", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with the RDMA device cordage0
    Run(run::Options),
    /// Show a fabric's processes, queue pairs and traffic
    Status(status::Options),
    /// Watch rates, latency and trouble live, by tenant, process and queue pair
    Top(top::Options),
    /// Print or serve a fabric's figures for Prometheus
    Metrics(metrics::Options),
    /// Break running programs' devices by rules: add, list or clear them
    Fault(fault::Options),
    /// Record running programs' traffic as pcapng, for Wireshark and tshark
    Capture(capture::Options),
    /// Check what this machine allows, and run a quick self-test
    Doctor(doctor::Options),
    /// Serve a managed fabric, with tenants and a policy
    Daemon(daemon::Options),
    /// Check, show or reload the policy, and suspend or cut off tenants
    Policy(policy::Options),
    /// Write the headers, libraries and pkg-config files of cordage's C APIs
    Sdk(sdk::Options),
    /// Schedule a program's processes by an agent, or be that agent
    Sched(sched::Options),
    /// Make the certificates and configs that join hosts into one fabric
    Cluster(cluster::Options),
    /// Keep and serve replicated, striped and cached disks
    Block(block::Options),
    /// Keep a program's cold pages in a file, or in memory that others lend
    Tier(tier::Options),
    /// Switch Ethernet between containers, virtual machines, an uplink and other hosts
    Switch(switch::Options),
    /// Write the shims, manual pages and completions of an installation
    Unpack(manual::Unpack),
    /// Print a shell's completions
    Completions(manual::Completions),
}

/// The option of every subcommand that uses a fabric.
#[derive(Args)]
struct FabricOption {
    /// The fabric's directory; programs reach each other when they share one
    /// [default: $CORDAGE_FABRIC, or /run/cordage if a daemon serves it, or /dev/shm/cordage-UID]
    #[arg(long, value_name = "DIR")]
    fabric: Option<PathBuf>,
}

// A subcommand with subcommands of its own, on either side of which the fabric may be named.
#[derive(Args)]
#[command(mut_arg("fabric", |option| option.global(true)))]
struct Family<A: Subcommand> {
    #[command(flatten)]
    fabric: FabricOption,

    #[command(subcommand)]
    action: A,
}

impl FabricOption {
    /// The environment's settings with this one on top, and the directory as an absolute path.
    fn options(self) -> Result<cordage_fabric::Options> {
        let mut options = cordage_fabric::Options::from_env()?;
        options.fabric = self.fabric.or(options.fabric).map(path::absolute).transpose()?;
        Ok(options)
    }
}

fn main() -> ExitCode {
    let (result, status) = match Cli::parse().command {
        Command::Run(options) => {
            let Err(error) = run::run(options);
            let status = run::exit_status(&error);
            (Err(error), status)
        }
        Command::Status(options) => (status::status(options), 1),
        Command::Top(options) => (top::top(options), 1),
        Command::Metrics(options) => (metrics::metrics(options), 1),
        Command::Fault(options) => (fault::fault(options), 1),
        Command::Capture(options) => (capture::capture(options), 1),
        Command::Doctor(options) => (doctor::doctor(options), 1),
        Command::Daemon(options) => (daemon::daemon(options), 1),
        Command::Block(options) => (block::block(options), 1),
        Command::Switch(options) => (switch::switch(options), 1),
        Command::Cluster(options) => (cluster::cluster(options), 1),
        Command::Unpack(options) => (manual::unpack(options), 1),
        Command::Completions(options) => (manual::completions(options), 1),
        Command::Sdk(options) => (sdk::sdk(options), 1),
        Command::Policy(options) => (policy::policy(options), 1),
        Command::Sched(options) => sched::sched(options),
        Command::Tier(options) => tier::tier(options),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "cordage: {error:#}");
    ExitCode::from(status)
}

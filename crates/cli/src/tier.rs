//! `cordage tier`: a program with its cold pages elsewhere, a lender of memory, and the stock agents.

use std::convert::Infallible;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand, ValueEnum};
use cordage_agent::{Agent, Dismissal, Error};
use cordage_fabric::Device;
use cordage_policy::config::Metrics;
use cordage_tier::{Clock, Decider, Launch, Lender, Place, Settings, Sol, VARIABLE};
use cordage_units::{duration, show_size, size};

use crate::FabricOption;
use crate::run::{self, program::Program, shims};
use crate::sched::{SECRET, secret};

pub type Options = crate::Family<Action>;

#[derive(Subcommand)]
pub enum Action {
    /// Run a program, and keep its cold pages in a file or in lent memory
    Run(Box<Run>),
    /// Lend memory to tiered programs, until killed
    Lend(Lend),
    /// Decide for a tiered program, on this host or another, until it ends
    Agent(Decide),
}

#[derive(Args)]
pub struct Run {
    /// Where cold pages go: file:PATH, fabric:NAME or fabric:NAME@HOST. Give two, and each has every page
    #[arg(long, value_name = "PLACE", required = true)]
    to: Vec<Place>,
    /// The most that goes there [default: all that fits]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    size: Option<u64>,
    /// The most that stays in memory, hot or not
    #[arg(long, value_name = "SIZE", value_parser = size)]
    budget: Option<u64>,
    /// What decides which pages are cold
    #[arg(long, default_value = "sol", ignore_case = true, conflicts_with = "listen")]
    policy: PolicyName,
    /// A batch's shortest scan period
    #[arg(long, value_name = "TIME", default_value = "300ms", value_parser = duration)]
    scan: Duration,
    /// Its longest [default: 32 times the shortest]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    longest_scan: Option<Duration>,
    /// The time between migrations [default: 4 times the longest scan period]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    epoch: Option<Duration>,
    /// Start no agent, and accept agents at this address on the fabric; a port alone is on 127.0.0.1.
    /// They must share $CORDAGE_AGENT_SECRET, if it is set
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = Metrics::address)]
    listen: Option<SocketAddr>,
    /// How long an agent may be silent before the clock policy takes over
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    watchdog: Duration,
    /// Draw hot and cold bytes and faults over time in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct Lend {
    /// What borrowers call it
    #[arg(long)]
    name: String,
    /// The most to lend. None is taken until it is borrowed
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size)]
    size: u64,
}

#[derive(Args)]
pub struct Decide {
    /// Where the program's pager listens on the fabric
    #[arg(value_name = "[ADDRESS:]PORT", value_parser = Metrics::address, required_unless_present = "started")]
    address: Option<SocketAddr>,
    /// What decides which pages are cold
    #[arg(long, default_value = "sol", ignore_case = true)]
    policy: PolicyName,
    #[arg(long, hide = true)]
    started: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum PolicyName {
    Sol,
    Clock,
}

/// The result, and the exit status if it is an error.
pub fn tier(Options { fabric, action }: Options) -> (Result<()>, u8) {
    match action {
        Action::Lend(options) => (lend(fabric, options), 1),
        Action::Agent(options) => (decide(fabric, options), 1),
        Action::Run(options) => {
            let Err(error) = launch(fabric, *options);
            let status = run::exit_status(&error);
            (Err(error), status)
        }
    }
}

fn launch(fabric: FabricOption, options: Run) -> Result<Infallible> {
    let (name, arguments) = options.command.split_first().expect("clap requires a program");
    let program = Program::find(name, true)?;
    let library = shims::TIER.path()?;

    let fabric = fabric.options()?;
    let mut agent = Command::new(std::env::current_exe()?);
    agent.args(["tier", "agent", "--started"]).env_remove(VARIABLE);
    agent.envs(fabric.fabric.iter().map(|path| ("CORDAGE_FABRIC", path)));
    let longest = options.longest_scan.unwrap_or(32 * options.scan);
    let epoch = options.epoch.unwrap_or(4 * longest);
    let launch = Launch {
        fabric,
        places: options.to,
        size: options.size,
        settings: Settings { shortest: options.scan, longest, epoch, budget: options.budget },
        watchdog: options.watchdog,
        listen: options.listen.map(|address| (address, secret())),
        agent: (options.listen.is_none() && options.policy == PolicyName::Sol).then_some(agent),
        chart: options.chart,
        program: program.path().file_name().unwrap_or(name).into(),
    };
    anyhow::ensure!(std::env::var_os(VARIABLE).is_none(), "this process is being tiered already");
    // SAFETY: nothing has started a thread, or has kept a descriptor.
    let pager = unsafe { launch.start() }?;

    let mut command = program.command(name, arguments);
    let preloads = run::list("LD_PRELOAD", b": ").into_iter().chain([library]);
    command.env("LD_PRELOAD", std::env::join_paths(preloads)?);
    command.env(VARIABLE, pager).env_remove(SECRET);
    run::allow_preloads(&mut command);
    Err(run::become_program(name, command))
}

fn lend(fabric: FabricOption, options: Lend) -> Result<()> {
    let device = Device::open(&fabric.options()?)?;
    let lender = Lender::new(&device, options.name.trim(), options.size)?;
    let _ =
        writeln!(io::stdout(), "lending up to {} as {:?}", show_size(options.size), options.name);
    let Err(error) = lender.serve();
    Err(error)
}

fn decide(fabric: FabricOption, options: Decide) -> Result<()> {
    let mut agent = match options.address {
        Some(address) => {
            let device = Device::open(&fabric.options()?)?;
            let agent = Agent::connect(&device, address, &secret())?;
            let _ = writeln!(io::stdout(), "attached to {address}");
            agent
        }
        None => {
            Agent::from_env().context("the agent cannot attach, so the clock policy decides")?
        }
    };
    agent.set_spin(Duration::ZERO);
    let end = match options.policy {
        PolicyName::Sol => agent.run(&mut Decider::new(Sol::new(RandomState::new().hash_one(0)))),
        PolicyName::Clock => agent.run(&mut Decider::new(Clock)),
    };
    match end {
        Error::Dismissed(Dismissal::Stopped | Dismissal::Replaced) => Ok(()),
        // The pager has said why.
        _ if options.started => Ok(()),
        error => Err(error.into()),
    }
}

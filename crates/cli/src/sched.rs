//! `cordage sched`: a program's processes under a scheduling agent, and the stock agents.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand, ValueEnum};
use cordage_agent::{Agent, Delay, Dismissal, Error, Status};
use cordage_fabric::Device;
use cordage_policy::config::Metrics;
use cordage_sched::policy::{Fair, Fifo, MultiQueue, Shinjuku};
use cordage_sched::processes::{Supervisor, SupervisorOptions};
use cordage_sched::{Dispatcher, Policy};
use cordage_units::duration;
use rustix::thread::CpuSet;

use crate::FabricOption;

/// A secret does not belong on a command line, where other users can read it.
pub const SECRET: &str = "CORDAGE_AGENT_SECRET";

pub type Options = crate::Family<Action>;

#[derive(Subcommand)]
pub enum Action {
    /// Run a program, with its processes taking fair turns of 5 to 10 ms
    Run(Run),
    /// Decide for a scheduler, on this host or another, until it ends
    Agent(Decide),
}

#[derive(Args)]
pub struct Run {
    /// The cores to run on, such as 0,2-3. One process for each runs at a time [default: all]
    #[arg(long, value_name = "LIST", value_parser = cores)]
    cores: Option<Cores>,
    /// Accept agents at this address on the fabric; a port alone is on 127.0.0.1.
    /// They must share $CORDAGE_AGENT_SECRET, if it is set
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = Metrics::address)]
    listen: Option<SocketAddr>,
    /// How long an agent may be silent before the local policy takes over
    #[arg(long, value_name = "TIME", default_value = "20ms", value_parser = duration)]
    watchdog: Duration,
    /// Emulate a link to the agent: pcie, or a time each way
    #[arg(long, value_name = "DELAY", value_parser = delay)]
    delay: Option<Delay>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Args)]
pub struct Decide {
    /// Where the scheduler listens on the fabric
    #[arg(value_name = "[ADDRESS:]PORT", value_parser = Metrics::address)]
    address: SocketAddr,
    /// The order in which tasks run
    #[arg(long, default_value = "fair", ignore_case = true)]
    policy: PolicyName,
    /// The time slice of shinjuku and multi-queue [default: 150us]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    slice: Option<Duration>,
    /// How many decisions to keep waiting at each busy core
    #[arg(long, value_name = "N", default_value_t = 0)]
    prestage: u8,
    /// How long to poll after the last event before sleeping
    #[arg(long, value_name = "TIME", default_value = "200us", value_parser = duration)]
    spin: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
enum PolicyName {
    Fair,
    Fifo,
    Shinjuku,
    MultiQueue,
}

#[derive(Clone)]
struct Cores(Vec<usize>);

fn cores(text: &str) -> Result<Cores, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last < CpuSet::MAX_CPU).then_some(first..=last)
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    let ranges = ranges.ok_or("must be numbers and ranges below 1024, as in \"0,2-3\"")?;
    Ok(Cores(ranges.into_iter().flatten().collect()))
}

fn delay(text: &str) -> Result<Delay, String> {
    match text.trim() {
        preset if preset.eq_ignore_ascii_case("pcie") => Ok(Delay::PCIE),
        time => duration(time).map(Delay::uniform).map_err(|why| format!("is not pcie, and {why}")),
    }
}

pub fn secret() -> String {
    std::env::var_os(SECRET).unwrap_or_default().to_string_lossy().into_owned()
}

/// The result, and the exit status if it is an error. A program that has run ends this process.
pub fn sched(Options { fabric, action }: Options) -> (Result<()>, u8) {
    match action {
        Action::Agent(options) => (decide(fabric, options), 1),
        Action::Run(options) => {
            let name = options.command[0].clone();
            match run(fabric, options) {
                Ok(Ok(status)) => end_like(status),
                Ok(Err(error)) => {
                    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                    (Err(anyhow::anyhow!("cannot run {name:?}: {error}")), status)
                }
                Err(error) => (Err(error), 125),
            }
        }
    }
}

fn run(fabric: FabricOption, options: Run) -> Result<io::Result<ExitStatus>> {
    let mut settings = SupervisorOptions::default();
    settings.cores = options.cores.map_or(settings.cores, |cores| cores.0);
    (settings.host.watchdog, settings.host.secret) = (options.watchdog, secret());
    settings.host.delay = options.delay.unwrap_or_default();
    let supervisor = Supervisor::new(&settings)?;
    if let Some(address) = options.listen {
        let bound = supervisor.listen(&fabric.options()?, address)?;
        if address.port() == 0 {
            let _ = writeln!(io::stderr(), "cordage: agents attach at {bound}");
        }
    }
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]).env_remove(SECRET);
    crate::run::sigpipe::inherit(&mut command);
    let mut dismissals = 0;
    Ok(supervisor.run(&mut command, |status: &Status| {
        let new = std::mem::replace(&mut dismissals, status.dismissals) < status.dismissals;
        if let Some(why) = status.last_dismissal.as_ref().filter(|_| new) {
            let _ = writeln!(io::stderr(), "cordage: the agent was dismissed: {why}");
        }
    }))
}

fn end_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // The program has left the core dump that matters.
        let _ =
            rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        // SAFETY: the default action runs no code, and zeroes are an empty set.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
            libc::raise(signal);
        }
    }
    std::process::exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}

fn decide(fabric: FabricOption, options: Decide) -> Result<()> {
    let policy: Box<dyn Policy> = match (options.policy, options.slice) {
        (PolicyName::Fair, None) => Box::new(Fair::default()),
        (PolicyName::Fifo, None) => Box::new(Fifo::default()),
        (PolicyName::Shinjuku, slice) => Box::new(slice.map(Shinjuku::new).unwrap_or_default()),
        (PolicyName::MultiQueue, slice) => Box::new(slice.map(MultiQueue::new).unwrap_or_default()),
        _ => bail!("--slice is for the policies shinjuku and multi-queue"),
    };
    let device = Device::open(&fabric.options()?)?;
    let mut agent = Agent::connect(&device, options.address, &secret())?;
    agent.set_spin(options.spin);
    let _ = writeln!(io::stdout(), "attached to {}", options.address);
    match agent.run(&mut Dispatcher::new(policy).prestage(options.prestage)) {
        Error::Dismissed(Dismissal::Stopped | Dismissal::Replaced) => Ok(()),
        error => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_and_delays_are_read_as_people_type_them() {
        assert_eq!(cores("0, 2 - 3").unwrap().0, [0, 2, 3]);
        assert!(["", "3-2", "0-99999999999", "a"].iter().all(|text| cores(text).is_err()));
        assert_eq!(delay(" PCIe"), Ok(Delay::PCIE));
        assert_eq!(delay("2 µs"), Ok(Delay::uniform(Duration::from_micros(2))));
        assert!(delay("5").unwrap_err().contains("unit"));
    }
}

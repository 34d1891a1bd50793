//! A RocksDB service whose requests are steered and scheduled by an agent, and its load generator.
//!
//!     rocksdb host --listen 0.0.0.0:7000 --fallback 0.0.0.0:7001 &
//!     rocksdb agent 127.0.0.1:7000 --listen 0.0.0.0:7002 --listen tcp:127.0.0.1:7002 &
//!     rocksdb load 127.0.0.1:7002 127.0.0.1:7001 --load 0.5

mod load;
mod pool;
mod service;
mod store;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser, ValueEnum};
use cordage_agent::{Agent, Delay};
use cordage_fabric::{Device, Options};
use cordage_rpc::{Address, Client, Scheduled, Server, ServerOptions, serve_on};
use cordage_sched::policy::{Fifo, MultiQueue, Shinjuku};
use cordage_sched::{Dispatcher, Policy, Scheduler, SchedulerOptions, allowed_cores};
use cordage_units::duration;
use rustix::thread::{CpuSet, sched_setaffinity};

use self::load::Load;
use self::pool::Pool;
use self::service::Service;

/// A RocksDB service whose requests are steered and scheduled by an agent.
#[derive(Parser)]
enum Command {
    /// Hold the database, and run requests on the last core
    Host {
        /// Where agents attach
        #[arg(long, value_name = "IP:PORT")]
        listen: SocketAddr,
        /// Where clients are served while no agent is attached
        #[arg(long, value_name = "ADDRESS")]
        fallback: Vec<Address>,
        /// The watchdog's period
        #[arg(long, value_name = "TIME", default_value = "20ms", value_parser = duration)]
        watchdog: Duration,
        #[command(flatten)]
        link: Link,
    },
    /// Take requests, and schedule them on a host
    Agent {
        host: SocketAddr,
        /// Where clients are served: IP:PORT on the fabric, or tcp:IP:PORT
        #[arg(long, value_name = "ADDRESS", required = true)]
        listen: Vec<Address>,
        #[command(flatten)]
        plan: Plan,
    },
    /// Send requests to the first address that answers, and print the figures as JSON
    Load {
        #[arg(required = true)]
        addresses: Vec<Address>,
        #[command(flatten)]
        load: Load,
    },
    /// Be all three on two cores: the worker on one, and the agent and the load in turns on the other
    Measure {
        /// Serve with a pool of threads under Linux's scheduler instead
        #[arg(long)]
        linux: bool,
        #[command(flatten)]
        link: Link,
        #[command(flatten)]
        plan: Plan,
        #[command(flatten)]
        load: Load,
    },
}

#[derive(Args)]
struct Link {
    /// Emulate PCIe between the host and its agent
    #[arg(long)]
    pcie: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum PolicyName {
    Fifo,
    Shinjuku,
    MultiQueue,
}

#[derive(Args)]
struct Plan {
    #[arg(long, default_value = "shinjuku", ignore_case = true)]
    policy: PolicyName,
    /// The time slice
    #[arg(long, value_name = "TIME", default_value = "150us", value_parser = duration)]
    slice: Duration,
    /// How many decisions to keep waiting at a busy core
    #[arg(long, default_value_t = 2)]
    prestage: u8,
}

impl Link {
    fn options(&self, watchdog: Duration) -> SchedulerOptions {
        let mut options = SchedulerOptions::default();
        options.host.watchdog = watchdog;
        options.host.delay = if self.pcie { Delay::PCIE } else { Delay::default() };
        options
    }
}

impl Plan {
    fn agent(&self, server: Server) -> Scheduled<Box<dyn Policy>> {
        let policy: Box<dyn Policy> = match self.policy {
            PolicyName::Fifo => Box::new(Fifo::default()),
            PolicyName::Shinjuku => Box::new(Shinjuku::new(self.slice)),
            PolicyName::MultiQueue => Box::new(MultiQueue::new(self.slice)),
        };
        Scheduled::new(server, Dispatcher::new(policy).prestage(self.prestage))
    }
}

fn pin(core: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(core);
    Ok(sched_setaffinity(None, &set)?)
}

fn main() -> Result<()> {
    let (command, fabric) = (Command::parse(), Options::from_env()?);
    match command {
        Command::Host { listen, fallback, watchdog, link } => {
            let (service, device) = (Service::new()?, Device::open(&fabric)?);
            let options = link.options(watchdog);
            let scheduler = Scheduler::with_agent(&options, move || {
                let server = Server::bind(Some(&device), &ServerOptions::new(fallback.clone()))?;
                Ok(Scheduled::new(server, Dispatcher::new(Shinjuku::default())))
            })?;
            serve_on(&scheduler, move |request| service.handle(request));
            println!("agents attach at {}", scheduler.listen(&fabric, listen)?);
            loop {
                std::thread::park();
            }
        }
        Command::Agent { host, listen, plan } => {
            let device = Device::open(&fabric)?;
            let mut policy = plan.agent(Server::bind(Some(&device), &ServerOptions::new(listen))?);
            let mut agent = Agent::connect(&device, host, "")?;
            println!("attached to {host}");
            Err(agent.run(&mut policy).into())
        }
        Command::Load { addresses, load } => {
            let mut client = Client::connect(Some(&Device::open(&fabric)?), &addresses)?;
            println!("{}", load.run(&mut client, || Ok(()))?);
            Ok(())
        }
        Command::Measure { linux, link, plan, load } => {
            println!("{}", measure(&fabric, linux, &link, &plan, &load)?);
            Ok(())
        }
    }
}

/// The host, the agent and the client each have a device of their own, as they would in three processes.
fn measure(
    fabric: &Options,
    linux: bool,
    link: &Link,
    plan: &Plan,
    load: &Load,
) -> Result<serde_json::Value> {
    let (cores, service) = (allowed_cores(), Arc::new(Service::new()?));
    let (&own, &worker) = cores.first().zip(cores.last()).context("no core is allowed")?;
    let anywhere = SocketAddr::from(([127, 0, 0, 1], 0));
    let host = if linux {
        None
    } else {
        let mut options = link.options(Duration::from_secs(60));
        options.spin = Duration::from_millis(100);
        let (scheduler, service) = (Scheduler::new(&options, Fifo::default)?, service.clone());
        serve_on(&scheduler, move |request| service.handle(request));
        Some((scheduler.listen(fabric, anywhere)?, scheduler))
    };
    pin(own)?;
    let device = Device::open(fabric)?;
    let mut server = Server::bind(Some(&device), &ServerOptions::new([Address::Fabric(anywhere)]))?;
    let (fabric, addresses) = (fabric.clone(), server.addresses());
    let connecting = std::thread::spawn(move || {
        anyhow::Ok(Client::connect(Some(&Device::open(&fabric)?), &addresses)?)
    });
    while !connecting.is_finished() {
        assert!(server.wait(Some(Duration::from_millis(1))).is_none());
    }
    let mut client = connecting.join().expect("connecting does not panic")?;
    match &host {
        Some((address, _)) => {
            let (mut agent, mut policy) =
                (Agent::connect(&device, *address, "")?, plan.agent(server));
            load.run(&mut client, || Ok(agent.turn(&mut policy).map(drop)?))
        }
        None => {
            let pool = Pool::start(service, worker);
            load.run(&mut client, || {
                pool.turn(&mut server);
                Ok(())
            })
        }
    }
}

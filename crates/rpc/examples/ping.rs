//! The round trip of an empty call.
//!
//!     ping serve 127.0.0.1:7000 &
//!     ping call 127.0.0.1:7000

use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use cordage_fabric::{Device, Options};
use cordage_rpc::{Address, Client, Request, Server, ServerOptions};

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    Serve,
    Call,
}

/// Prints the median round trip of an empty call, in microseconds.
#[derive(Parser)]
struct Arguments {
    role: Role,
    /// IP:PORT on the fabric, or tcp:IP:PORT
    address: Address,
    /// Sleep at once when there is nothing to read, and never poll
    #[arg(long)]
    sleep: bool,
}

fn main() -> anyhow::Result<()> {
    const BATCH: u32 = 100;
    let Arguments { role, address, sleep } = Arguments::parse();
    let device = Device::open(&Options::from_env()?)?;
    let mut options = ServerOptions::new([address]);
    if sleep {
        options.spin = Duration::ZERO;
    }
    if let Role::Serve = role {
        let mut server = Server::bind(Some(&device), &options)?;
        println!("listening on {}", server.addresses()[0]);
        server.serve(|_| Ok(Vec::new()));
    }
    let mut client = Client::connect(Some(&device), &[address])?;
    client.set_spin(options.spin);
    let (start, mut times) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_millis(700) {
        let before = Instant::now();
        (0..BATCH).try_for_each(|_| client.call(Request::default()).map(drop))?;
        times.push(before.elapsed() / BATCH);
    }
    times.sort();
    println!("{}", times[times.len() / 2].as_secs_f64() * 1e6);
    Ok(())
}

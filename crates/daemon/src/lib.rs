//! The daemon of a managed fabric: it admits processes as tenants, relays their frames under policy,
//! and makes gates for those that are busy.
//!
//! One thread moves every frame and never waits for a client. Others load gates, serve the metrics,
//! follow etcd and close RDMA streams. Every byte that a client can write is hostile input, and harms at
//! most that client's own links.

mod authority;
mod boards;
mod cluster;
mod config;
mod connection;
mod fabric;
mod gateway;
mod identity;
mod ledger;
mod listener;
mod member;
mod operator;
mod privileges;
mod relay;
mod requests;
mod roce;
mod route;
mod server;
mod status;

use std::path::PathBuf;

pub use cordage_link::calls::{Command, Subject};

pub use self::config::read_config;
pub use self::operator::Operator;
pub use self::server::{serve, serve_with};

/// The config file of a daemon that root starts, if it exists.
pub const SYSTEM_CONFIG: &str = "/etc/cordage/cordage.toml";

/// The fabric directory of a daemon that this user starts without naming one.
pub fn default_fabric() -> PathBuf {
    match rustix::process::geteuid().as_raw() {
        0 => cordage_link::calls::SYSTEM_FABRIC.into(),
        user => format!("/dev/shm/cordage-{user}").into(),
    }
}

/// Writes a line of the log, to standard error.
macro_rules! log {
    ($($argument:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), "cordage: {}", format_args!($($argument)*));
    }};
}
use log;

/// `CLOCK_MONOTONIC` in nanoseconds, which is the clock of the tables.
fn now() -> u64 {
    cordage_link::clock::nanos(cordage_link::clock::now())
}

const MILLISECOND: u64 = 1_000_000;

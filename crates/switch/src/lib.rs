//! An Ethernet switch for containers and virtual machines, with the tenants and limits of a policy.
//!
//! [`run`] is the switch, and an [`Admin`] tells a running one what to do. A [`service`] is a process
//! that a port's frames are chained through.

mod admin;
mod capture;
mod control;
mod engine;
mod fabric;
mod forwarding;
mod janitor;
mod options;
mod ports;
pub mod report;
pub mod service;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

pub use self::admin::Admin;
pub use self::capture::Capture;
pub use self::engine::run;
pub use self::forwarding::{Mac, Vlans};
pub use self::options::{Address, Attach, PortOptions, Share, SwitchOptions};

fn log(line: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("cordage: {line}\n").as_bytes());
}

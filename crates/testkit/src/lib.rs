//! Runs real programs on private fabrics, for cordage's tests and benchmarks.
//!
//! A [`Fabric`] is the one place that decides how a fabric is set up and how a program is started
//! on it. Every helper panics on failure and shows what the program printed.
//!
//! ```no_run
//! use cordage_testkit::Fabric;
//!
//! let fabric = Fabric::new();
//! let port = fabric.free_port();
//! let pingpong = fabric.run("ibv_rc_pingpong").args(["-p", &port.to_string()]);
//! let (_, client) = pingpong.clone().serve(port, pingpong.arg("127.0.0.1"));
//! client.assert_contains("1000 iters");
//! fabric.assert_carried(2000, 2000 * 4096);
//! ```

mod c_program;
mod command;
mod confine;
mod example;
mod fabric;
mod guest;
pub mod hpcc;
mod mode;
mod nbd;
mod paths;
mod port;
mod process;
mod skip;
mod switch;
mod terminal;
mod wait;

pub use c_program::CProgram;
pub use command::Command;
pub use confine::{NOBODY, PRIVATE_ADDRESS};
pub use example::{build_example, example};
pub use fabric::{Cluster, Fabric, Setup};
pub use guest::SoftRoce;
pub use mode::Mode;
pub use nbd::NbdClient;
pub use paths::{repository, target_dir};
pub use process::{Output, Process};
pub use rustix::process::Signal;
pub use skip::{have_program, is_root, skip};
pub use switch::{Container, Switch};
pub use terminal::Terminal;
pub use wait::wait_until;

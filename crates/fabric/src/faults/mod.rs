//! Fault rules and captures, as an endpoint applies them.
//!
//! While none applies, each hook on the data path costs one look at [`Faults::is_on`]. While one does,
//! no shortcut runs from or to the endpoint, and a frame holds at most one datagram's worth of payload.
//!
//! `reviewing` is locked after an inbound link and before everything else; `traffic` after a queue pair
//! and before an outbound link; then `rules` or `taps`, and `real_hosts` last.

mod armed;
mod board;
mod capture;
mod card;
mod connections;
mod frames;
mod held;
mod hosts;
mod pcapng;
mod state;
mod verbs;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

pub use cordage_fault::{Action, Mistake, Op, Rule, parse_file};
use cordage_transport::Lock;

pub use self::board::{Board, Entry};
pub use self::capture::Offer;
pub(crate) use self::frames::Verdict;
pub use self::pcapng::{count_packets, ethernet_header, file_header, put_parts};

/// The variable in which `cordage run` lists the runs that a process belongs to: for each, its number
/// in hexadecimal, a colon and its first process's id, with blanks between runs.
pub const RUNS: &str = "CORDAGE_RUNS";
/// The variable that names a file, begun with [`file_header`], to which every frame is added.
pub const CAPTURE: &str = "CORDAGE_CAPTURE";

/// The runs in [`RUNS`], each with its first process.
pub fn runs() -> Vec<(u64, u32)> {
    let parse = |run: &str| {
        let (number, process) = run.split_once(':')?;
        Some((u64::from_str_radix(number, 16).ok()?, process.parse().ok()?))
    };
    std::env::var(RUNS).unwrap_or_default().split_whitespace().filter_map(parse).collect()
}

/// The abstract socket on which a run's first process says that it is about to exit. The connection
/// ends when the run's rules have been reported.
pub fn farewell_address(run: u64) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("cordage-run-{run:x}"))
}

#[derive(Default)]
pub(crate) struct Faults {
    on: AtomicBool,
    /// Whether a rule has taken the port down, or killed the device.
    down: AtomicBool,
    dead: AtomicBool,
    /// An operation has set off a change of state, which has yet to be made.
    set_off: AtomicBool,
    reviewing: Lock<()>,
    rules: Lock<armed::Rules>,
    traffic: Lock<held::Traffic>,
    taps: Lock<capture::Taps>,
    pub(crate) victims: crate::card::Victims,
    /// The LIDs and names of the cluster's hosts, if a rule has needed them.
    real_hosts: Lock<Vec<(u16, String)>>,
}

impl Faults {
    /// Whether a rule or a capture applies to the endpoint.
    #[inline(always)]
    pub(crate) fn is_on(&self) -> bool {
        self.on.load(Ordering::Relaxed)
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.dead.load(Ordering::SeqCst)
    }
}

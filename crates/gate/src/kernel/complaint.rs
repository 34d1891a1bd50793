//! Turns libbpf's failures, and what it prints about them, into errors that an operator can act on.

use std::cell::RefCell;
use std::sync::Once;
use std::{fmt, io};

use libbpf_rs::{ErrorKind, PrintLevel};
use rustix::thread::CapabilitySet;

/// The verifier's log ends with the fault, and this many lines are shown.
const SHOWN_LINES: usize = 6;

thread_local!(static PRINTED: RefCell<String> = const { RefCell::new(String::new()) });

/// A failure of libbpf, with its warnings.
pub(super) struct Complaint {
    error: libbpf_rs::Error,
    printed: String,
}

/// Does some work in libbpf, which prints nothing meanwhile.
pub(super) fn listen<T>(work: impl FnOnce() -> libbpf_rs::Result<T>) -> Result<T, Complaint> {
    static CAPTURE: Once = Once::new();
    CAPTURE.call_once(|| {
        let keep = |_, text: String| PRINTED.with_borrow_mut(|printed| printed.push_str(&text));
        libbpf_rs::set_print(Some((PrintLevel::Warn, keep)));
    });
    let result = work();
    let printed = PRINTED.take();
    result.map_err(|error| Complaint { error, printed })
}

impl fmt::Display for Complaint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let log = self.printed.split_once("-- BEGIN PROG LOAD LOG --\n");
        let log = log.and_then(|(_, rest)| rest.split_once("-- END PROG LOAD LOG --"));
        let lines: Vec<_> = match log {
            // The lines of source and the verifier's words, without instructions and registers.
            Some((log, _)) => log
                .lines()
                .filter(|line| !line.starts_with(|first: char| first.is_ascii_digit()))
                .filter(|line| !["processed ", "from "].iter().any(|s| line.starts_with(s)))
                .collect(),
            None => self.printed.lines().map(|line| line.trim_start_matches("libbpf: ")).collect(),
        };
        if lines.is_empty() {
            return write!(f, " {:#}", self.error);
        }
        for line in &lines[lines.len().saturating_sub(SHOWN_LINES)..] {
            // The text comes from an object file, and goes to a terminal.
            write!(f, "\n    {}", line.replace(char::is_control, " "))?;
        }
        Ok(())
    }
}

/// Without `CAP_PERFMON` the verifier has other rules, under which only some kernels take the program.
pub(super) fn check_capabilities() -> io::Result<()> {
    let held = rustix::thread::capabilities(None)?.effective;
    let missing: Vec<_> =
        [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")]
            .into_iter()
            .filter(|(needed, _)| !held.intersects(*needed | CapabilitySet::SYS_ADMIN))
            .map(|(_, name)| name)
            .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let text = format!(
        "the gate needs {}: start the daemon as root, or grant it CAP_BPF and CAP_PERFMON \
         (AmbientCapabilities= in a systemd unit, --cap-add for a container)",
        missing.join(" and ")
    );
    Err(io::Error::new(io::ErrorKind::PermissionDenied, text))
}

/// Why the gate's own maps or program were refused.
pub(super) fn explain(complaint: Complaint) -> io::Error {
    if let Err(error) = cordage_ring::gate::probe() {
        return error;
    }
    let has_log = complaint.printed.contains("PROG LOAD LOG");
    let (kind, cause) = match complaint.error.kind() {
        ErrorKind::PermissionDenied if !has_log => (
            io::ErrorKind::PermissionDenied,
            "the gate needs CAP_BPF and CAP_PERFMON outside any user namespace, and no security \
             module that forbids BPF",
        ),
        ErrorKind::PermissionDenied | ErrorKind::InvalidInput | ErrorKind::Unsupported => (
            io::ErrorKind::Unsupported,
            "the gate needs Linux 5.19 or later with the BPF compiler (net.core.bpf_jit_enable), \
             and this kernel refuses it",
        ),
        _ => (io::ErrorKind::Other, "cannot load the gate"),
    };
    io::Error::new(kind, format!("{cause}:{complaint}"))
}

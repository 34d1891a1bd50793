//! `cordage capture`: the traffic of running processes, as pcapng.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cordage_fabric::Fabric;
use cordage_fabric::faults::{Board, Offer, Rule, count_packets, file_header};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, RecvFlags};

use crate::FabricOption;

/// How often it looks whether the process, or the daemon, is still there.
pub const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The frames taken from one socket before the others, and signals, have their turn.
const BATCH: usize = 1024;
const MAX_SENDERS: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// Under a daemon, the tenant to capture [default: your own; for an operator, all]
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,

    /// One process, by the id that `cordage status` shows; the capture ends with it [default: all]
    #[arg(long)]
    pid: Option<u32>,

    /// Only these frames, by the keys of fault rules: process, host, device, peer, qp and op
    #[arg(long = "match", value_name = "KEY=VALUE,...")]
    filter: Option<String>,

    /// Stop after this long, such as 10s [default: at SIGINT or SIGTERM]
    #[arg(long, value_name = "TIME", value_parser = cordage_units::duration)]
    duration: Option<Duration>,

    /// Stop after the frame that brings the packets to this many
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// The pcapng file to write, or - for standard output
    file: PathBuf,
}

/// Makes a capture file. It will hold payloads, so it is for its owner alone.
pub fn create(path: &Path) -> Result<File> {
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot write the capture {path:?}"))
}

/// The same, or standard output for `-`.
pub fn open(path: &Path) -> Result<File> {
    if path.as_os_str() != "-" {
        return create(path);
    }
    ensure!(!io::stdout().is_terminal(), "a capture is binary; name a file or a pipe");
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

/// What SIGINT, SIGTERM and SIGHUP set from now on.
pub fn stop_flag() -> Result<Arc<AtomicBool>> {
    let stopped = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        signal_hook::flag::register(signal, stopped.clone())?;
    }
    Ok(stopped)
}

struct Writer {
    out: BufWriter<File>,
    /// Those that offer their own frames, whose arrivals therefore are not written again.
    senders: HashSet<(u32, u32)>,
    packets: u64,
    limit: u64,
    message: Vec<u8>,
}

impl Writer {
    /// Writes a batch of the frames that are waiting. True if there may be more.
    fn drain(&mut self, socket: &OwnedFd) -> io::Result<bool> {
        for _ in 0..BATCH {
            let len = match net::recv(socket, &mut self.message[..], RecvFlags::DONTWAIT) {
                Ok((len @ 1.., _)) if self.packets < self.limit => len,
                _ => return self.out.flush().map(|()| false),
            };
            // The processes may be a tenant's, and this an operator's.
            let Some(offer) = Offer::parse(&self.message[..len]) else { continue };
            let Some(packets) = count_packets(offer.blocks) else { continue };
            if offer.is_echo && self.senders.contains(&offer.sender) {
                continue;
            }
            if offer.is_departure && self.senders.len() < MAX_SENDERS {
                self.senders.insert(offer.sender);
            }
            self.out.write_all(offer.blocks)?;
            self.packets += packets;
        }
        Ok(true)
    }
}

/// The tenant of a process, if it is on the fabric.
fn find(fabric: &Fabric, pid: u32) -> Result<Option<Option<String>>> {
    Ok(fabric.snapshot()?.endpoints.into_iter().find(|it| it.pid == pid).map(|it| it.tenant))
}

pub fn capture(options: Options) -> Result<()> {
    let Options { fabric, mut tenant, pid, filter, duration, count, file } = options;
    let keys = Vec::from_iter(pid.map(|pid| format!("pid={pid}")).into_iter().chain(filter));
    let filter = Rule::capture(&format!("capture:{}", keys.join(",")))?;
    let fabric = Fabric::open(&fabric.options()?)?;
    if let Some(pid) = pid {
        let why =
            || format!("no process that you may see has the id {pid}; `cordage status` lists them");
        tenant = tenant.or(find(&fabric, pid)?.with_context(why)?);
    }
    let mut boards = Board::all(&fabric, tenant, true)?;
    ensure!(!boards.is_empty(), "the fabric has no tenant that you may capture");
    let out = open(&file)?;
    let mut writer = Writer {
        out: BufWriter::with_capacity(1 << 18, out),
        senders: HashSet::new(),
        packets: 0,
        limit: count.unwrap_or(u64::MAX),
        message: vec![0; Offer::MAX_LEN],
    };
    writer.out.write_all(&file_header())?;
    writer.out.flush()?;

    let stopped = stop_flag()?;
    let taps = boards.iter_mut().map(|board| board.capture(&filter));
    let (entries, sockets): (Vec<_>, Vec<_>) = taps.collect::<Result<_, _>>()?;

    // Those who have begun wait for their frames to be read, so this cannot wait for the others.
    let (start, mut announced) = (Instant::now(), false);
    let mut next_look = start;
    while writer.packets < writer.limit && !stopped.load(Ordering::Relaxed) {
        let (now, left) = (Instant::now(), duration.map(|it| it.saturating_sub(start.elapsed())));
        if !announced {
            let behind = boards.iter().map(|board| board.publish(Duration::ZERO));
            let behind = behind.collect::<Result<Vec<_>, _>>()?.concat();
            announced = behind.is_empty() || now > start + 40 * LOOK_EVERY;
            if announced {
                writeln!(io::stderr(), "cordage: capturing to {file:?}")?;
            }
        }
        if now >= next_look {
            next_look = now + LOOK_EVERY;
            if pid.is_some_and(|pid| !matches!(find(&fabric, pid), Ok(Some(_)))) {
                break;
            }
        }
        let patience = if announced { LOOK_EVERY } else { Duration::from_millis(2) };
        let mut fds: Vec<_> = sockets.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let timeout = Timespec::try_from(left.map_or(patience, |left| left.min(patience)))?;
        // An interruption is one more turn.
        let _ = poll(&mut fds, Some(&timeout));
        if left == Some(Duration::ZERO)
            || fds.iter().any(|it| it.revents().contains(PollFlags::HUP))
        {
            break;
        }
        sockets.iter().try_for_each(|socket| writer.drain(socket).map(drop))?;
    }

    let mut missed = 0;
    for ((board, entry), socket) in boards.iter().zip(&entries).zip(&sockets) {
        board.remove(entry);
        net::shutdown(socket, net::Shutdown::Read)?;
        while writer.drain(socket)? {}
        let counts = board.recount(entry);
        missed = counts.matched.saturating_sub(counts.fired).saturating_add(missed);
    }
    report(writer.packets, missed)
}

/// Says how a capture has ended.
pub fn report(packets: u64, missed: u64) -> Result<()> {
    writeln!(io::stderr(), "cordage: captured {packets} packets")?;
    if missed > 0 {
        writeln!(
            io::stderr(),
            "cordage: warning: {missed} frames were not read in time, and are missing"
        )?;
    }
    Ok(())
}

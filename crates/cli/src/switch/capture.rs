//! `cordage switch capture`: a port's frames, as pcapng.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use cordage_switch::Admin;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::capture::{LOOK_EVERY, open, report, stop_flag};

#[derive(clap::Args)]
pub struct Options {
    /// The port
    port: String,
    /// The pcapng file to write, or - for standard output
    file: PathBuf,
    /// Stop after this long, such as 10s [default: at SIGINT or SIGTERM, or when the port goes]
    #[arg(long, value_name = "TIME", value_parser = cordage_units::duration)]
    duration: Option<Duration>,
    /// Stop after this many frames
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
}

pub fn capture(admin: Admin, Options { port, file, duration, count }: Options) -> Result<()> {
    let mut capture = admin.capture(&port)?;
    let (mut out, stopped) = (BufWriter::with_capacity(1 << 18, open(&file)?), stop_flag()?);
    out.write_all(&capture.file_header())?;
    writeln!(io::stderr(), "cordage: capturing to {file:?}")?;
    let (start, mut packets, mut patience) = (Instant::now(), 0, Duration::ZERO);
    while count != Some(packets) {
        let left = duration.map_or(LOOK_EVERY, |all| all.saturating_sub(start.elapsed()));
        let is_over = left.is_zero() || stopped.load(std::sync::atomic::Ordering::Relaxed);
        if is_over {
            capture.stop();
        }
        let timeout = Timespec::try_from(patience.min(left))?;
        if !is_over && poll(&mut [PollFd::new(&capture, PollFlags::IN)], Some(&timeout)) != Ok(1) {
            out.flush()?;
            patience = LOOK_EVERY;
            continue;
        }
        let Some(block) = capture.block()? else { break };
        out.write_all(block)?;
        (packets, patience) = (packets + 1, Duration::ZERO);
    }
    out.flush()?;
    if count == Some(packets) {
        // Only its end says what was missed.
        capture.stop();
        while capture.block()?.is_some() {}
    }
    report(packets, capture.missed())
}

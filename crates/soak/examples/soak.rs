//! The program behind `make soak`. It is an example so that `cordage` stays the only binary.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::Parser;
use cordage_soak::Soak;

/// Runs verified workloads on three hosts while their processes and links fail. It needs root.
#[derive(Parser)]
struct Options {
    /// How long faults go on for, such as 90s or 1h
    #[arg(long, value_parser = time, default_value = "1h")]
    time: Duration,
    /// What picks the faults [default: from the clock]
    #[arg(long)]
    seed: Option<u64>,
    /// Print each event and each sample
    #[arg(long)]
    verbose: bool,
}

fn time(text: &str) -> Result<Duration, String> {
    cordage_units::duration(text.trim()).map_err(|why| format!("it {why}"))
}

fn main() -> ExitCode {
    let Options { time, seed, verbose } = Options::parse();
    let seed =
        seed.unwrap_or_else(|| SystemTime::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs()));
    eprintln!("Soaking for {time:?} with seed {seed}.");
    match (Soak { time, seed, verbose, flaw: None }).run() {
        Some(Ok(summary)) => {
            print!("{summary}");
            return ExitCode::SUCCESS;
        }
        Some(Err(failure)) => eprintln!("{failure}"),
        None => {}
    }
    ExitCode::FAILURE
}

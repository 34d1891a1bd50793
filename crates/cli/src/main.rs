//! The `cordage` command.

mod run;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

/// An RDMA network card made of software.
#[derive(Parser)]
#[command(name = "cordage", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with the RDMA device cordage0
    Run(run::Options),
}

/// The option that every subcommand shares.
#[derive(Args)]
struct FabricOption {
    /// The fabric's directory; programs reach each other when they share one
    #[arg(long, value_name = "DIR", env = "CORDAGE_FABRIC")]
    fabric: Option<PathBuf>,
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Run(options) => {
            let Err(error) = run::run(options);
            report(&error, run::exit_status(&error))
        }
    }
}

fn report(error: &anyhow::Error, status: u8) -> ExitCode {
    eprintln!("cordage: {error:#}");
    ExitCode::from(status)
}

//! The options of `cordage run` that break or record the program.

use std::io::Write;
use std::path::{self, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use cordage_fabric::Options;
use cordage_fabric::faults::{CAPTURE, RUNS, file_header};

use super::keeper::Keeper;

#[derive(clap::Args)]
pub struct Launch {
    /// Break the program's device by a rule, such as drop:rate=1%,seed=7; see `cordage fault --help`
    #[arg(long, value_name = "RULE")]
    fault: Vec<String>,

    /// A file with a fault rule on each line
    #[arg(long, value_name = "FILE")]
    faults: Vec<PathBuf>,

    /// Write the program's traffic to a pcapng file, for Wireshark and tshark
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
}

impl Launch {
    /// Prepares for `command` to replace this process, which must have one thread. Dropping the result
    /// says that it did not.
    pub fn prepare(self, command: &mut Command, fabric: &Options) -> Result<Option<Keeper>> {
        let rules = super::read_rules(&self.fault, &self.faults)?;
        if let Some(path) = self.capture {
            ensure!(
                path.as_os_str() != "-" && path.metadata().map_or(true, |it| it.is_file()),
                "--capture needs a regular file, not {path:?}; `cordage capture` can write to a pipe"
            );
            crate::capture::create(&path)?.write_all(&file_header())?;
            command.env(CAPTURE, path::absolute(path)?);
        }
        if rules.is_empty() {
            return Ok(None);
        }
        let keeper = Keeper::start(fabric, &rules)?;
        let outer = std::env::var(RUNS).unwrap_or_default();
        command.env(RUNS, format!("{outer} {:x}:{}", keeper.run, std::process::id()).trim_start());
        Ok(Some(keeper))
    }
}

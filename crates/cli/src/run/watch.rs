//! `--trace` and `--explain`.

use std::fs::File;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use cordage_fabric::explain::{EXPLAIN, Log, TRACE};

#[derive(clap::Args)]
#[group(id = "watch")]
pub struct Options {
    /// Print each verbs call and completion, on standard error or at the end of FILE
    #[arg(long, value_name = "FILE", require_equals = true)]
    trace: Option<Option<PathBuf>>,

    /// Print the cause of each refused call and failed completion, and mistakes that hardware
    /// punishes only sometimes, on standard error or at the end of FILE
    #[arg(long, value_name = "FILE", require_equals = true)]
    explain: Option<Option<PathBuf>>,
}

impl Options {
    /// Tells the program's library. That has nowhere to complain, so mistakes are found here.
    pub fn apply(&self, command: &mut Command) -> Result<()> {
        for (variable, wish) in [(TRACE, &self.trace), (EXPLAIN, &self.explain)] {
            let value = match wish {
                None => std::env::var_os(variable).unwrap_or_default(),
                Some(None) => "on".into(),
                Some(Some(file)) => std::path::absolute(file)?.into(),
            };
            let Some(log) = Log::parse(&value).map_err(|why| anyhow!("{variable} {why}"))? else {
                continue;
            };
            if let Some(path) = log.file() {
                let opened = File::options().append(true).create(true).open(path);
                opened.with_context(|| format!("cannot write to {path:?}"))?;
            }
            command.env(variable, value);
        }
        Ok(())
    }
}

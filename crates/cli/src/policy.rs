//! `cordage policy`: an operator's commands.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, Subcommand};
use cordage_daemon::{Command, Operator, Subject};

pub type Options = crate::Family<Action>;

#[derive(Subcommand)]
pub enum Action {
    /// Check a config file, without a daemon
    Check {
        /// The config file
        file: PathBuf,
    },
    /// Print the policy in force
    Show {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Have the daemon read its config file again, and apply it to running connections
    Reload,
    /// Hold the frames from and to a tenant or a process
    Suspend(Whom),
    /// Undo a suspension, or let a tenant that was cut off attach again
    Resume(Whom),
    /// Detach a tenant's processes, or one process, and drop their frames
    CutOff(Whom),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Whom {
    /// A tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,

    /// A process, by the id that `cordage status` shows
    #[arg(long)]
    pid: Option<u32>,
}

impl Whom {
    fn subject(self) -> Subject {
        let subject = self.tenant.map(Subject::Tenant).or(self.pid.map(Subject::Process));
        subject.expect("clap requires one of the two")
    }
}

pub fn policy(options: Options) -> Result<()> {
    let daemon = || Operator::connect(&options.fabric.options()?.directory());
    let text = match options.action {
        Action::Check { file } => check(&file),
        Action::Show { json } => daemon()?.show_policy(json),
        Action::Reload => daemon()?.reload(),
        Action::Suspend(whom) => daemon()?.command(Command::Suspend, whom.subject()),
        Action::Resume(whom) => daemon()?.command(Command::Resume, whom.subject()),
        Action::CutOff(whom) => daemon()?.command(Command::CutOff, whom.subject()),
    }?;
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}

fn check(file: &Path) -> Result<String> {
    let config = cordage_daemon::read_config(file)?;
    for warning in config.warnings() {
        writeln!(io::stderr(), "cordage: warning: {warning}")?;
    }
    let tenants = config.tenants.len();
    Ok(format!("{file:?} is valid: {tenants} tenant{}", if tenants == 1 { "" } else { "s" }))
}

//! `cordage daemon`: serves a managed fabric.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cordage_daemon::SYSTEM_CONFIG;

use crate::FabricOption;

#[derive(clap::Args)]
#[command(mut_arg("fabric", |option| option.help(
    "The directory to serve [default: $CORDAGE_FABRIC, or /run/cordage for root and \
     /dev/shm/cordage-UID for others]"
)))]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// The policy [default: for root, /etc/cordage/cordage.toml if it exists; otherwise each user
    /// is an unlimited tenant that reaches only itself]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn daemon(options: Options) -> Result<()> {
    let directory = options.fabric.options()?.fabric.unwrap_or_else(cordage_daemon::default_fabric);
    let config = config_file(options.config.as_deref());
    cordage_daemon::serve_with(&directory, config, crate::status::add_bulletins)?;
    cordage_stream::Home::remove_forsaken();
    Ok(())
}

/// The policy that was named, or else root's.
pub fn config_file(named: Option<&Path>) -> Option<&Path> {
    let system = Path::new(SYSTEM_CONFIG);
    // One that cannot be looked at is an error later, and never a fabric without limits.
    let applies = rustix::process::geteuid().is_root() && system.try_exists().unwrap_or(true);
    named.or(applies.then_some(system))
}

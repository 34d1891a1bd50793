//! `--sockets`: preloads the library that gives TCP connections channels.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cordage_fabric::{Fabric, Mode, Options};
use cordage_stream::Home;

use super::shims;

const AFTER: &str = "CORDAGE_SOCKETS_AFTER";
/// The library counts a descriptor's uses in 16 bits.
const MOST_USES: u32 = 60_000;

#[derive(clap::Args)]
#[group(skip)]
pub struct Launch {
    /// Carry the program's TCP connections over the fabric, where the peer does the same
    #[arg(long)]
    pub sockets: bool,
}

/// Where an embedded fabric's channels are.
const HOME: &str = "sockets";

/// Where the channels of every user are, of which root can read all.
pub fn homes(fabric: &Fabric) -> Vec<PathBuf> {
    match fabric.is_managed() {
        true => Home::all_of_managed(fabric.path()),
        false => vec![fabric.path().join(HOME)],
    }
}

/// Makes a place for this user's channels, and clears away what earlier programs left.
fn make_home(fabric: &Fabric) -> Result<PathBuf> {
    Home::remove_forsaken();
    let (path, home) = if fabric.is_managed() {
        Home::of_managed(fabric.path())
    } else {
        let path = std::path::absolute(fabric.path().join(HOME))?;
        (path.clone(), Home::open(&path))
    };
    home.with_context(|| format!("cannot keep channels in {path:?}"))?.sweep();
    Ok(path)
}

impl Launch {
    /// Adds the library to the command's preloads, or takes out that of an outer `cordage run`.
    pub fn prepare(&self, command: &mut Command, fabric: &Fabric, options: &Options) -> Result<()> {
        let preloads = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD");
        let mut preloads: Vec<_> =
            preloads.and_then(|(_, list)| list).into_iter().flat_map(env::split_paths).collect();
        preloads.retain(|library| {
            !library.file_name().is_some_and(|it| it.as_bytes().starts_with(b"cordage-sockets-"))
        });
        if self.sockets {
            let after = env::var_os(AFTER).unwrap_or_default();
            let after = after.to_string_lossy();
            let valid = after.trim().parse().is_ok_and(|uses: u32| uses <= MOST_USES);
            ensure!(after.is_empty() || valid, "{AFTER} must be a number from 0 to {MOST_USES}");

            command.env("CORDAGE_SOCKETS_DIR", make_home(fabric)?);
            let path = match (fabric.is_managed(), fabric.check(options)?) {
                (false, _) => "shared",
                (true, Mode::Direct) => "any",
                (true, _) => "daemon",
            };
            command.env("CORDAGE_SOCKETS_PATH", path);
            preloads.insert(preloads.len().saturating_sub(1), shims::SOCKETS.path()?);
        }
        command.env("LD_PRELOAD", env::join_paths(preloads)?);
        Ok(())
    }
}

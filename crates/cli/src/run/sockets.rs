//! `--sockets`: preloads the library that gives TCP connections channels.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cordage_fabric::{Fabric, Mode, Options};
use cordage_stream::Home;

use super::cache::Cache;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sockets.so"));
const NAME: &str = concat!("cordage-sockets-", env!("CORDAGE_SOCKETS_HASH"), ".so");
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

/// Where this user's channels are. A daemon's directory is not its clients' to write.
pub fn home(fabric: &Fabric) -> PathBuf {
    if !fabric.is_managed() {
        return fabric.path().join("sockets");
    }
    let (user, folder) = (rustix::process::geteuid().as_raw(), fabric.path().metadata());
    let (device, inode) = folder.map_or((0, 0), |folder| (folder.dev(), folder.ino()));
    format!("/dev/shm/cordage-sockets-{device:x}-{inode:x}-{user}").into()
}

/// The same for every user that has one, of which root can read all.
pub fn homes(fabric: &Fabric) -> Vec<PathBuf> {
    let own = home(fabric);
    let prefix = own.to_string_lossy().trim_end_matches(|it: char| it.is_ascii_digit()).to_owned();
    let others = own.parent().filter(|_| fabric.is_managed()).and_then(|it| it.read_dir().ok());
    let Some(entries) = others else { return vec![own] };
    let paths = entries.flatten().map(|entry| entry.path());
    paths.filter(|path| path.to_string_lossy().starts_with(&prefix)).collect()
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

            let home = std::path::absolute(home(fabric))?;
            Home::open(&home).with_context(|| format!("cannot keep channels in {home:?}"))?.sweep();
            command.env("CORDAGE_SOCKETS_DIR", home);
            let path = match (fabric.is_managed(), fabric.check(options)?) {
                (false, _) => "shared",
                (true, Mode::Direct) => "any",
                (true, _) => "daemon",
            };
            command.env("CORDAGE_SOCKETS_PATH", path);
            preloads.insert(preloads.len().saturating_sub(1), Cache::open()?.store(NAME, LIBRARY)?);
        }
        command.env("LD_PRELOAD", env::join_paths(preloads)?);
        Ok(())
    }
}

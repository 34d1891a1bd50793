//! Reading the operator's files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use cordage_policy::{Config, Name};
use nix::unistd::{Group, User};

/// Reads a file, and one byte more than `limit` at most, so that its user can refuse it.
pub(crate) fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {path:?}"))?;
    Ok(bytes)
}

/// Reads and checks a config file. An error names the file and the line.
pub fn read_config(path: &Path) -> Result<Config> {
    let text = String::from_utf8(read(path, cordage_policy::config::MAX_LEN)?);
    let text = text.with_context(|| format!("{path:?} is not UTF-8 text"))?;
    let resolve = |name: Name<'_>| match name {
        Name::User(name) => Some(User::from_name(name).ok()??.uid.as_raw()),
        Name::Group(name) => Some(Group::from_name(name).ok()??.gid.as_raw()),
    };
    let mut config = Config::parse(&text, resolve).map_err(|error| anyhow!("{path:?}: {error}"))?;
    if let Some(cluster) = &mut config.cluster {
        cluster.anchor(std::path::absolute(path)?.parent().unwrap_or(path));
    }
    Ok(config)
}

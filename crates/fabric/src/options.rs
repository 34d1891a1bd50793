//! How a process attaches to a fabric.

use std::env;
use std::path::PathBuf;

use crate::error::{Error, Result};

/// How a process attaches to a fabric.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The fabric directory, which is made if it is missing. `None` is `/dev/shm/cordage-UID`.
    pub fabric: Option<PathBuf>,
    /// Whether WRITE and READ may use `process_vm_writev` and `process_vm_readv`, from this process
    /// and into it.
    pub shortcuts: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { fabric: None, shortcuts: true }
    }
}

impl Options {
    /// The defaults, changed by `CORDAGE_FABRIC` and by `CORDAGE_SHORTCUTS` (`on` or `off`).
    pub fn from_env() -> Result<Self> {
        let fabric =
            env::var_os("CORDAGE_FABRIC").filter(|path| !path.is_empty()).map(PathBuf::from);
        let shortcuts = env::var_os("CORDAGE_SHORTCUTS").unwrap_or_default();
        let shortcuts = match shortcuts.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "on" | "1" | "yes" | "true" => true,
            "off" | "0" | "no" | "false" => false,
            _ => return Err(Error::invalid("CORDAGE_SHORTCUTS must be on or off")),
        };
        Ok(Self { fabric, shortcuts })
    }

    /// The defaults, on the fabric in `directory`.
    pub fn in_directory(directory: impl Into<PathBuf>) -> Self {
        Self { fabric: Some(directory.into()), ..Self::default() }
    }
}

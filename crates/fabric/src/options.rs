//! How a process attaches to a fabric.

use std::env;
use std::path::{Path, PathBuf};

use cordage_link::calls::{Mode, SOCKET, SYSTEM_FABRIC};
use cordage_link::pool::MAX_BUDGET;
use cordage_link::ports::HostName;

use crate::error::{Error, Result};

/// How a process attaches to a fabric.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The fabric directory, which is made if it is missing. `None` is `/run/cordage` if a daemon
    /// serves that, and otherwise `/dev/shm/cordage-UID`.
    pub fabric: Option<PathBuf>,
    /// How frames are to leave the process. `None` is the fastest way that policy and the kernel allow.
    pub mode: Option<Mode>,
    /// Whether WRITE and READ may use `process_vm_writev`, `process_vm_readv` and mappable memory, from
    /// this process and into it. Without it, `remap` does nothing.
    pub shortcuts: bool,
    /// Whether memory that is registered for peers' WRITEs or READs is moved to where they can map it.
    /// That can change what the memory means: `docs/memory.md` says how.
    pub remap: bool,
    /// A processor that the progress thread takes for itself, and on which it never sleeps.
    pub progress_cpu: Option<usize>,
    /// The bytes that the large rings of busy links into this process may take. It is used in steps of
    /// 512 KiB, up to the default of 8 MiB.
    pub pool: u64,
    /// The virtual host to be on, which has LIDs and GIDs of its own. `None` is the real host.
    pub host: Option<HostName>,
    /// Which of the host's devices to open, below [`MAX_DEVICES`](crate::limits::MAX_DEVICES), or
    /// [`Options::ROCE`].
    pub device: u8,
    /// The real device that the endpoint stands beside.
    pub(crate) card: Option<String>,
}

/// An environment variable that is on or off.
fn switch(name: &str, default: bool) -> Option<bool> {
    let value = env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" => Some(default),
        "on" | "1" | "yes" | "true" => Some(true),
        "off" | "0" | "no" | "false" => Some(false),
        _ => None,
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            fabric: None,
            mode: None,
            shortcuts: true,
            remap: false,
            progress_cpu: None,
            pool: MAX_BUDGET,
            host: None,
            device: 0,
            card: None,
        }
    }
}

impl Options {
    /// The [device](Options::device) that speaks RoCEv2, which a daemon may offer.
    pub const ROCE: u8 = cordage_link::ethernet::DEVICE;

    /// The defaults, changed by `CORDAGE_FABRIC`, `CORDAGE_MODE`, `CORDAGE_HOST`, `CORDAGE_POOL`,
    /// `CORDAGE_PROGRESS_CPU`, and `CORDAGE_SHORTCUTS` and `CORDAGE_REMAP` (`on` or `off`).
    pub fn from_env() -> Result<Self> {
        let fabric =
            env::var_os("CORDAGE_FABRIC").filter(|path| !path.is_empty()).map(PathBuf::from);
        let shortcuts = switch("CORDAGE_SHORTCUTS", true)
            .ok_or(Error::invalid("CORDAGE_SHORTCUTS must be on or off"))?;
        let remap = switch("CORDAGE_REMAP", false)
            .ok_or(Error::invalid("CORDAGE_REMAP must be on or off"))?;
        let cpu = env::var_os("CORDAGE_PROGRESS_CPU").filter(|cpu| !cpu.is_empty());
        let cpu = cpu.map(|cpu| cpu.to_string_lossy().trim().parse()).transpose();
        let progress_cpu =
            cpu.map_err(|_| Error::invalid("CORDAGE_PROGRESS_CPU must be a processor's number"))?;
        let mode = env::var_os("CORDAGE_MODE").filter(|mode| !mode.is_empty());
        let mode = mode.map(|mode| mode.to_string_lossy().parse()).transpose();
        let mode =
            mode.map_err(|_| Error::invalid("CORDAGE_MODE must be direct, gate or relay"))?;
        let host = env::var_os("CORDAGE_HOST").filter(|host| !host.is_empty());
        let host = host.map(|host| host.to_string_lossy().parse()).transpose().map_err(|_| {
            Error::invalid(
                "CORDAGE_HOST must be 1 to 32 letters, digits, dots, hyphens and underscores",
            )
        })?;
        let pool = env::var_os("CORDAGE_POOL").filter(|size| !size.is_empty());
        let pool = pool.map_or(Ok(MAX_BUDGET), |size| cordage_units::size(&size.to_string_lossy()));
        let pool = pool.map_err(|_| Error::invalid("CORDAGE_POOL must be a size, such as 2MiB"))?;
        Ok(Self { fabric, mode, shortcuts, remap, progress_cpu, pool, host, ..Self::default() })
    }

    /// The fabric directory that these options lead to now.
    pub fn directory(&self) -> PathBuf {
        let system = Path::new(SYSTEM_FABRIC);
        match &self.fabric {
            Some(chosen) => chosen.clone(),
            None if system.join(SOCKET).exists() => system.into(),
            None => format!("/dev/shm/cordage-{}", rustix::process::geteuid().as_raw()).into(),
        }
    }

    /// The defaults, on the fabric in `directory`.
    pub fn in_directory(directory: impl Into<PathBuf>) -> Self {
        Self { fabric: Some(directory.into()), ..Self::default() }
    }
}

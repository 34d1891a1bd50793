//! The kernel's Soft-RoCE in an emulated machine, as a reference device.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Command, Fabric, have_program, paths, repository};

/// Throwaway QEMU guests that have the device `rxe0`, by way of `scripts/rxe-guest`.
///
/// A guest takes some ten seconds to boot, so give each one a whole batch of work.
pub struct SoftRoce {
    shared: TempDir,
}

impl SoftRoce {
    /// Prepares for guests, or [skips](crate::skip) the test if this machine cannot run them.
    #[track_caller]
    pub fn new() -> Option<Self> {
        if !cfg!(target_arch = "x86_64") || !have_program("qemu-system-x86_64") {
            crate::skip("the Soft-RoCE guest needs an x86-64 machine with QEMU");
            return None;
        }
        let kernel = Command::host(repository().join("scripts/rxe-guest")).arg("--kernel").output();
        if !kernel.status.success() {
            crate::skip(kernel.stderr.trim());
            return None;
        }
        let guest =
            Self { shared: TempDir::with_prefix("cordage-guest-").expect("make a directory") };
        guest.stage(paths::cordage());
        Some(guest)
    }

    /// A directory that guests can write, at the same path. It is their working directory and
    /// first on their `PATH`, and it holds `cordage`.
    pub fn shared(&self) -> &Path {
        self.shared.path()
    }

    /// Copies a program into the [shared](Self::shared) directory.
    #[track_caller]
    pub fn stage(&self, file: impl AsRef<Path>) {
        Command::host("install").args([file.as_ref(), self.shared()]).succeed();
    }

    /// `program`, run as root in a fresh guest. Its standard error joins its standard output.
    pub fn run(&self, program: impl AsRef<OsStr>) -> Command {
        self.launcher().arg("--").arg(program)
    }

    /// The same in a host's network, with `rxe0` on its existing tap device and at this address.
    pub fn run_beside(
        &self,
        host: &Fabric,
        (tap, address): (&str, &str),
        program: &str,
    ) -> Command {
        let mut command = self.launcher().args(["--tap", tap, "--addr", address, "--", program]);
        command.confinement = host.plain(program).privileged().confinement;
        command
    }

    /// The same with a virtio-net device, `eth0`, that is served at a vhost-user socket.
    pub fn run_at(&self, socket: &Path, program: &str) -> Command {
        self.launcher().arg("--vhost-user").arg(socket).args(["--", program])
    }

    fn launcher(&self) -> Command {
        Command::host(repository().join("scripts/rxe-guest"))
            .current_dir(self.shared())
            .env("PATH", format!("{}:/usr/bin:/bin", self.shared().display()))
            .timeout(Duration::from_secs(1200))
            .arg("--out")
            .arg(self.shared())
    }
}

//! A private fabric, and how programs are started on it.

mod cluster;
mod managed;

use std::ffi::OsStr;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tempfile::TempDir;

pub use self::cluster::Cluster;
use crate::confine::{Confinement, NOBODY, Namespaces};
use crate::{Command, Mode, Process, is_root, paths, port};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";

/// The surroundings of a fabric's programs.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct Setup {
    deny_process_vm: bool,
    shm_bytes: Option<u64>,
    private_network: bool,
}

impl Setup {
    /// Makes `process_vm_readv` and `process_vm_writev` fail, with a seccomp filter.
    pub fn deny_process_vm(mut self) -> Self {
        self.deny_process_vm = true;
        self
    }

    /// Gives the programs a `/dev/shm` of their own, of this size.
    pub fn shm_bytes(mut self, bytes: u64) -> Self {
        self.shm_bytes = Some(bytes);
        self
    }

    /// Gives the programs a network of their own, which leads nowhere: loopback, and `eth0` with
    /// [`PRIVATE_ADDRESS`](crate::PRIVATE_ADDRESS). It is for those that choose their interfaces.
    pub fn private_network(mut self) -> Self {
        self.private_network = true;
        self
    }

    /// What a container runtime gives by default: 64 MiB of `/dev/shm` and no `process_vm_*`.
    pub fn container(self) -> Self {
        self.deny_process_vm().shm_bytes(64 << 20)
    }

    /// Makes the fabric, or [skips](crate::skip) the test if this machine does not allow it.
    ///
    /// It is an embedded one, unless [`CORDAGE_TEST_MODE`](Mode::from_env) is set.
    #[track_caller]
    pub fn start(self) -> Option<Fabric> {
        match Mode::from_env() {
            Some(mode) => {
                managed::leave_unless_offered(mode);
                self.start_in(mode)
            }
            None => self.start_embedded(),
        }
    }

    /// Makes a fabric without a daemon, whatever the environment says.
    #[track_caller]
    pub fn start_embedded(self) -> Option<Fabric> {
        let wanted = self.shm_bytes.is_some() || self.private_network;
        let namespaces = wanted.then(|| Namespaces::new(self.shm_bytes, self.private_network));
        let namespaces = match namespaces.transpose() {
            Ok(namespaces) => namespaces.map(Arc::new),
            Err(error) => {
                crate::skip(&format!("the test needs namespaces of its own: {error}"));
                return None;
            }
        };
        let confinement = Confinement {
            user: is_root().then_some(NOBODY),
            deny_process_vm: self.deny_process_vm,
            namespaces,
            ..Confinement::default()
        };
        Some(Fabric::with(confinement, self.shm_bytes.is_some()))
    }
}

/// A fabric that one test has to itself, with a scratch directory. Both go when it is dropped.
///
/// Its programs run unprivileged (as `nobody` when the tests run as root), in a clean environment.
pub struct Fabric {
    daemon: Mutex<Option<Process>>,
    mode: Option<Mode>,
    directory: PathBuf,
    cordage: PathBuf,
    scratch: TempDir,
    _shm: Option<TempDir>,
    confinement: Confinement,
    ports: Mutex<Vec<port::Reservation>>,
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

impl Fabric {
    /// A fabric with the default [`Setup`].
    pub fn new() -> Self {
        Setup::default().start().expect("the default setup needs no privilege")
    }

    /// A fabric with the default [`Setup`], and never a daemon.
    pub fn embedded() -> Self {
        Setup::default().start_embedded().expect("the default setup needs no privilege")
    }

    fn with(confinement: Confinement, private_shm: bool) -> Self {
        Self::beside(None, confinement, private_shm)
    }

    /// The same, sharing a sibling's copy of the executable.
    fn beside(sibling: Option<&Self>, confinement: Confinement, private_shm: bool) -> Self {
        let make = |parent: &str| {
            let directory = TempDir::with_prefix_in("cordage-test-", parent);
            let directory = directory.expect("make a temporary directory");
            std::fs::set_permissions(&directory, Permissions::from_mode(0o755)).expect("chmod");
            std::os::unix::fs::chown(&directory, confinement.user, confinement.user)
                .expect("chown");
            directory
        };
        let shm = (!private_shm).then(|| make("/dev/shm"));
        let directory = shm.as_ref().map_or(Path::new("/dev/shm"), TempDir::path).join("fabric");
        let scratch = make("/tmp");
        let cordage = scratch.path().join("bin/cordage");
        match sibling {
            Some(sibling) => {
                Command::host("install")
                    .args(["-d", "-m", "755"])
                    .arg(scratch.path().join("bin"))
                    .succeed();
                std::fs::hard_link(&sibling.cordage, &cordage).expect("link the executable");
            }
            None => _ = stage(&paths::cordage(), &cordage),
        }
        Self {
            daemon: Mutex::default(),
            mode: None,
            directory,
            cordage,
            scratch,
            _shm: shm,
            confinement,
            ports: Mutex::default(),
        }
    }

    /// The fabric's directory as its programs see it. The first of them creates it.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The programs' home, working and temporary directory.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Puts a file where the programs can read and run it, which the checkout need not be.
    #[track_caller]
    pub fn stage(&self, file: impl AsRef<Path>) -> PathBuf {
        let name = file.as_ref().file_name().expect("stage a file");
        stage(file.as_ref(), &self.scratch().join("bin").join(name))
    }

    /// A port that no other test uses while this fabric lives.
    pub fn free_port(&self) -> u16 {
        let reservation = port::reserve();
        let port = reservation.port;
        self.ports.lock().expect("no holder panics").push(reservation);
        port
    }

    /// `program` under `cordage run` on this fabric.
    pub fn run(&self, program: impl AsRef<OsStr>) -> Command {
        self.run_with(&[], program)
    }

    /// As [`run`](Self::run), with further options for `cordage run`.
    pub fn run_with(&self, options: &[&str], program: impl AsRef<OsStr>) -> Command {
        self.cordage().arg("run").args(options).arg("--").arg(program)
    }

    /// The `cordage` executable, aimed at this fabric by `CORDAGE_FABRIC`.
    pub fn cordage(&self) -> Command {
        self.plain(&self.cordage)
    }

    /// The same with `CAP_SYS_PTRACE`, which `cordage tier run` needs. Granting it takes root.
    pub fn cordage_with_ptrace(&self) -> Command {
        let user = format!("--reuid {NOBODY} --regid {NOBODY} --clear-groups");
        let setpriv = self.plain("setpriv").privileged().words(&user);
        setpriv.words("--inh-caps +sys_ptrace --ambient-caps +sys_ptrace").arg(&self.cordage)
    }

    /// `program` without cordage, but in the same surroundings and with `cordage` on its `PATH`.
    pub fn plain(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::host(program).current_dir(self.scratch());
        command.confinement = self.confinement.clone();
        command.environment.clear();
        command
            .env("PATH", format!("{}/bin:{SYSTEM_PATH}", self.scratch().display()))
            .env("HOME", self.scratch())
            .env("TMPDIR", self.scratch())
            .env("RUST_BACKTRACE", "1")
            .env("CORDAGE_FABRIC", &self.directory)
    }

    /// What `cordage status --json` says now. Under a daemon, it is the operator who asks.
    #[track_caller]
    pub fn status(&self) -> Value {
        let command = self.cordage().args(["status", "--json"]);
        let managed = self.daemon().is_some();
        let output = if managed { command.privileged() } else { command }.succeed();
        serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error} in {output}"))
    }

    /// One of the fabric-wide counters, which outlive the processes that they count.
    #[track_caller]
    pub fn total(&self, counter: &str) -> u64 {
        let status = self.status();
        let total = status["totals"][counter].as_u64();
        total.unwrap_or_else(|| panic!("no total named {counter} in {status:#}"))
    }

    /// Panics unless at least this much traffic crossed the fabric, in any direction, and did so in
    /// the fabric's [mode](Self::mode).
    #[track_caller]
    pub fn assert_carried(&self, messages: u64, bytes: u64) {
        let status = self.status();
        let totals = &status["totals"];
        let reached = |counter: &str, least| totals[counter].as_u64().is_some_and(|n| n >= least);
        assert!(
            reached("messages_sent", messages) && reached("bytes_sent", bytes),
            "expected at least {messages} messages and {bytes} bytes, but the totals are {totals:#}"
        );
        if let Some(mode) = self.mode {
            mode.assert_was_used(&status["tenants"][0], bytes);
        }
    }

    /// Everything under the fabric's directory that is not a directory, sorted, as relative paths.
    pub fn files(&self) -> Vec<PathBuf> {
        let root = match &self.confinement.namespaces {
            Some(namespaces) => namespaces.reach(&self.directory),
            None => self.directory.clone(),
        };
        let (mut files, mut pending) = (Vec::new(), vec![root.clone()]);
        while let Some(directory) = pending.pop() {
            for entry in directory.read_dir().expect("list the fabric's directory").flatten() {
                match entry.path() {
                    path if path.is_dir() => pending.push(path),
                    path => files.push(path.strip_prefix(&root).expect("a descendant").to_owned()),
                }
            }
        }
        files.sort();
        files
    }
}

/// Another process does the copying: were the file open for writing here, a child that another
/// thread starts meanwhile would keep it so, and executing it would fail with ETXTBSY.
///
/// A copy that is already there is left alone, since a program may be about to start from it.
#[track_caller]
fn stage(from: &Path, to: &Path) -> PathBuf {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    Command::host("install").args(["--compare", "-D", "-m", "755"]).args([from, to]).succeed();
    to.to_owned()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    #[test]
    fn staging_again_replaces_only_what_changed() {
        let folder = tempfile::tempdir().unwrap();
        let (from, to) = (folder.path().join("draft"), folder.path().join("bin/program"));
        fs::write(&from, "one").unwrap();
        let first = fs::File::open(super::stage(&from, &to)).unwrap();
        super::stage(&from, &to);
        assert_eq!(first.metadata().unwrap().nlink(), 1);
        fs::write(&from, "two").unwrap();
        assert_eq!(fs::read(super::stage(&from, &to)).unwrap(), b"two");
    }
}

//! A fabric's daemon, its operator and its other users.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::{MutexGuard, Once, PoisonError};
use std::time::Duration;

use serde_json::Value;

use super::{Fabric, Setup};
use crate::{Command, Mode, Output, Process, is_root, skip};

/// Longer than any test or benchmark. It bounds only the waits for the daemon.
const LIFETIME: Duration = Duration::from_secs(3600);

/// Skips a whole run whose mode this machine lacks, before its first test has made a fabric.
pub(super) fn leave_unless_offered(mode: Mode) {
    static TRIED: Once = Once::new();
    TRIED.call_once(|| {
        if Setup::default().start_in(mode).is_none() {
            std::process::exit(0);
        }
    });
}

impl Setup {
    /// Makes a fabric whose daemon has this config. Each program gets the fastest mode that it may.
    #[track_caller]
    pub fn start_managed(self, config: &str) -> Option<Fabric> {
        let fabric = self.start_embedded()?;
        fabric.write_config(config);
        fabric.start_daemon();
        Some(fabric)
    }

    /// Makes a managed fabric on which every program has this mode, under rates that never bind.
    #[track_caller]
    pub fn start_in(self, mode: Mode) -> Option<Fabric> {
        let mut users = vec![rustix::process::geteuid().as_raw()];
        users.extend(is_root().then_some(crate::NOBODY));
        let mut fabric = self.start_managed(&mode.config(&users))?;
        fabric.mode = Some(mode);
        fabric.offers(mode).then_some(fabric)
    }
}

impl Fabric {
    /// A managed fabric with the default [`Setup`]. Its daemon runs as the tests' own user.
    #[track_caller]
    pub fn managed(config: &str) -> Self {
        Setup::default().start_managed(config).expect("the default setup needs no privilege")
    }

    /// The mode of every program, if [`Setup::start_in`] or `CORDAGE_TEST_MODE` has chosen one.
    pub fn mode(&self) -> Option<Mode> {
        self.mode
    }

    /// Whether the daemon can serve this mode. If not, the test has been [skipped](skip).
    #[track_caller]
    pub fn offers(&self, mode: Mode) -> bool {
        let log = self.with_daemon(|daemon| daemon.stderr());
        let obstacle = log.split_once("there is no gate: ").filter(|_| mode == Mode::Gate);
        obstacle.inspect(|(_, why)| skip(&format!("the test needs the gate: {why}"))).is_none()
    }

    /// The daemon's config file.
    pub fn config_file(&self) -> PathBuf {
        self.scratch().join("cordage.toml")
    }

    /// Replaces the config file, and tells nobody.
    pub fn write_config(&self, config: &str) {
        std::fs::write(self.config_file(), config).expect("write the config");
    }

    /// Puts another config in force.
    #[track_caller]
    pub fn reload(&self, config: &str) {
        self.write_config(config);
        self.policy("reload").succeed();
    }

    /// `cordage policy` with these words, as the operator.
    pub fn policy(&self, words: &str) -> Command {
        self.cordage().privileged().arg("policy").words(words)
    }

    /// Starts the daemon, at first or after its end, and waits until it serves.
    #[track_caller]
    pub fn start_daemon(&self) {
        self.start_daemon_as(self.cordage());
    }

    /// The same, by a command that ends in the `cordage` executable.
    #[track_caller]
    pub fn start_daemon_as(&self, cordage: Command) {
        let command =
            cordage.privileged().timeout(LIFETIME).words("daemon --fabric").arg(&self.directory);
        let mut daemon = command.arg("--config").arg(self.config_file()).spawn();
        daemon.wait_until("it served", |daemon| {
            daemon.stderr().split_once("serving").is_some_and(|(_, rest)| rest.contains('\n'))
        });
        *self.daemon() = Some(daemon);
    }

    /// Takes the daemon, to stop or to kill it.
    #[track_caller]
    pub fn take_daemon(&self) -> Process {
        self.daemon().take().expect("the fabric has a daemon")
    }

    /// Kills the daemon without warning, and returns its log.
    #[track_caller]
    pub fn kill_daemon(&self) -> Output {
        self.take_daemon().kill()
    }

    /// Lends out the daemon, for its id, its log or a signal.
    #[track_caller]
    pub fn with_daemon<T>(&self, action: impl FnOnce(&mut Process) -> T) -> T {
        action(self.daemon().as_mut().expect("the fabric has a daemon"))
    }

    pub(super) fn daemon(&self) -> MutexGuard<'_, Option<Process>> {
        self.daemon.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`run`](Self::run), with this number as the user and the group. It needs root.
    pub fn run_as(&self, user: u32, program: impl AsRef<OsStr>) -> Command {
        self.as_user(user, self.run(program))
    }

    /// Gives a command another user, who need not exist, and a home of that user's. It needs root.
    pub fn as_user(&self, user: u32, mut command: Command) -> Command {
        let home = self.scratch().join(format!("home-{user}"));
        std::fs::create_dir_all(&home).expect("make a home");
        std::os::unix::fs::chown(&home, Some(user), Some(user)).expect("chown");
        command.confinement.user = Some(user);
        command.env("HOME", &home).env("TMPDIR", &home).current_dir(home)
    }

    /// A tenant's entry in `cordage status --json`.
    #[track_caller]
    pub fn tenant(&self, name: &str) -> Value {
        let status = self.status();
        let mut tenants = status["tenants"].as_array().into_iter().flatten();
        let tenant = tenants.find(|tenant| tenant["name"] == name).cloned();
        tenant.unwrap_or_else(|| panic!("no tenant named {name} in {status:#}"))
    }
}

//! Schedules the processes of an unmodified program, by stopping and continuing them.

mod family;
mod member;

use std::net::SocketAddr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{io, ptr};

use cordage_agent::{Error, Host, HostOptions, Result, Status};
use cordage_fabric::{Device, Options};
use rustix::process::{Pid, Signal, WaitOptions};

use self::family::Family;
pub(crate) use self::member::read_clock;
use crate::cores::{Core, set_of};
use crate::policy::Fair;
use crate::{Dispatcher, Scheduling, allowed_cores};

/// The most processes that are scheduled at a time. Further ones are left to Linux.
pub const MAX_PROCESSES: usize = 256;

/// How often the processes are looked at while one waits for a core, and while none does.
const TICK: Duration = Duration::from_millis(1);
const CALM_TICK: Duration = Duration::from_millis(5);
/// The signals that are passed on to the program.
const FORWARDED: [Signal; 7] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
];

/// What a [`Supervisor`] is made with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SupervisorOptions {
    /// The cores that the program is confined to, by default all. One process for each runs at a time.
    pub cores: Vec<usize>,
    /// The watchdog, the emulated delay and the secret.
    pub host: HostOptions,
}

impl Default for SupervisorOptions {
    fn default() -> Self {
        Self { cores: allowed_cores(), host: HostOptions::default() }
    }
}

/// The host of a scheduler for processes, with [`Fair`] as its fallback.
///
/// It takes over the calling process, which must have no other thread or child: it blocks the
/// signals that it passes on, adopts orphans and reaps every child.
pub struct Supervisor {
    family: Family,
    host: Host<Scheduling>,
    cpus: Vec<usize>,
    /// The signals that it waits for, and the mask that the program is to have.
    awaited: libc::sigset_t,
    inherited: libc::sigset_t,
}

impl Supervisor {
    /// Starts the host and its fallback.
    pub fn new(options: &SupervisorOptions) -> Result<Self> {
        if !std::fs::exists("/proc/thread-self/children")? {
            let why = "the kernel does not list a process's children (CONFIG_PROC_CHILDREN)";
            return Err(Error::Invalid(why.into()));
        }
        // SAFETY: zeroes are an empty set, and the pointers are to live ones.
        let (awaited, inherited) = unsafe {
            let (mut awaited, mut inherited) = std::mem::zeroed();
            for signal in FORWARDED.into_iter().chain([Signal::CHILD]) {
                libc::sigaddset(&mut awaited, signal.as_raw());
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &awaited, &mut inherited);
            // If it was ignored, the kernel would throw the program's status away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            (awaited, inherited)
        };
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let host = Host::new(&options.host, || Ok(Dispatcher::new(Fair::default())))?;
        let family = Family::new(Core::all(&host, &options.cores)?);
        Ok(Self { family, host, cpus: options.cores.clone(), awaited, inherited })
    }

    /// Accepts agents at an address on the fabric, and returns it.
    pub fn listen(&self, fabric: &Options, address: SocketAddr) -> Result<SocketAddr> {
        self.host.listen(&Device::open(fabric)?, address)
    }

    /// Runs the program and schedules it and its descendants until it ends. `report` is called when
    /// an agent has come or gone. An error means that the program could not be started.
    pub fn run(
        mut self,
        command: &mut Command,
        mut report: impl FnMut(&Status),
    ) -> io::Result<ExitStatus> {
        let (cpus, mask) = (set_of(&self.cpus), self.inherited);
        // SAFETY: the closure makes two system calls, on values that it owns.
        unsafe {
            command.pre_exec(move || {
                libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
                Ok(rustix::thread::sched_setaffinity(None, &cpus)?)
            })
        };
        let (program, mut changes) = (Pid::from_child(&command.spawn()?), 0);
        loop {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if pid == program {
                    return Ok(ExitStatus::from_raw(status.as_raw()));
                }
            }
            let pause = match self.family.tick() {
                (true, Some(idle)) => {
                    idle.work.wait(Some(TICK));
                    Duration::ZERO
                }
                (true, None) => TICK,
                (false, _) => CALM_TICK,
            };
            if let Some(signal) = self.take_signal(pause) {
                // It has not been reaped, so the ID is still its own.
                let _ = rustix::process::kill_process(program, signal);
            }
            let status = self.host.status();
            let count = status.attachments + status.dismissals;
            if std::mem::replace(&mut changes, count) != count {
                report(&status);
            }
        }
    }

    /// Waits for a signal, and returns it if it is to be passed on.
    fn take_signal(&self, timeout: Duration) -> Option<Signal> {
        let timeout = libc::timespec { tv_sec: 0, tv_nsec: timeout.subsec_nanos().into() };
        // SAFETY: zeroes are a valid `siginfo_t`, and the pointers are to live values.
        let (number, details) = unsafe {
            let mut details: libc::siginfo_t = std::mem::zeroed();
            (libc::sigtimedwait(&self.awaited, &mut details, &timeout), details)
        };
        // What a terminal's keys send has reached the program too.
        let typed =
            details.si_code == libc::SI_KERNEL && matches!(number, libc::SIGINT | libc::SIGQUIT);
        FORWARDED.into_iter().find(|signal| signal.as_raw() == number && !typed)
    }
}

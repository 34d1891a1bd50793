//! Starts a pager beside this process, which then becomes the program.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use cordage_agent::HostOptions;
use cordage_fabric::{Device, Options};
use cordage_ring::process::{raise_descriptor_limit, random_word};
use rustix::process::{self, PidfdFlags, WaitOptions};

use crate::chart::Chart;
use crate::kernel::faults;
use crate::pager::{Door, Pager};
use crate::protocol::Settings;
use crate::report::Paging;
use crate::shelf::{Place, Shelf};
use crate::{guardian, mover, say};

/// The library that the program must preload.
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mover.so"));
/// A name for its file, with a hash of its content.
pub const LIBRARY_NAME: &str = concat!("cordage-tier-", env!("CORDAGE_TIER_HASH"), ".so");
/// The environment variable by which that finds the pager.
pub const VARIABLE: &str = "CORDAGE_TIER";
const READY: &str = "\0";

/// What a pager is started with.
pub struct Launch {
    /// Its fabric.
    pub fabric: Options,
    /// Where every cold page goes.
    pub places: Vec<Place>,
    /// The most bytes that go there.
    pub size: Option<u64>,
    /// What its agents are told.
    pub settings: Settings,
    /// How long an agent may be silent.
    pub watchdog: Duration,
    /// Where agents attach, and the secret that they need.
    pub listen: Option<(SocketAddr, String)>,
    /// An agent to start on this host.
    pub agent: Option<Command>,
    /// Where to draw the run.
    pub chart: Option<PathBuf>,
    /// The name that `status` shows.
    pub program: OsString,
}

fn random_token() -> Result<String> {
    const { assert!(mover::TOKEN == 32) };
    Ok(format!("{:016x}{:016x}", random_word()?, random_word()?))
}

/// # Safety
/// This process has one thread.
unsafe fn fork() -> Result<Option<process::Pid>> {
    // SAFETY: the caller's promise.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()).context("cannot start the pager"),
        child => Ok(process::Pid::from_raw(child)),
    }
}

impl Launch {
    /// Starts the pager, which is no child of this process and ends after it. Returns the value of
    /// [`VARIABLE`].
    ///
    /// # Safety
    /// This process has one thread, and uses no descriptor but its standard streams meanwhile.
    pub unsafe fn start(self) -> Result<String> {
        self.settings.check()?;
        let (token, name) = (random_token()?, format!("cordage-tier-{}", random_token()?));
        let (mut news, herald) = io::pipe()?;
        let program =
            (std::process::id(), process::pidfd_open(process::getpid(), PidfdFlags::empty())?);
        // SAFETY: the caller's promise.
        let Some(child) = (unsafe { fork() })? else {
            // SAFETY: the same.
            unsafe { self.become_pager(&token, &name, program, herald) }
        };
        drop(herald);
        let _ = process::waitpid(Some(child), WaitOptions::empty());
        let mut outcome = String::new();
        news.read_to_string(&mut outcome)?;
        match &*outcome {
            READY => Ok(token + &name),
            "" => bail!("the pager ended as it started"),
            why => Err(anyhow!("{why}")),
        }
    }

    /// # Safety
    /// This is a child that has just been forked from one thread.
    unsafe fn become_pager(
        self,
        token: &str,
        name: &str,
        program: (u32, OwnedFd),
        mut herald: io::PipeWriter,
    ) -> ! {
        // SAFETY: the caller's promise.
        let detached = unsafe { detach([herald.as_raw_fd(), program.1.as_raw_fd()]) };
        match detached.and_then(|()| self.open(token, name, program)) {
            Ok(pager) => {
                let _ = herald.write_all(READY.as_bytes());
                drop(herald);
                pager.run();
            }
            Err(error) => _ = write!(herald, "{error:#}"),
        }
        std::process::exit(0)
    }

    fn open(self, token: &str, name: &str, (pid, process): (u32, OwnedFd)) -> Result<Pager> {
        let listener = UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(name)?)?;
        let door = Door::open(listener, token.into(), faults::check()?)?;
        let device = Device::open(&self.fabric)?;
        let shelf = Shelf::open(&self.places, self.size, &device)?;
        let create = |path| File::create(&path).with_context(|| format!("cannot write {path:?}"));
        let chart = self.chart.map(create).transpose()?.map(Chart::start).transpose()?;

        let mut options = HostOptions::default();
        let secret =
            self.listen.as_ref().map_or_else(random_token, |(_, secret)| Ok(secret.clone()))?;
        (options.watchdog, options.secret) = (self.watchdog, secret);
        let program = self.program.to_string_lossy().chars().take(256).collect();
        let report = Paging { pid, program, ..Paging::default() };
        let mut pager = Pager::new(
            (device.clone(), &options),
            self.settings,
            shelf,
            (door, process),
            (report, chart),
        )?;
        if let Some((address, _)) = self.listen {
            let bound = pager.host().listen(&device, address)?;
            if address.port() == 0 {
                say(format_args!("agents attach at {bound}"));
            }
        } else if self.agent.is_some() {
            pager.host().listen(&device, ([127, 0, 0, 1], 0).into())?;
        }
        if let Some(agent) = self.agent {
            pager.start_agent(agent).context("cannot start the agent")?;
        }
        Ok(pager)
    }
}

/// Leaves the program's family, session and descriptors, but for standard error and those that are `kept`.
///
/// # Safety
/// This process has one thread, and nothing uses its other descriptors again.
unsafe fn detach(mut kept: [i32; 2]) -> Result<()> {
    process::setsid()?;
    // SAFETY: the caller's promise. Ignoring a signal runs no code.
    unsafe {
        if fork()?.is_some() {
            libc::_exit(0);
        }
        kept.sort_unstable();
        let [low, high] = kept.map(|fd| fd as u32);
        for (first, end) in [(3, low), (low + 1, high), (high + 1, u32::MAX)] {
            libc::syscall(libc::SYS_close_range, first, end.saturating_sub(1), 0);
        }
        // It ends with the program, which may need its pages to handle the same signal.
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGXFSZ] {
            libc::signal(signal, libc::SIG_IGN);
        }
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    drop(null);
    raise_descriptor_limit();
    // SAFETY: the caller's promise.
    unsafe { guardian::start() }
}

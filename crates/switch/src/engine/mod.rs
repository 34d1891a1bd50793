//! The running switch. One thread moves every frame, and never waits for a port, a service or a caller.

mod clients;
pub(crate) mod events;
mod links;
mod orders;
mod path;
mod port;
mod site;

use std::os::fd::OwnedFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use self::clients::Client;
use self::events::{Events, Token};
use self::port::{Port, Ports};
use self::site::{Site, Standings};
use crate::fabric::record::MESSAGE;
use crate::forwarding::{Bridge, MILLISECOND, PortId};
use crate::janitor::Janitor;
use crate::ports::{BUFFER, vm};
use crate::report::Bulletin;
use crate::{SwitchOptions, log};

/// How often addresses age, peers are greeted and carriers are looked at.
const TICK: u64 = 1000 * MILLISECOND;
/// How stale the counters in `cordage status` may be.
const BULLETIN_AGE: u64 = 100 * MILLISECOND;

struct Switch {
    options: SwitchOptions,
    bridge: Bridge,
    ports: Ports,
    /// `None` while the daemon is away.
    site: Option<Site>,
    /// A new daemon may keep its first clients waiting.
    joining: Option<JoinHandle<Result<Site>>>,
    standings: Option<Standings>,
    listener: OwnedFd,
    clients: Vec<Client>,
    events: Events,
    janitor: Janitor,
    /// Those that dial, and those that close devices.
    threads: Vec<JoinHandle<()>>,
    start: Instant,
    /// The time of this turn, and what it has cost so far.
    now: u64,
    work: u64,
    is_fabric_ready: bool,
    has_news: bool,
    /// The ports to which a frame goes, and a frame whose offloads are being done.
    targets: Vec<PortId>,
    scratch: Vec<u8>,
}

/// Runs a switch until SIGTERM or SIGINT. The process must have no other thread yet.
pub fn run(mut options: SwitchOptions) -> Result<()> {
    crate::options::check_name(&options.name)?;
    let mut bridge = Bridge::default();
    bridge.tenants.load(&(options.policy)()?);
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    let janitor = Janitor::start().context("cannot start a process")?;
    // A machine takes a dozen descriptors.
    cordage_ring::process::raise_descriptor_limit();
    vm::guard_memory()?;

    let events = Events::new()?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    events.add(&signals, Token::Signal, false)?;
    let directory = options.fabric.directory();
    options.fabric.fabric = Some(directory.clone());
    let site = Site::open(&options.fabric, &options.name, &events)?;
    let listener = clients::listen(&directory, &options.name)?;
    events.add(&listener, Token::Control, false)?;
    log(format_args!("the switch {} is ready, on the fabric {directory:?}", options.name));
    let mut switch = Switch {
        standings: site
            .tenant
            .is_some()
            .then(|| Standings::follow(&options, &events))
            .transpose()?,
        site: Some(site),
        joining: None,
        options,
        bridge,
        ports: Ports::default(),
        listener,
        clients: Vec::new(),
        events,
        janitor,
        threads: Vec::new(),
        start: Instant::now(),
        now: 0,
        work: 0,
        is_fabric_ready: true,
        has_news: true,
        targets: Vec::new(),
        scratch: Vec::new(),
    };
    let outcome = switch.serve(&signals);
    switch.close();
    outcome
}

impl Switch {
    fn clock(&self) -> u64 {
        self.start.elapsed().as_nanos() as u64
    }

    fn serve(&mut self, signals: &SignalFd) -> Result<()> {
        let (mut buffer, mut turn) = (vec![0; BUFFER.max(MESSAGE)], Vec::new());
        let (mut wake_at, mut tick_at, mut post_at) = (0, TICK, 0);
        loop {
            let (mut has_changed, mut has_callers, mut has_signal) = (false, false, false);
            let timeout = Duration::from_nanos(u64::saturating_sub(wake_at, self.now));
            self.events.wait(timeout, |token| match token {
                Token::Port(id) => self.ports.get_mut(id).into_iter().for_each(Port::wake),
                Token::Change => has_changed = true,
                Token::Fabric => self.is_fabric_ready = true,
                Token::Control => has_callers = true,
                Token::Signal => has_signal = true,
            })?;
            self.now = self.clock();
            while let Some(signal) = if has_signal { signals.read_signal()? } else { None } {
                if signal.ssi_signo != Signal::SIGHUP as u32 {
                    return Ok(());
                }
                self.reload().unwrap_or_else(|error| log(format_args!("{error:#}")));
            }
            let is_tick = self.now >= tick_at;
            if is_tick {
                tick_at = self.now + TICK;
                self.tick();
            }
            if has_changed || is_tick {
                self.review();
            }
            if self.is_fabric_ready {
                self.poll_fabric(&mut buffer);
            }
            wake_at = self.move_frames(&mut buffer, &mut turn).min(tick_at);
            if has_callers || is_tick {
                self.serve_clients();
                wake_at = 0;
            }
            if self.has_news && self.now >= post_at {
                post_at = self.now + BULLETIN_AGE;
                self.post_bulletin();
            }
            if self.is_fabric_ready {
                wake_at = 0;
            } else if self.has_news {
                wake_at = wake_at.min(post_at);
            }
        }
    }

    fn tick(&mut self) {
        self.bridge.expire(self.now.saturating_sub(self.options.ageing.as_nanos() as u64));
        self.threads.retain(|thread| !thread.is_finished());
        self.mend_site();
        for id in self.ports.ids() {
            self.ports[id].greeting = None;
            if self.ports[id].device.is_gone() {
                self.lose(id);
            }
        }
    }

    fn post_bulletin(&mut self) {
        let ports = self.ports.ids().into_iter().map(|id| self.summary(id).0).collect();
        let bulletin = Bulletin { switch: self.options.name.clone(), ports }.encode();
        // A device that has failed is noticed at the next tick.
        let _ = self.site.as_ref().map(|site| site.device().post_bulletin(&bulletin));
        self.has_news = false;
    }

    /// Closing a device waits for the kernel, so that is done on a thread.
    fn dispose(&mut self, job: impl FnOnce() + Send + 'static) {
        self.threads.extend(std::thread::Builder::new().name("close".into()).spawn(job));
    }

    fn close(mut self) {
        for id in self.ports.ids() {
            let port = self.detach(id);
            self.dispose(|| drop(port));
        }
        self.clients.iter_mut().for_each(Client::flush);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

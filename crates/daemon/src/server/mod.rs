//! The daemon's one loop.

mod clients;
mod control;
mod metrics;

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use cordage_link::EndpointId;
use cordage_link::calls::SOCKET;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

use self::clients::Clients;
use crate::authority::Workshop;
use crate::cluster::Trunks;
use crate::fabric::Fabric;
use crate::gateway::Gateway;
use crate::listener::{Claim, Listener};
use crate::{MILLISECOND, log, now, privileges, read_config};

/// Gates stop this long after the daemon last said that they may go on.
const LEASE: u64 = 1000 * MILLISECOND;
const HOUSEKEEPING: u64 = LEASE / 4;
/// How long the relay stays awake after a frame, yielding the core between looks.
const SPIN: u64 = MILLISECOND / 5;
/// A yield that takes this long went to a program that does not yield back. Sleeping is then the faster
/// way to get the core, and is used for a while.
const SLOW_YIELD: u64 = MILLISECOND / 2;
const NO_SPIN: u64 = 100 * MILLISECOND;
/// The relay's passes between two looks at the descriptors.
const PASSES: u32 = 16;

/// What a descriptor in the epoll set is, in the high half of its data.
#[derive(Clone, Copy)]
enum Kind {
    Signal,
    Workshop,
    Listener,
    Connection,
    Bell,
    Metrics,
    Gateway,
}

struct Poller(OwnedFd);

impl Poller {
    fn data(kind: Kind, key: u32) -> EventData {
        EventData::new_u64((kind as u64) << 32 | u64::from(key))
    }

    fn add(&self, fd: impl AsFd, kind: Kind, key: u32, flags: EventFlags) -> std::io::Result<()> {
        Ok(epoll::add(&self.0, fd, Self::data(kind, key), flags)?)
    }

    /// Waits for one more event of a one-shot descriptor.
    fn rearm(&self, fd: impl AsFd, kind: Kind, key: u32, flags: EventFlags) {
        // It fails only for a descriptor that has been removed.
        let _ = epoll::modify(&self.0, fd, Self::data(kind, key), flags | EventFlags::ONESHOT);
    }
}

struct Server {
    fabric: Fabric,
    poller: Poller,
    signals: SignalFd,
    workshop: Option<Workshop>,
    scrapes: Option<metrics::Scrapes>,
    /// The common socket has key 0.
    listeners: HashMap<u32, Listener>,
    last_listener: u32,
    clients: Clients,
    claim: Claim,
    config_file: Option<PathBuf>,
    /// The user that started the daemon, who stays an operator.
    starter: u32,
    housekeeping_due: u64,
    rebalance_due: Option<u64>,
    stopping: bool,
}

/// Serves a fabric until SIGTERM or SIGINT. SIGHUP reloads the config file.
pub fn serve(directory: &Path, config_file: Option<&Path>) -> Result<()> {
    serve_with(directory, config_file, |_| {})
}

/// The same, with a function that adds to each snapshot before the metrics are made of it.
pub fn serve_with(
    directory: &Path,
    config_file: Option<&Path>,
    complete: fn(&mut cordage_link::status::Snapshot),
) -> Result<()> {
    let config = config_file.map(read_config).transpose()?.unwrap_or_default();
    let user = config.daemon.user.as_ref().map(|user| user.id);
    // Each endpoint takes four descriptors, and each gate more.
    cordage_ring::process::raise_descriptor_limit();
    let claim = Claim::take(directory)?;
    // While signals still end a wait for etcd, and a key that is root's can still be read.
    let trunks = config.cluster.as_ref().map(Trunks::open).transpose()?;
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    let mut server = Server {
        fabric: Fabric::new()?,
        poller: Poller(epoll::create(epoll::CreateFlags::CLOEXEC)?),
        signals: SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?,
        workshop: None,
        scrapes: None,
        listeners: HashMap::new(),
        last_listener: 0,
        clients: Clients::default(),
        claim,
        config_file: config_file.map(std::path::absolute).transpose()?,
        starter: rustix::process::geteuid().as_raw(),
        housekeeping_due: 0,
        rebalance_due: None,
        stopping: false,
    };
    server.poller.add(&server.signals, Kind::Signal, 0, EventFlags::IN)?;
    server.apply(config)?;
    // While root can still have the larger socket buffers.
    if let Some(roce) = server.fabric.governor.config().roce.clone() {
        let port = crate::roce::Port::open(&mut server.fabric, &roce)?;
        server.add_gateway(Box::new(port))?;
    }
    let exporter = server.bind_metrics()?;
    server.listen(0, Listener::bind(&directory.join(SOCKET), 0o755)?)?;

    let loader = server.fabric.authority.loader().cloned().map_err(str::to_owned);
    privileges::drop_all(user, loader.is_ok())?;
    if let Some(trunks) = trunks {
        let trunks = trunks.start(&mut server.fabric)?;
        server.add_gateway(trunks)?;
    }
    exporter.map(|exporter| server.serve_metrics(exporter, complete)).transpose()?;
    match loader {
        Ok(loader) => {
            let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            server.poller.add(&signal, Kind::Workshop, 0, EventFlags::IN | EventFlags::ET)?;
            server.workshop = Some(Workshop::start(loader, signal)?);
            log!("serving {directory:?} in the modes direct, gate and relay");
        }
        Err(why) => {
            log!("serving {directory:?} in the modes direct and relay; there is no gate: {why}")
        }
    }
    if server.claim.has_stray_gates()? {
        // Clients wait in the backlog, so that no limit is spent twice beside a dead daemon's gates.
        std::thread::sleep(Duration::from_nanos(LEASE));
    }
    let served = server.run();
    server.fabric.governor.renew(now(), now());
    server.claim.note_gates(false)?;
    served
}

impl Server {
    /// Starts serving a gateway, which was made with the index that is [next](crate::gateway::Gateways::next_index).
    fn add_gateway(&mut self, gateway: Box<dyn Gateway>) -> Result<()> {
        self.poller.add(gateway.descriptor(), Kind::Gateway, 0, EventFlags::IN)?;
        self.fabric.gateways.add(gateway);
        Ok(())
    }

    /// Gives the gateways a turn, and passes their answers on. Returns whether anything moved.
    #[inline]
    fn turn_gateways(&mut self, time: u64) -> bool {
        let moved = self.fabric.turn_gateways(time);
        if !self.fabric.gateways.answers.is_empty() {
            self.collect_answers();
        }
        moved
    }

    fn run(&mut self) -> Result<()> {
        let (mut awake_until, mut no_spin_until, mut has_yielded) = (0, 0, false);
        while !self.stopping {
            let mut time = now();
            for _ in 0..PASSES {
                if self.fabric.relay_with_answer(time) | self.turn_gateways(time) {
                    awake_until = if time < no_spin_until { 0 } else { time + SPIN };
                }
                if time >= awake_until {
                    has_yielded = false;
                    break;
                }
                // A daemon that has just woken may have taken the core from a program with work to do.
                if has_yielded {
                    self.fabric.keep_vigil();
                }
                has_yielded = true;
                // Whoever has just been sent something may need this very core to answer.
                let before = now();
                std::thread::yield_now();
                time = now();
                if time > before + SLOW_YIELD {
                    (awake_until, no_spin_until) = (0, time + NO_SPIN);
                }
            }
            let timers = self.run_timers(time);
            let frames = if time < awake_until { Some(time) } else { self.prepare_to_sleep(time) };
            self.wait(
                timers.into_iter().chain(frames).min().map(|wake| wake.saturating_sub(now())),
            )?;
        }
        Ok(())
    }

    /// Asks for doorbells and looks once more. Returns when to look again at the latest.
    fn prepare_to_sleep(&mut self, time: u64) -> Option<u64> {
        let relay = self.fabric.prepare_to_sleep(time);
        let gateways = self.turn_gateways(time).then_some(time).or(self.fabric.gateways_due(time));
        relay.into_iter().chain(gateways).min()
    }

    /// Does what is due, and returns when something next is.
    fn run_timers(&mut self, time: u64) -> Option<u64> {
        if std::mem::take(&mut self.fabric.has_newcomer) {
            self.rebalance_due = Some(0);
        }
        if time >= self.housekeeping_due {
            self.fabric.governor.renew(time, time + LEASE);
            self.housekeeping_due = time + HOUSEKEEPING;
            self.sweep_clients();
        }
        if self.rebalance_due.is_some_and(|due| time >= due) {
            self.rebalance_due = self.fabric.governor.rebalance(time);
        }
        let paused = self.resume_clients(time);
        // With nobody there, nothing wakes the daemon. The loop renews the lease before it admits anybody.
        let needed = !(self.fabric.members.is_empty() && self.clients.is_quiet());
        [needed.then_some(self.housekeeping_due), self.rebalance_due, paused]
            .into_iter()
            .flatten()
            .min()
    }

    fn wait(&mut self, nanos: Option<u64>) -> Result<()> {
        let timeout =
            nanos.map(|nanos| Timespec::try_from(Duration::from_nanos(nanos))).transpose()?;
        let mut events = [MaybeUninit::uninit(); 32];
        let events = match epoll::wait(&self.poller.0, &mut events, timeout.as_ref()) {
            Err(rustix::io::Errno::INTR) => return Ok(()),
            result => result?.0,
        };
        for event in events {
            let (kind, key) = (event.data.u64() >> 32, event.data.u64() as u32);
            match [
                Kind::Signal,
                Kind::Workshop,
                Kind::Listener,
                Kind::Connection,
                Kind::Bell,
                Kind::Metrics,
                Kind::Gateway,
            ][kind as usize]
            {
                Kind::Bell => {
                    EndpointId::new(key).into_iter().for_each(|id| self.fabric.wake(now(), id))
                }
                // The loop gives it a turn.
                Kind::Gateway => {}
                Kind::Connection => self.serve_client(key),
                Kind::Listener => self.accept(key),
                Kind::Workshop => self.collect_gates(),
                Kind::Metrics => self.answer_scrapes(),
                Kind::Signal => self.take_signals()?,
            }
        }
        Ok(())
    }

    fn take_signals(&mut self) -> Result<()> {
        while let Some(signal) = self.signals.read_signal()? {
            match signal.ssi_signo == Signal::SIGHUP as u32 {
                true => _ = self.reload(),
                false => self.stopping = true,
            }
        }
        Ok(())
    }
}

//! A server's process.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cordage_fabric::{Device, Options};
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags};

use super::control::Control;
use super::driver::Driver;
use super::ethernet::{Ethernet, Interface};
use super::sockets::{Listener, Sockets};
use super::{Pace, log, random_word, stop_signals, wait};
use crate::aoe::Slot;
use crate::export::Export;
use crate::fabric::Address;
use crate::image::{Header, Image, Kind, medium};
use crate::record::{MAX_STORES, check_name};
use crate::report::CacheMode;
use crate::show_size;
use crate::volume::open::Plan;

/// What a server is started with.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    /// The volume's name.
    pub volume: String,
    /// Its stores.
    pub stores: Vec<Address>,
    /// The size that a new volume is made with, and an old one must have.
    pub size: Option<u64>,
    /// Likewise, how many stripes.
    pub stripes: Option<u8>,
    /// Likewise, how many copies of each stripe.
    pub replicas: Option<u8>,
    /// Stores that are lost for good, and are not to be waited for.
    pub without: Vec<String>,
    /// Unix sockets for NBD.
    pub nbd_sockets: Vec<PathBuf>,
    /// TCP addresses for NBD.
    pub nbd_addresses: Vec<SocketAddr>,
    /// An interface for ATA over Ethernet, and the address on it.
    pub aoe: Option<(String, Slot)>,
    /// Its cache.
    pub cache: Option<CacheOptions>,
    /// Whether to give up the writes that another write-back cache holds.
    pub abandon_cache: bool,
    /// How long a store may be silent before it is left out.
    pub store_timeout: Duration,
    /// How long requests wait while a stripe has no store.
    pub io_timeout: Duration,
}

/// A server's cache.
#[derive(Clone, Debug)]
pub struct CacheOptions {
    /// Its file or block device.
    pub file: PathBuf,
    /// The size that a new file is made with, and an old one must have.
    pub size: Option<u64>,
    /// Whether a blank block device may be made a cache.
    pub format: bool,
    /// Its mode.
    pub mode: CacheMode,
    /// The percentage of it that may be dirty before writing back starts.
    pub dirty_threshold: u8,
}

impl CacheOptions {
    fn open(&self, volume: &str) -> Result<(Image, (CacheMode, u8))> {
        let header = Header {
            kind: Kind::Cache,
            size: self.size.unwrap_or(0),
            id: random_word()?,
            name: volume.into(),
        };
        let file = medium::open(&self.file, &header, self.format)?;
        Ok((
            Image::open(Box::new(file), Kind::Cache, volume, header.size)?,
            (self.mode, self.dirty_threshold),
        ))
    }
}

/// Serves a volume until SIGTERM or SIGINT, or until another server takes it over.
pub fn serve(fabric: &Options, options: &ServerOptions) -> Result<()> {
    check_name(&options.volume)?;
    ensure!(
        (1..=MAX_STORES + 1).contains(&options.stores.len()),
        "a volume has from 1 to {MAX_STORES} stores"
    );
    let signals = stop_signals()?;
    let device = Device::open(fabric)?;
    let mut driver = Driver::new(&device, &options.stores, options.store_timeout)?;
    let label = format!("volume {}", options.volume);
    driver.label = Some(label.clone());

    // Whatever can fail here does so before a running server is fenced.
    let unix = options
        .nbd_sockets
        .iter()
        .map(|path| Listener::unix(path).with_context(|| format!("cannot listen on {path:?}")));
    let tcp = options
        .nbd_addresses
        .iter()
        .map(|&at| Listener::tcp(at).with_context(|| format!("cannot listen on {at}")));
    let listeners = unix.chain(tcp).collect::<Result<Vec<_>>>()?;
    let open = |(name, slot): &(String, Slot)| {
        Interface::open(name)
            .map(|interface| (interface, *slot))
            .with_context(|| format!("cannot use the interface {name:?}"))
    };
    let interface = options.aoe.as_ref().map(open).transpose()?;
    let open = |cache: &CacheOptions| {
        cache.open(&options.volume).with_context(|| format!("cannot use {:?}", cache.file))
    };
    let cache = options.cache.as_ref().map(open).transpose()?;

    let Some(export) =
        take_over(&mut driver, &signals, options.plan(), cache).context(label.clone())?
    else {
        return Ok(());
    };
    let mut server = Server {
        control: Control::open(&device, export.clone(), driver.hosts.clone())?,
        sockets: Sockets::new(listeners, export.clone()),
        ethernet: interface.map(|(interface, slot)| Ethernet::new(interface, slot, export.clone())),
        signals,
        pace: Pace::new(),
        export,
        driver,
    };
    log(format_args!("{label}: serving {}", show_size(server.export.volume.shape.size)));
    server.run().context(label)
}

impl ServerOptions {
    fn plan(&self) -> Plan {
        Plan {
            volume: self.volume.clone(),
            stores: self.stores.iter().map(|store| store.name.clone()).collect(),
            size: self.size,
            stripes: self.stripes,
            replicas: self.replicas,
            without: self.without.clone(),
            abandon_cache: self.abandon_cache,
            patience: self.io_timeout,
            ..Plan::default()
        }
    }
}

/// Opens the volume, unless a signal comes first.
fn take_over(
    driver: &mut Driver,
    signals: &SignalFd,
    plan: Plan,
    cache: Option<(Image, (CacheMode, u8))>,
) -> Result<Option<Rc<Export>>> {
    let (world, mut pace) = (driver.world.clone(), Pace::new());
    let opened = driver.start(async move { Export::open(&world, plan, cache).await });
    while signals.read_signal()?.is_none() {
        let worked = driver.turn()?;
        if let Some(opened) = opened.take() {
            return opened.map(Some);
        }
        if pace.may_sleep(worked, || driver.arm())? {
            let [first, second] = driver.descriptors();
            wait(&mut [first, second, PollFd::new(signals, PollFlags::IN)], driver.timeout())?;
        }
    }
    Ok(None)
}

struct Server {
    driver: Driver,
    export: Rc<Export>,
    control: Control,
    sockets: Sockets,
    ethernet: Option<Ethernet>,
    signals: SignalFd,
    pace: Pace,
}

impl Server {
    fn run(&mut self) -> Result<()> {
        while !self.turn()? {}
        self.sockets.close();
        self.ethernet = None;
        self.finish(|server| server.sockets.is_idle().then_some(()))?;
        let export = self.export.clone();
        let closed = self.driver.start(async move { export.close().await });
        self.finish(|_| closed.take())?
            .map_err(|_| anyhow!("the stores are away, so the last writes may not be durable"))
    }

    /// Turns until there is a result. A second signal cuts that short.
    fn finish<T>(&mut self, result: impl Fn(&Self) -> Option<T>) -> Result<T> {
        loop {
            if let Some(result) = result(self) {
                return Ok(result);
            }
            ensure!(!self.turn()?, "stopped before the last writes were flushed");
        }
    }

    /// Says whether a signal has come.
    fn turn(&mut self) -> Result<bool> {
        let mut worked = self.driver.turn()?;
        worked |= self.control.turn();
        worked |= self.sockets.send();
        if let Some(why) = self.export.volume.stopped() {
            bail!(why);
        }
        let may_sleep = self.pace.may_sleep(worked, || self.driver.arm())?;
        let mut descriptors = vec![
            PollFd::new(&self.signals, PollFlags::IN),
            PollFd::new(&self.control.port, PollFlags::IN),
        ];
        descriptors
            .extend(self.ethernet.as_ref().map(|ethernet| PollFd::new(ethernet, PollFlags::IN)));
        let first_socket = descriptors.len();
        descriptors.extend(self.sockets.descriptors());
        if may_sleep {
            descriptors.extend(self.driver.descriptors());
        }
        wait(&mut descriptors, if may_sleep { self.driver.timeout() } else { Duration::ZERO })?;
        let events: Vec<_> = descriptors.iter().map(PollFd::revents).collect();
        if !events[1].is_empty() {
            self.control.listen()?;
        }
        if let Some(ethernet) = self.ethernet.as_mut().filter(|_| !events[2].is_empty()) {
            ethernet.receive();
        }
        if self.sockets.receive(&events[first_socket..]) {
            self.pace.note_work();
        }
        Ok(!events[0].is_empty() && self.signals.read_signal()?.is_some())
    }
}

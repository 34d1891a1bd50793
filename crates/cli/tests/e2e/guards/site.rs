//! A daemon with a config, and its accounts.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use cordage_fabric::status::{Account, Snapshot};
use cordage_fabric::{Device, Mode, Options};
use cordage_testkit::{Fabric, wait_until};

/// What rates are measured over.
const WINDOW: Duration = Duration::from_secs(1);

pub struct Site {
    pub fabric: Fabric,
    /// What its clients ask for.
    pub mode: Mode,
}

/// Some tenants' accounts at the two ends of a window.
pub struct Window<const N: usize> {
    before: [Account; N],
    after: [Account; N],
    /// The longest that the window can have been.
    pub seconds: f64,
}

impl<const N: usize> Window<N> {
    pub fn byte_rates(&self) -> [f64; N] {
        std::array::from_fn(|i| (self.after[i].bytes - self.before[i].bytes) as f64 / self.seconds)
    }

    pub fn message_rates(&self) -> [f64; N] {
        std::array::from_fn(|i| {
            (self.after[i].messages - self.before[i].messages) as f64 / self.seconds
        })
    }
}

pub fn is_within(share: f64, value: f64, target: f64) -> bool {
    (value - target).abs() <= share * target
}

/// Writes a config in which every tenant has a socket, in a directory of the tenant's name.
fn write_config(fabric: &Fabric, config: &str) {
    let mut text = String::new();
    for line in config.lines().map(str::trim) {
        text += &format!("{line}\n");
        if let Some(name) = line.strip_prefix("[tenant.").and_then(|rest| rest.strip_suffix(']')) {
            text += &format!("socket = {:?}\n", fabric.scratch().join(name).join("daemon.sock"));
        }
    }
    fabric.write_config(&text);
}

impl Site {
    /// Skips the test if it is one of the gate, and there is none here.
    pub fn start(mode: Mode, config: &str) -> Option<Self> {
        let fabric = Fabric::embedded();
        write_config(&fabric, config);
        fabric.start_daemon();
        let possible = mode != Mode::Gate || fabric.offers(cordage_testkit::Mode::Gate);
        possible.then_some(Self { fabric, mode })
    }

    pub fn rewrite(&self, config: &str) {
        write_config(&self.fabric, config);
    }

    #[track_caller]
    pub fn reload(&self, config: &str) {
        self.rewrite(config);
        self.fabric.policy("reload").succeed();
    }

    /// Where a tenant's own socket is.
    pub fn directory(&self, tenant: &str) -> PathBuf {
        self.fabric.scratch().join(tenant)
    }

    pub fn open(&self, tenant: &str, mode: Option<Mode>) -> cordage_fabric::Result<Device> {
        let mut options = Options::in_directory(self.directory(tenant));
        options.mode = mode;
        Device::open(&options)
    }

    /// A new endpoint of a tenant.
    #[track_caller]
    pub fn join(&self, tenant: &str) -> Device {
        self.open(tenant, Some(self.mode)).unwrap()
    }

    /// What an operator sees.
    pub fn snapshot(&self) -> Snapshot {
        let options = Options::in_directory(self.fabric.directory());
        cordage_fabric::Fabric::open(&options).unwrap().snapshot().unwrap()
    }

    fn accounts<const N: usize>(&self, tenants: [&str; N]) -> [Account; N] {
        let all = self.snapshot().tenants;
        tenants.map(|name| all.iter().find(|tenant| tenant.name == name).expect(name).account)
    }

    pub fn account(&self, tenant: &str) -> Account {
        self.accounts([tenant])[0]
    }

    /// In a test of the gate, waits until frames go through gates into this many endpoints of a tenant.
    #[track_caller]
    pub fn await_gates(&self, tenant: &str, count: usize) {
        wait_until("busy links have their gates", || {
            let mut endpoints = self.snapshot().endpoints;
            endpoints.retain(|endpoint| {
                endpoint.tenant.as_deref() == Some(tenant)
                    && endpoint.links.iter().any(|link| link.gate)
            });
            self.mode != Mode::Gate || endpoints.len() >= count
        });
    }

    pub fn window<const N: usize>(&self, tenants: [&str; N]) -> Window<N> {
        let (start, before) = (Instant::now(), self.accounts(tenants));
        std::thread::sleep(WINDOW);
        let after = self.accounts(tenants);
        Window { before, after, seconds: start.elapsed().as_secs_f64() }
    }

    /// Measures until a window is as it should be. A busy machine can spoil one, by starving a sender.
    #[track_caller]
    pub fn await_window<const N: usize>(
        &self,
        tenants: [&str; N],
        good: impl Fn(&Window<N>) -> bool,
    ) {
        let mut seen = Vec::new();
        for window in std::iter::repeat_with(|| self.window(tenants)).take(30) {
            if good(&window) {
                return;
            }
            seen.push((window.byte_rates(), window.message_rates()));
        }
        panic!("the bytes and messages a second of {tenants:?} were {seen:.0?}");
    }
}

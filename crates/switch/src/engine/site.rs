//! The switch's place on its fabric.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use cordage_fabric::dial::Caller;
use cordage_fabric::{Device, Fabric, Options};

use super::events::{Events, Token};
use crate::SwitchOptions;
use crate::fabric::record::Hello;
use crate::fabric::{Desk, Dialler, Trade};
use crate::forwarding::{Standing, Tenants};

/// Another switch's line to this one.
pub(super) struct Visitor {
    pub caller: Caller,
    pub hello: Hello,
}

pub(super) struct Site {
    pub desk: Desk,
    pub dialler: Arc<Dialler>,
    /// By queue pair number.
    pub visitors: HashMap<u32, Visitor>,
    /// Under a daemon, the tenant that the switch itself runs as. So must its peers.
    pub tenant: Option<String>,
}

impl Site {
    pub fn open(fabric: &Options, name: &str, events: &Events) -> Result<Self> {
        let device = Device::open(fabric)?;
        let dialler = Arc::new(Dialler::new(&device)?);
        let desk = Desk::open(&dialler.domain, Trade::Switch, name)?;
        events.add(&desk.bound, Token::Fabric, false)?;
        events.add(dialler.channel.events(), Token::Fabric, false)?;
        // A process's id may be another in the daemon's namespace, so it finds itself by a mark.
        let mark = cordage_ring::process::random_word()?.to_ne_bytes();
        device.post_bulletin(&mark)?;
        let endpoints = Fabric::open(fabric)?.snapshot()?.endpoints;
        let own = endpoints.into_iter().find(|endpoint| endpoint.bulletin == mark);
        let tenant = own.context("the fabric does not list this process")?.tenant;
        Ok(Self { desk, dialler, visitors: HashMap::new(), tenant })
    }

    pub fn device(&self) -> &Device {
        self.dialler.domain.device()
    }
}

/// The tenants that the daemon's operator has suspended or cut off, as a thread last heard.
pub(super) struct Standings(Arc<Mutex<HashMap<String, Standing>>>);

impl Standings {
    const PAUSE: Duration = Duration::from_secs(1);

    pub fn follow(options: &SwitchOptions, events: &Events) -> Result<Self> {
        let (this, options) = (Self(Arc::default()), options.fabric.clone());
        let (place, bell) = (Arc::downgrade(&this.0), events.bell(Token::Change));
        std::thread::Builder::new().name("standings".into()).spawn(move || {
            let mut fabric = None;
            while let Some(place) = Weak::upgrade(&place) {
                let open = || has_daemon(&options).then(|| Fabric::open(&options).ok())?;
                fabric = fabric.or_else(open);
                match fabric.as_ref().map(Fabric::snapshot) {
                    Some(Ok(snapshot)) => {
                        let all = snapshot.tenants.into_iter().filter_map(|it| match it {
                            _ if it.cut_off => Some((it.name, Standing::CutOff)),
                            _ => it.suspended.then_some((it.name, Standing::Suspended)),
                        });
                        let (all, mut known) =
                            (all.collect(), place.lock().unwrap_or_else(PoisonError::into_inner));
                        if *known != all {
                            *known = all;
                            bell.ring();
                        }
                    }
                    _ => fabric = None,
                }
                std::thread::sleep(Self::PAUSE);
            }
        })?;
        Ok(this)
    }

    pub fn apply(&self, tenants: &mut Tenants) {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        tenants.set_standings(|name| known.get(name).copied().unwrap_or_default());
    }
}

/// Opening a fabric that has none would make an embedded one in its place.
pub(super) fn has_daemon(options: &Options) -> bool {
    options.directory().join("daemon.sock").exists()
}

//! The caller's side. A connection is a number and a note of whom to call, until it is first used.

use std::sync::{Arc, OnceLock};

use cordage_transport::{Config, Lock, Service, State};

use crate::api::{Device, ProtectionDomain, QueuePair, QueuePairOptions, Recipe};
use crate::engine::Pair;
use crate::engine::dial::Callee;
use crate::error::{Error, Result};

/// What makes a connection's queue pair.
pub(crate) struct Dormant {
    pub(crate) recipe: Recipe,
    pub(crate) number: u32,
    pub(crate) index: u32,
    to: Callee,
    waking: Lock<()>,
}

impl Dormant {
    /// Makes the queue pair, unless another thread has.
    #[cold]
    pub(crate) fn wake<'a>(
        &self,
        device: &Device,
        place: &'a OnceLock<Arc<Pair>>,
    ) -> Result<&'a Arc<Pair>> {
        let _waking = self.waking.lock();
        if let Some(pair) = place.get() {
            return Ok(pair);
        }
        let config = Config { number: self.number, ..self.recipe.config() };
        let (queues, events) = (self.recipe.queues(), device.reporter(self.recipe.tag));
        let at = (config, self.index as usize);
        let pair = Pair::call(&device.endpoint, at, queues, events, &self.to)?;
        Ok(place.get_or_init(|| pair))
    }
}

impl ProtectionDomain {
    /// Makes a reliable queue pair that is connected to a port and ready to send. No message is
    /// exchanged, and the port's process does not hear of it before its first request.
    ///
    /// `host` is a host's name, IP address or LID; an empty one is the caller's own. One-sided requests
    /// reach the regions of the protection domain in which the port was bound. A SEND may have any size.
    /// When the other side hangs up or ends, the queue pair goes to the error state.
    ///
    /// It fails with `ECONNREFUSED` if nobody has bound the port, and with `EACCES` if policy does not
    /// let this tenant reach the one that has.
    #[inline]
    pub fn connect(
        &self,
        host: &str,
        port: u16,
        options: &QueuePairOptions<'_>,
    ) -> Result<QueuePair> {
        self.device().endpoint.check_usable()?;
        self.call(self.device().endpoint.find_port(host, port)?, options)
    }

    #[inline]
    pub(super) fn call(&self, to: Callee, options: &QueuePairOptions<'_>) -> Result<QueuePair> {
        if options.service != Service::Rc {
            return Err(Error::invalid("only a reliable connection can be made in one call"));
        }
        let recipe = self.recipe(options)?;
        let (number, index) = self.device().endpoint.reserve_number()?;
        let dormant = Dormant { recipe, number, index: index as u32, to, waking: Lock::default() };
        Ok(QueuePair::dormant(self.device().clone(), Box::new(dormant)))
    }
}

impl QueuePair {
    /// Whether it is ready to send. One that a port is at either end of stops being so when the other
    /// side hangs up or ends.
    pub fn is_connected(&self) -> bool {
        self.query().is_ok_and(|attributes| attributes.state == State::Rts)
    }
}

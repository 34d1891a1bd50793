//! A process on the fabric that ports' frames are chained through.
//!
//! ```no_run
//! use cordage_fabric::{Device, Options};
//! use cordage_switch::service::{Service, Verdict};
//!
//! let mut service = Service::open(&Device::open(&Options::from_env()?)?, "no-ipv6")?;
//! loop {
//!     service.serve(None, |frame| match frame.bytes[12..14] {
//!         [0x86, 0xdd] => Verdict::Drop,
//!         _ => Verdict::Pass,
//!     })?;
//! }
//! # Ok::<(), anyhow::Error>(())
//! ```

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use cordage_fabric::dial::{Caller, Event, Identity};
use cordage_fabric::{Device, ProtectionDomain};

use crate::fabric::record::{Head, Hello, MESSAGE, Record, kind};
use crate::fabric::{Desk, Outbox, Trade, WINDOW};
use crate::forwarding::HEADER;

/// The most ports that one service has. Each takes 1 MiB.
const MAX_LINES: usize = 1024;

/// Which way a frame is going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The port has sent it.
    Outbound,
    /// It is for the port.
    Inbound,
}

/// What becomes of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It goes on, with any changes to its bytes.
    Pass,
    /// It is dropped, and counted as filtered.
    Drop,
}

/// A frame that is passing through.
#[derive(Debug)]
#[non_exhaustive]
pub struct Passing<'a> {
    /// Who runs the switch. The fabric vouches for this, and the switch for the rest.
    pub caller: &'a Identity,
    /// The switch's name.
    pub switch: &'a str,
    /// The port whose chain this is.
    pub port: &'a str,
    /// That port's tenant.
    pub tenant: Option<&'a str>,
    /// Which way it is going.
    pub direction: Direction,
    /// Its VLAN.
    pub vlan: u16,
    /// Whether its TCP or UDP checksum covers only the pseudo-header so far. If so, it may also be up to
    /// 64 KiB long, and is cut into segments later.
    pub is_offloaded: bool,
    /// The frame, without a tag. It is longer than an Ethernet header.
    pub bytes: &'a mut [u8],
}

struct Visitor {
    hello: Hello,
    outbox: Outbox,
}

/// A service. Dropping it closes the chains that it is in.
pub struct Service {
    desk: Desk,
    domain: ProtectionDomain,
    /// By queue pair number.
    visitors: HashMap<u32, Visitor>,
    buffer: Vec<u8>,
}

impl Service {
    /// Takes the name by which chains on this host find it. Those on others add `@HOST`.
    pub fn open(device: &Device, name: &str) -> Result<Self> {
        crate::options::check_name(name)?;
        let domain = device.protection_domain()?;
        let desk = Desk::open(&domain, Trade::Service, name)?;
        Ok(Self { desk, domain, visitors: HashMap::new(), buffer: vec![0; MESSAGE] })
    }

    /// Waits until something happens, for ever if `timeout` is `None`, and has `judge` decide on each
    /// frame that has come. It fails if the device has.
    pub fn serve(
        &mut self,
        timeout: Option<Duration>,
        judge: impl FnMut(Passing<'_>) -> Verdict,
    ) -> Result<()> {
        let Some(event) = self.desk.bound.wait(timeout)? else { return Ok(()) };
        let len = self.desk.collect(&event, &mut self.buffer)?.len();
        match event {
            Event::Message(caller, _) if self.answer(&caller, len, judge).is_none() => {
                caller.hang_up()
            }
            Event::Completed(caller, completion) if !completion.is_receive() => {
                self.visitors.entry(caller.number()).and_modify(|it| _ = it.outbox.free());
            }
            Event::Closed(caller) => drop(self.visitors.remove(&caller.number())),
            _ => {}
        }
        Ok(())
    }

    /// Answers a message with one that is no longer. `None` means that the caller has broken the rules.
    fn answer(
        &mut self,
        caller: &Caller,
        len: usize,
        mut judge: impl FnMut(Passing<'_>) -> Verdict,
    ) -> Option<()> {
        let mut message = &mut self.buffer[..len];
        while let Some(record) = Record::take(&mut message) {
            if let Some(hello) = record.hello().filter(|_| self.visitors.len() < MAX_LINES) {
                // An answer may arrive before the completion of its SEND does.
                let outbox = Outbox::new(&self.domain, 2 * WINDOW).ok()?;
                self.visitors.entry(caller.number()).or_insert(Visitor { hello, outbox });
            }
            let Visitor { hello, outbox } = self.visitors.get_mut(&caller.number())?;
            let Record { head, tenant, body } = record;
            let direction = match head.kind {
                kind::HELLO => None,
                kind::OUTBOUND if body.len() > HEADER => Some(Direction::Outbound),
                kind::INBOUND if body.len() > HEADER => Some(Direction::Inbound),
                _ => return None,
            };
            let verdict = direction.map(|direction| {
                judge(Passing {
                    caller: caller.identity(),
                    switch: &hello.switch,
                    port: &hello.port,
                    tenant: hello.tenant.as_deref(),
                    direction,
                    vlan: head.tci & 0xfff,
                    is_offloaded: head.offload[0] != 0,
                    bytes: body,
                })
            });
            let is_put = match verdict {
                Some(Verdict::Pass) => outbox.put(&head, tenant, body),
                Some(Verdict::Drop) => outbox.put(&Head { kind: kind::DROPPED, ..head }, &[], &[]),
                None => outbox.put(&head, &[], &[]),
            };
            is_put.then_some(())?;
        }
        let visitor = self.visitors.get_mut(&caller.number()).filter(|_| message.is_empty())?;
        visitor.outbox.flush(caller, 0).ok()
    }
}

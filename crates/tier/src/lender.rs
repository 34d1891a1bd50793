//! Lends memory to pagers. Each chunk is behind a window that serves one borrower's queue pair alone,
//! and is freed when that connection ends.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use cordage_fabric::dial::{BindOptions, Bound, Caller, Event, Publication};
use cordage_fabric::*;
use zerocopy::IntoBytes;

use crate::report::{Bulletin, Lending};
use crate::shelf::loan::{CHUNK, Grant, publication};

const RECEIVES: u64 = 64;
const MAX_NAME: usize = 48;

/// A process's memory that pagers can borrow.
pub struct Lender {
    _publication: Publication,
    bound: Bound,
    domain: ProtectionDomain,
    /// Requests are empty, so all are received into the same bytes.
    scratch: Region,
    /// By the borrower's queue pair.
    loans: HashMap<u32, Vec<(Window, Region)>>,
    report: Lending,
}

impl Lender {
    /// Offers up to `size` bytes under a name. None is taken until it is borrowed.
    pub fn new(device: &Device, name: &str, size: u64) -> Result<Self> {
        let is_plain = (1..=MAX_NAME).contains(&name.len()) && !name.contains('@');
        ensure!(is_plain, "a lender's name has from 1 to {MAX_NAME} bytes, and no @");
        ensure!(size >= CHUNK, "a lender has at least 8 MiB");
        cordage_ring::process::raise_descriptor_limit();
        let (domain, options) = (device.protection_domain()?, BindOptions::default());
        let bound = domain.bind(0, &options)?;
        let scratch = domain.register(options.receive_size as usize, Access::LOCAL_WRITE)?;
        let port = Arc::new(domain.register(size_of::<u16>(), Access::empty())?);
        port.write(0, bound.port().as_bytes());
        let _publication =
            port.publish(&publication(name), Access::REMOTE_READ).map_err(|error| {
                match error.errno() {
                    libc::EADDRINUSE => anyhow!("a lender named {name:?} is running already"),
                    _ => error.into(),
                }
            })?;
        let report =
            Lending { name: name.into(), size: size / CHUNK * CHUNK, lent: 0, borrowers: 0 };
        let mut lender =
            Self { _publication, bound, domain, scratch, loans: HashMap::new(), report };
        (0..RECEIVES).try_for_each(|_| lender.post_receive())?;
        lender.show()?;
        Ok(lender)
    }

    fn post_receive(&self) -> Result<()> {
        let len = BindOptions::default().receive_size as usize;
        Ok(self.bound.post_receive(0, &[self.scratch.piece(0..len)])?)
    }

    fn show(&mut self) -> Result<()> {
        self.report.lent = self.loans.values().map(|chunks| chunks.len() as u64 * CHUNK).sum();
        self.report.borrowers = self.loans.len() as u64;
        Bulletin::Lender(self.report.clone()).post(self.domain.device())
    }

    /// Serves until the device fails.
    pub fn serve(mut self) -> Result<Infallible> {
        loop {
            match self.bound.wait(None)? {
                Some(Event::Message(caller, _)) => {
                    self.post_receive()?;
                    let grant = self.lend(&caller).unwrap_or_default().map(u64::to_le);
                    let payload = Payload::Inline(&[grant.as_bytes()]);
                    let reply =
                        SendRequest { payload, ..SendRequest::new(0, Operation::Send, &[]) };
                    caller.post_send(&reply).unwrap_or_else(|_| caller.hang_up());
                }
                Some(Event::Closed(caller)) => _ = self.loans.remove(&caller.number()),
                _ => continue,
            }
            self.show()?;
        }
    }

    fn lend(&mut self, caller: &Caller) -> Result<Grant> {
        ensure!(self.report.lent < self.report.size, "all is lent");
        // Unlike the heap's, this memory goes back to the kernel as soon as it is dropped.
        let region =
            self.domain.register_mappable(CHUNK as usize, Access::LOCAL_WRITE | Access::BIND)?;
        let (window, addr) = (self.domain.window(WindowKind::Two)?, region.remote(0).addr);
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let key = window.key();
        let bind =
            Bind { window: key, tag: key as u8, region: region.key(), addr, len: CHUNK, access };
        caller.post_send(&SendRequest::new(0, Operation::Bind(bind), &[]))?;
        self.loans.entry(caller.number()).or_default().push((window, region));
        Ok([addr, key.into()])
    }
}

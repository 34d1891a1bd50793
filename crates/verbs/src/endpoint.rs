//! The process's endpoints on the fabric, one for each device that it opens.

use std::sync::{Arc, Mutex, Weak};

use cordage_abi::view::{DEVICES, ROCE};
use cordage_fabric::{Device, Ethernet, Fabric, Options, Port, Result};

use crate::border::lock;
use cordage_ring::fork::PerProcess;

static OPEN: PerProcess<[Mutex<Weak<Device>>; DEVICES.len()]> = PerProcess::new();

const _: () = assert!(ROCE == Options::ROCE as usize);

fn options(index: usize) -> Result<Options> {
    let mut options = Options::from_env()?;
    options.device = index as u8;
    Ok(options)
}

/// A device's port, which can be asked for without opening the device.
pub fn port(index: usize) -> Result<Port> {
    let open = lock(&OPEN.get()[index]).upgrade();
    let options = options(index)?;
    open.map_or_else(|| Fabric::open(&options)?.port(&options), |device| Ok(device.port()))
}

/// The RoCEv2 device's interface, if there is one.
pub fn ethernet() -> Result<Option<Ethernet>> {
    Fabric::open(&options(ROCE)?)?.ethernet()
}

/// One of the process's [`DEVICES`], opened on first use, and anew in a forked child or after it has failed.
///
/// Whoever uses the endpoint holds on to the `Arc`. The process leaves the fabric with the last.
pub fn device(index: usize) -> Result<Arc<Device>> {
    let mut current = lock(&OPEN.get()[index]);
    if let Some(device) =
        current.upgrade().filter(|device| !device.is_inherited() && !device.has_failed())
    {
        return Ok(device);
    }
    let device = Arc::new(Device::open(&options(index)?)?);
    *current = Arc::downgrade(&device);
    Ok(device)
}

//! The process's endpoints on the fabric, one for each device that it opens.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cordage_abi::view::{DEVICES, ROCE};
use cordage_fabric::{Device, Ethernet, Fabric, Options, Port, Result};

struct Slot {
    process: u32,
    devices: [Mutex<Weak<Device>>; DEVICES.len()],
}

const _: () = assert!(ROCE == Options::ROCE as usize);

fn options(index: usize) -> Result<Options> {
    let mut options = Options::from_env()?;
    options.device = index as u8;
    Ok(options)
}

/// A device's port, which can be asked for without opening the device.
pub fn port(index: usize) -> Result<Port> {
    let open = slot().devices[index].lock().unwrap_or_else(PoisonError::into_inner).upgrade();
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
    let mut current = slot().devices[index].lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) =
        current.upgrade().filter(|device| !device.is_inherited() && !device.has_failed())
    {
        return Ok(device);
    }
    let device = Arc::new(Device::open(&options(index)?)?);
    *current = Arc::downgrade(&device);
    Ok(device)
}

/// A child gets a slot of its own, since a thread that it lacks may hold the parent's lock.
fn slot() -> &'static Slot {
    static SLOT: AtomicPtr<Slot> = AtomicPtr::new(std::ptr::null_mut());
    let process = std::process::id();
    loop {
        let seen = SLOT.load(Ordering::Acquire);
        // SAFETY: slots are never freed.
        if let Some(slot) = unsafe { seen.as_ref() }.filter(|slot| slot.process == process) {
            return slot;
        }
        let fresh = Box::into_raw(Box::new(Slot { process, devices: Default::default() }));
        let _ = SLOT.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

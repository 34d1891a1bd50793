//! The process's one endpoint on the fabric.

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cordage_fabric::{Device, Options, Result};

struct Slot {
    process: u32,
    device: Mutex<Weak<Device>>,
}

/// The process's device, opened on first use, and anew in a forked child or after it has failed.
///
/// Whoever uses the endpoint holds on to the `Arc`. The process leaves the fabric with the last.
pub fn device() -> Result<Arc<Device>> {
    let mut current = slot().device.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) =
        current.upgrade().filter(|device| !device.is_inherited() && !device.has_failed())
    {
        return Ok(device);
    }
    let device = Arc::new(Device::open(&Options::from_env()?)?);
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
        let fresh = Box::into_raw(Box::new(Slot { process, device: Mutex::default() }));
        let _ = SLOT.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

//! What a monitor asks of its device.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserProtocolFeatures, VhostUserShMemConfig,
    VhostUserSharedMsg, VhostUserSingleMemoryRegion, VhostUserVirtioFeatures,
    VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_queue::QueueT;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap};

use super::guard;
use super::rings::{Nic, Ring, feature};
use crate::engine::events::{Bell, Watched};

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// It bounds the address space that one machine takes.
const MAX_MEMORY: u64 = 1 << 39;

pub(super) struct Backend {
    pub nic: Nic,
    pub bell: Bell,
    pub has_stopped: bool,
    /// The monitor names its rings by its own addresses.
    regions: Vec<VhostUserMemoryRegion>,
    kicks: [Option<Watched<File>>; 2],
}

/// Anything but an eventfd could make the switch wait.
fn event(file: Option<File>) -> Result<Option<File>> {
    let Some(file) = file else { return Ok(None) };
    let kind = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
    if kind.is_ok_and(|kind| kind.as_os_str() != "anon_inode:[eventfd]") {
        return Err(Error::InvalidOperation("a ring's events must be eventfds"));
    }
    rustix::io::ioctl_fionbio(&file, true).map_err(|error| Error::ReqHandlerError(error.into()))?;
    Ok(Some(file))
}

impl Backend {
    pub fn new(bell: Bell) -> Self {
        let (nic, regions, kicks) = Default::default();
        Self { nic, bell, has_stopped: false, regions, kicks }
    }

    /// It gives the old device, so that unmapping its memory can be done without the lock.
    pub fn reset(&mut self) -> Nic {
        (self.regions, self.kicks, self.has_stopped) = (Vec::new(), [None, None], true);
        self.bell.ring();
        std::mem::take(&mut self.nic)
    }

    fn ring(&mut self, index: impl Into<u32>) -> Result<&mut Ring> {
        let ring = self.nic.rings.get_mut(index.into() as usize);
        ring.ok_or(Error::InvalidOperation("the device has one pair of queues"))
    }

    pub fn enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.ring(index).map(|ring| ring.is_enabled = enable)
    }

    fn locate(&self, address: u64) -> Result<GuestAddress> {
        let inside = |region: &VhostUserMemoryRegion| {
            let offset = address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| GuestAddress(region.guest_phys_addr + offset))
        };
        self.regions.iter().find_map(inside).ok_or(OUTSIDE)
    }
}

const OUTSIDE: Error = Error::InvalidOperation(
    "a ring is outside the memory that the machine shares; QEMU needs memory-backend-memfd with share=on",
);

/// The requests of features that are not offered.
macro_rules! unsupported {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self, $(_: $argument),*) -> Result<$result> {
            Err(Error::InvalidOperation(concat!(stringify!($name), " is not supported")))
        }
    )*};
}

impl VhostUserBackendReqHandlerMut for Backend {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset();
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(feature::ALL | PROTOCOL_FEATURES)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.nic.features = features & feature::ALL;
        if features & PROTOCOL_FEATURES == 0 {
            self.nic.rings.iter_mut().for_each(|ring| ring.is_enabled = true);
        }
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::REPLY_ACK)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<u64>>> {
        if regions.iter().fold(0, |sum, region| region.memory_size.saturating_add(sum)) > MAX_MEMORY
        {
            return Err(Error::InvalidOperation("a machine has at most 512 GiB"));
        }
        let mut mapped = Vec::new();
        for (region, file) in regions.iter().zip(files) {
            let start = GuestAddress(region.guest_phys_addr);
            let region = GuestRegionMmap::new(region.mmap_region(file)?, start);
            mapped.push((start, region.ok_or(Error::InvalidParam)?));
        }
        mapped.sort_by_key(|(start, _)| *start);
        let memory = GuestMemoryMmap::from_regions(mapped.into_iter().map(|(_, it)| it).collect());
        (self.nic.memory, self.regions) =
            (Arc::new(memory.or(Err(Error::InvalidParam))?), regions.into());
        Ok(None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let size = size.try_into().or(Err(Error::InvalidParam))?;
        self.ring(index)?.queue.try_set_size(size).or(Err(Error::InvalidParam))
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        table: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let (table, used, available) =
            (self.locate(table)?, self.locate(used)?, self.locate(available)?);
        // No offset within a ring can then overflow.
        if used.max(available).0 >= 1 << 63 {
            return Err(OUTSIDE);
        }
        let queue = &mut self.ring(index)?.queue;
        (queue.try_set_desc_table_address(table))
            .and_then(|()| queue.try_set_used_ring_address(used))
            .and_then(|()| queue.try_set_avail_ring_address(available))
            .or(Err(Error::InvalidOperation("a ring is not aligned")))
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.ring(index).map(|ring| ring.queue.set_next_avail(base as u16))
    }

    /// This stops the ring.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        guard::run(&self.nic.memory.clone(), || self.nic.flush());
        let queue = &mut self.ring(index)?.queue;
        queue.set_ready(false);
        let base = queue.next_avail();
        (self.kicks[index as usize], self.has_stopped) = (None, true);
        Ok(VhostUserVringState::new(index, base.into()))
    }

    /// This starts the ring.
    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let kick =
            event(file)?.ok_or(Error::InvalidOperation("a ring needs an eventfd to kick"))?;
        let (memory, features) = (self.nic.memory.clone(), self.nic.features);
        let ring = self.ring(index)?;
        if !ring.queue.ready()
            && guard::run(&memory, || ring.start(&memory, features)) != (true, false)
        {
            return Err(OUTSIDE);
        }
        self.kicks[usize::from(index)] =
            Some(self.bell.watch(kick).map_err(Error::ReqHandlerError)?);
        Ok(())
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.ring(index)?.call = event(file)?;
        Ok(())
    }

    fn set_vring_err(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.ring(index)?.error = event(file)?;
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.enable(index, enable)
    }

    unsupported! {
        reset_device() -> ();
        get_queue_num() -> u64;
        get_config(u32, u32, VhostUserConfigFlags) -> Vec<u8>;
        set_config(u32, &[u8], VhostUserConfigFlags) -> ();
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>) -> Option<u64>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File) -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}

//! Protection, parent, thread and XRC domains.

use std::alloc::Layout;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::prelude::*;

/// A protection domain, or a parent domain that extends one.
pub struct Pd {
    pub domain: Arc<fabric::ProtectionDomain>,
    pub allocator: Option<Allocator>,
    /// Whether a thread domain promises that one thread at a time uses its objects.
    pub single_threaded: bool,
}

pub struct Td;

pub struct Xrcd(pub fabric::XrcDomain);

impl Object for Pd {
    type C = ibv_pd;
}

impl Object for Td {
    type C = ibv_td;
}

impl Object for Xrcd {
    type C = ibv_xrcd;
}

/// A parent domain's callbacks.
#[derive(Clone, Copy)]
pub struct Allocator {
    allocate: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void,
    free: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64),
    pd: *mut ibv_pd,
    argument: *mut c_void,
}

impl Allocator {
    /// The kind of resource: `RDMA_DRIVER_UNKNOWN` in the upper half, and one kind of our own.
    const RESOURCE: u64 = 0;
    const CACHE_LINE: usize = 64;

    pub fn of(self, pd: Handle<Pd>) -> Self {
        Self { pd: pd.c(), ..self }
    }

    /// Memory, null on failure, or `None` if the program leaves this allocation to us.
    pub fn allocate(self, layout: Layout) -> Option<*mut u8> {
        let align = layout.align().max(Self::CACHE_LINE);
        let size = layout.size().next_multiple_of(align);
        // SAFETY: the program gave this callback for this domain.
        let memory =
            unsafe { (self.allocate)(self.pd, self.argument, size, align, Self::RESOURCE) };
        (memory.addr() != usize::MAX).then_some(memory.cast())
    }

    pub unsafe fn free(self, memory: *mut c_void) {
        // SAFETY: the caller had the memory from `allocate`.
        unsafe { (self.free)(self.pd, self.argument, memory, Self::RESOURCE) }
    }
}

pub fn create(context: &Context) -> Result<*mut ibv_pd> {
    let draft = Draft::new(context);
    let domain = Arc::new(context.device.protection_domain()?);
    let c = ibv_pd { handle: draft.number(), ..Default::default() };
    draft.finish(c, Pd { domain, allocator: None, single_threaded: false })
}

pub unsafe fn create_parent(
    context: &Context,
    request: &ibv_parent_domain_init_attr,
) -> Result<*mut ibv_pd> {
    /// Lets a confidential guest's device use shared memory. This one needs none.
    const ALLOW_UNPROTECTED: u32 = 1 << 2;
    const ALLOCATORS: u32 = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS;
    const ARGUMENT: u32 = IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
    only(request.comp_mask, ALLOCATORS | ARGUMENT | ALLOW_UNPROTECTED, INVALID)?;
    // SAFETY: the caller's promise.
    let (pd, td): (Handle<Pd>, Option<Handle<Td>>) =
        unsafe { (FromC::from_c(request.pd)?, FromC::from_c(request.td)?) };
    let mut draft = Draft::new(context);
    draft.uses(pd)?;
    td.map_or(Ok(()), |td| draft.uses(td))?;

    let mut allocator = None;
    if request.comp_mask & ALLOCATORS != 0 {
        let (allocate, free) = request
            .alloc
            .zip(request.free)
            .ok_or(INVALID)
            .because("an allocator needs both alloc and free")?;
        let given = request.comp_mask & ARGUMENT != 0;
        let argument = if given { request.pd_context } else { std::ptr::null_mut() };
        allocator = Some(Allocator { allocate, free, pd: pd.c(), argument });
    }
    let c = ibv_pd { handle: pd.tag() as u32, ..Default::default() };
    draft.finish(c, Pd { domain: pd.domain.clone(), allocator, single_threaded: td.is_some() })
}

pub fn create_thread_domain(context: &Context, request: &ibv_td_init_attr) -> Result<*mut ibv_td> {
    only(request.comp_mask, 0, INVALID)?;
    Draft::new(context).finish(ibv_td::default(), Td)
}

pub fn open_xrc(context: &Context, request: &ibv_xrcd_init_attr) -> Result<*mut ibv_xrcd> {
    const NEEDED: u32 = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
    only(request.comp_mask, NEEDED, UNSUPPORTED)?;
    require(request.comp_mask == NEEDED, INVALID)
        .because("comp_mask must name both fd and oflags")?;
    let flag = |flag| request.oflags & flag != 0;
    let domain = match request.fd {
        -1 => context.device.xrc_domain()?,
        ..0 => return Err(Errno(libc::EBADF)),
        fd => {
            // SAFETY: the program keeps its descriptor open during the call.
            let file = unsafe { BorrowedFd::borrow_raw(fd) };
            context.device.shared_xrc_domain(file, flag(libc::O_CREAT), flag(libc::O_EXCL))?
        }
    };
    Draft::new(context).finish(ibv_xrcd::default(), Xrcd(domain))
}

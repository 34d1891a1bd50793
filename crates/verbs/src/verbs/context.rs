//! Contexts, and the tables through which the header's inline verbs call.

use std::cell::UnsafeCell;
use std::mem::{ManuallyDrop, offset_of};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use super::exports::stock;
use super::object::Objects;
use super::prelude::*;
use super::{
    completion, device, device_memory, domain, post, query, queue_pair, region, shared_receive,
};

/// Completion vectors mean nothing here, but programs spread their queues over them.
pub const VECTORS: c_int = 4;
/// What a context's `cmd_fd` is open on, as the view's device file is.
const DEVICE_FILE: &str = "/dev/null";

#[repr(C)]
pub struct Context {
    c: UnsafeCell<verbs_context>,
    /// Where a vendor's library would look for its own state.
    _private: [usize; 32],
    pub objects: Objects,
    open: ManuallyDrop<Open>,
}

/// What closing a context releases.
pub struct Open {
    pub device: fabric::Device,
    pub device_memory: device_memory::Budget,
    _endpoint: Arc<fabric::Device>,
    _command: OwnedFd,
}

impl std::ops::Deref for Context {
    type Target = Open;

    fn deref(&self) -> &Open {
        &self.open
    }
}

impl FromC<*mut ibv_context> for &Context {
    unsafe fn from_c(context: *mut ibv_context) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            require(!context.is_null() && Context::is_ours(context), INVALID)?;
            Ok(Context::containing(context))
        }
    }
}

impl Context {
    #[inline(always)]
    pub unsafe fn is_ours(context: *mut ibv_context) -> bool {
        // SAFETY: the caller has a context of some device.
        unsafe { device::is_ours((*context).device) }
    }

    pub unsafe fn containing<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: the caller has a context of ours, which `open` made as part of this structure.
        unsafe { &*context.byte_sub(offset_of!(verbs_context, context)).cast() }
    }

    /// The pointer that the program has.
    pub fn c(&self) -> *mut ibv_context {
        std::ptr::from_ref(self)
            .cast_mut()
            .wrapping_byte_add(offset_of!(verbs_context, context))
            .cast()
    }
}

pub fn open(listed: &ibv_device) -> Result<*mut ibv_context> {
    let endpoint = crate::endpoint::device(device::position(listed))?;
    super::faults::refuse(&endpoint, "ibv_open_device", None)?;
    let device = endpoint.reopen()?;
    let command = rustix::fs::open(DEVICE_FILE, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    let context = ibv_context {
        device: std::ptr::from_ref(listed).cast_mut(),
        ops: basic_verbs(),
        cmd_fd: command.as_raw_fd(),
        async_fd: device.events().as_fd().as_raw_fd(),
        num_comp_vectors: VECTORS,
        abi_compat: std::ptr::without_provenance_mut(usize::MAX),
        ..Default::default()
    };
    let open =
        Open { device, device_memory: Default::default(), _endpoint: endpoint, _command: command };
    let context = Box::leak(Box::new(Context {
        c: crate::watch::tables::context(verbs_context { context, ..extended_verbs() }).into(),
        _private: [0; 32],
        objects: Objects::default(),
        open: ManuallyDrop::new(open),
    }));
    Ok(context.c())
}

/// Whether a context is one of ours whose device has failed.
pub unsafe fn has_failed(context: *mut ibv_context) -> bool {
    // SAFETY: the caller has a context of some device.
    unsafe { <&Context>::from_c(context) }.is_ok_and(|context| context.device.has_failed())
}

/// Ends whatever the program has left in the context, as the kernel would.
pub unsafe fn close(context: *mut ibv_context) -> Result<()> {
    // SAFETY: `open` leaked the box, and the program is done with it.
    unsafe {
        let inherited = <&Context>::from_c(context)?.device.is_inherited();
        let context: *mut Context = context.byte_sub(offset_of!(verbs_context, context)).cast();
        // A thread that a forked child lacks may hold the lock on the objects.
        if !inherited {
            let abandoned = (*context).objects.end_all();
            ManuallyDrop::drop(&mut (*context).open);
            // Abandoned objects point here, and a late verb on one must find that it has ended.
            if !abandoned {
                drop(Box::from_raw(context));
            }
        }
    }
    Ok(())
}

/// An endpoint belongs to one process, so only a real device's context can be imported.
pub fn import(command: c_int) -> Result<*mut ibv_context> {
    // SAFETY: `fstat` only fails on a number that is not open, and the stock verb takes any number.
    unsafe {
        require(command >= 0, Errno(libc::EBADF))?;
        let given = rustix::fs::fstat(std::os::fd::BorrowedFd::borrow_raw(command))?;
        require(given.st_rdev != rustix::fs::stat(DEVICE_FILE)?.st_rdev, UNSUPPORTED)?;
        stock::ibv_import_device(command).ok_or(UNSUPPORTED)
    }
}

fn basic_verbs() -> ibv_context_ops {
    ibv_context_ops {
        _compat_query_device: slot!((context: *mut ibv_context, result: *mut ibv_device_attr)
            -> c_int, code, query::device),
        _compat_query_port: slot!((context: *mut ibv_context, port: u8, result: *mut ibv_port_attr)
            -> c_int, code, query::old_port),
        alloc_mw: slot!((pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw, value, region::create_window),
        bind_mw: slot!((qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int,
            code, post::bind_type_1),
        dealloc_mw: slot!((mw: *mut ibv_mw) -> c_int, code, Handle::<region::Mw>::destroy),
        poll_cq: slot!((cq: *mut ibv_cq, max: c_int, into: *mut ibv_wc) -> c_int,
            count, completion::poll),
        req_notify_cq: slot!((cq: *mut ibv_cq, solicited: c_int) -> c_int, code, completion::arm),
        post_send: slot!((qp: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr)
            -> c_int, code, post::send),
        post_recv: slot!((qp: *mut ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr)
            -> c_int, code, post::receive),
        post_srq_recv: slot!((srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr)
            -> c_int, code, post::receive_shared),
        ..Default::default()
    }
}

fn extended_verbs() -> verbs_context {
    type C = *mut ibv_context;
    verbs_context {
        sz: size_of::<verbs_context>(),
        query_port: breakable_slot!("ibv_query_port",
            (context: C, port: u8, result: *mut ibv_port_attr, size: usize) -> c_int,
            code, query::port),
        query_device_ex: breakable_slot!("ibv_query_device",
            (context: C, input: *const c_void, to: *mut ibv_device_attr_ex, size: usize) -> c_int,
            code, query::device_extended),
        query_rt_values: slot!((context: C, values: *mut ibv_values_ex) -> c_int,
            code, query::clock),
        alloc_td: slot!((context: C, request: *mut ibv_td_init_attr) -> *mut ibv_td,
            value, domain::create_thread_domain),
        dealloc_td: slot!((td: *mut ibv_td) -> c_int, code, Handle::<domain::Td>::destroy),
        alloc_parent_domain: slot!((context: C, request: *mut ibv_parent_domain_init_attr)
            -> *mut ibv_pd, value, domain::create_parent),
        open_xrcd: slot!((context: C, request: *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd,
            value, domain::open_xrc),
        close_xrcd: slot!((xrcd: *mut ibv_xrcd) -> c_int, code, Handle::<domain::Xrcd>::destroy),
        advise_mr: slot!((pd: *mut ibv_pd, advice: u32, flags: u32, list: *mut ibv_sge, len: u32)
            -> c_int, code, region::advise),
        alloc_dm: slot!((context: C, request: *mut ibv_alloc_dm_attr) -> *mut ibv_dm,
            value, device_memory::create),
        free_dm: slot!((dm: *mut ibv_dm) -> c_int, code, Handle::<device_memory::Dm>::destroy),
        reg_dm_mr: slot!((pd: *mut ibv_pd, dm: *mut ibv_dm, offset: u64, len: usize, access: u32)
            -> *mut ibv_mr, value, region::register_device_memory),
        create_cq_ex: breakable_slot!("ibv_create_cq",
            (context: C, request: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex,
            value, completion::create_extended),
        create_srq_ex: breakable_slot!("ibv_create_srq",
            (context: C, request: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq,
            value, shared_receive::create_extended),
        get_srq_num: slot!((srq: *mut ibv_srq, number: *mut u32) -> c_int,
            code, shared_receive::number),
        create_qp_ex: breakable_slot!("ibv_create_qp",
            (context: C, request: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp,
            value, queue_pair::create_extended),
        open_qp: slot!((context: C, request: *mut ibv_qp_open_attr) -> *mut ibv_qp,
            value, queue_pair::open),
        ..Default::default()
    }
}

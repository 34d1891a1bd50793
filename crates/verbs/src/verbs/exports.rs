//! The exported verbs. Each serves cordage's objects, and hands real devices' to the stock library.

use std::ffi::c_char;
use std::mem::transmute;

use super::address::{self, Ah};
use super::buffer::{self, Opaque, RegionRequest};
use super::completion::{self, Cq};
use super::domain::{self, Pd};
use super::events::{self, Channel};
use super::prelude::*;
use super::queue_pair::{self, Qp};
use super::region::{self, Mr};
use super::shared_receive::{self, Srq};
use super::{attributes, context, device, query};
use crate::border::{returns, uncancellable};

/// A verb's first argument, which tells whose it is. Null is ours to refuse.
trait Owned: Copy {
    unsafe fn is_ours(self) -> bool;
}

macro_rules! owned {
    ($($($type:ty),+ => |$pointer:ident| $test:expr;)*) => {$($(
        impl Owned for *mut $type {
            #[allow(unused_unsafe)]
            unsafe fn is_ours(self) -> bool {
                let $pointer = self;
                // SAFETY: the caller has an object of this type, of some device.
                self.is_null() || unsafe { $test }
            }
        }
    )+)*};
}

/// An object of a kind that only real devices have. Like all, it begins with its context.
pub enum Foreign {}

owned! {
    ibv_device => |device| device::is_ours(device);
    ibv_context => |context| Context::is_ours(context);
    ibv_pd, ibv_mr, ibv_dm, ibv_comp_channel, ibv_cq, ibv_srq, ibv_qp, ibv_ah, Foreign
        => |object| Context::is_ours(*object.cast());
    ibv_async_event
        => |event| events::has_object(&*event) && (*event).element.cast::<Foreign>().is_ours();
    Opaque => |buffer| buffer::is_ours(buffer);
}

/// Defines the exports, and in `stock` the functions that they hide.
///
/// A line gives the C signature, the verb's way of [returning](returns) failure, and one of:
/// - `serve F`: `F` serves it if the first argument is ours;
/// - `block F`: the same, for an `F` that waits and catches its own panics;
/// - `always F`: `F` serves every call;
/// - `refuse E`: for ours it fails with `E`.
macro_rules! exports {
    ($(
        fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty,
            $returns:ident, $how:ident $with:expr;
    )*) => {
        /// The stock library's verbs, each `None` where it lacks one.
        #[allow(dead_code)]
        pub mod stock {
            use super::*;
            use cordage_abi::next::Next;
            $(
                pub unsafe fn $name($($argument: $type),*) -> Option<$result> {
                    type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                    static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
                    let address = NEXT.get()?.as_ptr();
                    // SAFETY: the stock verb has this signature, and the caller keeps its contract.
                    Some(unsafe { transmute::<*mut c_void, Function>(address)($($argument),*) })
                }
            )*
        }

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
                let verb = || {
                    exports!(@forward $how $name $returns $($argument)*);
                    returns::$returns(exports!(@run $how $name $with, $($argument),*))
                };
                if !crate::watch::is_on() {
                    return verb();
                }
                // SAFETY: the program keeps the verb's contract.
                unsafe { observed!($name, $returns, ($($argument),*), verb) }
            }
        )*
    };
    (@forward always $($rest:tt)*) => {};
    (@forward $how:ident $name:ident $returns:ident $first:ident $($argument:ident)*) => {
        // SAFETY: the program keeps the verb's contract.
        unsafe {
            if !$first.is_ours() {
                let verb = || {
                    let result = stock::$name($first $(, $argument)*);
                    result.unwrap_or_else(|| returns::$returns(Err(UNSUPPORTED)))
                };
                let arguments = [$first.into() $(, $argument.into())*];
                let result = crate::card::forward(stringify!($name), &arguments, verb);
                return result.unwrap_or_else(|errno| returns::$returns(Err(errno)));
            }
        }
    };
    (@run refuse $name:ident $errno:expr, $($argument:ident),*) => { Err($errno) };
    (@run block $name:ident $function:expr, $($argument:ident),*) => {{
        // SAFETY: the program keeps the verb's contract.
        let wait = || unsafe { $function($(FromC::from_c($argument)?),*) };
        wait()
    }};
    (@run serve $name:ident $function:expr, $($argument:ident),*) => {
        uncancellable(|| breakable_call!(stringify!($name), $function, $($argument),*))
    };
    (@run always $name:ident $function:expr, $($argument:ident),*) => {
        uncancellable(|| call!($function, $($argument),*))
    };
}

type Ctx = *mut ibv_context;
type Any = *mut c_void;
/// A `union ibv_gid *`, which programs do not always align.
type Gid = *mut [u8; 16];

exports! {
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device, value, always device::list;
    fn ibv_free_device_list(list: *mut *mut ibv_device) -> (), plain, always device::free_list;
    fn ibv_get_device_name(device: *mut ibv_device) -> *mut c_char, value, always device::name;
    fn ibv_get_device_guid(device: *mut ibv_device) -> u64, plain, serve device::guid;
    fn ibv_get_device_index(device: *mut ibv_device) -> c_int, value, serve device::index;
    fn ibv_fork_init() -> c_int, code, always device::fork_init;
    fn ibv_is_fork_initialized() -> u32, plain, always device::fork_status;
    fn ibv_open_device(device: *mut ibv_device) -> Ctx, value, serve context::open;
    fn ibv_close_device(context: Ctx) -> c_int, status, serve context::close;
    fn ibv_import_device(command: c_int) -> Ctx, value, always context::import;

    fn ibv_query_device(context: Ctx, result: *mut ibv_device_attr) -> c_int,
        code, serve query::device;
    fn ibv_query_port(context: Ctx, port: u8, result: *mut ibv_port_attr) -> c_int,
        code, serve query::old_port;
    fn ibv_query_port_speed(context: Ctx, port: u32, result: *mut u64) -> c_int,
        code, serve query::speed;
    fn ibv_query_gid(context: Ctx, port: u8, index: c_int, result: Gid) -> c_int,
        status, serve query::gid;
    // Private, but pyverbs and ibv_devinfo use it. Unversioned, it matches every release's.
    fn ibv_query_gid_type(context: Ctx, port: u8, index: u32, result: *mut u32) -> c_int,
        status, serve query::gid_type;
    fn _ibv_query_gid_ex(
        context: Ctx, port: u32, index: u32, result: *mut ibv_gid_entry, flags: u32, size: usize
    ) -> c_int, code, serve query::gid_entry;
    fn _ibv_query_gid_table(
        context: Ctx, result: *mut ibv_gid_entry, room: usize, flags: u32, size: usize
    ) -> isize, count, serve query::gid_table;
    fn ibv_query_pkey(context: Ctx, port: u8, index: c_int, result: *mut u16) -> c_int,
        status, serve query::pkey;
    fn ibv_get_pkey_index(context: Ctx, port: u8, pkey: u16) -> c_int,
        value, serve query::pkey_index;

    fn ibv_alloc_pd(context: Ctx) -> *mut ibv_pd, value, serve domain::create;
    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int, code, serve Handle::<Pd>::destroy;
    fn ibv_reg_mr(pd: *mut ibv_pd, at: Any, len: usize, access: u32) -> *mut ibv_mr,
        value, serve region::register;
    fn ibv_reg_mr_iova(pd: *mut ibv_pd, at: Any, len: usize, start: u64, access: u32)
        -> *mut ibv_mr, value, serve region::register_as;
    fn ibv_reg_mr_iova2(pd: *mut ibv_pd, at: Any, len: usize, start: u64, access: u32)
        -> *mut ibv_mr, value, serve region::register_as;
    fn ibv_reg_mr_ex(pd: *mut ibv_pd, request: *mut RegionRequest) -> *mut ibv_mr,
        value, serve buffer::register_extended;
    fn ibv_rereg_mr(mr: *mut ibv_mr, what: u32, pd: *mut ibv_pd, at: Any, len: usize, access: u32)
        -> c_int, value, serve region::reregister;
    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int, code, serve Handle::<Mr>::destroy;
    fn ibv_alloc_buf(pd: *mut ibv_pd, len: usize, result: *mut *mut Opaque) -> Any,
        value, serve buffer::allocate;
    fn ibv_free_buf(buffer: *mut Opaque) -> (), plain, serve buffer::free;
    fn ibv_export_buf_dmabuf_fd(buffer: *mut Opaque) -> c_int, value, serve buffer::export;
    fn ibv_reg_buf_mr(pd: *mut ibv_pd, buffer: *mut Opaque, at: Any, len: usize, access: u32)
        -> *mut ibv_mr, value, serve buffer::register;

    fn ibv_create_comp_channel(context: Ctx) -> *mut ibv_comp_channel,
        value, serve events::create_channel;
    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int,
        code, serve Handle::<Channel>::destroy;
    fn ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut Any)
        -> c_int, status, block events::next_completion;
    fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) -> (),
        plain, serve events::acknowledge_completions;
    fn ibv_get_async_event(context: Ctx, result: *mut ibv_async_event) -> c_int,
        status, block events::next_asynchronous;
    fn ibv_ack_async_event(event: *mut ibv_async_event) -> (),
        plain, serve events::acknowledge_asynchronous;

    fn ibv_create_cq(
        context: Ctx, size: c_int, cq_context: Any, channel: *mut ibv_comp_channel, vector: c_int
    ) -> *mut ibv_cq, value, serve completion::create;
    fn ibv_resize_cq(cq: *mut ibv_cq, size: c_int) -> c_int, code, serve completion::resize;
    fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int, code, serve Handle::<Cq>::destroy;

    fn ibv_create_srq(pd: *mut ibv_pd, request: *mut ibv_srq_init_attr) -> *mut ibv_srq,
        value, serve shared_receive::create;
    fn ibv_modify_srq(srq: *mut ibv_srq, to: *mut ibv_srq_attr, mask: u32) -> c_int,
        code, serve shared_receive::modify;
    fn ibv_query_srq(srq: *mut ibv_srq, result: *mut ibv_srq_attr) -> c_int,
        code, serve shared_receive::query;
    fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int, code, serve Handle::<Srq>::destroy;

    fn ibv_create_qp(pd: *mut ibv_pd, request: *mut ibv_qp_init_attr) -> *mut ibv_qp,
        value, serve queue_pair::create;
    fn ibv_modify_qp(qp: *mut ibv_qp, to: *mut ibv_qp_attr, mask: u32) -> c_int,
        code, serve attributes::modify;
    fn ibv_query_qp(qp: *mut ibv_qp, now: *mut ibv_qp_attr, mask: u32, init: *mut ibv_qp_init_attr)
        -> c_int, code, serve attributes::query;
    fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int, code, serve Handle::<Qp>::destroy;
    fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex, value, serve queue_pair::extended;
    fn ibv_query_qp_data_in_order(qp: *mut ibv_qp, opcode: u32, flags: u32) -> c_int,
        plain, serve queue_pair::data_in_order;
    fn ibv_attach_mcast(qp: *mut ibv_qp, group: Gid, lid: u16) -> c_int,
        code, serve queue_pair::attach;
    fn ibv_detach_mcast(qp: *mut ibv_qp, group: Gid, lid: u16) -> c_int,
        code, serve queue_pair::detach;

    fn ibv_create_ah(pd: *mut ibv_pd, to: *mut ibv_ah_attr) -> *mut ibv_ah,
        value, serve address::create;
    fn ibv_init_ah_from_wc(
        context: Ctx, port: u8, wc: *mut ibv_wc, header: *mut ibv_grh, result: *mut ibv_ah_attr
    ) -> c_int, status, serve address::describe_sender;
    fn ibv_create_ah_from_wc(pd: *mut ibv_pd, wc: *mut ibv_wc, header: *mut ibv_grh, port: u8)
        -> *mut ibv_ah, value, serve address::create_for_sender;
    fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int, code, serve Handle::<Ah>::destroy;

    // Ethernet, DMA-buf, objects shared between processes, and options of particular cards.
    fn ibv_resolve_eth_l2_from_gid(context: Ctx, to: Any, mac: Any, vlan: Any) -> c_int,
        count, refuse UNSUPPORTED;
    fn ibv_reg_dmabuf_mr(pd: *mut ibv_pd, at: u64, len: usize, start: u64, fd: c_int, access: u32)
        -> Any, value, refuse UNSUPPORTED;
    fn ibv_dm_export_dmabuf_fd(dm: *mut ibv_dm) -> c_int, value, refuse UNSUPPORTED;
    fn ibv_import_pd(context: Ctx, handle: u32) -> Any, value, refuse UNSUPPORTED;
    fn ibv_import_mr(pd: *mut ibv_pd, handle: u32) -> Any, value, refuse UNSUPPORTED;
    fn ibv_import_dm(context: Ctx, handle: u32) -> Any, value, refuse UNSUPPORTED;
    fn ibv_unimport_pd(pd: *mut ibv_pd) -> (), plain, refuse UNSUPPORTED;
    fn ibv_unimport_mr(mr: *mut ibv_mr) -> (), plain, refuse UNSUPPORTED;
    fn ibv_unimport_dm(dm: *mut ibv_dm) -> (), plain, refuse UNSUPPORTED;
    fn ibv_query_ece(qp: *mut ibv_qp, result: Any) -> c_int, code, refuse UNSUPPORTED;
    fn ibv_set_ece(qp: *mut ibv_qp, to: Any) -> c_int, code, refuse UNSUPPORTED;
    fn ibv_alloc_dmah(context: Ctx, request: Any) -> Any, value, refuse UNSUPPORTED;
    fn ibv_dealloc_dmah(handle: *mut Foreign) -> c_int, code, refuse INVALID;
    fn _ibv_query_comp_cntr_caps(context: Ctx, result: Any, size: usize) -> c_int,
        code, refuse UNSUPPORTED;
    fn ibv_create_comp_cntr(context: Ctx, request: Any) -> Any, value, refuse UNSUPPORTED;
    fn ibv_qp_attach_comp_cntr(qp: *mut ibv_qp, counter: Any, how: Any) -> c_int,
        code, refuse UNSUPPORTED;
    fn ibv_destroy_comp_cntr(counter: *mut Foreign) -> c_int, code, refuse INVALID;
    fn ibv_set_comp_cntr(counter: *mut Foreign, value: u64) -> c_int, code, refuse INVALID;
    fn ibv_set_err_comp_cntr(counter: *mut Foreign, value: u64) -> c_int, code, refuse INVALID;
    fn ibv_inc_comp_cntr(counter: *mut Foreign, amount: u64) -> c_int, code, refuse INVALID;
    fn ibv_inc_err_comp_cntr(counter: *mut Foreign, amount: u64) -> c_int, code, refuse INVALID;
    fn ibv_read_comp_cntr(counter: *mut Foreign, result: Any) -> c_int, code, refuse INVALID;
    fn ibv_read_err_comp_cntr(counter: *mut Foreign, result: Any) -> c_int, code, refuse INVALID;
}

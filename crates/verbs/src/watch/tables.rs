//! Putting the watcher in front of the verbs that programs reach through function tables.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use cordage_abi::verbs::*;

use super::is_on;

/// Replaces a table's entries. A line gives the entry, the verb's name in C, its signature, and its way
/// of [returning](crate::border::returns) failure. Every table of one kind has the same functions.
macro_rules! wrap {
    ($table:expr; $(
        $field:ident as $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?, $returns:ident;
    )*) => {$({
        static INNER: OnceLock<unsafe extern "C" fn($($type),*) $(-> $result)?> = OnceLock::new();
        unsafe extern "C" fn watched($($argument: $type),*) $(-> $result)? {
            // SAFETY: the program keeps the verb's contract.
            unsafe { observed!($name, $returns, ($($argument),*), || INNER.wait()($($argument),*)) }
        }
        if let Some(inner) = $table.$field {
            INNER.get_or_init(|| inner);
            $table.$field = Some(watched);
        }
    })*};
}

type Context = *mut ibv_context;
type Pd = *mut ibv_pd;
type Qp = *mut ibv_qp;
type Builder = *mut ibv_qp_ex;

pub fn context(mut table: verbs_context) -> verbs_context {
    if !is_on() {
        return table;
    }
    wrap! { table.context.ops;
        alloc_mw as ibv_alloc_mw(pd: Pd, kind: u32) -> *mut ibv_mw, value;
        bind_mw as ibv_bind_mw(qp: Qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int, code;
        dealloc_mw as ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int, code;
        poll_cq as ibv_poll_cq(cq: *mut ibv_cq, max: c_int, into: *mut ibv_wc) -> c_int, count;
        req_notify_cq as ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int, code;
        post_send as ibv_post_send(qp: Qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr)
            -> c_int, code;
        post_recv as ibv_post_recv(qp: Qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr)
            -> c_int, code;
        post_srq_recv as ibv_post_srq_recv(
            srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr
        ) -> c_int, code;
    }
    wrap! { table;
        query_port as ibv_query_port(context: Context, port: u8, result: *mut ibv_port_attr, size: usize)
            -> c_int, code;
        query_device_ex as ibv_query_device_ex(
            context: Context, input: *const c_void, result: *mut ibv_device_attr_ex, size: usize
        ) -> c_int, code;
        query_rt_values as ibv_query_rt_values_ex(context: Context, values: *mut ibv_values_ex)
            -> c_int, code;
        alloc_td as ibv_alloc_td(context: Context, request: *mut ibv_td_init_attr) -> *mut ibv_td, value;
        dealloc_td as ibv_dealloc_td(td: *mut ibv_td) -> c_int, code;
        alloc_parent_domain as ibv_alloc_parent_domain(
            context: Context, request: *mut ibv_parent_domain_init_attr
        ) -> Pd, value;
        open_xrcd as ibv_open_xrcd(context: Context, request: *mut ibv_xrcd_init_attr)
            -> *mut ibv_xrcd, value;
        close_xrcd as ibv_close_xrcd(xrcd: *mut ibv_xrcd) -> c_int, code;
        advise_mr as ibv_advise_mr(pd: Pd, advice: u32, flags: u32, list: *mut ibv_sge, len: u32)
            -> c_int, code;
        alloc_dm as ibv_alloc_dm(context: Context, request: *mut ibv_alloc_dm_attr) -> *mut ibv_dm, value;
        free_dm as ibv_free_dm(dm: *mut ibv_dm) -> c_int, code;
        reg_dm_mr as ibv_reg_dm_mr(pd: Pd, dm: *mut ibv_dm, offset: u64, len: usize, access: u32)
            -> *mut ibv_mr, value;
        create_cq_ex as ibv_create_cq_ex(context: Context, request: *mut ibv_cq_init_attr_ex)
            -> *mut ibv_cq_ex, value;
        create_srq_ex as ibv_create_srq_ex(context: Context, request: *mut ibv_srq_init_attr_ex)
            -> *mut ibv_srq, value;
        get_srq_num as ibv_get_srq_num(srq: *mut ibv_srq, result: *mut u32) -> c_int, code;
        create_qp_ex as ibv_create_qp_ex(context: Context, request: *mut ibv_qp_init_attr_ex) -> Qp, value;
        open_qp as ibv_open_qp(context: Context, request: *mut ibv_qp_open_attr) -> Qp, value;
    }
    table
}

pub fn completion_queue(mut table: ibv_cq_ex) -> ibv_cq_ex {
    if is_on() {
        wrap! { table;
            start_poll as ibv_start_poll(cq: *mut ibv_cq_ex, options: *mut ibv_poll_cq_attr) -> c_int, code;
            next_poll as ibv_next_poll(cq: *mut ibv_cq_ex) -> c_int, code;
        }
    }
    table
}

pub fn queue_pair(mut table: ibv_qp_ex) -> ibv_qp_ex {
    if !is_on() {
        return table;
    }
    wrap! { table;
        wr_start as ibv_wr_start(qp: Builder), plain;
        wr_complete as ibv_wr_complete(qp: Builder) -> c_int, code;
        wr_abort as ibv_wr_abort(qp: Builder), plain;
        wr_send as ibv_wr_send(qp: Builder), plain;
        wr_send_imm as ibv_wr_send_imm(qp: Builder, imm: u32), plain;
        wr_send_inv as ibv_wr_send_inv(qp: Builder, rkey: u32), plain;
        wr_rdma_read as ibv_wr_rdma_read(qp: Builder, rkey: u32, addr: u64), plain;
        wr_rdma_write as ibv_wr_rdma_write(qp: Builder, rkey: u32, addr: u64), plain;
        wr_rdma_write_imm as ibv_wr_rdma_write_imm(qp: Builder, rkey: u32, addr: u64, imm: u32), plain;
        wr_atomic_cmp_swp as ibv_wr_atomic_cmp_swp(
            qp: Builder, rkey: u32, addr: u64, compare: u64, swap: u64
        ), plain;
        wr_atomic_fetch_add as ibv_wr_atomic_fetch_add(qp: Builder, rkey: u32, addr: u64, add: u64), plain;
        wr_local_inv as ibv_wr_local_inv(qp: Builder, rkey: u32), plain;
        wr_bind_mw as ibv_wr_bind_mw(
            qp: Builder, mw: *mut ibv_mw, rkey: u32, to: *const ibv_mw_bind_info
        ), plain;
        wr_set_ud_addr as ibv_wr_set_ud_addr(qp: Builder, ah: *mut ibv_ah, qpn: u32, qkey: u32), plain;
        wr_set_xrc_srqn as ibv_wr_set_xrc_srqn(qp: Builder, srqn: u32), plain;
        wr_set_sge as ibv_wr_set_sge(qp: Builder, lkey: u32, addr: u64, len: u32), plain;
        wr_set_sge_list as ibv_wr_set_sge_list(qp: Builder, len: usize, list: *const ibv_sge), plain;
        wr_set_inline_data as ibv_wr_set_inline_data(qp: Builder, at: *mut c_void, len: usize), plain;
        wr_set_inline_data_list as ibv_wr_set_inline_data_list(
            qp: Builder, len: usize, list: *const ibv_data_buf
        ), plain;
    }
    table
}

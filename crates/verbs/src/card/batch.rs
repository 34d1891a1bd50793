//! The `ibv_wr_*` calls of a real queue pair.

use std::ffi::{c_int, c_void};

use cordage_abi::verbs::*;
use cordage_fabric::card::{Card, Op, Posted};

use super::context::Opened;
use super::objects::{PAIRS, Pair};
use super::post::{NOWHERE, account, await_turn, total};
use super::{check, lock, quietly};
use crate::border::{Errno, INVALID, Result, UNSUPPORTED};
use crate::verbs::stock;
use crate::watch::{Because, pieces};

type Builder = *mut ibv_qp_ex;

#[derive(Default)]
pub struct Batch {
    /// The provider's functions.
    inner: Option<Box<ibv_qp_ex>>,
    requests: Requests,
}

// SAFETY: of `inner` only the functions are ever set or used.
unsafe impl Send for Batch {}

/// Those since `ibv_wr_start`.
#[derive(Default)]
struct Requests {
    posted: Posted,
    /// The one that has yet to get its data, and whether a rule has doomed it.
    open: Option<(Op, bool)>,
    doomed: Option<(u64, u32)>,
    refused: Option<Errno>,
}

unsafe fn find(qp: Builder) -> Result<(&'static Pair, Option<&'static Card>)> {
    // SAFETY: the program does not destroy a queue pair while it uses it.
    unsafe {
        let card = Opened::of((*qp).qp_base.context)?.card().map(|card| &**card);
        Ok((PAIRS.get(qp.addr()).ok_or(INVALID)?, card))
    }
}

/// One of the provider's functions.
macro_rules! inner {
    ($pair:expr, $field:ident) => {{
        let function = lock(&$pair.batch).inner.as_ref().and_then(|table| table.$field);
        function.ok_or(UNSUPPORTED)?
    }};
}

macro_rules! pass {
    ($field:ident($qp:ident $(, $argument:ident)*)) => {{
        inner!(find($qp)?.0, $field)($qp $(, $argument)*);
        Ok(())
    }};
}

/// A call that begins a request.
macro_rules! build {
    ($op:ident, $field:ident($qp:ident $(, $argument:ident)*)) => {{
        begin($qp, Op::$op)?;
        pass!($field($qp $(, $argument)*))
    }};
}

/// A call that gives a request its data.
macro_rules! fill {
    ($bytes:expr, $field:ident($qp:ident $(, $argument:ident)*)) => {
        if is_doomed($qp, $bytes)? {
            let ibv_sge { lkey, addr, length } = NOWHERE;
            pass!(wr_set_sge($qp, lkey, addr, length))
        } else {
            pass!($field($qp $(, $argument)*))
        }
    };
}

/// The provider takes a lock here, so this is where a batch waits for its tenant's rate.
unsafe fn start(qp: Builder) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let (pair, card) = find(qp)?;
        card.into_iter().for_each(await_turn);
        inner!(pair, wr_start)(qp);
        lock(&pair.batch).requests = Requests::default();
    }
    Ok(())
}

unsafe fn begin(qp: Builder, op: Op) -> Result<()> {
    // SAFETY: the caller's promise.
    let ((pair, card), number, id) = unsafe { (find(qp)?, (*qp).qp_base.qp_num, (*qp).wr_id) };
    let (mut refused, mut status) = (None, None);
    if let Some(card) = card.filter(|card| card.has_rules()) {
        refused = check(card, "ibv_post_send", Some(op), Some(number)).err();
        if refused.is_none() {
            quietly(|| card.work(op, number));
            // Without data there is nothing by which to fail it.
            status = (op != Op::Bind).then(|| card.doom(op, number)).flatten();
        }
    }
    let requests = &mut lock(&pair.batch).requests;
    requests.open = Some((op, status.is_some()));
    requests.refused = requests.refused.or(refused);
    requests.doomed = requests.doomed.or(status.map(|status| (id, status as u32)));
    Ok(())
}

/// Counts the open request, now that its length is known.
unsafe fn is_doomed(qp: Builder, bytes: u64) -> Result<bool> {
    // SAFETY: the caller's promise.
    let requests = &mut lock(&unsafe { find(qp) }?.0.batch).requests;
    let Some((op, is_doomed)) = requests.open.take() else { return Ok(false) };
    requests.posted.add(op, bytes);
    Ok(is_doomed)
}

unsafe fn complete(qp: Builder) -> Result<c_int> {
    // SAFETY: the caller's promise.
    unsafe {
        let (pair, card) = find(qp)?;
        let requests = std::mem::take(&mut lock(&pair.batch).requests);
        if let Some(errno) = requests.refused {
            inner!(pair, wr_abort)(qp);
            return Err(errno).because("a fault rule picked it");
        }
        let marks = requests.doomed.is_some() && lock(&pair.doomed).is_none();
        if marks {
            *lock(&pair.doomed) = requests.doomed;
        }
        let result = inner!(pair, wr_complete)(qp);
        match (result, card) {
            (0, Some(card)) => account(card, Some(pair), &requests.posted),
            _ if marks => *lock(&pair.doomed) = None,
            _ => {}
        }
        Ok(result)
    }
}

unsafe fn inline_total(list: *const ibv_data_buf, len: usize) -> u64 {
    // SAFETY: the caller has such a list.
    (0..len).map(|index| unsafe { (*list.add(index)).length } as u64).sum()
}

/// Puts us in front of a queue pair's builders, if it has any.
pub unsafe fn adopt(qp: *mut ibv_qp, pair: &Pair) {
    // SAFETY: the queue pair is live, and the stock library knows whether it is an extended one.
    let Some(table) = (unsafe { stock::ibv_qp_to_qp_ex(qp).and_then(|it| it.as_mut()) }) else {
        return;
    };
    let mut batch = lock(&pair.batch);
    let kept = batch.inner.get_or_insert_default();
    interpose! { table, kept;
        wr_start as ibv_wr_start(qp: Builder) -> (), plain, start(qp);
        wr_complete as ibv_wr_complete(qp: Builder) -> c_int, code, complete(qp);
        wr_abort as ibv_wr_abort(qp: Builder) -> (), plain, pass!(wr_abort(qp));
        wr_send as ibv_wr_send(qp: Builder) -> (), plain, build!(Send, wr_send(qp));
        wr_send_imm as ibv_wr_send_imm(qp: Builder, imm: u32) -> (), plain,
            build!(Send, wr_send_imm(qp, imm));
        wr_send_inv as ibv_wr_send_inv(qp: Builder, rkey: u32) -> (), plain,
            build!(Send, wr_send_inv(qp, rkey));
        wr_send_tso as ibv_wr_send_tso(qp: Builder, header: *mut c_void, len: u16, mss: u16)
            -> (), plain, build!(Send, wr_send_tso(qp, header, len, mss));
        wr_rdma_read as ibv_wr_rdma_read(qp: Builder, rkey: u32, addr: u64) -> (), plain,
            build!(Read, wr_rdma_read(qp, rkey, addr));
        wr_rdma_write as ibv_wr_rdma_write(qp: Builder, rkey: u32, addr: u64) -> (), plain,
            build!(Write, wr_rdma_write(qp, rkey, addr));
        wr_rdma_write_imm as ibv_wr_rdma_write_imm(qp: Builder, rkey: u32, addr: u64, imm: u32)
            -> (), plain, build!(Write, wr_rdma_write_imm(qp, rkey, addr, imm));
        wr_atomic_cmp_swp as ibv_wr_atomic_cmp_swp(
            qp: Builder, rkey: u32, addr: u64, compare: u64, swap: u64
        ) -> (), plain, build!(Atomic, wr_atomic_cmp_swp(qp, rkey, addr, compare, swap));
        wr_atomic_fetch_add as ibv_wr_atomic_fetch_add(qp: Builder, rkey: u32, addr: u64, add: u64)
            -> (), plain, build!(Atomic, wr_atomic_fetch_add(qp, rkey, addr, add));
        wr_local_inv as ibv_wr_local_inv(qp: Builder, rkey: u32) -> (), plain,
            build!(Bind, wr_local_inv(qp, rkey));
        wr_bind_mw as ibv_wr_bind_mw(
            qp: Builder, mw: *mut ibv_mw, rkey: u32, to: *const ibv_mw_bind_info
        ) -> (), plain, build!(Bind, wr_bind_mw(qp, mw, rkey, to));
        wr_set_ud_addr as ibv_wr_set_ud_addr(qp: Builder, ah: *mut ibv_ah, qpn: u32, qkey: u32)
            -> (), plain, pass!(wr_set_ud_addr(qp, ah, qpn, qkey));
        wr_set_xrc_srqn as ibv_wr_set_xrc_srqn(qp: Builder, srqn: u32) -> (), plain,
            pass!(wr_set_xrc_srqn(qp, srqn));
        wr_set_sge as ibv_wr_set_sge(qp: Builder, lkey: u32, addr: u64, len: u32) -> (), plain,
            fill!(len.into(), wr_set_sge(qp, lkey, addr, len));
        wr_set_sge_list as ibv_wr_set_sge_list(qp: Builder, len: usize, list: *const ibv_sge)
            -> (), plain, fill!(total(pieces(list, len)), wr_set_sge_list(qp, len, list));
        wr_set_inline_data as ibv_wr_set_inline_data(qp: Builder, at: *mut c_void, len: usize)
            -> (), plain, fill!(len as u64, wr_set_inline_data(qp, at, len));
        wr_set_inline_data_list as ibv_wr_set_inline_data_list(
            qp: Builder, len: usize, list: *const ibv_data_buf
        ) -> (), plain, fill!(inline_total(list, len), wr_set_inline_data_list(qp, len, list));
    }
}

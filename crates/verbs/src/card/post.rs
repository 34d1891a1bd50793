//! Posting lists of requests to a real device.

use std::ffi::c_int;
use std::ptr::null_mut;

use cordage_abi::verbs::*;
use cordage_fabric::card::{Card, Op, Posted};

use super::context::Opened;
use super::objects::{PAIRS, Pair};
use super::{check, lock, quietly};
use crate::border::{Result, UNSUPPORTED};
use crate::watch::{chain, pieces};

/// Memory that no region holds. A request that a rule has doomed gets it in place of its own, so the
/// device itself fails that request in its turn, and the queue pair with it.
pub const NOWHERE: ibv_sge = ibv_sge { addr: 0, length: 8, lkey: u32::MAX };

fn op_of(opcode: u32) -> Op {
    match opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV | IBV_WR_TSO => Op::Send,
        IBV_WR_RDMA_READ => Op::Read,
        IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => Op::Atomic,
        IBV_WR_LOCAL_INV | IBV_WR_BIND_MW => Op::Bind,
        _ => Op::Write,
    }
}

pub fn total(list: &[ibv_sge]) -> u64 {
    list.iter().map(|piece| u64::from(piece.length)).sum()
}

#[inline]
pub fn await_turn(card: &Card) {
    if card.is_paced() {
        quietly(|| card.await_turn());
    }
}

/// Counts requests that the device has taken.
pub fn account(card: &Card, pair: Option<&Pair>, posted: &Posted) {
    card.spend(posted);
    if let Some(shadow) = pair.and_then(|pair| pair.shadow.as_ref()) {
        shadow.posted(posted);
    }
}

pub unsafe fn send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> Result<c_int> {
    // SAFETY: the caller's promise. A post that fails sets the bad request.
    unsafe {
        let opened = Opened::of((*qp).context)?;
        let inner = opened.inner.context.ops.post_send.ok_or(UNSUPPORTED)?;
        let Some(card) = opened.card() else { return Ok(inner(qp, first, bad)) };
        let (pair, number) = (PAIRS.get(qp.addr()), (*qp).qp_num);
        await_turn(card);
        let one_by_one = |request: &ibv_send_wr| -> Result<c_int> {
            let op = op_of(request.opcode);
            check(card, "ibv_post_send", Some(op), Some(number))?;
            quietly(|| card.work(op, number));
            let (mut alone, mut nowhere) = (ibv_send_wr { next: null_mut(), ..*request }, NOWHERE);
            let doom = pair.and_then(|pair| Some((pair, card.doom(op, number)?)));
            let mut marked = None;
            if let Some((pair, status)) = doom {
                (alone.opcode, alone.send_flags) = (IBV_WR_SEND, IBV_SEND_SIGNALED);
                (alone.sg_list, alone.num_sge) = (&raw mut nowhere, 1);
                let mut doomed = lock(&pair.doomed);
                marked = doomed.is_none().then_some(pair);
                doomed.get_or_insert((request.wr_id, status as u32));
            }
            let result = inner(qp, &raw mut alone, &mut null_mut());
            if let Some(pair) = marked.filter(|_| result != 0) {
                *lock(&pair.doomed) = None;
            }
            Ok(result)
        };
        let result = match card.has_rules() {
            true => each(first, |it| it.next, bad, one_by_one),
            false => Ok(inner(qp, first, bad)),
        };
        let refused = if result == Ok(0) || bad.is_null() { null_mut() } else { *bad };
        let mut posted = Posted::default();
        for request in chain(first, |it| it.next).take_while(|it| !std::ptr::eq(*it, refused)) {
            let op = op_of(request.opcode);
            if op != Op::Bind {
                posted.add(op, total(pieces(request.sg_list, request.num_sge)));
            }
        }
        account(card, pair, &posted);
        result
    }
}

/// Posts a list's requests singly, up to the first that fails.
unsafe fn each<R>(
    first: *mut R,
    next: fn(&R) -> *mut R,
    bad: *mut *mut R,
    post: impl Fn(&R) -> Result<c_int>,
) -> Result<c_int> {
    // SAFETY: the caller's promise.
    unsafe {
        for request in chain(first, next) {
            let result = post(request);
            if result != Ok(0) {
                if !bad.is_null() {
                    *bad = std::ptr::from_ref(request).cast_mut();
                }
                return result;
            }
        }
    }
    Ok(0)
}

type Receives = *mut ibv_recv_wr;

unsafe fn receives<Q>(
    (opened, verb, number): (&Opened, &str, Option<u32>),
    inner: unsafe extern "C" fn(*mut Q, Receives, *mut Receives) -> c_int,
    (queue, first, bad): (*mut Q, Receives, *mut Receives),
) -> Result<c_int> {
    // SAFETY: the caller's promise.
    unsafe {
        if !opened.card().is_some_and(|card| card.has_rules()) {
            return Ok(inner(queue, first, bad));
        }
        let post = |request: &ibv_recv_wr| {
            opened.check(verb, number)?;
            Ok(inner(queue, &mut ibv_recv_wr { next: null_mut(), ..*request }, &mut null_mut()))
        };
        each(first, |it| it.next, bad, post)
    }
}

pub unsafe fn receive(qp: *mut ibv_qp, first: Receives, bad: *mut Receives) -> Result<c_int> {
    // SAFETY: the caller's promise.
    unsafe {
        let opened = Opened::of((*qp).context)?;
        let inner = opened.inner.context.ops.post_recv.ok_or(UNSUPPORTED)?;
        receives((opened, "ibv_post_recv", Some((*qp).qp_num)), inner, (qp, first, bad))
    }
}

pub unsafe fn shared_receive(
    srq: *mut ibv_srq,
    first: Receives,
    bad: *mut Receives,
) -> Result<c_int> {
    // SAFETY: the caller's promise.
    unsafe {
        let opened = Opened::of((*srq).context)?;
        let inner = opened.inner.context.ops.post_srq_recv.ok_or(UNSUPPORTED)?;
        receives((opened, "ibv_post_srq_recv", None), inner, (srq, first, bad))
    }
}

//! Polling a real device's completion queues.

use std::ffi::c_int;
use std::sync::Arc;

use cordage_abi::verbs::*;
use cordage_fabric::card::Op;

use super::context::Opened;
use super::registry::Registry;
use super::{forward, lock, quietly};
use crate::border::{INVALID, Result, UNSUPPORTED};

type Extended = *mut ibv_cq_ex;

/// The provider's functions for an extended queue.
#[derive(Default)]
pub struct Polling {
    start_poll: Option<unsafe extern "C" fn(Extended, *mut ibv_poll_cq_attr) -> c_int>,
    next_poll: Option<unsafe extern "C" fn(Extended) -> c_int>,
}

pub static QUEUES: Registry<Polling> = Registry::new();

/// Counts a completion, and gives it the status that a rule has chosen.
fn completed(opened: &Opened, cq: usize, completion: &mut ibv_wc) {
    let succeeded = completion.status == IBV_WC_SUCCESS;
    let Some(card) = opened.card() else { return };
    if succeeded && completion.opcode & IBV_WC_RECV == 0 {
        return;
    }
    let (id, number) = (completion.wr_id, completion.qp_num);
    let Some(pair) = lock(&opened.pairs).get(&number).cloned() else { return };
    if !succeeded {
        if pair.is_reliable || completion.status == IBV_WC_WR_FLUSH_ERR {
            pair.note_error();
        }
        let doomed = lock(&pair.doomed).take_if(|doomed| doomed.0 == id && cq == pair.send_cq);
        completion.status = doomed.map_or(completion.status, |(_, status)| status);
        return;
    }
    if card.has_rules() {
        quietly(|| card.work(Op::Receive, number));
        if let Some(status) = card.doom(Op::Receive, number) {
            completion.status = status as u32;
            quietly(|| pair.kill());
            return;
        }
    }
    pair.shadow.iter().for_each(|shadow| shadow.received(completion.byte_len));
}

pub unsafe fn poll(cq: *mut ibv_cq, max: c_int, into: *mut ibv_wc) -> Result<c_int> {
    // SAFETY: the caller's promise, and the provider has filled in as many as it says.
    unsafe {
        let opened = Opened::of((*cq).context)?;
        opened.check("ibv_poll_cq", None)?;
        let count = opened.inner.context.ops.poll_cq.ok_or(UNSUPPORTED)?(cq, max, into);
        for index in 0..count.max(0) as usize {
            completed(opened, cq.addr(), &mut *into.add(index));
        }
        Ok(count)
    }
}

pub unsafe fn arm(cq: *mut ibv_cq, solicited_only: c_int) -> Result<c_int> {
    // SAFETY: the caller's promise.
    unsafe {
        let opened = Opened::of((*cq).context)?;
        opened.check("ibv_req_notify_cq", None)?;
        Ok(opened.inner.context.ops.req_notify_cq.ok_or(UNSUPPORTED)?(cq, solicited_only))
    }
}

/// Takes a step of an extended queue's poll: the first, if there are options.
unsafe fn step(cq: Extended, options: Option<*mut ibv_poll_cq_attr>) -> Result<c_int> {
    // SAFETY: the caller's promise. Fields are read only from a completion that has them.
    unsafe {
        let (opened, kept) = (Opened::of((*cq).context)?, QUEUES.get(cq.addr()).ok_or(INVALID)?);
        let result = match options {
            Some(options) => {
                opened.check("ibv_poll_cq", None)?;
                kept.start_poll.ok_or(UNSUPPORTED)?(cq, options)
            }
            None => kept.next_poll.ok_or(UNSUPPORTED)?(cq),
        };
        if result == 0 {
            let read = |field: Option<unsafe extern "C" fn(_) -> u32>| field.map_or(0, |it| it(cq));
            let (wr_id, status, qp_num) = ((*cq).wr_id, (*cq).status, read((*cq).read_qp_num));
            let mut completion = ibv_wc { wr_id, status, qp_num, ..Default::default() };
            if status == IBV_WC_SUCCESS {
                completion.opcode = read((*cq).read_opcode);
                completion.byte_len = read((*cq).read_byte_len);
            }
            completed(opened, cq.addr(), &mut completion);
            (*cq).status = completion.status;
        }
        Ok(result)
    }
}

/// Makes an extended queue whose completions also tell their queue pair and their length.
pub unsafe fn create(
    context: *mut ibv_context,
    request: *mut ibv_cq_init_attr_ex,
) -> Result<Extended> {
    // SAFETY: the caller's promise. No other thread has the new queue yet.
    let made = unsafe {
        let inner = Opened::of(context)?.inner.create_cq_ex.ok_or(UNSUPPORTED)?;
        let made = forward("ibv_create_cq", &[context.into()], || {
            let asked = (*request).wc_flags;
            (*request).wc_flags |= u64::from(IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_QP_NUM);
            let made = inner(context, request);
            (*request).wc_flags = asked;
            if made.is_null() { inner(context, request) } else { made }
        });
        made?.as_mut()
    };
    let Some(table) = made else { return Ok(std::ptr::null_mut()) };
    let mut kept = Polling::default();
    interpose! { table, kept;
        start_poll as ibv_start_poll(cq: Extended, options: *mut ibv_poll_cq_attr) -> c_int, code,
            step(cq, Some(options));
        next_poll as ibv_next_poll(cq: Extended) -> c_int, code, step(cq, None);
    }
    let made = std::ptr::from_mut(table);
    QUEUES.insert(made.addr(), Arc::new(kept));
    Ok(made)
}

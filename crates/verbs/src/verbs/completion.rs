//! Completion queues, plain and extended.

use std::cell::Cell;

use fabric::{Completion, CompletionQueue, CompletionQueueOptions};
use rustix::time::ClockId;

use super::context::VECTORS;
use super::domain::Pd;
use super::events::Channel;
use super::prelude::*;
use super::query::nanoseconds;

const TIMESTAMPS: u32 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
const FIELDS: u32 = IBV_WC_EX_WITH_BYTE_LEN
    | IBV_WC_EX_WITH_IMM
    | IBV_WC_EX_WITH_QP_NUM
    | IBV_WC_EX_WITH_SRC_QP
    | IBV_WC_EX_WITH_SLID
    | IBV_WC_EX_WITH_SL
    | IBV_WC_EX_WITH_DLID_PATH_BITS
    | TIMESTAMPS;

pub struct Cq {
    pub queue: CompletionQueue,
    /// Whether `ibv_start_poll` must keep other threads out, which it does with the C side's mutex.
    shared: bool,
    /// What the `ibv_wc_read_*` calls read.
    current: Cell<Completion>,
}

impl Object for Cq {
    type C = ibv_cq_ex;
}

pub unsafe fn create(
    context: &Context,
    size: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> Result<*mut ibv_cq> {
    let (cqe, comp_vector) = (size as u32, vector as u32);
    let request =
        ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    // SAFETY: the caller's promise.
    Ok(unsafe { create_extended(context, &raw const request as _) }?.cast())
}

pub unsafe fn create_extended(
    context: &Context,
    request: *mut ibv_cq_init_attr_ex,
) -> Result<*mut ibv_cq_ex> {
    const SINGLE_THREADED: u32 = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
    require(!request.is_null(), INVALID)?;
    // SAFETY: the caller's promise. Older headers end the structure early, so the last fields are
    // read only if the mask names them.
    let (request, channel, parent) = unsafe {
        let mask = (*request).comp_mask;
        let mut copy = ibv_cq_init_attr_ex::default();
        let whole = mask & IBV_CQ_INIT_ATTR_MASK_PD != 0;
        let len = if whole {
            size_of_val(&copy)
        } else {
            std::mem::offset_of!(ibv_cq_init_attr_ex, parent_domain)
        };
        (&raw mut copy).cast::<u8>().copy_from(request.cast(), len);
        let parent = whole.then(|| Handle::<Pd>::from_c(copy.parent_domain)).transpose()?;
        (copy, Option::<Handle<Channel>>::from_c(copy.channel)?, parent)
    };
    only(request.comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD, INVALID)?;
    let flags =
        if request.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { request.flags } else { 0 };
    only(flags, SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN, UNSUPPORTED)?;
    require(request.wc_flags & !u64::from(FIELDS) == 0, UNSUPPORTED)
        .because("wc_flags asks for a field that completions do not have")?;
    require(request.comp_vector < VECTORS as u32, INVALID).because("comp_vector is from 0 to 3")?;

    let mut draft = Draft::new(context);
    channel.map_or(Ok(()), |channel| draft.uses(channel))?;
    if let Some(parent) = parent {
        draft.uses(parent)?;
        draft.allocate_from(parent);
    }
    let mut options = CompletionQueueOptions::new(request.cqe);
    options.channel = channel.as_ref().map(|channel| &channel.0);
    options.tag = draft.tag();
    options.timestamps = request.wc_flags & u64::from(TIMESTAMPS) != 0;
    options.overwrite = flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0;
    let queue = context.device.completion_queue(&options)?;
    let c = ibv_cq_ex {
        channel: request.channel,
        cq_context: request.cq_context,
        handle: draft.number(),
        cqe: queue.capacity() as c_int,
        ..crate::watch::tables::completion_queue(polling_verbs())
    };
    let shared = flags & SINGLE_THREADED == 0 && !parent.is_some_and(|pd| pd.single_threaded);
    draft.finish(c, Cq { queue, shared, current: Cell::default() })
}

pub fn resize(cq: Handle<Cq>, size: c_int) -> Result<()> {
    cq.queue.resize(size as u32)?;
    // SAFETY: the queue is live.
    unsafe { (*cq.c()).cqe = cq.queue.capacity() as c_int };
    Ok(())
}

pub fn arm(cq: Handle<Cq>, solicited_only: c_int) -> Result<()> {
    Ok(cq.queue.arm(solicited_only != 0)?)
}

#[inline(always)]
pub unsafe fn poll(cq: Handle<Cq>, max: c_int, into: *mut ibv_wc) -> Result<c_int> {
    // SAFETY: the caller's promise, which includes room for one.
    unsafe {
        match max == 1
            && !into.is_null()
            && cq.queue.try_poll_with(1, |it| into.write(to_c(it))) == 1
        {
            true => Ok(1),
            false => poll_any(cq, max, into),
        }
    }
}

#[inline(never)]
unsafe fn poll_any(cq: Handle<Cq>, max: c_int, mut into: *mut ibv_wc) -> Result<c_int> {
    require(max == 0 || (max > 0 && !into.is_null()), INVALID)
        .because("the count is negative, or the array is null")?;
    let count = cq.queue.poll_with(max as usize, |completion| {
        let converted = to_c(completion);
        // SAFETY: the caller has room for `max`, and this runs no more often.
        unsafe {
            into.write(converted);
            into = into.add(1);
        }
    })?;
    Ok(count as c_int)
}

#[inline(always)]
pub fn to_c(completion: &Completion) -> ibv_wc {
    ibv_wc {
        wr_id: completion.id,
        status: completion.status as u32,
        opcode: completion.opcode as u32,
        vendor_err: 0,
        byte_len: completion.len,
        imm_data: completion.immediate,
        qp_num: completion.qp,
        src_qp: completion.source_qp,
        wc_flags: completion.flags.bits().into(),
        pkey_index: 0,
        slid: completion.source_lid,
        sl: completion.service_level,
        dlid_path_bits: 0,
    }
}

fn polling_verbs() -> ibv_cq_ex {
    macro_rules! reader {
        ($type:ty, $read:expr) => {
            slot!((cq: *mut ibv_cq_ex) -> $type, plain, |cq: Handle<Cq>| {
                let read: fn(Completion) -> $type = $read;
                Ok(read(cq.current.get()))
            })
        };
    }
    ibv_cq_ex {
        start_poll: slot!((cq: *mut ibv_cq_ex, options: *mut ibv_poll_cq_attr) -> c_int,
            value, start),
        next_poll: slot!((cq: *mut ibv_cq_ex) -> c_int, value, advance),
        end_poll: slot!((cq: *mut ibv_cq_ex), plain, end),
        read_opcode: reader!(u32, |completion| completion.opcode as u32),
        read_vendor_err: reader!(u32, |_| 0),
        read_byte_len: reader!(u32, |completion| completion.len),
        read_imm_data: reader!(u32, |completion| completion.immediate),
        read_qp_num: reader!(u32, |completion| completion.qp),
        read_src_qp: reader!(u32, |completion| completion.source_qp),
        read_wc_flags: reader!(u32, |completion| completion.flags.bits().into()),
        read_slid: reader!(u32, |completion| completion.source_lid.into()),
        read_sl: reader!(u8, |completion| completion.service_level),
        read_dlid_path_bits: reader!(u8, |_| 0),
        read_completion_ts: reader!(u64, |completion| completion.timestamp),
        read_completion_wallclock_ns: reader!(u64, |completion| {
            let age = nanoseconds(ClockId::Monotonic).saturating_sub(completion.timestamp);
            nanoseconds(ClockId::Realtime).saturating_sub(age)
        }),
        ..Default::default()
    }
}

/// Returns zero or an error number; after an error the batch has not begun.
#[inline(always)]
unsafe fn start(cq: Handle<Cq>, options: *mut ibv_poll_cq_attr) -> Result<c_int> {
    // SAFETY: the caller's promise. The mutex began as zeros, which is glibc's initialiser.
    unsafe {
        if options.as_ref().is_some_and(|options| options.comp_mask != 0) {
            return Ok(libc::EINVAL);
        }
        if cq.shared {
            libc::pthread_mutex_lock(&raw mut (*cq.c()).mutex);
        }
        let code = advance(cq)?;
        if code != 0 {
            end(cq)?;
        }
        Ok(code)
    }
}

/// Returns zero or an error number, which for an empty queue is `ENOENT`.
#[inline(always)]
fn advance(cq: Handle<Cq>) -> Result<c_int> {
    let completion = match cq.queue.poll() {
        Ok(Some(completion)) => completion,
        Ok(None) => return Ok(libc::ENOENT),
        Err(error) => return Ok(error.errno()),
    };
    cq.current.set(completion);
    // SAFETY: the queue is live, and this thread's until the batch ends.
    unsafe { ((*cq.c()).wr_id, (*cq.c()).status) = (completion.id, completion.status as u32) };
    Ok(0)
}

#[inline(always)]
unsafe fn end(cq: Handle<Cq>) -> Result<()> {
    if cq.shared {
        // SAFETY: the caller began the batch, and so holds the mutex.
        unsafe { libc::pthread_mutex_unlock(&raw mut (*cq.c()).mutex) };
    }
    Ok(())
}

//! The `ibv_wr_*` calls, which build requests piece by piece and post all of them or none.

use std::ops::Range;

use fabric::{Operation, Payload, Remote, SendFlags, SendRequest, Service, Sge, Target};

use super::post::{bind_type_2, datagram, flags, pieces};
use super::prelude::*;
use super::queue_pair::Qp;

/// `IBV_QP_EX_WITH_ATOMIC_WRITE`, which older headers lack.
const WITH_ATOMIC_WRITE: u32 = 1 << 12;

/// An extended queue pair, with the calls that later headers add to it.
#[repr(C)]
pub struct Table {
    c: ibv_qp_ex,
    atomic_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, *const c_void)>,
    _later: [Unserved; 8],
}

/// The requests since `ibv_wr_start`. The vectors keep their memory from one batch to the next.
#[derive(Default)]
pub struct Batch {
    requests: Vec<Staged>,
    pieces: Vec<Sge>,
    bytes: Vec<u8>,
    /// The first mistake, which `ibv_wr_complete` reports.
    error: Option<Errno>,
}

struct Staged {
    id: u64,
    operation: Operation,
    flags: SendFlags,
    target: Target,
    /// Its part of the batch's bytes if it is inline, and of its pieces if not.
    range: Range<usize>,
    /// Set to those bytes once they have stopped moving.
    inline: Option<*const [u8]>,
}

/// The `send_ops_flags` that a type of queue pair allows.
pub fn operations(service: Service) -> u64 {
    const DATAGRAM: u32 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    const UNRELIABLE: u32 = DATAGRAM
        | IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_SEND_WITH_INV
        | IBV_QP_EX_WITH_LOCAL_INV
        | IBV_QP_EX_WITH_BIND_MW;
    const RELIABLE: u32 = UNRELIABLE
        | IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | WITH_ATOMIC_WRITE;
    u64::from(match service {
        Service::Ud => DATAGRAM,
        Service::Uc => UNRELIABLE,
        _ => RELIABLE,
    })
}

pub fn table(qp_base: ibv_qp) -> Table {
    /// A call between `ibv_wr_start` and its end. A body that fails spoils the batch.
    macro_rules! step {
        (|$open:ident $(, $argument:ident: $type:ty)*| $body:expr) => {
            slot!((qp: *mut ibv_qp_ex $(, $argument: $type)*), plain,
                |qp: Handle<Qp> $(, $argument: $type)*| Open::with(qp, |$open| $body))
        };
    }
    use Operation::*;
    let c = ibv_qp_ex {
        qp_base,
        wr_start: slot!((qp: *mut ibv_qp_ex), plain, start),
        wr_complete: slot!((qp: *mut ibv_qp_ex) -> c_int, code, complete),
        wr_abort: slot!((qp: *mut ibv_qp_ex), plain, end),

        wr_send: step!(|open| open.begin(Send)),
        wr_send_imm: step!(|open, value: u32| open.begin(SendWithImmediate(value))),
        wr_send_inv: step!(|open, key: u32| open.begin(SendWithInvalidate(key))),
        wr_send_tso: step!(|_open, _header: *mut c_void, _len: u16, _mss: u16| Err(UNSUPPORTED)),
        wr_rdma_read: step!(|open, key: u32, addr: u64| open.begin(Read(Remote { addr, key }))),
        wr_rdma_write: step!(|open, key: u32, addr: u64| open.begin(Write(Remote { addr, key }))),
        wr_rdma_write_imm: step!(|open, key: u32, addr: u64, value: u32| {
            open.begin(WriteWithImmediate(Remote { addr, key }, value))
        }),
        wr_atomic_cmp_swp: step!(|open, key: u32, addr: u64, compare: u64, swap: u64| {
            open.begin(CompareSwap(Remote { addr, key }, compare, swap))
        }),
        wr_atomic_fetch_add: step!(|open, key: u32, addr: u64, add: u64| {
            open.begin(FetchAdd(Remote { addr, key }, add))
        }),
        wr_local_inv: step!(|open, key: u32| open.begin(Invalidate(key))),
        wr_bind_mw: step!(|open, mw: *mut ibv_mw, key: u32, to: *const ibv_mw_bind_info| {
            open.begin(bind_type_2(mw, key, FromC::from_c(to)?)?)
        }),

        wr_set_ud_addr: step!(|open, ah: *mut ibv_ah, number: u32, qkey: u32| {
            open.aim(datagram(FromC::from_c(ah)?, number, qkey))
        }),
        wr_set_xrc_srqn: step!(|open, number: u32| open.aim(Target::Xrc(number))),
        wr_set_sge: step!(|open, key: u32, addr: u64, len: u32| open.list(&[Sge {
            addr,
            len,
            key
        }])),
        wr_set_sge_list: step!(
            |open, len: usize, list: *const ibv_sge| open.list(pieces(list, len)?)
        ),
        wr_set_inline_data: step!(|open, addr: *mut c_void, length: usize| {
            open.inline(&[ibv_data_buf { addr, length }])
        }),
        wr_set_inline_data_list: step!(|open, len: usize, list: *const ibv_data_buf| {
            open.inline(array(list, len)?)
        }),
        ..Default::default()
    };
    Table {
        c: crate::watch::tables::queue_pair(c),
        atomic_write: step!(|open, key: u32, addr: u64, word: *const c_void| {
            let word: &[u8; 8] = FromC::from_c(word.cast::<[u8; 8]>())?;
            open.begin(AtomicWrite(Remote { addr, key }, u64::from_ne_bytes(*word)))
        }),
        _later: [None; 8],
    }
}

/// A batch that this thread has started.
struct Open<'a> {
    qp: Handle<Qp>,
    batch: &'a mut Batch,
}

impl Open<'_> {
    #[inline(always)]
    unsafe fn with(qp: Handle<Qp>, step: impl FnOnce(&mut Open<'_>) -> Result<()>) -> Result<()> {
        // SAFETY: the caller has started the batch, so no other thread is in it.
        let batch = unsafe { &mut **(*qp.batch.get()).get_or_insert_default() };
        if batch.error.is_none() {
            batch.error = step(&mut Open { qp, batch }).err();
        }
        Ok(())
    }

    #[inline(always)]
    fn begin(&mut self, operation: Operation) -> Result<()> {
        let requests = &mut self.batch.requests;
        require(requests.len() < self.qp.pair.capacity().sends as usize, NO_MEMORY)
            .because("the batch has more requests than max_send_wr")?;
        // SAFETY: the queue pair is live. The program sets these before each builder.
        let (id, flags) = unsafe { ((*self.qp.c()).c.wr_id, flags((*self.qp.c()).c.wr_flags)) };
        requests.push(Staged {
            id,
            operation,
            flags,
            target: Target::Connected,
            range: 0..0,
            inline: None,
        });
        Ok(())
    }

    #[inline(always)]
    fn aim(&mut self, target: Target) -> Result<()> {
        self.batch
            .requests
            .last_mut()
            .ok_or(INVALID)
            .because("data or an address was set before any request was begun")?
            .target = target;
        Ok(())
    }

    #[inline(always)]
    fn list(&mut self, list: &[Sge]) -> Result<()> {
        require(list.len() <= self.qp.pair.capacity().send_pieces as usize, INVALID)
            .because("a list has more pieces than max_send_sge")?;
        let Batch { requests, pieces, .. } = self.batch;
        let request = requests
            .last_mut()
            .ok_or(INVALID)
            .because("data or an address was set before any request was begun")?;
        (request.range, request.inline) = (pieces.len()..pieces.len() + list.len(), None);
        pieces.extend_from_slice(list);
        Ok(())
    }

    #[inline(always)]
    unsafe fn inline(&mut self, list: &[ibv_data_buf]) -> Result<()> {
        let Batch { requests, bytes, .. } = self.batch;
        let (request, start) = (
            requests
                .last_mut()
                .ok_or(INVALID)
                .because("data or an address was set before any request was begun")?,
            bytes.len(),
        );
        let mut room = self.qp.pair.capacity().inline as usize;
        for piece in list {
            room = room
                .checked_sub(piece.length)
                .ok_or(INVALID)
                .because("the inline data is longer than max_inline_data")?;
            // SAFETY: the caller's promise.
            bytes.extend_from_slice(unsafe { array(piece.addr.cast(), piece.length)? });
        }
        (request.range, request.inline) = (start..bytes.len(), Some(&[][..] as _));
        Ok(())
    }
}

#[inline(always)]
fn start(qp: Handle<Qp>) -> Result<()> {
    if qp.shared {
        // SAFETY: the queue pair is live. Its mutex began as zeros, which is glibc's initialiser.
        unsafe { libc::pthread_mutex_lock(&raw mut (*qp.c()).c.qp_base.mutex) };
    }
    Ok(())
}

#[inline(always)]
unsafe fn complete(qp: Handle<Qp>) -> Result<()> {
    // SAFETY: the caller has started the batch, so no other thread is in it.
    let Batch { requests, pieces, bytes, error } =
        unsafe { &mut **(*qp.batch.get()).get_or_insert_default() };
    let result = error.map_or(Ok(()), Err).and_then(|()| {
        for request in requests.iter_mut().filter(|request| request.inline.is_some()) {
            request.inline = Some(&raw const bytes[request.range.clone()]);
        }
        let mut requests = requests.iter().map(|request| {
            let payload = match &request.inline {
                // SAFETY: it points into `bytes`, and is laid out as a reference is.
                Some(inline) => Payload::Inline(unsafe {
                    std::slice::from_raw_parts(std::ptr::from_ref(inline).cast(), 1)
                }),
                None => Payload::List(&pieces[request.range.clone()]),
            };
            let Staged { id, operation, flags, target, .. } = *request;
            SendRequest { id, operation, payload, flags, target }
        });
        Ok(match requests.len() {
            // One request needs no rehearsal to be all or nothing.
            1 => requests.try_for_each(|request| qp.pair.post_send(&request)),
            _ => qp.pair.post_batch(requests),
        }?)
    });
    // SAFETY: the caller's promise.
    unsafe { end(qp) }.and(result)
}

#[inline(always)]
unsafe fn end(qp: Handle<Qp>) -> Result<()> {
    // SAFETY: the caller has started the batch, and so holds the mutex if one is needed.
    unsafe {
        let batch = &mut **(*qp.batch.get()).get_or_insert_default();
        batch.requests.clear();
        batch.pieces.clear();
        batch.bytes.clear();
        batch.error = None;
        if qp.shared {
            libc::pthread_mutex_unlock(&raw mut (*qp.c()).c.qp_base.mutex);
        }
    }
    Ok(())
}

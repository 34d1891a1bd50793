//! Posting work requests. This is the hot path: it allocates nothing and takes no lock of its own.

use std::mem::MaybeUninit;

use fabric::limits::MAX_PIECES;
use fabric::{Bind, Operation, Payload, Remote, SendFlags, SendRequest, Service, Sge, Target};

use super::address::Ah;
use super::prelude::*;
use super::queue_pair::Qp;
use super::region::{self, Mr, Mw};
use super::shared_receive::Srq;

const _: () = assert!(size_of::<Sge>() == size_of::<ibv_sge>());

#[inline(always)]
pub unsafe fn pieces<'a>(list: *const ibv_sge, len: usize) -> Result<&'a [Sge]> {
    // SAFETY: the caller's promise, and the two structures have the same layout.
    unsafe { array(list.cast(), len) }
}

/// Posts each request of a chain, and names the first that fails.
#[inline(always)]
unsafe fn chain<R>(
    mut request: *mut R,
    bad: *mut *mut R,
    mut post: impl FnMut(&R) -> Result<*mut R>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(current) = request.as_ref() {
            request = post(current).inspect_err(|_| _ = bad.as_mut().map(|bad| *bad = request))?;
        }
    }
    Ok(())
}

#[inline(always)]
pub unsafe fn receive(
    qp: Handle<Qp>,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(c) = first.as_ref().filter(|c| c.next.is_null() && c.num_sge == 1)
            && let (Some(piece), None) = (c.sg_list.cast::<Sge>().as_ref(), &qp.role)
            && qp.pair.try_post_receive(c.wr_id, *piece)
        {
            return Ok(());
        }
        receive_any(qp, first, bad)
    }
}

#[inline(never)]
unsafe fn receive_any(
    qp: Handle<Qp>,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        chain(first, bad, |c| {
            let list = pieces(c.sg_list, c.num_sge as usize)?;
            match &qp.role {
                None => qp.pair.post_receive(c.wr_id, list)?,
                Some(role) => role.post_receive(c.wr_id, list)?,
            }
            Ok(c.next)
        })
    }
}

#[inline(always)]
pub unsafe fn receive_shared(
    srq: Handle<Srq>,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        chain(first, bad, |c| {
            srq.queue.post(c.wr_id, pieces(c.sg_list, c.num_sge as usize)?)?;
            Ok(c.next)
        })
    }
}

#[inline(always)]
pub unsafe fn send(
    qp: Handle<Qp>,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(c) = first.as_ref().filter(|c| c.next.is_null() && c.num_sge == 1)
            && let Some(piece) = c.sg_list.cast::<Sge>().as_ref()
            && match (c.opcode, c.send_flags & IBV_SEND_INLINE != 0) {
                (IBV_WR_SEND, false) => try_send::<IBV_WR_SEND, false>(&qp, c, piece),
                (IBV_WR_SEND, true) => try_send::<IBV_WR_SEND, true>(&qp, c, piece),
                (IBV_WR_RDMA_WRITE, false) => try_send::<IBV_WR_RDMA_WRITE, false>(&qp, c, piece),
                (IBV_WR_RDMA_READ, false) => try_send::<IBV_WR_RDMA_READ, false>(&qp, c, piece),
                _ => false,
            }
        {
            return Ok(());
        }
        send_any(qp, first, bad)
    }
}

/// The commonest requests each have a function of their own, from which the compiler drops all else.
#[inline(never)]
unsafe fn try_send<const OPCODE: u32, const INLINE: bool>(
    qp: &Qp,
    c: &ibv_send_wr,
    &piece: &Sge,
) -> bool {
    // SAFETY: the caller's promise. Only a WRITE or a READ uses the union.
    let (remote, inline) = unsafe {
        let inline =
            if INLINE { array(piece.addr as *const u8, piece.len as usize) } else { Ok(&[][..]) };
        (|| Remote { addr: c.wr.rdma.remote_addr, key: c.wr.rdma.rkey }, inline)
    };
    let Ok(inline) = inline else { return false };
    let operation = match OPCODE {
        IBV_WR_SEND => Operation::Send,
        IBV_WR_RDMA_WRITE => Operation::Write(remote()),
        _ => Operation::Read(remote()),
    };
    let (list, parts) = ([piece], [inline]);
    let payload = if INLINE { Payload::Inline(&parts) } else { Payload::List(&list) };
    let (id, flags) = (c.wr_id, flags(c.send_flags));
    qp.pair.try_post_send(&SendRequest { id, operation, payload, flags, target: Target::Connected })
}

#[inline(never)]
unsafe fn send_any(
    qp: Handle<Qp>,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if first.as_ref().is_some_and(|c| !c.next.is_null()) {
            return send_list(&qp, first, bad);
        }
        chain(first, bad, |c| send_one::<false>(&qp, c).map(|()| std::ptr::null_mut()))
    }
}

/// The requests of a list share a call of the gate. The flush does not depend on the last of them,
/// which may be refused, be local, or go to another peer.
#[inline(never)]
unsafe fn send_list(qp: &Qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> Result<()> {
    // SAFETY: the caller's promise.
    let posted = unsafe { chain(first, bad, |c| send_one::<true>(qp, c).map(|()| c.next)) };
    qp.pair.flush_sends();
    posted
}

#[inline(always)]
unsafe fn send_one<const MORE: bool>(qp: &Qp, c: &ibv_send_wr) -> Result<()> {
    let mut inline = [const { MaybeUninit::<&[u8]>::uninit() }; MAX_PIECES as usize];
    // SAFETY: the caller's promise. The opcode and the type select the unions' members.
    let request = unsafe {
        let operation = operation(c)?;
        let local = matches!(operation, Operation::Bind(_) | Operation::Invalidate(_));
        let list = if local { &[] } else { pieces(c.sg_list, c.num_sge as usize)? };
        let payload = if c.send_flags & IBV_SEND_INLINE == 0 || local {
            Payload::List(list)
        } else {
            let slots = inline
                .get_mut(..list.len())
                .ok_or(INVALID)
                .because("a list has at most 32 pieces")?;
            for (slot, piece) in slots.iter_mut().zip(list) {
                slot.write(array(piece.addr as *const u8, piece.len as usize)?);
            }
            Payload::Inline(std::slice::from_raw_parts(slots.as_ptr().cast(), slots.len()))
        };
        let target = match qp.service {
            Service::Ud => {
                datagram(FromC::from_c(c.wr.ud.ah)?, c.wr.ud.remote_qpn, c.wr.ud.remote_qkey)
            }
            Service::XrcSend if !local => Target::Xrc(c.qp_type),
            _ => Target::Connected,
        };
        SendRequest { id: c.wr_id, operation, payload, flags: flags(c.send_flags), target }
    };
    Ok(if MORE { qp.pair.post_send_more(&request) } else { qp.pair.post_send(&request) }?)
}

#[inline(always)]
pub fn flags(c: u32) -> SendFlags {
    SendFlags::from_bits_truncate(c as u8)
}

#[inline(always)]
pub fn datagram(ah: Handle<Ah>, qp: u32, qkey: u32) -> Target {
    Target::Datagram { address: ah.0, qp, qkey }
}

#[inline(always)]
unsafe fn operation(c: &ibv_send_wr) -> Result<Operation> {
    // SAFETY: the caller's promise. Each arm reads the member that its opcode uses.
    unsafe {
        let remote = || Remote { addr: c.wr.rdma.remote_addr, key: c.wr.rdma.rkey };
        let word = || Remote { addr: c.wr.atomic.remote_addr, key: c.wr.atomic.rkey };
        Ok(match c.opcode {
            IBV_WR_SEND => Operation::Send,
            IBV_WR_SEND_WITH_IMM => Operation::SendWithImmediate(c.imm_data),
            IBV_WR_SEND_WITH_INV => Operation::SendWithInvalidate(c.imm_data),
            IBV_WR_RDMA_WRITE => Operation::Write(remote()),
            IBV_WR_RDMA_WRITE_WITH_IMM => Operation::WriteWithImmediate(remote(), c.imm_data),
            IBV_WR_RDMA_READ => Operation::Read(remote()),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                Operation::CompareSwap(word(), c.wr.atomic.compare_add, c.wr.atomic.swap)
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => Operation::FetchAdd(word(), c.wr.atomic.compare_add),
            IBV_WR_LOCAL_INV => Operation::Invalidate(c.imm_data),
            IBV_WR_BIND_MW => bind_type_2(c.bind_mw.mw, c.bind_mw.rkey, &c.bind_mw.bind_info)?,
            _ => return Err(INVALID).because("the device has no such opcode"),
        })
    }
}

/// The binding of a window, which must be of type `kind`, under the low byte of `key`.
#[cold]
unsafe fn bind(mw: Handle<Mw>, kind: u32, key: u32, to: &ibv_mw_bind_info) -> Result<Operation> {
    // SAFETY: the caller's promise.
    let (window, region) = unsafe {
        let region = Option::<Handle<Mr>>::from_c(to.mr)?;
        (*mw.c(), region.map(|region| (*region.c()).lkey))
    };
    require(window.r#type == kind && (region.is_some() || to.length == 0), INVALID)
        .because("the window is of the other type, or bytes are bound without a region")?;
    Ok(Operation::Bind(Bind {
        window: window.rkey,
        tag: key as u8,
        region: region.unwrap_or_default(),
        addr: to.addr,
        len: to.length,
        access: region::access(to.mw_access_flags)?,
    }))
}

pub unsafe fn bind_type_2(mw: *mut ibv_mw, key: u32, to: &ibv_mw_bind_info) -> Result<Operation> {
    // SAFETY: the caller's promise.
    unsafe { bind(FromC::from_c(mw)?, IBV_MW_TYPE_2, key, to) }
}

/// `ibv_bind_mw`, which chooses the window's next key itself.
pub unsafe fn bind_type_1(qp: Handle<Qp>, mw: Handle<Mw>, request: &ibv_mw_bind) -> Result<()> {
    require(request.bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED == 0, INVALID)
        .because("a window of type 1 cannot be zero-based")?;
    // SAFETY: the caller's promise.
    unsafe {
        let key = (*mw.c()).rkey;
        let key = key & !0xff | key.wrapping_add(1) & 0xff;
        let operation = bind(mw, IBV_MW_TYPE_1, key, &request.bind_info)?;
        let signalled = SendRequest::new(request.wr_id, operation, &[]);
        qp.pair.post_send(&SendRequest { flags: flags(request.send_flags), ..signalled })?;
        (*mw.c()).rkey = key;
    }
    Ok(())
}

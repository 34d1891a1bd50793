//! Setting and reading a queue pair's attributes.

use fabric::{Access, Attributes, Capacity, Mask, Mtu, State};

use super::address;
use super::prelude::*;
use super::queue_pair::Qp;

pub fn capacity_to_c(capacity: Capacity) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: capacity.sends,
        max_recv_wr: capacity.receives,
        max_send_sge: capacity.send_pieces,
        max_recv_sge: capacity.receive_pieces,
        max_inline_data: capacity.inline,
    }
}

/// Reads only the fields that `mask` selects, since programs leave the others uninitialised.
pub unsafe fn modify(qp: Handle<Qp>, c: *mut ibv_qp_attr, mask: u32) -> Result<()> {
    require(!c.is_null(), INVALID)?;
    require(mask & IBV_QP_RATE_LIMIT == 0, UNSUPPORTED)
        .because("a queue pair has no rate limit of its own")?;
    let mask = Mask::from_bits(mask)
        .ok_or(INVALID)
        .because("the mask has IBV_QP_CAP, which cannot be changed, or an unknown bit")?;
    let mut to = Attributes::default();
    macro_rules! take {
        ($($bit:ident: $field:ident = $value:expr;)*) => {
            // SAFETY: the caller's promise.
            $(if mask.contains(Mask::$bit) { to.$field = unsafe { $value }; })*
        };
    }
    take! {
        STATE: state = State::from_code((*c).qp_state).ok_or(INVALID).because("there is no such state")?;
        CURRENT_STATE: current_state = State::from_code((*c).cur_qp_state).ok_or(INVALID).because("there is no such state")?;
        NOTIFY_DRAINED: notify_drained = (*c).en_sqd_async_notify != 0;
        ACCESS: access = Access::from_bits_truncate((*c).qp_access_flags);
        PKEY_INDEX: pkey_index = (*c).pkey_index;
        PORT: port = (*c).port_num;
        QKEY: qkey = (*c).qkey;
        ADDRESS: address = address::from_c(&(*c).ah_attr)?;
        MTU: mtu = Mtu::from_code((*c).path_mtu).ok_or(INVALID).because("path_mtu is from IBV_MTU_256, which is 1, to IBV_MTU_4096, which is 5")?;
        TIMEOUT: timeout = (*c).timeout;
        RETRIES: retries = (*c).retry_cnt;
        RNR_RETRIES: rnr_retries = (*c).rnr_retry;
        RECEIVE_PSN: receive_psn = (*c).rq_psn;
        MAX_READS: max_reads = (*c).max_rd_atomic;
        RNR_TIMER: rnr_timer = (*c).min_rnr_timer;
        SEND_PSN: send_psn = (*c).sq_psn;
        MAX_PEER_READS: max_peer_reads = (*c).max_dest_rd_atomic;
        PEER_QP: peer_qp = (*c).dest_qp_num;
    }
    qp.pair.modify(&to, mask)?;
    if mask.contains(Mask::STATE) {
        note_state(qp, to.state);
    }
    Ok(())
}

/// The state that one of our queue pairs is really in.
pub unsafe fn state_of(qp: *mut ibv_qp) -> Option<u32> {
    // SAFETY: the caller has a queue pair of some device.
    Some(unsafe { Handle::<Qp>::from_c(qp) }.ok()?.pair.query().ok()?.state as u32)
}

fn note_state(qp: Handle<Qp>, state: State) {
    // SAFETY: the queue pair is live, and its C side begins with the plain structure.
    unsafe { (*qp.c().cast::<ibv_qp>()).state = state as u32 };
}

pub fn query(
    qp: Handle<Qp>,
    result: Out<'_, ibv_qp_attr>,
    _mask: u32,
    request: Option<Out<'_, ibv_qp_init_attr>>,
) -> Result<()> {
    let (now, cap) = (qp.pair.query()?, capacity_to_c(qp.pair.capacity()));
    result.write(ibv_qp_attr {
        qp_state: now.state as u32,
        cur_qp_state: now.state as u32,
        path_mtu: now.mtu as u32,
        path_mig_state: IBV_MIG_MIGRATED,
        qkey: now.qkey,
        rq_psn: now.receive_psn,
        sq_psn: now.send_psn,
        dest_qp_num: now.peer_qp,
        qp_access_flags: now.access.bits(),
        cap,
        ah_attr: address::to_c(&now.address, now.port),
        pkey_index: now.pkey_index,
        en_sqd_async_notify: now.notify_drained.into(),
        sq_draining: now.draining.into(),
        max_rd_atomic: now.max_reads,
        max_dest_rd_atomic: now.max_peer_reads,
        min_rnr_timer: now.rnr_timer,
        port_num: now.port,
        timeout: now.timeout,
        retry_cnt: now.retries,
        rnr_retry: now.rnr_retries,
        ..Default::default()
    });
    note_state(qp, now.state);
    if let Some(request) = request {
        // SAFETY: as in `note_state`.
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = unsafe { *qp.c().cast() };
        let sq_sig_all = qp.signal_all.into();
        request.write(ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        });
    }
    Ok(())
}

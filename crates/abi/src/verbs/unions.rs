//! The types that C declares with unions.

use libc::c_int;

use super::*;

layouts! {
    /// A port's or a multicast group's global address. C aligns it to eight bytes.
    #[repr(align(8))]
    struct ibv_gid {
        raw: [u8; 16],
    }

    /// A send request. `imm_data` also holds the key to invalidate, and `qp_type` is the number
    /// of the remote XRC shared receive queue.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: send_wr_target,
        qp_type: u32,
        bind_mw: send_wr_bind_mw,
    }

    /// Where a send request goes; its opcode and queue pair type select the member.
    union send_wr_target {
        rdma: send_wr_rdma,
        atomic: send_wr_atomic,
        ud: send_wr_ud,
    }

    /// The target of a READ or WRITE.
    struct send_wr_rdma {
        remote_addr: u64,
        rkey: u32,
    }

    /// The target and operands of an atomic operation.
    struct send_wr_atomic {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    /// The destination of a datagram.
    struct send_wr_ud {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    /// The binding of a type 2 window.
    struct send_wr_bind_mw {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }
}

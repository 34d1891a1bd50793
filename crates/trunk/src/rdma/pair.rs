//! One RC queue pair of the device, with its buffers and its completions.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use cordage_abi::verbs::*;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::library::{Owned, check};
use super::offer::Offer;
use super::port::{Place, Port};
use super::window::{BUFFER, Done, Queues, RECEIVES, SENDS, WINDOW};

const MEMORY: usize = (WINDOW + RECEIVES) * BUFFER;
/// Marks the id of a receive.
const RECEIVE: u64 = 1 << 32;
/// About a quarter of a second, eight times over.
const ACK_TIMEOUT: u8 = 16;
const RETRIES: u8 = 7;

/// The send buffers, and then the receive buffers.
struct Memory(NonNull<u8>);

// SAFETY: it owns the mapping.
unsafe impl Send for Memory {}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the queue pair and the region have gone.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), MEMORY) };
    }
}

/// The fields are in the order in which they must end.
pub(super) struct Pair {
    pair: Owned<ibv_qp>,
    completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    region: Owned<ibv_mr>,
    memory: Memory,
    port: Arc<Port>,
    place: Place,
    psn: u32,
}

fn missing() -> io::Error {
    io::Error::other("the device lacks a basic verb")
}

impl Pair {
    /// Makes one that can be given receives. Peers get no right to any memory.
    pub(super) fn new(port: Arc<Port>, psn: u32) -> io::Result<Self> {
        let (verbs, place, context) = (port.verbs, port.place()?, port.context.raw());
        let (max_send_wr, max_recv_wr) = (SENDS as u32, RECEIVES as u32);
        // SAFETY: each object is made from those before it, and is dropped before them.
        let made = unsafe {
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            let start = mm::mmap_anonymous(null_mut(), MEMORY, rights, MapFlags::PRIVATE)?;
            let memory = Memory(NonNull::new_unchecked(start.cast()));
            let region =
                (verbs.ibv_reg_mr)(port.domain.raw(), start, MEMORY, IBV_ACCESS_LOCAL_WRITE);
            let region = Owned::new("lock 1 MiB (see `ulimit -l`)", region, verbs.ibv_dereg_mr)?;
            let channel = (verbs.ibv_create_comp_channel)(context);
            let channel = Owned::new("make a channel", channel, verbs.ibv_destroy_comp_channel)?;
            let size = (SENDS + RECEIVES) as i32;
            let queue = (verbs.ibv_create_cq)(context, size, null_mut(), channel.raw(), 0);
            let completions = Owned::new("make a completion queue", queue, verbs.ibv_destroy_cq)?;
            let mut request = ibv_qp_init_attr {
                send_cq: queue,
                recv_cq: queue,
                cap: ibv_qp_cap {
                    max_send_wr,
                    max_recv_wr,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: IBV_QPT_RC,
                sq_sig_all: 1,
                ..Default::default()
            };
            let pair = (verbs.ibv_create_qp)(port.domain.raw(), &raw mut request);
            let pair = Owned::new("make a queue pair", pair, verbs.ibv_destroy_qp)?;
            Self { pair, completions, channel, region, memory, port, place, psn }
        };
        rustix::io::ioctl_fionbio(&made, true)?;
        let first = ibv_qp_attr { port_num: made.port.settings.port, ..Default::default() };
        made.modify(IBV_QPS_INIT, first, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)?;
        made.arm()?;
        Ok(made)
    }

    fn modify(&self, qp_state: u32, attributes: ibv_qp_attr, mask: u32) -> io::Result<()> {
        let (mut attributes, modify) =
            (ibv_qp_attr { qp_state, ..attributes }, self.port.verbs.ibv_modify_qp);
        // SAFETY: both exist.
        check("connect a queue pair", unsafe {
            modify(self.pair.raw(), &raw mut attributes, mask | IBV_QP_STATE)
        })
    }

    pub(super) fn offer(&self) -> Offer {
        let Place { lid, mtu, gid, .. } = self.place;
        Offer { number: self.pair.qp_num, psn: self.psn, lid, mtu, gid }
    }

    pub(super) fn connect(&self, peer: &Offer) -> io::Result<()> {
        let (dgid, sgid_index) = (ibv_gid { raw: peer.gid }, self.place.gid_index);
        let attributes = ibv_qp_attr {
            path_mtu: peer.mtu.min(self.place.mtu).into(),
            dest_qp_num: peer.number,
            rq_psn: peer.psn,
            sq_psn: self.psn,
            ah_attr: ibv_ah_attr {
                grh: ibv_global_route { dgid, sgid_index, hop_limit: 64, ..Default::default() },
                dlid: peer.lid,
                is_global: self.place.is_global.into(),
                port_num: self.port.settings.port,
                ..Default::default()
            },
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            // Credits see to it that there is always a receive, so the lack of one is a fault.
            rnr_retry: 0,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        self.modify(
            IBV_QPS_RTR,
            attributes,
            path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        )?;
        let timers = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(IBV_QPS_RTS, attributes, timers | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    fn arm(&self) -> io::Result<()> {
        let arm = self.port.context.ops.req_notify_cq.ok_or_else(missing)?;
        // SAFETY: the queue is this context's.
        check("ask for an event", unsafe { arm(self.completions.raw(), 0) })
    }

    /// Clears the descriptor, and has the next completion make it readable. Poll afterwards.
    pub(super) fn take_event(&self) -> io::Result<()> {
        let (verbs, mut queue, mut context) = (self.port.verbs, null_mut(), null_mut());
        // SAFETY: the channel does not block, and names the queue that the event is of.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel.raw(), &raw mut queue, &raw mut context)
                == 0
            {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
        self.arm()
    }

    fn piece(&self, buffer: usize, len: usize) -> ibv_sge {
        assert!(buffer < WINDOW + RECEIVES && len <= BUFFER);
        let addr = (self.memory.0.as_ptr().expose_provenance() + buffer * BUFFER) as u64;
        ibv_sge { addr, length: len as u32, lkey: self.region.lkey }
    }
}

impl Queues for Pair {
    fn send(&mut self, buffer: usize, bytes: &[u8], credits: u32) -> io::Result<()> {
        let mut piece = self.piece(buffer, bytes.len());
        let mut request = ibv_send_wr {
            wr_id: bytes.len() as u64,
            sg_list: &raw mut piece,
            num_sge: (!bytes.is_empty()).into(),
            opcode: IBV_WR_SEND_WITH_IMM,
            imm_data: credits.to_be(),
            ..Default::default()
        };
        let post = self.port.context.ops.post_send.ok_or_else(missing)?;
        // SAFETY: the piece is within the memory, and the window has no other use for it now.
        check("post a send", unsafe {
            (piece.addr as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            post(self.pair.raw(), &raw mut request, &mut null_mut())
        })
    }

    fn post_receive(&mut self, buffer: usize) -> io::Result<()> {
        let mut piece = self.piece(WINDOW + buffer, BUFFER);
        let (wr_id, sg_list) = (RECEIVE | buffer as u64, &raw mut piece);
        let mut request = ibv_recv_wr { wr_id, next: null_mut(), sg_list, num_sge: 1 };
        let post = self.port.context.ops.post_recv.ok_or_else(missing)?;
        // SAFETY: the piece is within the memory.
        check("post a receive", unsafe { post(self.pair.raw(), &raw mut request, &mut null_mut()) })
    }

    fn copy_out(&self, buffer: usize, offset: usize, into: &mut [u8]) {
        let start = self.piece(WINDOW + buffer, offset + into.len()).addr as *const u8;
        // SAFETY: the piece is within the memory, and the device has finished with it.
        unsafe { start.add(offset).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
    }

    fn poll(&mut self) -> io::Result<Option<Done>> {
        let (poll, mut done) =
            (self.port.context.ops.poll_cq.ok_or_else(missing)?, ibv_wc::default());
        // SAFETY: there is room for one.
        match unsafe { poll(self.completions.raw(), 1, &raw mut done) } {
            0 => Ok(None),
            ..0 => Err(io::Error::other("its completion queue has failed")),
            _ if done.status != IBV_WC_SUCCESS => {
                // SAFETY: it returns a static string for any number.
                let status =
                    unsafe { CStr::from_ptr((self.port.verbs.ibv_wc_status_str)(done.status)) };
                Err(io::Error::other(format!(
                    "its queue pair has failed: {}",
                    status.to_string_lossy()
                )))
            }
            _ if done.wr_id & RECEIVE == 0 => Ok(Some(Done::Sent { was_empty: done.wr_id == 0 })),
            _ => Ok(Some(Done::Received {
                buffer: (done.wr_id - RECEIVE) as usize,
                len: done.byte_len as usize,
                credits: u32::from_be(done.imm_data),
            })),
        }
    }
}

impl AsFd for Pair {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the channel exists.
        unsafe { BorrowedFd::borrow_raw(self.channel.fd) }
    }
}

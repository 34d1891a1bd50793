//! A command as the program wrote it, and the program's memory that it points to.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;

use cordage_abi::ucma::*;
use libc::{EFAULT, EINVAL, ENOSPC};

const HEADER: usize = size_of::<rdma_ucm_cmd_hdr>();

/// A structure of integers with no padding.
///
/// # Safety
/// Any bytes make a valid value, and every byte of a value is initialised.
pub unsafe trait Plain: Copy + Default {
    /// Reads the start of `bytes`. What an older caller leaves out is zero.
    fn from_bytes(bytes: &[u8]) -> Self {
        let mut value = Self::default();
        let len = bytes.len().min(size_of::<Self>());
        // SAFETY: both sides have `len` bytes, and any bytes will do.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), (&raw mut value).cast(), len) };
        value
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: every byte is initialised.
        unsafe { std::slice::from_raw_parts(ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

macro_rules! plain {
    ($($type:ty),* $(,)?) => {$(
        // SAFETY: it holds only integers, and `cordage_abi` tests that it has no padding. The one
        // union starts out as zeroes, and only its members' fields are written.
        unsafe impl Plain for $type {}
    )*};
}

plain! {
    u8, u32, c_int, ib_uverbs_qp_attr, ibv_path_data, rdma_ucm_accept, rdma_ucm_bind, rdma_ucm_bind_ip,
    rdma_ucm_cmd_hdr, rdma_ucm_connect, rdma_ucm_create_id, rdma_ucm_destroy_id, rdma_ucm_event_resp,
    rdma_ucm_get_event, rdma_ucm_init_qp_attr, rdma_ucm_join_ip_mcast, rdma_ucm_join_mcast,
    rdma_ucm_migrate_id, rdma_ucm_notify, rdma_ucm_query, rdma_ucm_query_addr_resp, rdma_ucm_query_path_resp,
    rdma_ucm_query_route_resp, rdma_ucm_reject, rdma_ucm_resolve_addr, rdma_ucm_resolve_ip, rdma_ucm_set_option,
    rdma_ucm_write_cm_event,
}

#[derive(Clone, Copy)]
pub struct Command<'a> {
    pub code: u32,
    /// How many bytes the response may take.
    pub room: u16,
    pub bytes: &'a [u8],
}

impl<'a> Command<'a> {
    /// `None` unless the header has a small code and gives the length of the rest.
    ///
    /// # Safety
    /// The addresses in the command are null or as its structure describes them.
    pub unsafe fn parse(written: &'a [u8]) -> Option<Self> {
        let (header, bytes) = (rdma_ucm_cmd_hdr::from_bytes(written), written.get(HEADER..)?);
        let well_formed =
            header.cmd <= 0xff && !bytes.is_empty() && bytes.len() == header.r#in.into();
        well_formed.then_some(Self { code: header.cmd, room: header.out, bytes })
    }

    pub fn body<T: Plain>(&self) -> T {
        T::from_bytes(self.bytes)
    }

    /// Where the handle of the id that the command is about lies in its body.
    pub fn handle_offset(&self) -> Result<usize, c_int> {
        let offset = match self.code {
            RDMA_USER_CM_CMD_DESTROY_ID | RDMA_USER_CM_CMD_LEAVE_MCAST => {
                offset_of!(rdma_ucm_destroy_id, id)
            }
            RDMA_USER_CM_CMD_BIND_IP => offset_of!(rdma_ucm_bind_ip, id),
            RDMA_USER_CM_CMD_RESOLVE_IP => offset_of!(rdma_ucm_resolve_ip, id),
            RDMA_USER_CM_CMD_QUERY_ROUTE | RDMA_USER_CM_CMD_QUERY => offset_of!(rdma_ucm_query, id),
            RDMA_USER_CM_CMD_CONNECT => offset_of!(rdma_ucm_connect, id),
            RDMA_USER_CM_CMD_ACCEPT => offset_of!(rdma_ucm_accept, id),
            RDMA_USER_CM_CMD_INIT_QP_ATTR => offset_of!(rdma_ucm_init_qp_attr, id),
            RDMA_USER_CM_CMD_SET_OPTION => offset_of!(rdma_ucm_set_option, id),
            RDMA_USER_CM_CMD_JOIN_IP_MCAST => offset_of!(rdma_ucm_join_ip_mcast, id),
            RDMA_USER_CM_CMD_JOIN_MCAST => offset_of!(rdma_ucm_join_mcast, id),
            RDMA_USER_CM_CMD_MIGRATE_ID => offset_of!(rdma_ucm_migrate_id, id),
            RDMA_USER_CM_CMD_GET_OPTION => return Err(libc::ENOSYS),
            ..=RDMA_USER_CM_CMD_WRITE_CM_EVENT => 0,
            _ => return Err(EINVAL),
        };
        if offset + size_of::<u32>() <= self.bytes.len() { Ok(offset) } else { Err(EINVAL) }
    }

    /// The function of librdmacm that it stands for, if a fault rule can fail that.
    pub fn call(&self) -> Option<&'static str> {
        Some(match self.code {
            RDMA_USER_CM_CMD_CREATE_ID => "rdma_create_id",
            RDMA_USER_CM_CMD_BIND_IP | RDMA_USER_CM_CMD_BIND => "rdma_bind_addr",
            RDMA_USER_CM_CMD_RESOLVE_IP | RDMA_USER_CM_CMD_RESOLVE_ADDR => "rdma_resolve_addr",
            RDMA_USER_CM_CMD_RESOLVE_ROUTE => "rdma_resolve_route",
            RDMA_USER_CM_CMD_LISTEN => "rdma_listen",
            RDMA_USER_CM_CMD_CONNECT => "rdma_connect",
            RDMA_USER_CM_CMD_ACCEPT if self.body::<rdma_ucm_accept>().conn_param.valid != 0 => {
                "rdma_accept"
            }
            RDMA_USER_CM_CMD_DISCONNECT => "rdma_disconnect",
            _ => return None,
        })
    }

    pub fn handle(&self) -> Result<u32, c_int> {
        Ok(u32::from_bytes(&self.bytes[self.handle_offset()?..]))
    }

    /// The place for a response of at least `least` bytes. Ask before acting, so that a refusal changes nothing.
    pub fn response(&self, address: u64, least: usize) -> Result<Response, c_int> {
        match usize::from(self.room) {
            room if room < least => Err(ENOSPC),
            _ if address == 0 => Err(EFAULT),
            room => Ok(Response { address, room }),
        }
    }

    pub fn event_response(&self) -> Result<Response, c_int> {
        self.response(
            self.body::<rdma_ucm_get_event>().response,
            offset_of!(rdma_ucm_event_resp, reserved),
        )
    }

    /// The value of the option that the command sets, which must be a `T`.
    pub fn option<T: Plain>(&self) -> Result<T, c_int> {
        match self.body::<rdma_ucm_set_option>() {
            option if option.optlen as usize != size_of::<T>() => Err(EINVAL),
            option if option.optval == 0 => Err(EFAULT),
            // SAFETY: `parse` was promised `optlen` readable bytes there, and any bytes will do.
            option => Ok(unsafe { (option.optval as *const T).read_unaligned() }),
        }
    }
}

pub struct Response {
    address: u64,
    room: usize,
}

impl Response {
    /// Writes as much as there is room for: older callers know shorter structures.
    pub fn give(&self, bytes: &[u8]) {
        // SAFETY: `Command::parse` was promised `room` writable bytes there.
        unsafe {
            ptr::copy_nonoverlapping(
                bytes.as_ptr(),
                self.address as *mut u8,
                bytes.len().min(self.room),
            )
        }
    }
}

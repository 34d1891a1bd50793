//! The kernel's connection manager, where there is one, which serves the real devices.
//!
//! These are raw system calls, so they do not come back through this library's hooks.

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use cordage_abi::ucma::*;
use rustix::fs::{Mode, OFlags};

use super::address;
use super::command::{Command, Plain};

pub const DEVICE_PATH: &CStr = c"/dev/infiniband/rdma_cm";

/// One of the kernel's event channels. It never blocks.
pub struct KernelChannel(OwnedFd);

/// An id in the kernel, destroyed on drop.
pub struct KernelId {
    channel: Arc<KernelChannel>,
    handle: u32,
}

fn address_of<T>(place: &mut T) -> u64 {
    std::ptr::from_mut(place) as u64
}

impl KernelChannel {
    pub fn open() -> Option<Arc<Self>> {
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK;
        rustix::fs::open(DEVICE_PATH, flags, Mode::empty()).ok().map(|fd| Arc::new(Self(fd)))
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn call(&self, cmd: u32, out: u16, body: &[u8]) -> Result<(), c_int> {
        let header = rdma_ucm_cmd_hdr { cmd, r#in: body.len() as u16, out };
        rustix::io::write(&self.0, &[header.bytes(), body].concat())
            .map(drop)
            .map_err(|error| error.raw_os_error())
    }

    /// Sends the command that `body` makes from the address of a `T`, and returns that `T`.
    fn ask<T: Plain, B: Plain>(&self, code: u32, body: impl FnOnce(u64) -> B) -> Result<T, c_int> {
        let mut answer = T::default();
        self.call(code, size_of::<T>() as u16, body(address_of(&mut answer)).bytes())?;
        Ok(answer)
    }

    /// Makes an id like the one that `like` asks for, whose events carry `uid`.
    pub fn create(self: &Arc<Self>, like: rdma_ucm_create_id, uid: u32) -> Result<KernelId, c_int> {
        let body = |response| rdma_ucm_create_id { uid: uid.into(), response, ..like };
        self.ask(RDMA_USER_CM_CMD_CREATE_ID, body).map(|handle| self.adopt(handle))
    }

    /// Takes charge of the id that a connection request made.
    pub fn adopt(self: &Arc<Self>, handle: u32) -> KernelId {
        KernelId { channel: self.clone(), handle }
    }

    pub fn event(&self) -> Result<rdma_ucm_event_resp, c_int> {
        self.ask(RDMA_USER_CM_CMD_GET_EVENT, |response| rdma_ucm_get_event { response })
    }

    /// Whether one of the host's addresses belongs to a real device.
    pub fn serves(self: &Arc<Self>, mut address: SocketAddr) -> bool {
        address.set_port(0);
        let like = rdma_ucm_create_id {
            ps: cordage_fabric::connection::Space::Udp as u16,
            ..Default::default()
        };
        self.create(like, 0).and_then(|probe| probe.bind(address)) != Err(libc::ENODEV)
    }
}

impl KernelId {
    /// Passes the program's command on, with the kernel's handle in place of ours.
    pub fn forward(&self, command: Command) -> Result<(), c_int> {
        let mut body = command.bytes.to_vec();
        body[command.handle_offset()?..][..size_of::<u32>()].copy_from_slice(self.handle.bytes());
        self.channel.call(command.code, command.room, &body)
    }

    pub fn bind(&self, to: SocketAddr) -> Result<(), c_int> {
        let mut body = rdma_ucm_bind_ip { id: self.handle, ..Default::default() };
        address::put(Some(to), &mut body.addr);
        self.channel.call(RDMA_USER_CM_CMD_BIND_IP, 0, body.bytes())
    }

    pub fn accept(&self, like: rdma_ucm_accept, uid: u32) -> Result<(), c_int> {
        let body = rdma_ucm_accept { uid: uid.into(), id: self.handle, ..like };
        self.channel.call(RDMA_USER_CM_CMD_ACCEPT, 0, body.bytes())
    }

    /// Joins a group, whose events carry `uid`, and returns the kernel's handle for it.
    pub fn join(&self, like: rdma_ucm_join_mcast, uid: u32) -> Result<u32, c_int> {
        let body =
            |response| rdma_ucm_join_mcast { response, uid: uid.into(), id: self.handle, ..like };
        self.channel.ask(RDMA_USER_CM_CMD_JOIN_MCAST, body)
    }

    pub fn leave(&self, group: u32) -> Result<(), c_int> {
        let body = |response| rdma_ucm_destroy_id { response, id: group, reserved: 0 };
        self.channel.ask::<u32, _>(RDMA_USER_CM_CMD_LEAVE_MCAST, body).map(drop)
    }

    pub fn migrate(&mut self, to: &Arc<KernelChannel>) -> Result<(), c_int> {
        let fd = self.channel.0.as_raw_fd() as u32;
        to.ask::<u32, _>(RDMA_USER_CM_CMD_MIGRATE_ID, |response| rdma_ucm_migrate_id {
            response,
            id: self.handle,
            fd,
        })?;
        self.channel = to.clone();
        Ok(())
    }
}

impl Drop for KernelId {
    fn drop(&mut self) {
        let body = |response| rdma_ucm_destroy_id { response, id: self.handle, reserved: 0 };
        // It fails only if the device has gone, and the id with it.
        let _ = self.channel.ask::<u32, _>(RDMA_USER_CM_CMD_DESTROY_ID, body);
    }
}

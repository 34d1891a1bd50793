//! The process's channels, ids and multicast groups, and the commands that make, move and end them.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cordage_abi::ucma::event::*;
use cordage_abi::ucma::*;
use cordage_fabric::connection::{Event, Id, Space};
use cordage_fabric::{Device, Service};
use libc::{EACCES, EINVAL, ENOENT};

use super::address::{self, Given};
use super::channel::{Channel, Mailbox, Notice, Pending};
use super::command::{Command, Plain};
use super::convert;
use super::entry::{Entry, refused};
use super::ethernet::Roce;
use super::kernel::KernelChannel;

/// The last handle given out. A forked child carries on from it, so its parent's handles name nothing.
static LAST_HANDLE: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub struct Table {
    pub channels: BTreeMap<RawFd, Arc<Channel>>,
    ids: BTreeMap<u32, Entry>,
    groups: BTreeMap<u32, Group>,
    /// Kept from the first id on, as librdmacm keeps its contexts.
    pub device: Option<Arc<Device>>,
    roce: Roce,
}

/// An id's membership of a multicast group.
struct Group {
    member: u32,
    uid: u64,
    reported: u32,
    /// The kernel's handle, on a real device.
    theirs: Option<u32>,
}

impl Table {
    /// Carries out a command written to `fd`.
    pub fn serve(&mut self, fd: RawFd, command: Command) -> Result<(), c_int> {
        let channel = &self.channel(fd)?;
        if let Some(call) = command.call() {
            let is_first = self.device.is_none() && command.code == RDMA_USER_CM_CMD_CREATE_ID;
            let device = if is_first { Some(self.device()?) } else { self.device.as_deref() };
            device.and_then(|device| device.injected_errno(call, None)).map_or(Ok(()), Err)?;
        }
        match command.code {
            RDMA_USER_CM_CMD_CREATE_ID => self.create(channel, command),
            RDMA_USER_CM_CMD_DESTROY_ID => self.destroy(channel, command),
            RDMA_USER_CM_CMD_MIGRATE_ID => {
                self.migrate(channel, command)?;
                // SAFETY: the program is writing to it, so it is open.
                channel.look_again(unsafe { BorrowedFd::borrow_raw(fd) });
                Ok(())
            }
            RDMA_USER_CM_CMD_JOIN_IP_MCAST | RDMA_USER_CM_CMD_JOIN_MCAST => {
                self.join(channel, command)
            }
            RDMA_USER_CM_CMD_LEAVE_MCAST => self.leave(channel, command),
            _ => {
                let handle = self.entry(channel, command.handle()?)?.mailbox.handle;
                self.roce.serve(self.ids.get_mut(&handle).ok_or(ENOENT)?, command)
            }
        }
    }

    /// A descriptor that is not in the table is a parent's channel.
    pub fn channel(&self, fd: RawFd) -> Result<Arc<Channel>, c_int> {
        self.channels.get(&fd).cloned().ok_or(EACCES)
    }

    /// Forgets a channel and destroys its ids.
    pub fn close(&mut self, fd: RawFd) {
        let Some(channel) = self.channels.remove(&fd) else { return };
        for handle in channel.members() {
            self.remove(handle);
        }
    }

    fn entry(&mut self, channel: &Arc<Channel>, handle: u32) -> Result<&mut Entry, c_int> {
        let entry = self.ids.get_mut(&handle).ok_or(ENOENT)?;
        if Arc::ptr_eq(&entry.mailbox.channel(), channel) { Ok(entry) } else { Err(EINVAL) }
    }

    fn device(&mut self) -> Result<&Device, c_int> {
        let device = match self.device.take().filter(|device| !device.has_failed()) {
            Some(device) => device,
            None => crate::endpoint::device(0).map_err(|error| error.errno())?,
        };
        Ok(self.device.insert(device))
    }

    fn fresh_handle(&self) -> u32 {
        loop {
            // librdmacm indexes an array with it as an `int`.
            let handle = LAST_HANDLE.fetch_add(1, Relaxed) & c_int::MAX as u32;
            if handle != 0 && !self.ids.contains_key(&handle) && !self.groups.contains_key(&handle)
            {
                return handle;
            }
        }
    }

    fn insert(&mut self, entry: Entry) -> u32 {
        let handle = entry.mailbox.handle;
        entry.mailbox.channel().enrol(handle);
        self.ids.insert(handle, entry);
        handle
    }

    /// Returns how many events of the id the program has read.
    fn remove(&mut self, handle: u32) -> u32 {
        let Some(Entry { reported, mailbox, ours, theirs, .. }) = self.ids.remove(&handle) else {
            return 0;
        };
        drop((ours, theirs));
        mailbox.channel().dismiss(handle);
        self.groups.retain(|_, group| group.member != handle);
        reported
    }

    fn create(&mut self, channel: &Arc<Channel>, command: Command) -> Result<(), c_int> {
        let create = command.body::<rdma_ucm_create_id>();
        let response = command.response(create.response, size_of::<u32>())?;
        let space = Space::from_code(create.ps).ok_or(EINVAL)?;
        let service = match space {
            Space::Tcp => Service::Rc,
            Space::InfiniBand => Service::from_code(create.qp_type.into()).ok_or(EINVAL)?,
            _ => Service::Ud,
        };
        let mailbox = Mailbox::new(self.fresh_handle(), channel);
        mailbox.set_named();
        let ours = Id::new(self.device()?, space, service, mailbox.sink());
        let theirs = channel
            .kernel
            .as_ref()
            .map(|kernel| kernel.create(create, mailbox.handle))
            .transpose()?;
        response.give(
            self.insert(Entry { uid: create.uid, reported: 0, mailbox, ours: Some(ours), theirs })
                .bytes(),
        );
        Ok(())
    }

    fn destroy(&mut self, channel: &Arc<Channel>, command: Command) -> Result<(), c_int> {
        let response =
            command.response(command.body::<rdma_ucm_destroy_id>().response, size_of::<u32>())?;
        let handle = self.entry(channel, command.handle()?)?.mailbox.handle;
        response.give(self.remove(handle).bytes());
        Ok(())
    }

    fn migrate(&mut self, to: &Arc<Channel>, command: Command) -> Result<(), c_int> {
        let migrate = command.body::<rdma_ucm_migrate_id>();
        let response = command.response(migrate.response, size_of::<u32>())?;
        let from = self.channels.get(&(migrate.fd as RawFd)).ok_or(ENOENT)?.clone();
        let entry = self.entry(&from, migrate.id)?;
        if let Some(theirs) = &mut entry.theirs {
            theirs.migrate(to.kernel.as_ref().ok_or(EINVAL)?)?;
        }
        entry.mailbox.move_to(to);
        response.give(entry.reported.bytes());
        Ok(())
    }

    fn join(&mut self, channel: &Arc<Channel>, command: Command) -> Result<(), c_int> {
        let mut join = command.body::<rdma_ucm_join_mcast>();
        if command.code == RDMA_USER_CM_CMD_JOIN_IP_MCAST {
            let short = command.body::<rdma_ucm_join_ip_mcast>();
            join = rdma_ucm_join_mcast {
                response: short.response,
                uid: short.uid,
                id: short.id,
                ..Default::default()
            };
            join.addr_size = address::put(Some(Given::parse(&short.addr)?.ip()?), &mut join.addr);
        }
        let response = command.response(join.response, size_of::<u32>())?;
        let handle = self.fresh_handle();
        let entry = self.entry(channel, join.id)?;
        let theirs = match (&entry.ours, &entry.theirs) {
            (Some(id), _) if join.join_flags < RDMA_MC_JOIN_FLAG_RESERVED => {
                let (group, qkey) =
                    id.group(Given::parse(&join.addr)?.ip()?.ip()).map_err(refused)?;
                entry.mailbox.post(Notice::Joined(handle, Box::new(convert::joined(&group, qkey))));
                None
            }
            (None, Some(theirs)) => Some(theirs.join(join, handle)?),
            _ => return Err(EINVAL),
        };
        self.groups.insert(handle, Group { member: join.id, uid: join.uid, reported: 0, theirs });
        response.give(handle.bytes());
        Ok(())
    }

    fn leave(&mut self, channel: &Arc<Channel>, command: Command) -> Result<(), c_int> {
        let response =
            command.response(command.body::<rdma_ucm_destroy_id>().response, size_of::<u32>())?;
        let handle = command.handle()?;
        let &Group { member, reported, theirs, .. } = self.groups.get(&handle).ok_or(ENOENT)?;
        if let (Some(id), Some(group)) = (&self.entry(channel, member)?.theirs, theirs) {
            id.leave(group)?;
        }
        channel.extract(
            |pending| matches!(pending.notice, Notice::Joined(group, _) if group == handle),
        );
        self.groups.remove(&handle);
        response.give(reported.bytes());
        Ok(())
    }

    /// The channel's next event, unless the one that was waited for has gone.
    pub fn next_event(&mut self, fd: RawFd) -> Result<Option<rdma_ucm_event_resp>, c_int> {
        let channel = &self.channel(fd)?;
        // The two sources take turns to go first, so that neither can starve the other.
        let first = channel.flip();
        Ok([first, !first].into_iter().find_map(|ours| match ours {
            true => self.our_event(channel, channel.pop()?),
            false => self.their_event(channel, channel.kernel.as_ref()?),
        }))
    }

    fn our_event(
        &mut self,
        channel: &Arc<Channel>,
        pending: Pending,
    ) -> Option<rdma_ucm_event_resp> {
        let Pending { handle, notice } = pending;
        match notice {
            Notice::Plain { event, status } => {
                self.report(handle, convert::plain_event(event, status))
            }
            Notice::Written(event) => self.report(handle, *event),
            Notice::Joined(group, event) => self.report_group(group, *event),
            Notice::Connection(connection, mut event) => {
                let id = self.ids.get(&handle)?.ours.as_ref()?;
                let Event::Requested { offer, .. } = &mut event else {
                    return self.report(handle, convert::event(id, event)?);
                };
                let mailbox = Mailbox::new(self.fresh_handle(), channel);
                let request = id.take(connection, offer, mailbox.sink()).ok()?;
                let event = self.report(handle, convert::event(&request, event)?)?;
                let id = self.insert(Entry {
                    uid: 0,
                    reported: 0,
                    mailbox,
                    ours: Some(request),
                    theirs: None,
                });
                Some(rdma_ucm_event_resp { id, ..event })
            }
        }
    }

    /// The kernel knows our handles as its uids.
    fn their_event(
        &mut self,
        channel: &Arc<Channel>,
        kernel: &Arc<KernelChannel>,
    ) -> Option<rdma_ucm_event_resp> {
        let event = kernel.event().ok()?;
        let handle = event.uid as u32;
        match event.event {
            RDMA_CM_EVENT_MULTICAST_JOIN | RDMA_CM_EVENT_MULTICAST_ERROR => {
                self.report_group(handle, event)
            }
            RDMA_CM_EVENT_CONNECT_REQUEST => {
                let theirs = Some(kernel.adopt(event.id));
                let event = self.report(handle, event)?;
                let mailbox = Mailbox::new(self.fresh_handle(), channel);
                let id = self.insert(Entry { uid: 0, reported: 0, mailbox, ours: None, theirs });
                Some(rdma_ucm_event_resp { id, ..event })
            }
            _ => self.report(handle, event),
        }
    }

    /// Counts an event as read and addresses it, unless the program cannot name its id.
    fn report(&mut self, handle: u32, event: rdma_ucm_event_resp) -> Option<rdma_ucm_event_resp> {
        let entry = self.ids.get_mut(&handle).filter(|entry| entry.uid != 0)?;
        entry.reported = entry.reported.wrapping_add(1);
        Some(rdma_ucm_event_resp { uid: entry.uid, id: handle, ..event })
    }

    fn report_group(
        &mut self,
        handle: u32,
        event: rdma_ucm_event_resp,
    ) -> Option<rdma_ucm_event_resp> {
        let group = self.groups.get_mut(&handle)?;
        let member = self.ids.get_mut(&group.member)?;
        group.reported += 1;
        member.reported = member.reported.wrapping_add(1);
        Some(rdma_ucm_event_resp { uid: group.uid, id: handle, ..event })
    }
}

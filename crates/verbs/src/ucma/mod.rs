//! Stands in for `/dev/infiniband/rdma_cm`, beneath the stock librdmacm.
//!
//! librdmacm opens the device once for each event channel, and writes commands to it. The hooks bring
//! those calls here. Ids on cordage's device are the fabric's; those on real devices are the kernel's.
//!
//! Locks are taken in this order: the table; the fabric's; a mailbox; a channel's.

mod address;
mod channel;
mod command;
mod convert;
mod descriptors;
mod entry;
mod ethernet;
mod kernel;
mod table;
mod wait;

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use cordage_abi::ucma::RDMA_USER_CM_CMD_GET_EVENT;
use cordage_ring::fork::PerProcess;

use self::channel::Channel;
use self::command::{Command, Plain};
pub use self::descriptors::{is_garbage, is_marked};
use self::table::Table;
use crate::border::{errno, keeping_errno, lock, set_errno, uncancellable};

static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
/// The process that last opened a channel.
static OPENER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// This thread has the table, so any descriptor that it closes is an internal one.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

fn with_table<T>(work: impl FnOnce(&mut Table) -> Result<T, c_int>) -> Result<T, c_int> {
    INSIDE.set(true);
    let locked = || catch_unwind(AssertUnwindSafe(|| work(&mut lock(TABLE.get()))));
    let result = keeping_errno(|| uncancellable(locked));
    INSIDE.set(false);
    result.unwrap_or(Err(libc::EIO))
}

fn os_error(error: impl Into<std::io::Error>) -> c_int {
    error.into().raw_os_error().unwrap_or(libc::EIO)
}

/// Opens the device: makes an event channel. Like the ids on it, it does not survive `exec`.
pub fn open(flags: c_int) -> Result<RawFd, c_int> {
    with_table(|table| {
        let (channel, descriptor) = Channel::open().map_err(os_error)?;
        if flags & libc::O_NONBLOCK != 0 {
            rustix::io::ioctl_fionbio(&descriptor, true).map_err(os_error)?;
        }
        descriptors::mark(descriptor.as_raw_fd()).ok_or(libc::EMFILE)?;
        let fd = descriptor.into_raw_fd();
        OPENER.store(std::process::id(), Ordering::Relaxed);
        table.close(fd);
        table.channels.insert(fd, channel);
        Ok(fd)
    })
}

/// Carries out what is written to a marked descriptor; `None` if that is no channel after all.
///
/// # Safety
/// The addresses in a command are null or as its structure describes them.
pub unsafe fn write(fd: RawFd, bytes: &[u8]) -> Option<Result<usize, c_int>> {
    // SAFETY: the caller's promise.
    let Some(command) = (unsafe { Command::parse(bytes) }) else {
        // Eight bytes are what an eventfd of the program's own is written.
        return (bytes.len() != 8 && descriptors::is_plausible(fd)).then_some(Err(libc::EINVAL));
    };
    let result = match command.code {
        RDMA_USER_CM_CMD_GET_EVENT => get_event(fd, command).map_err(|error| match error {
            libc::EACCES | libc::EBADF if !is_marked(fd) => wait::on_closed(fd),
            error => error,
        }),
        _ => with_table(|table| table.serve(fd, command)),
    };
    if crate::watch::is_on() {
        crate::watch::command(command.code, result);
    }
    Some(result.map(|()| bytes.len()))
}

fn get_event(fd: RawFd, command: Command) -> Result<(), c_int> {
    let response = command.event_response()?;
    let saved = errno();
    look_out(fd)?;
    let mixed = with_table(|table| Ok(table.channel(fd)?.kernel.is_some()))?;
    loop {
        wait::wait(fd, mixed)?;
        if with_table(|table| Ok(table.next_event(fd)?.map(|event| response.give(event.bytes()))))?
            .is_some()
        {
            set_errno(saved);
            return Ok(());
        }
    }
}

/// Polls briefly for an event that the caller would block for.
fn look_out(fd: RawFd) -> Result<(), c_int> {
    let (channel, device) = with_table(|table| Ok((table.channel(fd)?, table.device.clone())))?;
    if let Some(device) = device.filter(|_| !channel.has_event() && wait::blocks(fd)) {
        catch_unwind(AssertUnwindSafe(|| device.look_out(|| channel.has_event())))
            .map_err(|_| libc::EIO)?;
    }
    Ok(())
}

/// Ends the channel of a marked descriptor that is about to be closed.
pub fn close(fd: RawFd) {
    // A child of vfork shares the marks and the table with its parent, and must change neither.
    if !INSIDE.get() && OPENER.load(Ordering::Relaxed) == std::process::id() {
        let _ = with_table(|table| {
            // This can take a while, and other threads' commands must not reach the eventfd meanwhile.
            table.close(fd);
            descriptors::unmark(fd);
            Ok(())
        });
    }
}

/// Makes the status of a marked descriptor that of the character device, which librdmacm checks.
pub fn disguise(fd: RawFd, status: &mut libc::stat) {
    if descriptors::is_plausible(fd) {
        // Where the kernel has the device, librdmacm knows its numbers. Otherwise they are /dev/null's.
        status.st_rdev =
            rustix::fs::stat(kernel::DEVICE_PATH).map_or(libc::makedev(1, 3), |real| real.st_rdev);
        status.st_mode = libc::S_IFCHR | 0o666;
    }
}

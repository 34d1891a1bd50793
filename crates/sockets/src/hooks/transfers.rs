//! The calls that move bytes.

use std::ffi::{c_int, c_uint, c_void};

use cordage_stream::Reason;
use libc::{iovec, mmsghdr, msghdr, sockaddr, socklen_t};

use crate::border::SavedErrno;
use crate::connection::Orphans;
use crate::transfer::{self, receive, send_file, send_opaque};
use crate::{epoll, table};

fn one(buffer: *const c_void, iov_len: usize) -> iovec {
    iovec { iov_base: buffer.cast_mut(), iov_len }
}

export! {
    next;

    [read, __read](fd: c_int, buffer: *mut c_void, len: usize) -> isize {
        (len != 0).then(|| receive(fd, &one(buffer, len), 1, 0)).flatten().unwrap_or_else(next)
    }

    [__read_chk](fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize {
        let fits = len != 0 && len <= room;
        fits.then(|| receive(fd, &one(buffer, len), 1, 0)).flatten().unwrap_or_else(next)
    }

    [readv](fd: c_int, parts: *const iovec, count: c_int) -> isize {
        receive(fd, parts, count as usize, 0).unwrap_or_else(next)
    }

    [preadv2, preadv64v2](fd: c_int, parts: *const iovec, count: c_int, at: i64, how: c_int) -> isize {
        let flags = vector_flags(how).filter(|_| at == -1);
        flags.and_then(|flags| receive(fd, parts, count as usize, flags)).unwrap_or_else(next)
    }

    [recv](fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
        receive(fd, &one(buffer, len), 1, flags).unwrap_or_else(next)
    }

    [__recv_chk](fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int) -> isize {
        (len <= room).then(|| receive(fd, &one(buffer, len), 1, flags)).flatten().unwrap_or_else(next)
    }

    [recvfrom](fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr,
        from_len: *mut socklen_t) -> isize {
        receive_from(fd, one(buffer, len), flags, from, from_len).unwrap_or_else(next)
    }

    [__recvfrom_chk](fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int,
        from: *mut sockaddr, from_len: *mut socklen_t) -> isize {
        let ours = || receive_from(fd, one(buffer, len), flags, from, from_len);
        (len <= room).then(ours).flatten().unwrap_or_else(next)
    }

    [recvmsg](fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
        receive_message(fd, message, flags).unwrap_or_else(|| {
            let result = next();
            if result >= 0 {
                each_passed(message, |fd| table::share(table::open(fd)));
            }
            result
        })
    }

    [recvmmsg](fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int,
        time: *mut libc::timespec) -> c_int {
        if !time.is_null() {
            hand_over(fd);
        } else if table::count_use(fd, 0) && !messages.is_null() {
            return each_message(messages, count, |index, message| {
                let hurried = index != 0 && flags & libc::MSG_WAITFORONE != 0;
                let more = if hurried { libc::MSG_DONTWAIT } else { 0 };
                recvmsg(fd, message, flags & !libc::MSG_WAITFORONE | more)
            });
        }
        let result = next();
        for index in 0..result.max(0) as usize {
            each_passed(&(*messages.add(index)).msg_hdr, |fd| table::share(table::open(fd)));
        }
        result
    }

    [write, __write](fd: c_int, buffer: *const c_void, len: usize) -> isize {
        transfer::send(fd, (&one(buffer, len), 1), 0, true, next)
    }

    [writev](fd: c_int, parts: *const iovec, count: c_int) -> isize {
        transfer::send(fd, (parts, count as usize), 0, true, next)
    }

    [pwritev2, pwritev64v2](fd: c_int, parts: *const iovec, count: c_int, at: i64, how: c_int) -> isize {
        let flags = vector_flags(how).filter(|_| at == -1);
        transfer::send(fd, (parts, count as usize), flags.unwrap_or(0), flags.is_some(), next)
    }

    [send, __send](fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
        transfer::send(fd, (&one(buffer, len), 1), flags, true, next)
    }

    // A connected TCP socket ignores the address.
    [sendto](fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr,
        to_len: socklen_t) -> isize {
        transfer::send(fd, (&one(buffer, len), 1), flags, true, next)
    }

    [sendmsg](fd: c_int, message: *const msghdr, flags: c_int) -> isize {
        let Some(header) = message.as_ref() else { return next() };
        each_passed(message, hand_over);
        transfer::send(fd, (header.msg_iov, header.msg_iovlen), flags, header.msg_controllen == 0, next)
    }

    [sendmmsg](fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
        if messages.is_null() {
            return next();
        }
        if table::count_use(fd, 0) {
            let mut whole = true;
            return each_message(messages, count, |_, message| {
                // The kernel stops at a message that went in part.
                let sent = if whole { sendmsg(fd, message, flags) } else { return -1 };
                let parts = (0..(*message).msg_iovlen).map(|index| *(*message).msg_iov.add(index));
                whole = sent >= 0 && sent as usize == parts.map(|part| part.iov_len).sum();
                sent
            });
        }
        for index in 0..count.min(libc::UIO_MAXIOV as c_uint) as usize {
            each_passed(&(*messages.add(index)).msg_hdr, hand_over);
        }
        next()
    }

    [sendfile, sendfile64](fd: c_int, file: c_int, offset: *mut i64, len: usize) -> isize {
        if table::is_connection(file) {
            table::retire(file, Reason::Splice);
        }
        send_file((fd, file), offset, len, next)
    }

    [splice](from: c_int, from_at: *mut i64, to: c_int, to_at: *mut i64, len: usize,
        flags: c_uint) -> isize {
        table::retire(from, Reason::Splice);
        table::retire(to, Reason::Splice);
        send_opaque(to, next)
    }

    [aio_read, aio_read64, aio_write, aio_write64](request: *mut libc::aiocb) -> c_int {
        request.as_ref().inspect(|request| table::retire(request.aio_fildes, Reason::Splice));
        next()
    }
}

/// The flags of `recv` and `send` that mean the same as those of `preadv2`.
fn vector_flags(flags: c_int) -> Option<c_int> {
    match flags {
        0 => Some(0),
        libc::RWF_NOWAIT => Some(libc::MSG_DONTWAIT),
        _ => None,
    }
}

pub(super) fn hand_over(fd: c_int) {
    table::with_connection(fd, |connection| connection.hand_over(fd, Orphans::Move));
    table::share(fd);
    epoll::share(fd);
}

/// # Safety
/// As for `recvfrom`.
#[inline]
unsafe fn receive_from(
    fd: c_int,
    part: iovec,
    flags: c_int,
    from: *mut sockaddr,
    from_len: *mut socklen_t,
) -> Option<isize> {
    // SAFETY: the caller's promise.
    unsafe {
        let result = receive(fd, &part, 1, flags)?;
        // TCP names no sender.
        if let Some(len) = from_len.as_mut().filter(|_| result >= 0 && !from.is_null()) {
            *len = 0;
        }
        Some(result)
    }
}

/// # Safety
/// As for `recvmsg`.
#[inline]
unsafe fn receive_message(fd: c_int, message: *mut msghdr, flags: c_int) -> Option<isize> {
    // SAFETY: the caller's promise.
    let message = unsafe { message.as_mut() }?;
    // SAFETY: likewise.
    let result = unsafe { receive(fd, message.msg_iov, message.msg_iovlen, flags) }?;
    if result >= 0 {
        (message.msg_controllen, message.msg_flags) = (0, flags & libc::MSG_CMSG_CLOEXEC);
        if !message.msg_name.is_null() {
            message.msg_namelen = 0;
        }
    }
    Some(result)
}

/// Makes one call for each message, until one fails.
///
/// # Safety
/// There are `count` messages.
unsafe fn each_message(
    messages: *mut mmsghdr,
    count: c_uint,
    mut call: impl FnMut(usize, *mut msghdr) -> isize,
) -> c_int {
    let (errno, count) = (SavedErrno::new(), count.min(libc::UIO_MAXIOV as c_uint));
    for index in 0..count as usize {
        // SAFETY: the caller's promise.
        let message = unsafe { &mut *messages.add(index) };
        match call(index, &mut message.msg_hdr) {
            ..0 if index == 0 => return -1,
            ..0 => return errno.finish(Ok(index)) as c_int,
            len => message.msg_len = len as c_uint,
        }
    }
    count as c_int
}

/// Shows each descriptor that a message passes.
///
/// # Safety
/// The message's control buffer is null, or as long as it says.
#[inline]
pub(super) unsafe fn each_passed(message: *const msghdr, mut visit: impl FnMut(c_int)) {
    const HEADER: usize = size_of::<libc::cmsghdr>();
    // SAFETY: the caller's promise.
    let Some(message) = (unsafe { message.as_ref() }) else { return };
    let (start, mut at) = (message.msg_control.cast::<u8>(), 0usize);
    while !start.is_null() && at + HEADER <= message.msg_controllen {
        // SAFETY: the header is within the buffer.
        let header = unsafe { start.add(at).cast::<libc::cmsghdr>().read_unaligned() };
        if header.cmsg_len < HEADER || header.cmsg_len > message.msg_controllen - at {
            return;
        }
        if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            for index in 0..(header.cmsg_len - HEADER) / size_of::<c_int>() {
                // SAFETY: so is the data.
                visit(unsafe {
                    start.add(at + HEADER).cast::<c_int>().add(index).read_unaligned()
                });
            }
        }
        at += header.cmsg_len.next_multiple_of(size_of::<usize>());
    }
}

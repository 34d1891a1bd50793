//! The calls that make, copy, change and close descriptors.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

use cordage_ring::process::uncancellable;
use cordage_stream::Reason;
use libc::{FILE, sockaddr, socklen_t};

use crate::border::is_inside;
use crate::border::{checked, inside};
use crate::socket::needs_kernel;
use crate::transfer::send_opaque;
use crate::{epoll, table};

export! {
    next;

    [socket](family: c_int, kind: c_int, protocol: c_int) -> c_int {
        let inet = matches!(family, libc::AF_INET | libc::AF_INET6);
        let stream = kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM;
        if inet && stream { table::open_socket(next()) } else { table::open(next()) }
    }

    [accept](fd: c_int, peer: *mut sockaddr, len: *mut socklen_t) -> c_int {
        table::open_socket(next())
    }

    [accept4](fd: c_int, peer: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int {
        table::open_socket(next())
    }

    // With AF_UNSPEC this ends the connection, and the kernel's counts start again.
    [connect](fd: c_int, to: *const sockaddr, len: socklen_t) -> c_int {
        if table::is_connection(fd) && to.as_ref().is_some_and(|to| to.sa_family == 0) {
            table::retire(fd, Reason::Miscount);
        }
        next()
    }

    // This library's own descriptors come here too, and its work must not be cancelled.
    [close, __close](fd: c_int) -> c_int {
        table::close(fd);
        if is_inside() { uncancellable(next) } else { next() }
    }

    [close_range](first: c_uint, last: c_uint, flags: c_uint) -> c_int {
        before_close_range(first, last, flags);
        next()
    }

    [closefrom](first: c_int) -> () {
        table::close_range(first.max(0) as c_uint, c_uint::MAX);
        next()
    }

    [shutdown](fd: c_int, how: c_int) -> c_int {
        if how == libc::SHUT_RD {
            return next();
        }
        table::with_connection(fd, |connection| connection.flush(fd));
        next()
    }

    [dup](fd: c_int) -> c_int {
        table::duplicate(fd, next())
    }

    [dup2, __dup2](old: c_int, new: c_int) -> c_int {
        before_replace(old, new);
        table::duplicate(old, next())
    }

    [dup3](old: c_int, new: c_int, flags: c_int) -> c_int {
        before_replace(old, new);
        table::duplicate(old, next())
    }

    [fcntl, fcntl64, __fcntl](fd: c_int, command: c_int, argument: usize) -> c_int {
        if command == libc::F_SETFL && argument as c_int & libc::O_ASYNC != 0 {
            table::retire(fd, Reason::Option);
        }
        let copies = matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC);
        if copies { table::duplicate(fd, next()) } else { next() }
    }

    [ioctl](fd: c_int, request: c_ulong, argument: *mut c_int) -> c_int {
        match request {
            libc::FIONREAD if table::is_connection(fd) => {
                let in_socket = || checked(next() as isize).map(|_| argument.read() as u64);
                match table::with_connection(fd, |it| it.channel.count(in_socket)) {
                    Some(Ok(count)) => argument.write(count as c_int),
                    _ => return next(),
                }
                0
            }
            libc::FIOASYNC if argument.as_ref().is_some_and(|on| *on != 0) => {
                table::retire(fd, Reason::Option);
                next()
            }
            _ => next(),
        }
    }

    [setsockopt](fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int {
        let resizes = level == libc::SOL_SOCKET && matches!(name, libc::SO_SNDBUF | libc::SO_SNDBUFFORCE);
        if !table::is_connection(fd) || !(resizes || needs_kernel(level, name)) {
            return next();
        }
        if resizes {
            // A ring may hold no more than the socket can take.
            table::with_connection(fd, |connection| connection.channel.forget_room());
        } else {
            table::retire(fd, Reason::Option);
        }
        send_opaque(fd, || next() as isize) as c_int
    }

    [fdopen](fd: c_int, mode: *const c_char) -> *mut FILE {
        table::retire(fd, Reason::Stdio);
        next()
    }

    // It closes the descriptor without calling `close`.
    [fclose](file: *mut FILE) -> c_int {
        if !file.is_null() {
            let errno = crate::border::SavedErrno::new();
            table::close(libc::fileno(file));
            errno.restore();
        }
        next()
    }
}

pub(super) fn before_close_range(first: c_uint, last: c_uint, flags: c_uint) {
    if flags & libc::CLOSE_RANGE_CLOEXEC == 0 {
        table::close_range(first, last);
    }
}

/// The call may still fail, so the descriptor is only forgotten after it.
pub(super) fn before_replace(old: c_int, new: c_int) {
    if old != new && table::is_known(new) {
        inside(|| epoll::settle(new));
        table::with_connection(new, |connection| connection.close(new));
    }
}

//! The calls that wait for descriptors.

use std::ffi::c_int;
use std::ptr;
use std::time::Duration;

use cordage_stream::now;
use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};

use crate::epoll;
use crate::wait::Sleep;

fn milliseconds(time: c_int, mask: *const sigset_t) -> Sleep {
    Sleep { time: time.try_into().ok().map(Duration::from_millis), mask }
}

/// `None` for a time that the kernel refuses.
fn exactly(time: Option<&timespec>, mask: *const sigset_t) -> Option<Sleep> {
    let Some(time) = time else { return Some(Sleep { time: None, mask }) };
    let nanoseconds = u32::try_from(time.tv_nsec).ok().filter(|it| *it < 1_000_000_000)?;
    Some(Sleep { time: Some(Duration::new(time.tv_sec.try_into().ok()?, nanoseconds)), mask })
}

export! {
    next;

    [poll, __poll](list: *mut pollfd, len: nfds_t, time: c_int) -> c_int {
        crate::poll::poll(list, len as usize, milliseconds(time, ptr::null())).unwrap_or_else(next)
    }

    [__poll_chk](list: *mut pollfd, len: nfds_t, time: c_int, room: usize) -> c_int {
        if len as usize <= room / size_of::<pollfd>() { poll(list, len, time) } else { next() }
    }

    [ppoll](list: *mut pollfd, len: nfds_t, time: *const timespec, mask: *const sigset_t) -> c_int {
        let sleep = exactly(time.as_ref(), mask);
        sleep.and_then(|sleep| crate::poll::poll(list, len as usize, sleep)).unwrap_or_else(next)
    }

    [__ppoll_chk](list: *mut pollfd, len: nfds_t, time: *const timespec, mask: *const sigset_t,
        room: usize) -> c_int {
        if len as usize <= room / size_of::<pollfd>() { ppoll(list, len, time, mask) } else { next() }
    }

    [select, __select](count: c_int, read: *mut fd_set, write: *mut fd_set, other: *mut fd_set,
        time: *mut timeval) -> c_int {
        let limit = match time.as_ref().map(|it| (it.tv_sec.try_into(), it.tv_usec.try_into())) {
            None => None,
            Some((Ok(seconds), Ok(rest))) => {
                Some(Duration::from_secs(seconds).saturating_add(Duration::from_micros(rest)))
            }
            Some(_) => return next(),
        };
        let (start, sleep) = (now(), Sleep { time: limit, ..Sleep::NONE });
        let Some(result) = crate::poll::select(count, [read, write, other], sleep) else {
            return next();
        };
        if let Some(left) = limit.map(|limit| limit.saturating_sub(now() - start)) {
            *time = timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros().into() };
        }
        result
    }

    [pselect](count: c_int, read: *mut fd_set, write: *mut fd_set, other: *mut fd_set,
        time: *const timespec, mask: *const sigset_t) -> c_int {
        let ours = |sleep| crate::poll::select(count, [read, write, other], sleep);
        exactly(time.as_ref(), mask).and_then(ours).unwrap_or_else(next)
    }

    [epoll_create, epoll_create1](argument: c_int) -> c_int {
        epoll::create(next())
    }

    [epoll_ctl](set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
        epoll::control((set, operation, fd), event, next)
    }

    [epoll_wait](set: c_int, events: *mut epoll_event, room: c_int, time: c_int) -> c_int {
        epoll::wait(set, events, room, milliseconds(time, ptr::null()), false).unwrap_or_else(next)
    }

    [epoll_pwait](set: c_int, events: *mut epoll_event, room: c_int, time: c_int,
        mask: *const sigset_t) -> c_int {
        epoll::wait(set, events, room, milliseconds(time, mask), false).unwrap_or_else(next)
    }

    [epoll_pwait2](set: c_int, events: *mut epoll_event, room: c_int, time: *const timespec,
        mask: *const sigset_t) -> c_int {
        let ours = |sleep| epoll::wait(set, events, room, sleep, true);
        exactly(time.as_ref(), mask).and_then(ours).unwrap_or_else(next)
    }
}

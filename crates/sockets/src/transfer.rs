//! Reads and writes on a connection that has a channel. `None` means that libc is to make the call.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use cordage_ring::process::{can_interrupt, restarts};
use cordage_stream::cursors::Cursors;
use cordage_stream::{Reading, Reason, Sent, Sink, Source, Wire, now};
use libc::{MSG_DONTWAIT, MSG_PEEK, iovec};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::Timeout;

use crate::border::{HeldSignals, SavedErrno, checked, inside};
use crate::buffers::Buffers;
use crate::connection::{Connection, Orphans};
use crate::wait::{self, Sleep, Spinner};
use crate::{courier, distant, hidden, process, table};

/// The flags that a channel can honour or ignore.
const RECEIVE_FLAGS: c_int = MSG_DONTWAIT
    | MSG_PEEK
    | libc::MSG_WAITALL
    | libc::MSG_TRUNC
    | libc::MSG_NOSIGNAL
    | libc::MSG_CMSG_CLOEXEC;
const SEND_FLAGS: c_int =
    MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_MORE | libc::MSG_EOR | libc::MSG_DONTROUTE;

/// A long write gives the socket this much at a time, and then tries the ring again.
const DETOUR: usize = 256 << 10;
/// A file is sent in pieces of this size.
const FILE_PIECE: usize = 64 << 10;

#[inline]
fn connection(fd: c_int) -> Option<Arc<Connection>> {
    inside(|| table::connection(fd).filter(|_| process::is_active()))?
}

/// Sleeps until the socket has one of these events, within its timeout.
fn await_socket(fd: c_int, events: i16, time: Option<Duration>) -> Result<usize> {
    let mut entry = libc::pollfd { fd, events, revents: 0 };
    let sleep = Sleep { time, ..Sleep::NONE };
    // SAFETY: there is one entry.
    let ready =
        sleep.with_time(|time| unsafe { hidden::ppoll::call(&mut entry, 1, time, sleep.mask) });
    checked(ready as isize).and_then(|ready| if ready == 0 { Err(Errno::AGAIN) } else { Ok(ready) })
}

struct Read<'a> {
    fd: c_int,
    connection: &'a Connection,
    buffers: Buffers<'a>,
    how: Reading,
}

impl Read<'_> {
    /// One if anything was read or the stream has ended, and zero if the caller must wait.
    #[inline]
    fn attempt(&mut self) -> Result<usize> {
        let result = inside(|| {
            let (mut socket, channel) =
                (self.connection.socket(self.fd, 0), &self.connection.channel);
            socket.link.filter(|_| !channel.is_readable()).inspect(|link| link.station.attend(1));
            let result = channel.receive(&mut socket, &mut self.buffers, self.how);
            socket.link.inspect(|link| link.report(false));
            result
        });
        match result.unwrap_or(Err(Errno::IO)) {
            Err(Errno::AGAIN) => Ok(0),
            result => result.map(|_| 1),
        }
    }

    /// Waits as a blocking `recv` does, and reads.
    fn block(
        &mut self,
        deadline: &mut Option<Option<Duration>>,
        signals: &mut Option<HeldSignals>,
    ) -> Result<()> {
        let taken = self.connection.channel.incoming().taken();
        if wait::spin(self, None, signals)? != 0 {
            let by_ring = self.connection.channel.incoming().taken() == taken;
            self.connection.brisk.store(by_ring && self.connection.link.is_none(), Relaxed);
            return Ok(());
        }
        let socket = self.connection.socket(self.fd, 0);
        let mut left = || {
            let start = || socket.timeout(Timeout::Recv).and_then(|time| now().checked_add(time));
            deadline.get_or_insert_with(start).map(|deadline| deadline.saturating_sub(now()))
        };
        // The kernel restarts a call only if it has neither read anything nor a timeout.
        let partial = self.buffers.done() != 0;
        if let Some(restarts) = signals
            .take_if(|_| self.connection.link.is_none())
            .and_then(|signals| signals.waiting())
            && (!restarts || partial || left().is_some())
        {
            return Err(Errno::INTR);
        }
        loop {
            if self.connection.link.is_some() {
                let mask = signals.get_or_insert_with(HeldSignals::new).mask();
                self.doze_distant(Sleep { time: left(), mask }, partial)?;
            } else {
                self.doze(partial.then(&mut left))?;
            }
            // Another thread may have closed the descriptor meanwhile.
            connection(self.fd)
                .filter(|it| std::ptr::eq(&**it, self.connection))
                .ok_or(Errno::BADF)?;
            if self.attempt()? != 0 {
                return Ok(());
            }
        }
    }

    /// Sleeps in a peek, so that timeouts, signals and cancellation are the kernel's own. After a part
    /// has been read it is a poll instead, for the time that is `left`.
    fn doze(&self, left: Option<Option<Duration>>) -> Result<()> {
        /// Ends the sleep when the thread is cancelled too.
        struct Asleep<'a>(&'a Cursors);
        impl Drop for Asleep<'_> {
            fn drop(&mut self) {
                self.0.wake();
            }
        }

        let (fd, channel) = (self.fd, &self.connection.channel);
        channel.incoming().sleep();
        let asleep = Asleep(channel.incoming());
        if self.is_ready() {
            return Ok(());
        }
        let result = match left {
            Some(time) => await_socket(fd, libc::POLLIN, time),
            None => {
                // SAFETY: the buffer has one byte.
                checked(unsafe { hidden::recv::call(fd, [0u8].as_mut_ptr().cast(), 1, MSG_PEEK) })
            }
        };
        drop(asleep);
        match result {
            Err(error) if error != Errno::INTR && channel.is_readable() => channel.defer(error),
            result => _ = result?,
        }
        Ok(())
    }

    /// A poll does not say which signal ended it, so the call restarts if every handler asks for that.
    fn doze_distant(&self, sleep: Sleep, partial: bool) -> Result<()> {
        match distant::sleep(vec![distant::readable(self.fd)], sleep, || self.is_ready()) {
            Ok(false) => Err(Errno::AGAIN),
            Err(Errno::INTR)
                if !partial && sleep.time.is_none() && restarts(can_interrupt) == Some(true) =>
            {
                Ok(())
            }
            result => result.map(drop),
        }
    }

    /// Bytes that wait for one of TCP's are no reason to stay awake.
    fn is_ready(&self) -> bool {
        let cursors = self.connection.channel.incoming();
        cursors.unread().is_some_and(|unread| unread.anchor <= cursors.taken())
    }
}

impl Spinner for Read<'_> {
    fn is_hopeful(&self) -> bool {
        self.connection.channel.may_receive()
    }

    #[inline]
    fn glance(&mut self) -> Result<usize> {
        if self.connection.channel.watch() { self.attempt() } else { Ok(0) }
    }

    fn look(&mut self, _: Sleep) -> Result<usize> {
        self.attempt()
    }
}

/// Any form of `read`.
///
/// # Safety
/// As for `recvmsg` with these buffers.
#[inline]
pub unsafe fn receive(fd: c_int, parts: *const iovec, count: usize, flags: c_int) -> Option<isize> {
    if flags & libc::MSG_OOB != 0 {
        table::retire(fd, Reason::Urgent);
    }
    if !table::count_use(fd, 0) || flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0 {
        return None;
    }
    // SAFETY: the caller's promise.
    unsafe { receive_on(fd, parts, count, flags) }
}

/// # Safety
/// As for [`receive`].
unsafe fn receive_on(fd: c_int, parts: *const iovec, count: usize, flags: c_int) -> Option<isize> {
    const PEEK_ALL: c_int = MSG_PEEK | libc::MSG_WAITALL;
    cancellation_point();
    let connection = inside(|| {
        let connection = table::connection(fd).filter(|_| process::is_active())?;
        connection.channel.attend(&mut connection.socket(fd, 0)).then_some(connection)
    })??;
    // SAFETY: the caller's promise.
    let buffers = unsafe { Buffers::new(fd, parts, count, flags & libc::MSG_TRUNC != 0) };
    let usual = flags & !RECEIVE_FLAGS == 0 && flags & PEEK_ALL != PEEK_ALL;
    let Some(buffers) = buffers.filter(|_| usual) else {
        inside(|| connection.hand_over(fd, Orphans::Move));
        return None;
    };
    let (errno, all) = (SavedErrno::new(), flags & libc::MSG_WAITALL != 0);
    let stirred = connection.stirred.load(SeqCst) && connection.stirred.swap(false, SeqCst);
    let how = Reading { peek: flags & MSG_PEEK != 0, thorough: all || stirred };
    let mut read = Read { fd, connection: &connection, buffers, how };
    let (mut socket, mut deadline) = (connection.socket(fd, flags), None);
    let channel = &connection.channel;
    // Polling the fabric can take a while, and a signal must not get lost in that.
    let mut signals = (channel.is_distant() && !channel.is_readable()).then(HeldSignals::new);
    // Asking the kernel whether to block would take longer than the answer does.
    let brisk = flags & MSG_DONTWAIT == 0 && connection.brisk.load(Relaxed);
    if brisk && !wait::expect(|| channel.watch()) {
        connection.brisk.store(false, Relaxed);
    }
    let result = loop {
        let before = read.buffers.done();
        let result = match read.attempt() {
            Ok(0) if socket.is_blocking() => read.block(&mut deadline, &mut signals),
            Ok(0) => Err(Errno::AGAIN),
            result => result.map(drop),
        };
        if result.is_err() || !all || read.buffers.room() == 0 || read.buffers.done() == before {
            break result;
        }
    };
    let done = read.buffers.done();
    if done == 0 && matches!(result, Err(Errno::NOTSOCK | Errno::FAULT)) && !socket.is_same() {
        // The number was closed unseen, and is now something else.
        errno.restore();
        table::close(fd);
        return None;
    }
    let ran_dry = !how.peek && read.buffers.room() != 0;
    if stirred && !ran_dry {
        connection.stirred.store(true, SeqCst);
    }
    if ran_dry && channel.is_owed() {
        connection.dry_reads.fetch_add(1, SeqCst);
    }
    if channel.incoming().has_sleepers() && !how.peek {
        // Somebody else is asleep on the socket, and cannot see what this read has left.
        channel.summon();
    }
    Some(errno.finish(match result {
        Err(error) if done == 0 => Err(error),
        Err(error) if error != Errno::INTR => {
            channel.defer(error);
            Ok(done)
        }
        _ => Ok(done),
    }))
}

/// Any form of `write`, which `next` makes as the program asked. A call that is not `plain` has more to
/// say than its bytes.
///
/// # Safety
/// As for `sendmsg` with these buffers.
#[inline]
pub unsafe fn send(
    fd: c_int,
    (parts, count): (*const iovec, usize),
    flags: c_int,
    plain: bool,
    next: impl FnOnce() -> isize,
) -> isize {
    if flags & libc::MSG_OOB != 0 {
        table::retire(fd, Reason::Urgent);
    }
    // SAFETY: the caller's promise. A list of one is this library's own, or is read by the call anyway.
    let weight = if count == 1 { unsafe { parts.as_ref() }.map_or(0, |it| it.iov_len) } else { 0 };
    let connection = table::count_use(fd, weight).then(|| {
        cancellation_point();
        connection(fd)
    });
    let Some(connection) = connection.flatten() else { return next() };
    // SAFETY: the caller's promise.
    let buffers = unsafe { Buffers::new(fd, parts, count, false) };
    match buffers.filter(|_| plain && flags & !SEND_FLAGS == 0 && takes_ring(&connection)) {
        Some(mut buffers) => match (SavedErrno::new(), write(fd, &connection, &mut buffers, flags))
        {
            (errno, Err(Errno::NOTSOCK)) => {
                errno.restore();
                table::close(fd);
                next()
            }
            (errno, result) => errno.finish(result),
        },
        None => past(fd, &connection, flags, next),
    }
}

/// A call that the ring serves reaches none of libc's.
#[inline]
fn cancellation_point() {
    // SAFETY: no lock is held, and every frame up to the hook may unwind.
    unsafe { crate::hidden::pthread_testcancel::call() }
}

#[inline]
fn takes_ring(connection: &Connection) -> bool {
    connection.channel.may_send() && process::will_last()
}

/// Makes a call that writes to the socket itself.
fn past(fd: c_int, connection: &Connection, flags: c_int, call: impl FnOnce() -> isize) -> isize {
    let (errno, channel) = (SavedErrno::new(), &connection.channel);
    if !channel.is_usable() && channel.outstanding().is_none() {
        return call();
    }
    let _detour = loop {
        match inside(|| channel.recall(&mut connection.socket(fd, flags))) {
            Some(None) => match await_room(fd, connection, flags) {
                Ok(_) => errno.restore(),
                Err(error) => return errno.finish(Err(error)),
            },
            detour => break detour,
        }
    };
    call()
}

fn await_room(fd: c_int, connection: &Connection, flags: c_int) -> Result<usize> {
    let mut socket = connection.socket(fd, flags);
    if !socket.is_blocking() {
        return Err(Errno::AGAIN);
    }
    match (
        await_socket(fd, libc::POLLOUT, socket.timeout(Timeout::Send)),
        socket.timeout(Timeout::Send),
    ) {
        (Err(Errno::INTR), None) if restarts(can_interrupt) != Some(false) => Ok(0),
        (result, _) => result,
    }
}

#[inline]
fn write(
    fd: c_int,
    connection: &Arc<Connection>,
    buffers: &mut Buffers<'_>,
    flags: c_int,
) -> Result<usize> {
    while buffers.left() > 0 {
        let sent = inside(|| {
            courier::cover(connection, fd);
            let mut socket = connection.socket(fd, flags);
            let sent = connection.channel.send(&mut socket, buffers);
            if socket.miscounted {
                connection.channel.retire(Reason::Miscount);
            }
            // A long write may have outlasted the courier's interest.
            courier::cover(connection, fd);
            sent
        });
        let result = match sent.ok_or(Errno::IO)? {
            Sent::Ring => continue,
            Sent::Full => await_room(fd, connection, flags).map(|_| true),
            Sent::Socket(_detour) => detour(fd, connection, buffers, flags, DETOUR),
            Sent::Interrupted(_detour) => {
                match detour(fd, connection, buffers, flags | MSG_DONTWAIT, usize::MAX) {
                    Err(Errno::AGAIN) if buffers.done() == 0 => Ok(true),
                    result => result,
                }
            }
        };
        match result {
            Ok(true) => {}
            Err(error) if buffers.done() == 0 => return Err(error),
            _ => break,
        }
    }
    Ok(buffers.done())
}

/// Writes up to `limit` bytes to the socket. True if it took them all.
#[cold]
fn detour(
    fd: c_int,
    connection: &Connection,
    buffers: &mut Buffers<'_>,
    mut flags: c_int,
    limit: usize,
) -> Result<bool> {
    let mut socket = connection.socket(fd, flags);
    // Each piece would have a timeout of its own.
    let timed = buffers.left() > limit && socket.timeout(Timeout::Send).is_some();
    let len = if timed { buffers.left() } else { limit.min(buffers.left()) };
    if buffers.done() != 0 {
        flags |= libc::MSG_NOSIGNAL;
    }
    // SAFETY: the message lists bytes that the program gave to be sent.
    let call = |message: *mut _| checked(unsafe { hidden::sendmsg::call(fd, message, flags) });
    let sent = buffers.with_message(len, call)?;
    if flags & libc::MSG_MORE == 0 {
        socket.push();
    }
    Ok(sent == len)
}

/// A call that writes to the socket in a way that this library does not look into.
pub fn send_opaque(fd: c_int, next: impl FnOnce() -> isize) -> isize {
    match table::with_connection(fd, Arc::clone) {
        Some(connection) => past(fd, &connection, 0, next),
        None => next(),
    }
}

/// `sendfile` to a socket, from `offset` or else from the file's position.
///
/// # Safety
/// `offset` is null or valid.
pub unsafe fn send_file(
    (fd, file): (c_int, c_int),
    offset: *mut i64,
    len: usize,
    next: impl FnOnce() -> isize,
) -> isize {
    let Some(connection) = table::count_use(fd, len).then(|| connection(fd)).flatten() else {
        return next();
    };
    let (errno, source) = (SavedErrno::new(), connection.socket(file, 0));
    let position = || rustix::fs::tell(source.fd()).ok();
    // SAFETY: the caller's promise.
    let start = || unsafe { offset.as_ref() }.map_or_else(position, |at| u64::try_from(*at).ok());
    let Some(start) = (file >= 0 && len != 0 && takes_ring(&connection)).then(start).flatten()
    else {
        return past(fd, &connection, 0, next);
    };
    let finish = |done: usize| {
        let end = start + done as u64;
        // SAFETY: the caller's promise.
        match unsafe { offset.as_mut() } {
            Some(offset) => *offset = end as i64,
            None => _ = rustix::fs::seek(source.fd(), rustix::fs::SeekFrom::Start(end)),
        }
        errno.finish(Ok(done))
    };
    let (mut piece, mut done) = (Vec::<u8>::with_capacity(len.min(FILE_PIECE)), 0);
    while done < len && takes_ring(&connection) {
        let most = (len - done).min(FILE_PIECE);
        let space = &mut piece.spare_capacity_mut()[..most];
        let Ok((read @ [_, ..], _)) = rustix::io::pread(source.fd(), space, start + done as u64)
        else {
            break;
        };
        let part = iovec { iov_base: read.as_mut_ptr().cast(), iov_len: read.len() };
        // SAFETY: the one part is what has just been read.
        let Some(mut buffers) = (unsafe { Buffers::new(fd, &part, 1, false) }) else { break };
        match write(fd, &connection, &mut buffers, if done == 0 { 0 } else { libc::MSG_NOSIGNAL }) {
            Err(error) if done == 0 => return errno.finish(Err(error)),
            Ok(sent) if sent == part.iov_len => {
                done += sent;
                if sent < most {
                    return finish(done);
                }
            }
            short => return finish(done + short.unwrap_or(0)),
        }
    }
    if done == 0 {
        return past(fd, &connection, 0, next);
    }
    if done < len && !takes_ring(&connection) {
        // A short count would tell the program that the socket is full.
        let mut from = (start + done as u64) as i64;
        let arguments = [fd as usize, file as usize, &raw mut from as usize, len - done];
        // SAFETY: the one pointer is to the offset.
        let rest = || unsafe { hidden::raw(libc::SYS_sendfile, arguments) }.unwrap_or(0) as isize;
        done += past(fd, &connection, 0, rest).max(0) as usize;
    }
    finish(done)
}

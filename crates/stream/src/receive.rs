//! Reading from a channel.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::{Errno, Result};

use crate::cursors::Unread;
use crate::{Channel, Sink, Wire};

/// The writer may reuse a long read's space after this much.
const CHUNK: usize = 64 << 10;
/// A reader that neglects the ring is made to wait twice as many reads each time, up to this.
const LONGEST_DELAY: u32 = 4095;
/// It is forgiven if it has read this often since it last invited the writer.
const FORGIVEN_AFTER: u32 = 64;

/// How to read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    /// Leave the bytes to be read again.
    pub peek: bool,
    /// Ask the socket for more even when the ring had some, so that a short read proves both empty.
    pub thorough: bool,
}

impl Channel {
    /// Counts a read towards inviting the writer to the ring. Then says whether the read must be a
    /// [`Channel::receive`]; if not, it may go to the socket.
    #[inline]
    pub fn attend(&self, wire: &mut impl Wire) -> bool {
        self.may_receive() || (self.is_usable() && self.invite(wire))
    }

    #[cold]
    fn invite(&self, wire: &mut impl Wire) -> bool {
        let (lane, reader) = (self.inbound(), &self.inbound().reader);
        let Some(_held) = lane.reading.lock() else { return false };
        let reads = reader.reads.load(Relaxed);
        if lane.terms.neglected.swap(0, Relaxed) != 0 {
            let forgiven = reads.wrapping_sub(reader.invited_at.load(Relaxed)) >= FORGIVEN_AFTER;
            let delay = if forgiven { 0 } else { reader.delay.load(Relaxed) };
            reader.countdown.store(delay, Relaxed);
            reader
                .delay
                .store(delay.saturating_mul(2).saturating_add(1).min(LONGEST_DELAY), Relaxed);
        }
        if let Some(left) = reader.countdown.load(Relaxed).checked_sub(1) {
            reader.countdown.store(left, Relaxed);
            return false;
        }
        let Some(taken) = wire.taken() else { return false };
        lane.cursors.set_taken(taken.max(lane.cursors.taken()));
        reader.invited_at.store(reads, Relaxed);
        lane.terms.invited.store(1, SeqCst);
        wire.invite();
        true
    }

    /// Reads what has arrived, by either way, into a sink that has room. It returns as `recv` does with
    /// `MSG_DONTWAIT`.
    #[inline]
    pub fn receive(
        &self,
        wire: &mut impl Wire,
        sink: &mut impl Sink,
        how: Reading,
    ) -> Result<usize> {
        let _held = self.inbound().reading.lock();
        let room = sink.room();
        let result = if how.peek { self.peek(wire, sink) } else { self.take(wire, sink, how) };
        let got = room - sink.room();
        if got == 0 {
            return result.map(|()| 0);
        }
        if let Err(error) = result {
            self.defer(error);
        }
        Ok(got)
    }

    /// Whether bytes that the writer is known to have sent by TCP are still to be read.
    #[inline]
    pub fn is_owed(&self) -> bool {
        self.incoming().taken() < self.incoming().anchor()
    }

    /// Keeps an error of the socket's for the read that reaches it.
    pub fn defer(&self, error: Errno) {
        if error != Errno::AGAIN && error != Errno::FAULT {
            self.inbound().reader.error.store(error.raw_os_error() as u32, Relaxed);
        }
    }

    #[inline]
    fn take(&self, wire: &mut impl Wire, sink: &mut impl Sink, how: Reading) -> Result<()> {
        let (cursors, room) = (self.incoming(), sink.room());
        let mut asked = false;
        while sink.room() > 0 {
            let limit = match cursors.unread() {
                Some(unread) => match self.ahead_of(unread, wire)? {
                    Some(0) => {
                        let len = self.copy(unread, sink, CHUNK);
                        match cursors.claim(unread, len as u64) {
                            true => self.note_read(),
                            false => sink.rewind(len),
                        }
                        continue;
                    }
                    Some(ahead) => ahead,
                    None => continue,
                },
                None if sink.room() < room
                    && !self.is_readable()
                    && (asked || !(how.thorough || self.is_owed())) =>
                {
                    break;
                }
                None => match self.in_socket(wire, sink.room())? {
                    Some(0) => break,
                    Some(available) => {
                        asked = true;
                        available
                    }
                    None => continue,
                },
            };
            match sink.pull(limit.min(sink.room()), false)? {
                0 => break,
                pulled => cursors.set_taken(cursors.taken().wrapping_add(pulled as u64)),
            }
            self.note_read();
        }
        Ok(())
    }

    fn peek(&self, wire: &mut impl Wire, sink: &mut impl Sink) -> Result<()> {
        loop {
            let Some(unread) = self.incoming().unread() else {
                match self.in_socket(wire, sink.room())? {
                    Some(0) => return Ok(()),
                    Some(available) => return sink.pull(available, true).map(drop),
                    None => continue,
                }
            };
            let Some(ahead) = self.ahead_of(unread, wire)? else { continue };
            if ahead != 0 && sink.pull(ahead.min(sink.room()), true)? < ahead {
                return Ok(());
            }
            let len = self.copy(unread, sink, usize::MAX);
            if self.incoming().holds(unread) {
                return Ok(());
            }
            sink.rewind(ahead + len);
        }
    }

    #[inline]
    fn copy(&self, unread: Unread, sink: &mut impl Sink, most: usize) -> usize {
        let len = (unread.len as usize).min(sink.room()).min(most);
        let pieces = self.layout.bytes(!self.end & 1, unread, len);
        pieces.into_iter().for_each(|piece| sink.put(piece));
        pieces[0].len() + pieces[1].len()
    }

    /// How many bytes of TCP's are still to be read before these. `None` if they have been recalled.
    #[inline]
    fn ahead_of(&self, unread: Unread, wire: &mut impl Wire) -> Result<Option<usize>> {
        let cursors = self.incoming();
        if cursors.taken() == unread.anchor {
            return Ok(cursors.holds(unread).then_some(0));
        }
        // Somebody may have read the socket without counting.
        let taken = wire.taken().unwrap_or(0).max(cursors.taken());
        cursors.set_taken(taken);
        if !cursors.holds(unread) {
            return Ok(None);
        }
        // If that reader has had later bytes, the stream is broken, and it is best to say so.
        let ahead = unread.anchor.checked_sub(taken).ok_or(Errno::CONNRESET)?;
        Ok(Some(ahead as usize))
    }

    /// How many bytes may be read from the socket, now that the ring was empty: zero at the end of the
    /// stream. `None` if the ring has some after all.
    fn in_socket(&self, wire: &mut impl Wire, limit: usize) -> Result<Option<usize>> {
        let (cursors, reader) = (self.incoming(), &self.inbound().reader);
        self.await_recall();
        // Whatever the socket holds before the ring is seen empty comes before the ring's next bytes.
        let available = wire.available(limit);
        if cursors.unread().is_some() {
            available.err().into_iter().for_each(|error| self.defer(error));
            return Ok(None);
        }
        if available != Ok(0) {
            return available.map(Some);
        }
        if cursors.is_recalling() {
            // The writer died in a recall, and what it had not sent is still here.
            let (unread, taken) = (cursors.begin_recall(), wire.taken().unwrap_or(0));
            let sent = taken.max(cursors.taken()).saturating_sub(unread.anchor);
            cursors.end_recall(unread, sent.min(unread.len));
            return Ok(None);
        }
        match reader.error.swap(0, Relaxed) {
            0 => Ok(Some(0)),
            error => Err(Errno::from_raw_os_error(error.min(4095) as i32)),
        }
    }

    /// How many bytes there are to read, if `in_socket` says how many the socket has.
    pub fn count<E>(
        &self,
        mut in_socket: impl FnMut() -> std::result::Result<u64, E>,
    ) -> std::result::Result<u64, E> {
        let (cursors, _held) = (self.incoming(), self.inbound().reading.lock());
        loop {
            self.await_recall();
            let unread = cursors.unread();
            let count = in_socket()?;
            match unread {
                Some(unread) if !cursors.holds(unread) => {}
                _ => return Ok(count + unread.map_or(0, |unread| unread.len)),
            }
        }
    }
}

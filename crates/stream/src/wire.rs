//! What a channel needs of its socket, and of the caller's buffers.

use cordage_ring::{Bytes, Space};
use rustix::io::Result;

/// The sending half of an established connection.
#[derive(Clone, Copy, Debug)]
pub struct Sending {
    /// The bytes that were ever written to the socket, by anybody.
    pub written: u64,
    /// Whether some of them have not left it.
    pub backlog: bool,
    /// Whether the peer may still be reading and writing.
    pub established: bool,
}

/// Whether the unread bytes are the writer's to send again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reclaimed {
    /// They are, from the tail on.
    Yes,
    /// The reader does not answer.
    Later,
    /// Nobody can say which of them arrived.
    Lost,
}

/// The kernel's end of the connection, and the fabric's if it is distant, for the length of one call.
pub trait Wire {
    /// `None` if nothing can be sent.
    fn sending(&mut self) -> Option<Sending>;

    /// How many more bytes the socket is sure to take. `None` unless a second count, made another way,
    /// agrees with `written`.
    fn room(&mut self, written: u64) -> Option<u64>;

    /// Writes as much as the socket takes, and has it sent at once.
    fn send(&mut self, pieces: [Bytes<'_>; 2]) -> usize;

    /// Has what is queued sent at once, whatever Nagle's algorithm says.
    fn push(&mut self);

    /// The bytes that were ever read from the socket, by anybody. After a reset it may be one short.
    fn taken(&mut self) -> Option<u64>;

    /// How many bytes a read of up to `limit` would give: zero at the end of the stream.
    fn available(&mut self, limit: usize) -> Result<usize>;

    /// Whether the caller is prepared to wait.
    fn is_blocking(&mut self) -> bool;

    /// Keeps signal handlers from running on this thread for the rest of the call.
    fn hold_signals(&mut self);

    /// Whether a handler is waiting to run.
    fn is_signalled(&mut self) -> bool;

    /// Tells a distant writer that it may use the ring.
    fn invite(&mut self);

    /// Sends a distant reader what has been put in the ring.
    fn forward(&mut self);

    /// Waits until `moved`, which a distant reader brings about. False if it has stopped.
    fn await_reader(&mut self, moved: impl Fn() -> bool) -> bool;

    /// Stops a distant reader's reading, until [`Wire::release`].
    fn reclaim(&mut self) -> Reclaimed;

    /// Tells it how many of the unread bytes have gone by TCP.
    fn release(&mut self, sent: u64);

    /// Resets the connection.
    fn abort(&mut self);
}

/// The bytes of a write.
pub trait Source {
    /// How many are left.
    fn left(&self) -> usize;

    /// Moves the next ones to `space`, which is no larger than what is left.
    fn give(&mut self, space: Space<'_>);

    /// Takes back the last `len` that were given.
    fn rewind(&mut self, len: usize);
}

/// The buffers of a read.
pub trait Sink {
    /// How many more bytes they hold.
    fn room(&self) -> usize;

    /// Appends bytes, for which there is room.
    fn put(&mut self, bytes: Bytes<'_>);

    /// Appends up to `limit` bytes from the socket, without waiting, and returns how many.
    fn pull(&mut self, limit: usize, peek: bool) -> Result<usize>;

    /// Forgets the last `len` that were appended.
    fn rewind(&mut self, len: usize);
}

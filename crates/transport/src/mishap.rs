//! What a queue pair knows when something goes wrong, for a host that can explain it.

use std::time::Duration;

use crate::attributes::{Mtu, State};
use crate::completion::{Opcode, Status};
use crate::frame::Header;
use crate::host::Destination;
use crate::request::{Access, Operation, Remote, Sge};

/// Something that went wrong.
#[derive(Clone, Copy, Debug)]
pub enum Mishap<'a> {
    /// A send request is about to complete with this error.
    Failed(&'a Attempt<'a>, Status),
    /// The peer has no receive for a send request, which will be sent again.
    NotReady(&'a Attempt<'a>),
    /// A peer's request was not carried out.
    Refused {
        /// Its frame.
        header: &'a Header,
        /// Why not.
        objection: Objection<'a>,
        /// Whether that has taken the queue pair to the error state.
        fatal: bool,
    },
}

/// A requester's oldest request, and the terms on which it was sent.
#[derive(Clone, Copy, Debug)]
pub struct Attempt<'a> {
    /// The request's `id`.
    pub id: u64,
    /// What it was to do.
    pub operation: Operation,
    /// The same, as its completion has it.
    pub opcode: Opcode,
    /// Its length, unless that is too great.
    pub len: u32,
    /// Its local memory, unless it is inline.
    pub list: &'a [Sge],
    /// Where it went.
    pub to: Destination,
    /// The first sequence number that is not acknowledged.
    pub psn: u32,
    /// How long an answer is awaited, unless that is for ever.
    pub timeout: Option<Duration>,
    /// How often it may be sent again for want of an answer.
    pub retries: u8,
    /// The same for want of a receive.
    pub rnr_retries: u8,
}

/// What a responder found wrong with a request.
#[derive(Clone, Copy, Debug)]
pub enum Objection<'a> {
    /// The queue pair does not receive in this state.
    State(State),
    /// It is connected to this LID and number, which are not the sender's.
    Stranger(u16, u32),
    /// It has this queue key, which is not the datagram's.
    QueueKey(u32),
    /// There is no receive.
    NoReceive,
    /// The receive with this id has room for only this many bytes.
    TooLong(u64, u32),
    /// The memory of the receive with this id, in this domain, cannot be written.
    Buffer(u64, u32, &'a [Sge]),
    /// In this domain, the host did not allow this access to this many bytes.
    Memory(u32, Access, Remote, u32),
    /// The queue pair does not give this right.
    Right(Access),
    /// Its MTU is this, which is not the sender's.
    Mtu(Mtu),
    /// An atomic's address is not a multiple of eight.
    Misaligned,
    /// It accepts only this many READs and atomics at once.
    TooManyReads(u8),
    /// Its XRC domain has no such shared receive queue.
    NoSharedQueue,
    /// The key to invalidate is not that of a window of type 2 in its domain.
    Invalidate,
    /// Its completion queue has overrun.
    Overrun,
    /// The frame does not fit the message that it claims to be part of.
    Malformed,
}

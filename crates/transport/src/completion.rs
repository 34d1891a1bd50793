//! What a queue pair reports. Values are those of `verbs.h`.

use bitflags::bitflags;

/// How a request ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Status {
    /// It was carried out.
    #[default]
    Success = 0,
    /// The message is too long for the receive buffer, for a datagram, or for the device.
    LocalLength = 1,
    /// The queue pair is inconsistent. Only a fault rule causes it.
    LocalOperation = 2,
    /// A local key, range or right is wrong, or the memory is no longer mapped.
    LocalProtection = 4,
    /// The queue pair was in the error state.
    Flushed = 5,
    /// A window could not be bound or invalidated.
    WindowBind = 6,
    /// The peer's response did not fit the request.
    BadResponse = 7,
    /// The peer's message asked to write or to invalidate with a key that it may not.
    LocalAccess = 8,
    /// The peer does not accept the operation, its length or its alignment.
    RemoteInvalidRequest = 9,
    /// The remote key, range or right is wrong.
    RemoteAccess = 10,
    /// The peer's receive buffer is faulty.
    RemoteOperation = 11,
    /// The peer did not answer.
    RetryExceeded = 12,
    /// The peer posted no receive in time.
    RnrRetryExceeded = 13,
    /// The peer abandoned the operation. Only a fault rule causes it, or those below.
    RemoteAbort = 16,
    /// The device has failed.
    Fatal = 19,
    /// A response did not come in time.
    ResponseTimeout = 20,
    /// Any other error.
    General = 21,
}

/// The kind of request that completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Opcode {
    /// A SEND.
    #[default]
    Send = 0,
    /// A WRITE.
    Write = 1,
    /// A READ.
    Read = 2,
    /// A compare-and-swap.
    CompareSwap = 3,
    /// A fetch-and-add.
    FetchAdd = 4,
    /// A window's binding.
    Bind = 5,
    /// A local invalidation.
    Invalidate = 6,
    /// An atomic write.
    AtomicWrite = 9,
    /// A receive that took a SEND.
    Receive = 128,
    /// A receive that took a WRITE's immediate value.
    ReceiveWrite = 129,
}

bitflags! {
    /// What a receive completion carries.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct CompletionFlags: u8 {
        /// The buffer's first 40 bytes hold a global route header.
        const GLOBAL = 1;
        /// [`Completion::immediate`] is the sender's value.
        const IMMEDIATE = 1 << 1;
        /// [`Completion::immediate`] is the key that the sender invalidated.
        const INVALIDATED = 1 << 3;
    }
}

/// The end of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The request's `id`.
    pub id: u64,
    /// When it was queued, in nanoseconds of `CLOCK_MONOTONIC`, if its queue records that.
    pub timestamp: u64,
    /// The number of bytes moved. A datagram's count includes 40 for the global route header.
    pub len: u32,
    /// See [`CompletionFlags`].
    pub immediate: u32,
    /// The local queue pair's number.
    pub qp: u32,
    /// For a receive, the sender's queue pair number.
    pub source_qp: u32,
    /// For a receive, the sender's local identifier.
    pub source_lid: u16,
    /// For a receive, the index of its partition, which is always 0.
    pub pkey_index: u16,
    /// For a datagram, its service level.
    pub service_level: u8,
    /// How it ended.
    pub status: Status,
    /// What it was.
    pub opcode: Opcode,
    /// What it carries.
    pub flags: CompletionFlags,
}

impl Completion {
    /// Whether it is a receive queue's.
    #[inline]
    pub fn is_receive(&self) -> bool {
        self.opcode as u8 & Opcode::Receive as u8 != 0
    }
}

/// Something that happened to a queue pair and that no completion reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[non_exhaustive]
pub enum Event {
    /// It failed because a completion queue overran.
    Fatal = 1,
    /// It failed because the peer made an invalid request.
    RequestError = 2,
    /// It failed because the peer used a wrong key, range or right.
    AccessError = 3,
    /// Its first request arrived while it was only ready to receive.
    Established = 4,
    /// Its send queue has drained.
    Drained = 5,
    /// It is in the error state and will take nothing more from its shared receive queue.
    LastReceive = 16,
}

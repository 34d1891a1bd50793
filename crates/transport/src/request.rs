//! Work requests. Flag values are those of `verbs.h`.

use bitflags::bitflags;

use crate::address::Address;

bitflags! {
    /// What may be done to a region, a window, or through a queue pair.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, READs and atomics of this process may write it.
        const LOCAL_WRITE = 1;
        /// Peers may WRITE it.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may READ it.
        const REMOTE_READ = 1 << 2;
        /// Peers may use atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
        /// Windows may be bound to it.
        const BIND = 1 << 4;
        /// Addresses in it count from zero.
        const ZERO_BASED = 1 << 5;
        /// Its pages need not exist until they are used.
        const ON_DEMAND = 1 << 6;
    }

    /// How a send request is carried out.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u8 {
        /// Start only when all earlier READs and atomics have finished.
        const FENCE = 1;
        /// Report success with a completion. Failure is always reported.
        const SIGNALED = 1 << 1;
        /// Wake a receiver that waits for solicited completions only.
        const SOLICITED = 1 << 2;
    }
}

impl Access {
    /// Every right that peers can be given.
    pub const REMOTE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC);
    /// The rights that let peers change memory, which need [`Access::LOCAL_WRITE`] beneath them.
    pub const REMOTE_CHANGE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC);
}

/// A piece of registered memory, laid out like `struct ibv_sge`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// The first byte's address in its region.
    pub addr: u64,
    /// The number of bytes.
    pub len: u32,
    /// The region's key.
    pub key: u32,
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The address in the peer's region or window.
    pub addr: u64,
    /// Its key.
    pub key: u32,
}

/// A request to bind a memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// Any key that the window has had; its low byte is ignored.
    pub window: u32,
    /// The low byte of the window's new key.
    pub tag: u8,
    /// The region's key.
    pub region: u32,
    /// The first byte's address in the region.
    pub addr: u64,
    /// The number of bytes. Zero unbinds a window of type 1.
    pub len: u64,
    /// The window's rights.
    pub access: Access,
}

/// What a send request does. Immediate values travel unchanged, in whatever byte order they are given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Delivers the payload to the peer's next receive.
    #[default]
    Send,
    /// The same, with a value for the peer's completion.
    SendWithImmediate(u32),
    /// The same, and invalidates the peer's window with this key.
    SendWithInvalidate(u32),
    /// Writes the payload to the peer's memory.
    Write(Remote),
    /// The same, and completes the peer's next receive with a value.
    WriteWithImmediate(Remote, u32),
    /// Reads the peer's memory into the payload.
    Read(Remote),
    /// Replaces the peer's aligned word by the second value if it equals the first. The old word is
    /// read into the payload.
    CompareSwap(Remote, u64, u64),
    /// Adds to the peer's aligned word. The old word is read into the payload.
    FetchAdd(Remote, u64),
    /// Stores the peer's aligned word in one piece.
    AtomicWrite(Remote, u64),
    /// Binds a window of this process.
    Bind(Bind),
    /// Invalidates this process's window with this key.
    Invalidate(u32),
}

/// The local side of a send request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Registered memory, which must be left alone until the request completes.
    List(&'a [Sge]),
    /// Any memory, copied before the post returns.
    Inline(&'a [&'a [u8]]),
}

/// Whom a send request is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Target {
    /// The connected peer.
    #[default]
    Connected,
    /// The shared receive queue with this number, behind the connected XRC peer.
    Xrc(u32),
    /// Any datagram queue pair.
    Datagram {
        /// Its port.
        address: Address,
        /// Its number, or 0xffffff for a multicast group.
        qp: u32,
        /// Its queue key. With the top bit set, the sender's own is used.
        qkey: u32,
    },
}

/// A request for a send queue.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    /// Returned in the completion.
    pub id: u64,
    /// What to do.
    pub operation: Operation,
    /// The local memory.
    pub payload: Payload<'a>,
    /// How to do it.
    pub flags: SendFlags,
    /// Whom it is for.
    pub target: Target,
}

impl<'a> SendRequest<'a> {
    /// A signalled request to the connected peer.
    pub fn new(id: u64, operation: Operation, list: &'a [Sge]) -> Self {
        let (payload, flags) = (Payload::List(list), SendFlags::SIGNALED);
        Self { id, operation, payload, flags, target: Target::Connected }
    }
}

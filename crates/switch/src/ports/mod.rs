//! The devices that ports lead to.

mod interface;
pub(crate) mod tap;
pub(crate) mod uplink;
pub(crate) mod vm;

use std::io::IoSlice;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;

use crate::forwarding::{Frame, MAX_FRAME, Offload, Raw, Reason};

/// Where a frame starts in a buffer, after its `virtio_net_hdr`. That aligns the IP header.
const START: usize = 50;
/// It holds one byte more than the longest frame, which shows one that was cut short.
pub(crate) const BUFFER: usize = START + MAX_FRAME + 1;

pub(crate) enum Received<'a> {
    Frame(Raw<'a>),
    Bad(Reason),
    /// There is nothing until the next event.
    Nothing,
    /// The device no longer exists.
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    Taken,
    /// There is no room until the next event.
    Full,
    Lost(Reason),
}

/// The part of a buffer that the kernel reads a header and a frame into.
fn inlet(buffer: &mut [u8]) -> &mut [u8] {
    &mut buffer[START - Offload::LEN..]
}

/// What `len` bytes in the [`inlet`] are.
fn arrival(buffer: &mut [u8], len: usize, tag: Option<[u8; 4]>) -> Received<'_> {
    match inlet(buffer)[..len].split_first_chunk_mut() {
        Some((offload, bytes)) => Received::Frame(Raw { offload: *offload, tag, bytes }),
        None => Received::Bad(Reason::Runt),
    }
}

/// Gives the kernel a frame, with its `virtio_net_hdr` and its tag.
fn write(device: BorrowedFd<'_>, frame: &Frame<'_>, tag: Option<[u8; 4]>) -> Sent {
    let (mut head, (addresses, rest)) = ([0; Offload::LEN + 16], frame.bytes.split_at(12));
    head[..Offload::LEN].copy_from_slice(&frame.meta.offload.header(tag.is_some()));
    head[Offload::LEN..][..12].copy_from_slice(addresses);
    head[Offload::LEN + 12..].copy_from_slice(&tag.unwrap_or_default());
    let head = &head[..head.len() - if tag.is_some() { 0 } else { 4 }];
    match rustix::io::writev(device, &[IoSlice::new(head), IoSlice::new(rest)]) {
        Ok(_) => Sent::Taken,
        Err(Errno::AGAIN) => Sent::Full,
        Err(Errno::MSGSIZE) => Sent::Lost(Reason::Oversized),
        Err(_) => Sent::Lost(Reason::Overflow),
    }
}

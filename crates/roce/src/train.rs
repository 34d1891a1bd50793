//! Packets that leave in one system call, for the kernel or the card to cut apart.

use cordage_ring::{Bytes, Space};

use crate::icrc::{Envelope, ICRC_LEN};
use crate::packet::Packet;

/// What one call can take: a UDP datagram's bytes, and the segments that every kernel allows.
const MAX_BYTES: usize = 0xffff - 48;
const MAX_PACKETS: usize = 64;

/// UDP payloads of one length, of which the last may be shorter.
///
/// Their CRCs are right for an unconnected socket that forbids fragments. Linux numbers the IPv4 packets
/// of each such call from zero.
#[derive(Debug)]
pub struct Train {
    bytes: Box<[u8]>,
    len: usize,
    packets: usize,
    segment: usize,
    /// The most packets, which is one where the kernel cannot cut.
    most: usize,
}

impl Default for Train {
    fn default() -> Self {
        Self { bytes: vec![0; MAX_BYTES].into(), len: 0, packets: 0, segment: 0, most: MAX_PACKETS }
    }
}

impl Train {
    /// The UDP payload of a packet that leaves by itself.
    pub fn single(envelope: &Envelope, packet: &Packet, payload: &[u8]) -> Vec<u8> {
        let headers = packet.encode(payload.len());
        [&headers, payload, headers.pad(), &envelope.icrc(0, &headers, payload)].concat()
    }

    /// Takes only one packet at a time from now on.
    pub fn keep_single(&mut self) {
        self.most = 1;
    }

    /// Adds a packet, unless it has to go in the next train. An empty train takes any packet.
    #[inline]
    pub fn push(&mut self, envelope: &Envelope, packet: &Packet, payload: Bytes<'_>) -> bool {
        let headers = packet.encode(payload.len());
        let len = headers.len() + payload.len() + headers.pad().len() + ICRC_LEN;
        if self.packets == 0 {
            self.segment = len;
        } else if len > self.segment || self.is_closed() || self.len + len > MAX_BYTES {
            return false;
        }
        let (front, rest) = self.bytes[self.len..][..len].split_at_mut(headers.len());
        let (body, back) = rest.split_at_mut(payload.len());
        front.copy_from_slice(&headers);
        Space::from(&mut *body).fill(payload);
        let (pad, icrc) = back.split_at_mut(headers.pad().len());
        pad.fill(0);
        icrc.copy_from_slice(&envelope.icrc(self.packets as u16, &headers, body));
        (self.len, self.packets) = (self.len + len, self.packets + 1);
        true
    }

    fn is_closed(&self) -> bool {
        self.packets >= self.most || self.len != self.packets * self.segment
    }

    /// The packets, end to end.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// How many there are.
    pub fn packets(&self) -> usize {
        self.packets
    }

    /// The length of all but the last.
    pub fn segment(&self) -> usize {
        self.segment
    }

    /// Empties it.
    pub fn clear(&mut self) {
        (self.len, self.packets) = (0, 0);
    }
}

//! RoCEv2's invariant CRC, which covers the IP and UDP headers that a socket neither shows nor takes
//! (annex A17.3.3).

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crc32fast::Hasher;

use crate::UDP_PORT;
use crate::packet::{Headers, Malformed, Packet};

/// The length of the invariant CRC.
pub(crate) const ICRC_LEN: usize = 4;
/// The ones that stand for InfiniBand's local route header.
const ONES: usize = 8;
const UDP_LEN: usize = 8;
const UDP: u8 = 17;
/// The byte of the base transport header that switches may change.
pub(crate) const VARIANT_BYTE: usize = 4;

/// What a packet's IP and UDP headers say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender.
    pub source: SocketAddr,
    /// The receiver, of the same family.
    pub destination: IpAddr,
}

fn wide(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

impl Envelope {
    /// The IP header of a UDP payload of `len` bytes, in as much of 40 bytes as it needs. An IPv4
    /// header's checksum is left as ones.
    #[inline]
    fn ip_header(&self, len: usize, id: u16, class: u8, hops: u8, out: &mut [u8]) -> usize {
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source.ip(), self.destination)
        {
            let ([high, low], id) = (((20 + UDP_LEN + len) as u16).to_be_bytes(), id.to_be_bytes());
            let front = [0x45, class, high, low, id[0], id[1], 0x40, 0, hops, UDP, 0xff, 0xff];
            out[..12].copy_from_slice(&front);
            out[12..16].copy_from_slice(&source.octets());
            out[16..20].copy_from_slice(&destination.octets());
            return 20;
        }
        let [high, low] = ((UDP_LEN + len) as u16).to_be_bytes();
        out[..8].copy_from_slice(&[0x60 | class >> 4, class << 4, 0, 0, high, low, UDP, hops]);
        out[8..24].copy_from_slice(&wide(self.source.ip()).octets());
        out[24..40].copy_from_slice(&wide(self.destination).octets());
        40
    }

    /// What a datagram's receiver finds in place of a global route header (annex A17.4.5.2), for a UDP
    /// payload of `len` bytes.
    pub fn global_route(&self, len: usize, class: u8, hops: u8) -> [u8; 40] {
        let mut header = [0; 40];
        let start = if self.destination.is_ipv4() { 20 } else { 0 };
        if self.ip_header(len, 0, class, hops, &mut header[start..]) == 20 {
            // Libraries tell the two families apart by this checksum.
            let words = header.as_chunks().0.iter().map(|word| u16::from_be_bytes(*word));
            let sum = words.map(u32::from).sum::<u32>() % 0xffff;
            header[30..32].copy_from_slice(&(!(sum as u16)).to_be_bytes());
        }
        header
    }

    /// The CRC of `front`, which holds at least a base transport header and at most all the transport
    /// headers, and of `rest`.
    #[inline]
    fn crc(&self, id: u16, front: &[u8], rest: [&[u8]; 2]) -> u32 {
        let len = front.len() + rest[0].len() + rest[1].len() + ICRC_LEN;
        let mut masked = [0xff; ONES + 40 + UDP_LEN + Headers::MAX];
        let udp = ONES + self.ip_header(len, id, 0xff, 0xff, &mut masked[ONES..]);
        if udp == ONES + 40 {
            masked[ONES + 1..ONES + 4].fill(0xff);
        }
        for (index, field) in
            [self.source.port(), UDP_PORT, (UDP_LEN + len) as u16].iter().enumerate()
        {
            masked[udp + 2 * index..][..2].copy_from_slice(&field.to_be_bytes());
        }
        let start = udp + UDP_LEN;
        masked[start..][..front.len()].copy_from_slice(front);
        masked[start + VARIANT_BYTE] = 0xff;
        let mut hasher = Hasher::new();
        hasher.update(&masked[..start + front.len()]);
        rest.iter().filter(|part| !part.is_empty()).for_each(|part| hasher.update(part));
        hasher.finalize()
    }

    /// The bytes that follow a packet's pad. `id` is its IPv4 identification.
    #[inline]
    pub fn icrc(&self, id: u16, headers: &Headers, payload: &[u8]) -> [u8; ICRC_LEN] {
        self.crc(id, headers, [payload, headers.pad()]).to_le_bytes()
    }

    /// Checks and reads a UDP payload.
    ///
    /// A socket does not show an IPv4 header's identification. If it is not `id`, then `id` becomes the
    /// one that the CRC implies, and only the CRC's other 16 bits have been checked.
    #[inline]
    pub fn open<'a>(&self, id: &mut u16, bytes: &'a [u8]) -> Result<(Packet, &'a [u8]), Malformed> {
        let (covered, icrc) = bytes.split_last_chunk().ok_or(Malformed::Truncated)?;
        let (packet, payload) = Packet::parse(covered)?;
        let (front, rest) = covered.split_at(payload.as_ptr().addr() - covered.as_ptr().addr());
        let difference = self.crc(*id, front, [rest, &[]]) ^ u32::from_le_bytes(*icrc);
        if difference != 0 {
            // The identification starts 16 bytes before the end of the IPv4 header.
            match unwind(difference, 16 + UDP_LEN + covered.len()).to_le_bytes() {
                [high, low, 0, 0] if self.destination.is_ipv4() => {
                    *id ^= u16::from_be_bytes([high, low])
                }
                _ => return Err(Malformed::Checksum),
            }
        }
        Ok((packet, payload))
    }
}

/// CRC-32's polynomial. Here the highest bit stands for the lowest power.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right & (left >> 31).wrapping_neg();
        (left, right) = (left << 1, right >> 1 ^ POLYNOMIAL & (right & 1).wrapping_neg());
    }
    product
}

/// The four bytes whose change, `distance` bytes from the end of a message, changes its CRC by
/// `difference`. A CRC is linear, and each byte that follows multiplies the change by x to the 8th.
fn unwind(difference: u32, distance: usize) -> u32 {
    /// The factors that go back 1, 2, 4 and more bytes.
    const BACK: [u32; 16] = {
        let (mut factors, mut factor, mut step) = ([0; 16], (ONE ^ POLYNOMIAL) << 1 | 1, 0);
        while step < 3 + 16 {
            if step >= 3 {
                factors[step - 3] = factor;
            }
            (factor, step) = (multiply(factor, factor), step + 1);
        }
        factors
    };
    let wanted = BACK.iter().enumerate().filter(|(bit, _)| distance >> bit & 1 == 1);
    wanted.fold(difference, |value, (_, factor)| multiply(value, *factor))
}

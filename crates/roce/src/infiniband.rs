//! Whole InfiniBand packets, from the local route header to the variant CRC, for captures (clause 7.7).

use cordage_ring::{Bytes, Space};
use cordage_transport::Mtu;
use cordage_transport::frame::{GRH_LEN, Header, OFFER, Op};

use crate::icrc::{ICRC_LEN, VARIANT_BYTE};
use crate::opcode::Transport;
use crate::packet::Packet;
use crate::segment::Segments;

const LRH_LEN: usize = 8;

/// What a packet's route headers say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route<'a> {
    /// The sender's port.
    pub source_lid: u16,
    /// The receiver's port.
    pub lid: u16,
    /// The service level.
    pub service_level: u8,
    /// The global route header, if there is one.
    pub global: Option<&'a [u8; GRH_LEN]>,
}

impl From<&Header> for Route<'_> {
    fn from(header: &Header) -> Self {
        Self { source_lid: header.source_lid, lid: header.lid, ..Self::default() }
    }
}

/// Shows `emit` each packet of a frame, apart from [`Segments::carried_ack`].
pub fn frame(header: &Header, payload: Bytes<'_>, mut emit: impl FnMut(&[u8])) {
    // An offer has no payload, and says what it is in place of its MTU.
    let is_offer = header.op() == Some(Op::Send) && header.detail == OFFER;
    let detail = if is_offer { Mtu::B4096 as u8 } else { header.detail };
    let header = &Header { detail, ..*header };
    let segments = Segments::new(header, payload);
    let global = segments.global_route().copied();
    for (packet, payload) in segments {
        let service_level = if packet.transport == Transport::Ud { header.detail } else { 0 };
        let route = Route { service_level, global: global.as_ref(), ..header.into() };
        emit(&encode(&route, &packet, payload));
    }
}

/// One packet's bytes.
pub fn encode(route: &Route<'_>, packet: &Packet, payload: Bytes<'_>) -> Vec<u8> {
    let headers = packet.encode(payload.len());
    let global = route.global.map_or(&[][..], |header| header);
    let start = LRH_LEN + global.len();
    let end = start + headers.len() + payload.len() + headers.pad().len();
    let next_header = if global.is_empty() { 2 } else { 3 };
    let mut bytes = Vec::with_capacity(end + ICRC_LEN + 2);
    bytes.extend([0, route.service_level << 4 | next_header]);
    let words = ((end + ICRC_LEN) / 4) as u16;
    bytes.extend([route.lid, words, route.source_lid].into_iter().flat_map(u16::to_be_bytes));
    bytes.extend(global.iter().chain(&*headers));
    bytes.resize(end, 0);
    Space::from(&mut bytes[start + headers.len()..]).fill(payload);

    // The invariant CRC takes ones for whatever a switch or a router may change (clause 7.8.1).
    let mut masked = bytes[..=start + VARIANT_BYTE].to_vec();
    masked[0] |= 0xf0;
    masked[start + VARIANT_BYTE] = 0xff;
    if !global.is_empty() {
        masked[..LRH_LEN].fill(0xff);
        masked[LRH_LEN..][..4].copy_from_slice(&[global[0] | 0xf, 0xff, 0xff, 0xff]);
        masked[LRH_LEN + 7] = 0xff;
    }
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&masked);
    hasher.update(&bytes[masked.len()..]);
    bytes.extend(hasher.finalize().to_le_bytes());
    bytes.extend(variant_crc(&bytes).to_le_bytes());
    bytes
}

/// The CRC of each link, with the polynomial 0x100b (clause 7.8.2).
fn variant_crc(bytes: &[u8]) -> u16 {
    static TABLE: [u16; 256] = {
        let (mut table, mut step) = ([0; 256], 0);
        while step < 256 * 8 {
            let entry = if step % 8 == 0 { step as u16 / 8 } else { table[step / 8] };
            table[step / 8] = entry >> 1 ^ 0x100b_u16.reverse_bits() & (entry & 1).wrapping_neg();
            step += 1;
        }
        table
    };
    !bytes.iter().fold(0xffff, |crc, byte| crc >> 8 ^ TABLE[usize::from(crc as u8 ^ byte)])
}

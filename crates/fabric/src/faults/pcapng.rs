//! The pcapng format, as far as captures need it: one section with one interface, and its packets.

use std::time::Duration;

const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const PACKET: u32 = 6;
const BYTE_ORDER: u32 = 0x1a2b_3c4d;
/// Each packet is a record of the Extensible Record Format. InfiniBand has a link type of its own, 247,
/// but Wireshark 4.0 does not decode that.
const LINKTYPE_ERF: u16 = 197;
const LINKTYPE_ETHERNET: u16 = 1;
const ERF_HEADER: usize = 16;
/// The record's type, InfiniBand, and the flag that says its length varies.
const ERF_KIND: [u8; 2] = [21, 4];
/// A block's type and its length twice, and a packet block's fixed fields.
const FRAMING: usize = 12;
const PACKET_FIELDS: usize = 20;

mod option {
    pub const COMMENT: u16 = 1;
    pub const INTERFACE_NAME: u16 = 2;
    pub const PACKET_FLAGS: u16 = 2;
    pub const APPLICATION: u16 = 4;
    pub const TIME_RESOLUTION: u16 = 9;
}

fn put_padded(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(bytes);
    out.extend_from_slice(&[0; 3][..bytes.len().wrapping_neg() % 4]);
}

/// Appends a block. Empty options are left out.
fn put_block(out: &mut Vec<u8>, kind: u32, body: &[&[u8]], options: &[(u16, &[u8])]) {
    let start = out.len();
    out.extend([kind, 0].into_iter().flat_map(u32::to_le_bytes));
    put_padded(out, &body.concat());
    for (code, value) in options.iter().filter(|(_, value)| !value.is_empty()) {
        out.extend([*code, value.len() as u16].into_iter().flat_map(u16::to_le_bytes));
        put_padded(out, value);
    }
    out.extend([0; 4]);
    let len = ((out.len() - start + 4) as u32).to_le_bytes();
    out[start + 4..][..4].copy_from_slice(&len);
    out.extend(len);
}

/// What a capture file begins with.
pub fn file_header() -> Vec<u8> {
    header(LINKTYPE_ERF, "cordage")
}

/// The same for the Ethernet frames of an interface with this name.
pub fn ethernet_header(interface: &str) -> Vec<u8> {
    header(LINKTYPE_ETHERNET, interface)
}

fn header(link_type: u16, interface: &str) -> Vec<u8> {
    let (mut out, version, unknown_len) = (Vec::new(), [1, 0, 0, 0], [0xff; 8]);
    let application = concat!("cordage ", env!("CARGO_PKG_VERSION")).as_bytes();
    let section = [&BYTE_ORDER.to_le_bytes()[..], &version, &unknown_len];
    put_block(&mut out, SECTION, &section, &[(option::APPLICATION, application)]);
    let options = [(option::INTERFACE_NAME, interface.as_bytes()), (option::TIME_RESOLUTION, &[9])];
    put_block(&mut out, INTERFACE, &[&link_type.to_le_bytes(), &[0; 6]], &options);
    out
}

/// Appends a packet that was seen `time` after 1970 began.
pub(super) fn put_packet(
    out: &mut Vec<u8>,
    time: Duration,
    inbound: bool,
    comment: &str,
    packet: &[u8],
) {
    let fraction = (u64::from(time.subsec_nanos()) << 32) / 1_000_000_000;
    let stamp = (time.as_secs() << 32 | fraction).to_le_bytes();
    let lengths =
        [(ERF_HEADER + packet.len()) as u16, 0, packet.len() as u16].map(u16::to_be_bytes);
    put_parts(out, time, inbound, comment, &[&stamp, &ERF_KIND, lengths.as_flattened(), packet]);
}

/// The same for a packet that is given in parts, just as its link type has it.
pub fn put_parts(out: &mut Vec<u8>, time: Duration, inbound: bool, comment: &str, parts: &[&[u8]]) {
    let (time, len) = (time.as_nanos() as u64, parts.iter().map(|part| part.len() as u32).sum());
    let fields = [0, (time >> 32) as u32, time as u32, len, len].map(u32::to_le_bytes);
    let flags = if inbound { 1u32 } else { 2 }.to_le_bytes();
    let options = [(option::PACKET_FLAGS, &flags[..]), (option::COMMENT, comment.as_bytes())];
    put_block(out, PACKET, &[&[fields.as_flattened()], parts].concat(), &options);
}

/// How many packet blocks there are; `None` unless the bytes are whole packet blocks and nothing else.
pub fn count_packets(mut bytes: &[u8]) -> Option<u64> {
    let word = |bytes: &[u8], at: usize| {
        Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
    };
    let mut count = 0;
    while !bytes.is_empty() {
        let (block, rest) = bytes.split_at_checked(word(bytes, 4)?)?;
        let room = block.len().checked_sub(FRAMING + PACKET_FIELDS)?;
        let sound = block.len().is_multiple_of(4)
            && [word(block, 0)?, word(block, 8)?] == [PACKET as usize, 0]
            && word(block, 20)? <= room
            && word(block, block.len() - 4)? == block.len();
        (bytes, count) = sound.then_some((rest, count + 1))?;
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_packet_blocks_are_counted() {
        let mut blocks = Vec::new();
        put_packet(&mut blocks, Duration::MAX, true, "", &[7; 26]);
        let first = blocks.len();
        put_packet(&mut blocks, Duration::ZERO, false, "odd", &[7; 33]);
        for len in 1..=blocks.len() {
            let whole = [first, blocks.len()].iter().position(|end| *end == len);
            assert_eq!(count_packets(&blocks[..len]), whole.map(|index| index as u64 + 1));
        }
        for at in [0, 4, 7, 8, 21, first - 4] {
            let mut damaged = blocks.clone();
            damaged[at] ^= 0x41;
            assert_eq!(count_packets(&damaged), None, "byte {at}");
        }
        assert_eq!(count_packets(&file_header()), None);
    }
}

//! Work that a sender leaves to its card: a checksum, or cutting a long packet into segments. It is
//! passed on to a port that can do it, and done here for one that cannot.

use super::frame::{Frame, HEADER, Meta, word};

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const TCP: u8 = 6;
const UDP: u8 = 17;
/// So that tiny segments cannot make one frame a long job.
const MAX_SEGMENTS: usize = 2048;

/// The values of a `virtio_net_hdr`.
mod virtio {
    pub const NEEDS_CSUM: u8 = 1;
    pub const TCPV4: u8 = 1;
    pub const TCPV6: u8 = 4;
    pub const UDP_L4: u8 = 5;
    pub const ECN: u8 = 0x80;
}

/// The work that a port can be left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Abilities {
    pub checksum: bool,
    pub tcp4: bool,
    pub tcp6: bool,
    pub ecn: bool,
}

impl Abilities {
    pub const ALL: Self = Self { checksum: true, tcp4: true, tcp6: true, ecn: true };

    pub fn cover(self, offload: Offload) -> bool {
        let segments = match offload.kind & !virtio::ECN {
            0 => true,
            virtio::TCPV4 => self.tcp4,
            virtio::TCPV6 => self.tcp6,
            _ => false,
        };
        let marks = self.ecn || offload.kind & virtio::ECN == 0;
        !offload.is_due() || self.checksum && segments && marks
    }
}

/// Work that has been checked against its frame. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offload {
    /// Where the TCP or UDP header starts, and where its checksum is in that.
    start: u16,
    field: u16,
    /// If it is to be segmented: virtio's word for how, the length of its headers, and of each payload.
    kind: u8,
    headers: u16,
    segment: u16,
}

/// Where an IP packet's parts are in its frame.
struct Packet {
    is_ipv6: bool,
    protocol: u8,
    start: usize,
    end: usize,
}

impl Packet {
    /// `None` for a fragment, and for what is not IP.
    fn of(bytes: &[u8]) -> Option<Self> {
        let ip = bytes.get(HEADER..HEADER + 20)?;
        match (word(bytes, 12), ip[0] >> 4) {
            (IPV4, 4) if ip[0] & 0xf >= 5 && word(ip, 6) & 0x3fff == 0 => Some(Self {
                is_ipv6: false,
                protocol: ip[9],
                start: HEADER + usize::from(ip[0] & 0xf) * 4,
                end: HEADER + usize::from(word(ip, 2)),
            }),
            (IPV6, 6) => {
                let (mut protocol, mut start) = (ip[6], HEADER + 40);
                // Hop-by-hop options, a route and destination options.
                while [0, 43, 60].contains(&protocol) {
                    let [next, len] = *bytes.get(start..)?.first_chunk()?;
                    (protocol, start) = (next, start + 8 + usize::from(len) * 8);
                }
                let end = HEADER + 40 + usize::from(word(ip, 4));
                Some(Self { is_ipv6: true, protocol, start, end })
            }
            _ => None,
        }
    }

    /// The offset of the checksum in its TCP or UDP header, and where that header ends.
    fn transport(&self, bytes: &[u8]) -> Option<(usize, usize)> {
        let (field, len) = match self.protocol {
            TCP => (
                16,
                Some(usize::from(bytes.get(self.start + 12)? >> 4) * 4).filter(|it| *it >= 20)?,
            ),
            UDP => (6, 8),
            _ => return None,
        };
        (self.start + len <= bytes.len().min(u16::MAX.into())).then_some((field, self.start + len))
    }
}

/// The ones' complement sum of big-endian words.
pub(crate) fn sum(bytes: &[u8]) -> u16 {
    // The sum commutes with swapping bytes, so it is taken in the processor's order.
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let total = words.iter().map(|it| u64::from(u32::from_ne_bytes(*it))).sum::<u64>();
    u16::from_be(fold(total + u64::from(u32::from_ne_bytes(last))))
}

fn fold(mut total: u64) -> u16 {
    while total > 0xffff {
        total = (total >> 16) + (total & 0xffff);
    }
    total as u16
}

fn set(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The field holds the pseudo-header's sum. UDP takes a result of zero to mean that there is none.
fn complete(bytes: &mut [u8], start: usize, field: usize) {
    let value = !sum(&bytes[start..]);
    set(bytes, start + field, if value == 0 { 0xffff } else { value });
}

impl Offload {
    pub const LEN: usize = 10;

    /// Checks a `virtio_net_hdr` against its frame, from which a tag of `removed` bytes has gone.
    ///
    /// Only the checksum of a plain TCP or UDP header is left for later. Any other is made now, since
    /// it could else change a header that has been judged.
    pub(super) fn accept(
        header: [u8; Self::LEN],
        removed: usize,
        bytes: &mut [u8],
    ) -> Option<Self> {
        let number = |at: usize| usize::from(u16::from_le_bytes([header[at], header[at + 1]]));
        let (is_due, kind, segment) = (header[0] & virtio::NEEDS_CSUM != 0, header[1], number(4));
        if !is_due && kind == 0 {
            return Some(Self::default());
        }
        let asked = number(6).checked_sub(removed).map(|start| (start, number(8)));
        let plain = Packet::of(bytes).and_then(|packet| Some((packet.transport(bytes)?, packet)));
        let plain = plain.filter(|((field, _), it)| !is_due || asked == Some((it.start, *field)));
        let Some(((field, headers), packet)) = plain else {
            let (start, field) = asked.filter(|_| kind == 0)?;
            let is_inside = start >= HEADER && start + field + 2 <= bytes.len();
            return is_inside.then(|| complete(bytes, start, field)).map(|()| Self::default());
        };
        let checksum = Self { start: packet.start as u16, field: field as u16, ..Self::default() };
        let suits = match kind & !virtio::ECN {
            _ if kind == 0 => return Some(checksum),
            virtio::TCPV4 => packet.protocol == TCP && !packet.is_ipv6,
            virtio::TCPV6 => packet.protocol == TCP && packet.is_ipv6,
            virtio::UDP_L4 => packet.protocol == UDP,
            _ => false,
        };
        let payload = bytes.len() - headers;
        if !suits || packet.end != bytes.len() || segment == 0 || payload > segment * MAX_SEGMENTS {
            return None;
        }
        if !is_due {
            // A card has joined these segments, and checked them itself.
            let addresses = if packet.is_ipv6 { 8..40 } else { 12..20 };
            let rest = usize::from(packet.protocol) + bytes.len() - packet.start;
            let pseudo = u64::from(sum(&bytes[HEADER..][addresses])) + rest as u64;
            set(bytes, packet.start + field, fold(pseudo));
        }
        let whole = Self { kind, headers: headers as u16, segment: segment as u16, ..checksum };
        Some(if payload > segment { whole } else { checksum })
    }

    pub fn is_due(self) -> bool {
        self.start != 0
    }

    /// Its `virtio_net_hdr`, for a frame with or without a tag.
    pub fn header(self, is_tagged: bool) -> [u8; Self::LEN] {
        let mut header = [0; Self::LEN];
        if self.is_due() {
            let moved = |at: u16| at.saturating_add(if is_tagged { 4 } else { 0 });
            let headers = moved(self.headers.max(self.start + self.field + 2));
            let numbers = [headers, self.segment, moved(self.start), self.field];
            (header[0], header[1]) = (virtio::NEEDS_CSUM, self.kind);
            header[2..].copy_from_slice(numbers.map(u16::to_le_bytes).as_flattened());
        }
        header
    }

    pub(super) fn longest(self, len: usize) -> usize {
        if self.kind == 0 { len } else { usize::from(self.headers) + usize::from(self.segment) }
    }

    pub(super) fn on_wire(self, len: usize) -> (u64, u64) {
        let (len, headers) = (len as u64, u64::from(self.headers));
        let count = if self.kind == 0 { 1 } else { (len - headers).div_ceil(self.segment.into()) };
        (count, len + (count - 1) * headers)
    }
}

/// Does a frame's offloaded work in `scratch`, and passes on each frame that results.
pub(crate) fn finish(frame: &Frame<'_>, scratch: &mut Vec<u8>, mut each: impl FnMut(&Frame<'_>)) {
    let (work, meta) = (frame.meta.offload, Meta { offload: Offload::default(), ..frame.meta });
    let (start, field) = (usize::from(work.start), usize::from(work.field));
    if work.kind == 0 {
        frame.bytes.clone_into(scratch);
        complete(scratch, start, field);
        return each(&Frame { meta, bytes: scratch });
    }
    let (headers, payload) = frame.bytes.split_at(work.headers.into());
    let segment = usize::from(work.segment);
    // The sender's sum has the whole length in it, which each segment's replaces.
    let unsized_sum =
        u64::from(word(headers, start + field)) + u64::from(!((frame.bytes.len() - start) as u16));
    for (index, part) in payload.chunks(segment).enumerate() {
        headers.clone_into(scratch);
        scratch.extend_from_slice(part);
        let (bytes, len) = (&mut scratch[..], headers.len() + part.len());
        if word(headers, 12) == IPV4 {
            set(bytes, HEADER + 2, (len - HEADER) as u16);
            set(bytes, HEADER + 4, word(headers, HEADER + 4).wrapping_add(index as u16));
            set(bytes, HEADER + 10, 0);
            let checksum = !sum(&bytes[HEADER..start]);
            set(bytes, HEADER + 10, checksum);
        } else {
            set(bytes, HEADER + 4, (len - HEADER - 40) as u16);
        }
        if work.kind & !virtio::ECN == virtio::UDP_L4 {
            set(bytes, start + 4, (len - start) as u16);
        } else {
            let sequence: &mut [u8; 4] = bytes[start + 4..].first_chunk_mut().expect("it is TCP");
            let first = u32::from_be_bytes(*sequence);
            *sequence = first.wrapping_add((index * segment) as u32).to_be_bytes();
            // CWR stays on the first segment, and FIN and PSH on the last.
            let is_last = (index + 1) * segment >= payload.len();
            bytes[start + 13] &=
                !(if index > 0 { 0x80 } else { 0 } | if is_last { 0 } else { 0x09 });
        }
        set(bytes, start + field, fold(unsized_sum + (len - start) as u64));
        complete(bytes, start, field);
        each(&Frame { meta, bytes });
    }
}

//! The parser, checksums and segmentation, against packets that are built the slow way.

use cordage_fuzz::{Mutator, Rng, fuzz};

use crate::fabric::record::{Head, Record};
use crate::forwarding::{Frame, Raw, Reason, offload};

fn slow_sum(bytes: &[u8]) -> u16 {
    let words =
        bytes.chunks(2).map(|it| u32::from(it[0]) << 8 | u32::from(*it.get(1).unwrap_or(&0)));
    words.fold(0, |sum, word| (sum + word) % 0x10000 + (sum + word) / 0x10000) as u16
}

#[derive(Clone, Copy)]
struct Shape {
    is_ipv6: bool,
    is_udp: bool,
    options: usize,
}

impl Shape {
    fn any(random: &mut Mutator) -> Self {
        Self {
            is_ipv6: random.one_in(2),
            is_udp: random.one_in(3),
            options: random.random_range(0..3),
        }
    }

    /// A packet, and its `virtio_net_hdr` if `segment` leaves it unfinished.
    fn build(
        self,
        (index, offset, flags): (u16, u32, u8),
        payload: &[u8],
        segment: Option<u16>,
    ) -> (Vec<u8>, [u8; 10]) {
        let (protocol, field) = if self.is_udp { (17, 6) } else { (6, 16) };
        let mut inner = vec![1, 2, 3, 4];
        if self.is_udp {
            inner.extend((8 + payload.len() as u16).to_be_bytes().into_iter().chain([0; 2]));
        } else {
            inner.extend(offset.wrapping_sub(100).to_be_bytes());
            inner.extend([0, 0, 0, 9, (5 + self.options as u8) << 4, flags, 9, 9, 0, 0, 0, 0]);
            inner.extend(vec![1; 4 * self.options]);
        }
        inner.extend(payload);
        let addresses = Vec::from_iter(200..if self.is_ipv6 { 232 } else { 208 });
        let mut bytes = vec![2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1];
        if self.is_ipv6 {
            let extension = [protocol, 0, 1, 4, 0, 0, 0, 0].repeat(self.options.min(1));
            let [high, low] = ((extension.len() + inner.len()) as u16).to_be_bytes();
            let next = if extension.is_empty() { protocol } else { 60 };
            bytes.extend(
                [&[0x86, 0xdd, 0x60, 0, 0, 0, high, low, next, 64], &addresses[..], &extension]
                    .concat(),
            );
        } else {
            let len = (20 + 4 * self.options + inner.len()) as u16;
            let words = [
                0x4500 + ((self.options as u16) << 8),
                len,
                index.wrapping_sub(2),
                0x4000,
                0x4000 + u16::from(protocol),
                0,
            ];
            let mut ip = [
                words.map(u16::to_be_bytes).as_flattened(),
                &addresses,
                &vec![1; 4 * self.options],
            ]
            .concat();
            let checksum = !slow_sum(&ip);
            ip[10..12].copy_from_slice(&checksum.to_be_bytes());
            bytes.extend([8, 0].into_iter().chain(ip));
        }
        let pseudo = [&addresses[..], &[0, protocol], &(inner.len() as u16).to_be_bytes()].concat();
        let whole = !slow_sum(&[&pseudo[..], &inner].concat());
        let checksum = if segment.is_some() {
            slow_sum(&pseudo)
        } else if whole == 0 {
            0xffff
        } else {
            whole
        };
        inner[field..field + 2].copy_from_slice(&checksum.to_be_bytes());
        let kind = if self.is_udp {
            5
        } else if self.is_ipv6 {
            4
        } else {
            1
        };
        let header = segment
            .map_or([0; 5], |size| [1 | kind << 8, 0, size, bytes.len() as u16, field as u16]);
        bytes.extend(inner);
        (bytes, header.map(u16::to_le_bytes).as_flattened().try_into().unwrap())
    }
}

fn finished(frame: &Frame<'_>) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    match frame.meta.offload.is_due() {
        true => offload::finish(frame, &mut Vec::new(), |it| frames.push(it.bytes.to_vec())),
        false => frames.push(frame.bytes.to_vec()),
    }
    let bytes = frames.iter().map(|it| it.len() as u64).sum();
    assert_eq!(frame.size(), (frames.len() as u64, bytes));
    frames
}

#[test]
fn segments_are_the_packets_that_their_sender_would_have_made() {
    fuzz(400, |random| {
        let (shape, size) = (Shape::any(random), random.random_range(40..1400));
        let len = if random.one_in(40) { 65_000 } else { random.random_range(1..4000) };
        let seed: u8 = random.random();
        let payload = Vec::from_iter((0..len).map(|at: usize| (at * at / 7) as u8 ^ seed));
        // CWR, ACK, PSH and FIN.
        let (mut bytes, mut offload) = shape.build((0, 0, 0x99), &payload, Some(size));
        if random.one_in(3) {
            offload[0] = 2;
        }
        if random.one_in(2) {
            bytes.splice(12..12, [0x81, 0, 0xa0, 1]);
            offload[6] += 4;
        }
        let frame = Raw { offload, tag: None, bytes: &mut bytes }.parse(1, 1500).unwrap();
        let parts = payload.chunks(size.into()).zip(0..).map(|(part, index)| {
            let offset = u32::from(index) * u32::from(size);
            let is_last = offset as usize + part.len() == len;
            let flags = 0x10 | if index == 0 { 0x80 } else { 0 } | if is_last { 9 } else { 0 };
            shape.build((index, offset, flags), part, None).0
        });
        assert_eq!(finished(&frame), parts.collect::<Vec<_>>());
    });
}

#[test]
fn fuzz_frames() {
    fuzz(10_000, |random| {
        let (bytes, mut offload) = Shape::any(random).build((0, 0, 0), &[7; 90], Some(40));
        let mut bytes = if random.one_in(3) { bytes } else { random.mutated(&bytes) };
        if random.one_in(2) {
            random.overwrite(&mut offload);
        }
        let Ok(frame) = (Raw { offload, tag: None, bytes: &mut bytes }).parse(1, 200) else {
            return false;
        };
        for segment in finished(&frame) {
            assert!(segment.len() <= 214 && segment[..14] == frame.bytes[..14]);
        }
        // It is the same frame after the fabric has carried it.
        let mut message = [&Head::of(&frame).encode(0, frame.bytes.len()), frame.bytes].concat();
        let again = Record::take(&mut &mut message[..]).unwrap().into_raw().parse(0, 200).unwrap();
        assert_eq!((again.meta, again.bytes), (frame.meta, frame.bytes));
        true
    });
}

#[test]
fn fuzz_records() {
    let record = [&Head::default().encode(2, 30)[..], &[7; 32]].concat();
    fuzz(5000, |random| {
        let mut bytes = random.mutated(&record.repeat(2));
        let (all, mut rest, mut taken) = (bytes.len(), &mut bytes[..], 0);
        while let Some(record) = Record::take(&mut rest) {
            taken += Head::LEN + record.tenant.len() + record.body.len();
            record.hello();
        }
        assert_eq!(taken + rest.len(), all);
        rest.is_empty()
    });
}

#[test]
fn each_bad_frame_has_its_reason() {
    let parse = |sender: u8, rest: &[u8], offload| {
        let mut bytes = [&[0xff; 6], &[sender, 0, 0, 0, 0, 0][..], rest].concat();
        Raw { offload, tag: None, bytes: &mut bytes }.parse(5, 100).map(|frame| frame.meta.tci)
    };
    for (sender, rest, outcome) in [
        (2, &[9; 102][..], Ok(5)),
        (2, &[0x81, 0, 0xe0, 0, 9, 9, 9], Ok(0xe005)),
        (2, &[9; 2], Err(Reason::Runt)),
        (2, &[0x81, 0, 0, 7, 9, 9], Err(Reason::Runt)),
        (2, &[9; 103], Err(Reason::Oversized)),
        (0, &[9; 50], Err(Reason::Malformed)),
        (3, &[9; 50], Err(Reason::Malformed)),
        (2, &[0x81, 0, 0xf, 0xff, 9, 9, 9], Err(Reason::Malformed)),
        (2, &[0x81, 0, 0, 5, 0x81, 0, 0, 6, 9, 9, 9], Err(Reason::Denied)),
    ] {
        assert_eq!(parse(sender, rest, [0; 10]), outcome, "{rest:?}");
    }
    // This checksum would be written over the sender's address.
    assert_eq!(parse(2, &[9; 50], [1, 0, 0, 0, 0, 0, 0, 0, 8, 0]), Err(Reason::Malformed));
}

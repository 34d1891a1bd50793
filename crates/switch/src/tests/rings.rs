//! The virtqueues, with good and bad drivers.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use cordage_fuzz::{Rng, fuzz};
use rustix::event::{EventfdFlags, eventfd};
use virtio_queue::QueueT;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::frame;
use crate::forwarding::Reason;
use crate::ports::vm::rings::{Nic, RECEIVE, TRANSMIT, feature};
use crate::ports::{BUFFER, Received, Sent};

const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;
/// Each ring has 8 descriptors here, then its available ring at 0x100 and its used ring at 0x200.
const RINGS: [u64; 2] = [0x1000, 0x2000];

fn nic(features: u64) -> Nic {
    let mut nic = Nic::default();
    nic.memory = Arc::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x8000)]).unwrap());
    nic.features = features;
    for (ring, at) in nic.rings.iter_mut().zip(RINGS.map(|at| Some(at as u32))) {
        ring.queue.set_size(8);
        ring.queue.set_desc_table_address(at, None);
        ring.queue.set_avail_ring_address(at.map(|at| at + 0x100), None);
        ring.queue.set_used_ring_address(at.map(|at| at + 0x200), None);
        ring.is_enabled = ring.start(&nic.memory, features);
    }
    nic
}

fn put(nic: &Nic, at: u64, bytes: &[u8]) {
    nic.memory.write_slice(bytes, GuestAddress(at)).unwrap();
}

fn get(nic: &Nic, at: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    nic.memory.read_slice(&mut bytes, GuestAddress(at)).unwrap();
    bytes
}

fn table(descriptors: &[(u64, u32, u16, u16)]) -> Vec<u8> {
    let words = descriptors.iter().flat_map(|&(address, len, flags, next)| {
        [address, u64::from(len) | u64::from(flags) << 32 | u64::from(next) << 48]
    });
    words.flat_map(u64::to_le_bytes).collect()
}

fn offer(nic: &Nic, ring: usize, heads: &[u16]) {
    let words = [&[0, heads.len() as u16], heads].concat();
    put(nic, RINGS[ring] + 0x100, &Vec::from_iter(words.into_iter().flat_map(u16::to_le_bytes)));
}

fn take(nic: &mut Nic) -> Option<Result<Vec<u8>, Reason>> {
    match nic.receive(&mut vec![0; BUFFER]) {
        Received::Frame(raw) => Some(Ok(raw.bytes.into())),
        Received::Bad(reason) => Some(Err(reason)),
        _ => None,
    }
}

#[test]
fn a_frame_is_gathered_and_each_bad_chain_is_returned() {
    let (bad, whole) = (Err(Reason::BadDescriptor), Ok(b"abcdef".to_vec()));
    for (descriptors, outcome) in [
        (&[(0x4000, 14, NEXT, 1), (0x400e, 4, 0, 0)][..], &whole),
        (&[(0x3000, 32, INDIRECT, 0)], &whole),
        (&[(0x4000, 11, 0, 0)], &Err(Reason::Runt)),
        (&[(0, 0x8000, NEXT, 1), (0, 0x8000, NEXT, 2), (0, 0x8000, 0, 0)], &Err(Reason::Oversized)),
        (&[(0x4000, 18, NEXT, 0)], &bad),
        (&[(0x4000, 18, NEXT, 8)], &bad),
        (&[(0x4000, 18, WRITE, 0)], &bad),
        (&[(0x7ff0, 18, 0, 0)], &bad),
        (&[(u64::MAX, u32::MAX, 0, 0)], &bad),
        (&[(0x3000, 31, INDIRECT, 0)], &bad),
        (&[(0x2000, 16, INDIRECT, 0)], &bad),
    ] {
        let mut nic = nic(feature::ALL);
        put(&nic, 0x400c, b"abcdef");
        put(&nic, 0x3000, &table(&[(0x4000, 3, NEXT, 1), (0x4003, 15, 0, 0)]));
        put(&nic, RINGS[TRANSMIT], &table(descriptors));
        offer(&nic, TRANSMIT, &[0]);
        assert_eq!([take(&mut nic), take(&mut nic)], [Some(outcome.clone()), None]);
        nic.flush();
        assert!(get(&nic, RINGS[TRANSMIT] + 0x202, 2) == [1, 0] && nic.is_running());
    }
}

#[test]
fn a_frame_is_scattered_once_it_fits_and_a_batch_has_one_interrupt() {
    let (mut nic, bytes) = (nic(feature::ALL), Vec::from_iter(0..50));
    let mut call = File::from(eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).unwrap());
    nic.rings[RECEIVE].call = call.try_clone().ok();
    let buffers = Vec::from_iter((0..6).map(|at| (0x4000 + at * 40, 40, WRITE, 0)));
    put(&nic, RINGS[RECEIVE], &table(&buffers));
    offer(&nic, RECEIVE, &[0]);
    assert_eq!(nic.send(&frame(0, &bytes), None), Sent::Full);
    assert_eq!(
        get(&nic, RINGS[RECEIVE] + 0x244, 2),
        [1, 0],
        "it asks for a kick at the next buffer"
    );
    offer(&nic, RECEIVE, &[0, 1, 2, 3, 4, 5]);
    for frames in [2, 1] {
        (0..frames)
            .for_each(|_| assert_eq!(nic.send(&frame(0, &bytes), Some([9; 4])), Sent::Taken));
        nic.flush();
    }
    assert_eq!(get(&nic, 0x400a, 56), [&[2, 0], &bytes[..12], &[9; 4], &bytes[12..]].concat());
    let used = [6 << 16, 0, 40, 1, 26].map(u32::to_le_bytes).concat();
    assert_eq!(get(&nic, RINGS[RECEIVE] + 0x200, 20), used);
    let mut count = [0; 8];
    call.read_exact(&mut count).unwrap();
    assert_eq!(u64::from_ne_bytes(count), 1, "the guest has asked for no second one");
}

#[test]
fn fuzz_rings() {
    fuzz(3000, |random| {
        let mut nic = nic(if random.one_in(2) { feature::ALL } else { random.random() });
        for (ring, flags) in [(RECEIVE, WRITE), (TRANSMIT, 0)] {
            let chains = [
                (0x4000, 20, flags | NEXT, 1),
                (0x5000, 90, flags, 0),
                (RINGS[ring], 32, INDIRECT, 0),
            ];
            put(&nic, RINGS[ring], &table(&chains));
            offer(&nic, ring, &[0, 2, 1]);
            let (at, len) = *random.pick(&[(0, 48), (0, 48), (0x100, 10)]);
            let mut bytes = get(&nic, RINGS[ring] + at, len);
            random.overwrite(&mut bytes);
            put(&nic, RINGS[ring] + at, &bytes);
        }
        let taken = Vec::from_iter(std::iter::from_fn(|| take(&mut nic)).take(10));
        assert!(taken.len() <= 8, "a ring gives no more than it holds");
        let sent = [60, 150].map(|len| nic.send(&frame(0, &vec![7; len]), None));
        nic.flush();
        taken.iter().all(Result::is_ok) && sent[0] == Sent::Taken
    });
}

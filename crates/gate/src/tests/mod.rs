//! The gate in the running kernel. These are unit tests because only the crate can set its clock.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;

use cordage_policy::tables::{BLOCK_SHIFT, Occupant, allow};
use cordage_policy::{Crossing, Tables};
use cordage_ring::gate::{Receiver, Sender};
use cordage_ring::{Consumer, Producer, Space};
use cordage_transport::Service;
use cordage_transport::frame::{Flags, Header, Op, VERSION};
use zerocopy::IntoBytes;

use crate::{Link, Loader};

/// A loader whose two endpoints may do anything to each other, or else the test is skipped.
macro_rules! loader {
    () => {
        match crate::Loader::new() {
            Ok(loader) => {
                crate::tests::populate(loader.tables());
                loader
            }
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return cordage_testkit::skip(&error.to_string());
            }
            Err(error) => panic!("{error}"),
        }
    };
}

mod decisions;
mod function;
mod hostile;
mod privilege;
mod rings;

const FRAME: u8 = 0;
const ALIGNED_FRAME: u8 = 1;
const MANAGEMENT: u8 = 2;
const DEMOTE: u8 = 4;
const LID: u16 = 7;
/// What the links put in its place.
const STAMPED_LID: u16 = 9;
const CROSSING: Crossing =
    Crossing { source_slot: 0, source_id: 100, destination_slot: 1, destination_id: 101 };

/// Slot N holds endpoint 100 + N of tenant N, which owns block N.
fn populate(tables: &Tables) {
    tables.valid_until.store(u64::MAX, Relaxed);
    for slot in 0..2 {
        let occupant = Occupant { id: 100 + slot as u32, lid: LID, tenant: slot as u8, state: 0 };
        tables.endpoints[slot].store(occupant.pack(), Relaxed);
        tables.blocks[slot].store(slot as u32 + 1, Relaxed);
        tables.reach[slot][1 - slot].store(allow::ALL, Relaxed);
    }
}

fn header(op: Op, psn: u32) -> Header {
    Header {
        version: VERSION,
        kind: (Service::Rc as u8) << 4 | op as u8,
        flags: Flags::FIRST | Flags::LAST,
        source_lid: LID,
        source_qp: 2,
        qp: 1 << BLOCK_SHIFT,
        psn,
        ..Header::default()
    }
}

fn stamped(header: Header) -> Header {
    Header { source_lid: STAMPED_LID, ..header }
}

type Record = (u8, Vec<u8>);

fn frame(tag: u8, header: Header, payload: &[u8]) -> Record {
    (tag, [header.as_bytes(), &[0; 8][..usize::from(tag) * 8], payload].concat())
}

fn sender(link: &Link) -> Sender {
    let [program, staging] = link.sender_fds();
    Sender::new(program.try_clone_to_owned().unwrap(), staging).unwrap()
}

fn receiver(link: &Link) -> Receiver {
    let [ring, bell] = link.receiver_fds();
    Receiver::new(ring, bell.try_clone_to_owned().unwrap()).unwrap()
}

fn push(producer: &mut Producer, (tag, bytes): &Record) -> bool {
    let fill = |space: Space<'_>| {
        space.fill(bytes[..].into());
        Ok::<_, Infallible>(())
    };
    producer.push(*tag, bytes.len(), fill).unwrap().is_some()
}

fn pop(consumer: &mut Consumer) -> Option<Record> {
    let read = |tag, from: cordage_ring::Bytes<'_>| {
        let mut bytes = vec![0; from.len()];
        Space::from(&mut bytes[..]).fill(from);
        if tag == ALIGNED_FRAME {
            // The gap is not copied.
            bytes[48..56].fill(0);
        }
        (tag, bytes)
    };
    consumer.pop(read).unwrap()
}

/// A link and both its ends.
struct Rig {
    link: Link,
    sender: Sender,
    producer: Producer,
    receiver: Receiver,
    consumer: Consumer,
}

impl Rig {
    fn new(loader: &Loader) -> Self {
        Self::across(loader, CROSSING)
    }

    fn across(loader: &Loader, crossing: Crossing) -> Self {
        let link = loader.link(crossing, STAMPED_LID).unwrap();
        let (sender, receiver) = (sender(&link), receiver(&link));
        let (producer, consumer) = (sender.ring().producer(), receiver.ring().consumer());
        Self { link, sender, producer, receiver, consumer }
    }

    fn set_clock(&self, now: u64) {
        self.link.state.clock.store(now, Relaxed);
    }

    fn stage(&mut self, record: &Record) {
        assert!(push(&mut self.producer, record));
    }

    fn stage_send(&mut self, psn: u32) {
        self.stage(&frame(FRAME, header(Op::Send, psn), b"8 bytes."));
    }

    fn pop(&mut self) -> Option<Record> {
        pop(&mut self.consumer)
    }
}

//! A ring that holds something impossible ends its own link, and no other.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cordage_link::EndpointId;
use cordage_link::inbound::{Inbound, Step};
use cordage_link::inbox::{self, DEDICATED, Inbox};
use cordage_link::record::{DATAGRAM_LEN, tag};
use cordage_ring::{Producer, Segment};
use cordage_transport::frame::Header;
use rustix::fs::{MemfdFlags, memfd_create};

const FRAME: [u8; size_of::<Header>()] = [0; _];

/// Both ends of a lane.
struct Link {
    inbox: Arc<Segment<Inbox>>,
    index: usize,
    lane: Producer,
    reader: Inbound,
}

fn push(ring: &mut Producer, tag: u8, bytes: &[u8]) {
    let pushed = ring.push(tag, bytes.len(), |space| {
        space.fill(bytes.into());
        Ok::<_, Infallible>(())
    });
    assert_eq!(pushed, Ok(Some(Ok(()))));
}

impl Link {
    fn new(inbox: &Arc<Segment<Inbox>>, owner: u32) -> Self {
        let owner = EndpointId::new(owner).unwrap();
        let index = inbox.claim_lane(owner).unwrap();
        let (lane, reader) =
            (inbox::lane_ring(inbox, index).producer(), Inbound::new(inbox, index, owner));
        Self { inbox: inbox.clone(), index, lane, reader }
    }

    fn step(&mut self) -> Step {
        self.reader.step(&self.inbox, |_| true)
    }

    /// Moves to a dedicated ring, and returns that with its number.
    fn promote(&mut self) -> (usize, Producer) {
        let slot = inbox::claim(&self.inbox.head.dedicated_owners, self.reader.owner).unwrap();
        push(&mut self.lane, tag::PROMOTE, &(slot as u32).to_ne_bytes());
        assert_eq!(self.step(), Step::Promoted(slot));
        (slot, inbox::dedicated_ring(&self.inbox, slot).producer())
    }
}

/// Lets `damage` loose on a link, beside a neighbour that has dedicated ring 0.
#[track_caller]
fn assert_ends_alone(damage: impl FnOnce(&mut Link)) {
    let file = memfd_create("inbox", MemfdFlags::CLOEXEC).unwrap();
    let inbox = Arc::new(Segment::create(file.as_fd()).unwrap());
    let (mut neighbour, mut link) = (Link::new(&inbox, 1), Link::new(&inbox, 2));
    let (_, mut ring) = neighbour.promote();
    push(&mut ring, tag::FRAME, &FRAME);

    damage(&mut link);
    push(&mut link.lane, tag::FRAME, &FRAME);
    assert_eq!([link.step(), link.step(), link.step()], [Step::Empty; 3]);
    assert!(!link.reader.has_record());
    assert_eq!([neighbour.step(), neighbour.step()], [Step::Delivered, Step::Empty]);
}

#[test]
fn a_record_of_the_wrong_size_or_of_no_known_kind() {
    let long = [0; DATAGRAM_LEN + 1];
    let records: [(u8, &[u8]); 6] = [
        (tag::FRAME, &FRAME[1..]),
        (tag::ALIGNED_FRAME, &[]),
        (tag::MANAGEMENT, &long),
        (tag::MANAGEMENT, &long[2..]),
        (tag::PROMOTE, &[0]),
        (tag::GATE + 1, &FRAME),
    ];
    for (tag, bytes) in records {
        assert_ends_alone(|link| push(&mut link.lane, tag, bytes));
    }
}

#[test]
fn a_record_that_runs_past_the_end_of_its_ring() {
    assert_ends_alone(|link| {
        push(&mut link.lane, tag::FRAME, &FRAME);
        // The length is in the low bits of a record's first word.
        link.inbox.lanes[link.index].data[0].fetch_or(1 << 20, SeqCst);
    });
}

#[test]
fn a_marker_that_leads_to_anothers_ring_a_free_one_or_none() {
    for slot in [0, 1, DEDICATED as u32, u32::MAX] {
        assert_ends_alone(|link| push(&mut link.lane, tag::PROMOTE, &slot.to_ne_bytes()));
    }
}

#[test]
fn a_marker_for_a_lane_in_a_dedicated_ring_which_is_then_given_up() {
    for marker in [tag::PROMOTE, tag::GATE] {
        assert_ends_alone(|link| {
            let (slot, mut ring) = link.promote();
            push(&mut ring, marker, &(slot as u32).to_ne_bytes());
            assert_eq!(link.step(), Step::Demoted(slot));
        });
    }
}

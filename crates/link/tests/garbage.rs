//! Whoever reads a shared segment survives whatever another process writes there.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cordage_fuzz::{Mutator, Rng, blank, fuzz};
use cordage_link::abroad::{Found, Query};
use cordage_link::board::{Board, Notice, TEXT_BYTES};
use cordage_link::calls::{Reply, Request};
use cordage_link::directory::Directory;
use cordage_link::inbound::{Arrival, Inbound, Step};
use cordage_link::inbox::{self, Inbox};
use cordage_link::mailbox::{Correspondence, Mailbox, Office};
use cordage_link::names::{Name, Space};
use cordage_link::outbound::{Outbound, copy_of};
use cordage_link::record::{DATAGRAM_LEN, tag};
use cordage_link::status::{EndpointStatus, Snapshot};
use cordage_link::verdict::{Cause, PeerView};
use cordage_link::{EndpointId, socket};
use cordage_ring::{Bytes, Segment, Shared};
use cordage_transport::frame::Header;
use cordage_transport::{Attributes, Service};
use rustix::fs::{MemfdFlags, memfd_create};

fn id(number: u32) -> EndpointId {
    EndpointId::new(number).unwrap()
}

struct Scene<T: Shared> {
    file: File,
    segment: Arc<Segment<T>>,
}

impl<T: Shared> Scene<T> {
    fn new() -> Self {
        let file = File::from(memfd_create("garbage", MemfdFlags::CLOEXEC).unwrap());
        Self { segment: Arc::new(Segment::create(file.as_fd()).unwrap()), file }
    }

    fn scribble<P: ?Sized>(&self, mutator: &mut Mutator, part: &P) {
        mutator.scribble(&self.file, &**self.segment, part);
    }

    /// Damages one of the words in a part that are in use.
    fn scribble_used<P>(&self, mutator: &mut Mutator, part: &P, len: usize) {
        mutator.scribble_used(&self.file, &**self.segment, part, len);
    }

    fn holds(&self, bytes: Bytes<'_>) -> bool {
        let offset =
            bytes.as_ptr().addr().wrapping_sub(std::ptr::from_ref::<T>(&self.segment).addr());
        offset.checked_add(bytes.len()).is_some_and(|end| end <= size_of::<T>())
    }
}

#[test]
fn fuzz_a_link_delivers_only_from_its_own_inbox_and_comes_to_an_end() {
    fuzz(1000, |mutator| {
        let scene = Scene::<Inbox>::new();
        let (inbox, frame) = (&scene.segment, [0; size_of::<Header>() + 20]);
        let lane = inbox.claim_lane(id(1)).unwrap();
        let slot = inbox::claim(&inbox.head.dedicated_owners, id(1)).unwrap();
        let mut rings = [inbox::lane_ring(inbox, lane), inbox::dedicated_ring(inbox, slot)]
            .map(|it| it.producer());
        let records: [(usize, u8, &[u8]); 6] = [
            (0, tag::ALIGNED_FRAME, &frame),
            (0, tag::PROMOTE, &(slot as u32).to_ne_bytes()),
            (1, tag::FRAME, &frame),
            (1, tag::DEMOTE, &[]),
            (0, tag::MANAGEMENT, &[0; DATAGRAM_LEN]),
            (0, tag::FRAME, &frame),
        ];
        for (ring, tag, bytes) in records {
            rings[ring].push(tag, bytes.len(), copy_of(bytes.into())).unwrap();
        }
        match mutator.random_range(0..6) {
            0 => scene.scribble(mutator, &inbox.lanes[lane].control),
            1 => scene.scribble(mutator, &inbox.head.dedicated_owners),
            2 | 3 => scene.scribble_used(mutator, &inbox.dedicated[slot], 256),
            _ => scene.scribble_used(mutator, &inbox.lanes[lane].data, 1024),
        }
        let (mut reader, mut delivered) = (Inbound::new(inbox, lane, id(1)), 0);
        let has_ended = (0..100).any(|_| {
            assert!(reader.frames_ahead().all(|(_, bytes)| scene.holds(bytes)));
            reader.take_waiter();
            let step =
                reader.step(inbox, |(Arrival::Frame(_, bytes) | Arrival::Management(bytes))| {
                    delivered += 1;
                    assert!(scene.holds(bytes));
                    true
                });
            step == Step::Empty
        });
        assert!(has_ended);
        let _ = rings[0].push(tag::FRAME, frame.len(), copy_of(frame[..].into()));
        delivered == 4
    });
}

#[test]
fn fuzz_what_an_inbox_shows_can_be_summed_and_sent() {
    let directory = Scene::<Directory>::new().segment;
    fuzz(1000, |mutator| {
        let scene = Scene::<Inbox>::new();
        let (inbox, record) = (&scene.segment, &scene.segment.records[0]);
        inbox.head.blocks[0].store(1, SeqCst);
        inbox.head.record_count.store(1, SeqCst);
        record.number.store(1024, SeqCst);
        record.show(Service::Rc, &Attributes::default());
        record.verdict.set(Some(Cause::Misaligned(3)));
        inbox.bulletin.post(&inbox.head.edition, b"news");
        inbox.introductions.write(id(32), &Reply::Text("who".into()));
        for _ in 0..3 {
            match mutator.random_range(0..8) {
                0 => scene.scribble(mutator, &inbox.head),
                1 => scene.scribble(mutator, &inbox.head.latency),
                2 => scene.scribble(mutator, &inbox.head.pool),
                3 => scene.scribble_used(mutator, &inbox.bulletin, size_of_val(&inbox.bulletin)),
                4 => scene.scribble_used(mutator, &inbox.introductions, 128),
                5 => scene.scribble(mutator, &record.verdict),
                _ => scene.scribble(mutator, record),
            }
        }
        let records = &inbox.records()[..inbox.records().len().min(2)];
        let status = EndpointStatus::of(id(1), inbox, records, &directory);
        let latency = status.latency.since(&record.latency.read());
        assert!(latency.quantile(0.99) >= latency.quantile(0.5));
        let _ = (latency.sum(), inbox.introductions.read(id(32)));
        let mut snapshot = Snapshot::default();
        snapshot.endpoints = vec![status.clone(), status];
        snapshot.cgroups = directory.cgroups.read(&snapshot.endpoints);
        let view = PeerView::of(inbox, records.len(), 1024);
        socket::encode(&[Reply::Status(snapshot), Reply::Peer(view.clone())]).unwrap();
        view.pair.is_some()
    });
}

#[test]
fn fuzz_a_directory_gives_only_what_was_asked_for() {
    let (name, host) = (Name::of_address(Space::Port, [7; 16]), "alpha".parse().unwrap());
    let query = Query::number(2, 1024);
    fuzz(100, |mutator| {
        let (scene, inbox) = (Scene::<Directory>::new(), Scene::<Inbox>::new().segment);
        let directory = &**scene.segment;
        let ticket = directory.names.insert(id(1), &name).unwrap();
        directory.virtual_hosts.claim(&host).unwrap();
        directory.cgroups.enrol(&inbox, "/group");
        directory.abroad.remember(query, &[Found::of(5)]);
        for _ in 0..8 {
            scene.scribble_used(mutator, directory, std::mem::offset_of!(Directory, mailroom));
        }
        assert!(
            directory.names.find(name.space, name.number).all(|it| it.name.number == name.number)
        );
        assert!(directory.abroad.find(query).all(|found| found.value != 0));
        assert!(directory.claim_block(directory.next_endpoint()).is_some());
        directory.virtual_hosts.claim(&host);
        directory.lid_of(Some(&host), 0).map(|lid| directory.virtual_hosts.name_of(lid));
        directory.cgroups.retire(&inbox);
        let _ = (directory.cgroups.read(&[]), directory.cgroups.name_of(&inbox));
        let is_found = directory.names.find(name.space, name.number).next().is_some();
        directory.names.withdraw(ticket);
        is_found
    });
}

#[test]
fn fuzz_a_mailbox_delivers_only_from_its_cells() {
    // No doorbell is rung, so any directory will do.
    let folder = Arc::new(File::open(env!("CARGO_MANIFEST_DIR")).unwrap().into());
    fuzz(200, |mutator| {
        let scene = Scene::<Directory>::new();
        let [to, from] = [1, 2].map(|owner| {
            let (directory, file) = (scene.segment.clone(), scene.file.try_clone().unwrap().into());
            Mailbox::claim(Office { directory, file, folder: Arc::clone(&folder) }, id(owner), 1)
                .unwrap()
        });
        let (mut outbound, mut delivered) = (Outbound::default(), 0);
        outbound.set_mail(Correspondence::new(&from, to.clone()));
        for _ in 0..2 {
            for len in [4, 100] {
                outbound.push_frame(&Header::default(), len, copy_of(vec![1; len][..].into()));
            }
            (0..3).for_each(|_| scene.scribble_used(mutator, &scene.segment.mailroom, 1 << 20));
            to.collect(&mut Vec::new(), |_, _, bytes| {
                assert!(scene.holds(bytes) && bytes.len() < 256);
                delivered += 1;
            });
            let _ = (from.of(id(1)), to.has_stopped(), outbound.progress());
        }
        delivered == 4
    });
}

#[test]
fn fuzz_a_notice_on_the_board_is_text_of_bounded_length() {
    let scene = Scene::<Board>::new();
    let slot = &scene.segment.slots[0];
    fuzz(2000, |mutator| {
        slot.write(&Notice {
            id: 1,
            run: 2,
            added: 3,
            is_capture: false,
            text: "drop:nth=2".into(),
        });
        scene.scribble(mutator, slot);
        slot.read()
            .inspect(|notice| assert!(notice.id != 0 && notice.text.len() <= TEXT_BYTES))
            .is_some()
    });
}

#[test]
fn fuzz_a_call_or_a_reply_is_refused_or_survives_encoding() {
    let mut snapshot = Snapshot::default();
    (snapshot.endpoints, snapshot.tenants, snapshot.cgroups) =
        (vec![blank()], vec![blank()], vec![blank()]);
    let replies = [Reply::Status(snapshot), Reply::Peer(blank()), Reply::Found(vec![Found::of(1)])];
    let requests =
        [Request::Join(blank()), Request::LookUp(Query::named("a")), Request::Path(blank())];
    fuzz(3000, |mutator| {
        let reply = mutator.pick(&replies);
        let _ = postcard::from_bytes::<Reply>(&mutator.encoding(reply));
        let sound = socket::encode(mutator.pick(&requests)).unwrap();
        let Ok(request) = socket::decode(&mutator.mutated(&sound[0])) else { return false };
        let again = socket::decode(&socket::encode(&request).unwrap()[0]).unwrap();
        assert_eq!(format!("{again:?}"), format!("{request:?}"));
        true
    });
}

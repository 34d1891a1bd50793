//! What a [`Rogue`] cannot do. Beside each attempt an honest tenant's traffic goes on, to the very
//! endpoint that the rogue is allowed to reach.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use cordage_fabric::{Device, Mode, Operation, Service, Status};
use cordage_link::calls::{Reply, Request};
use cordage_link::directory::Directory;
use cordage_link::inbox::{MAX_BLOCKS, MAX_QUEUE_PAIRS};
use cordage_link::outbound::copy_of;
use cordage_link::record::{DATAGRAM_LEN, tag};
use cordage_link::{ports::DEFAULT_LID as LID, socket};
use cordage_ring::{Segment, Space};
use cordage_testkit::wait_until;
use cordage_transport::Denied;
use cordage_transport::frame::{Flags, Header, MULTICAST_QP, Op};
use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use rustix::fs::{self, FallocateFlags};
use rustix::process::{self, Resource};

use super::flow::{End, Flow, Verb};
use super::rogue::{Rogue, scribble};
use super::site::Site;

in_both_modes!(
    garbage_in_every_page_harms_nobody_else,
    random_frames_harm_nobody_else,
    forged_sources_and_keys_move_nothing,
    a_forbidden_tenant_cannot_be_reached,
    a_flood_of_any_kind_of_frame_keeps_to_the_rate,
    an_inbox_that_is_never_read_stalls_nobody_else,
    a_death_in_mid_frame_delivers_no_part_of_it,
);

const RATE: f64 = 1e6;
const BURST: f64 = 100e3;
const CONFIG: &str = "
    [tenant.rogue]\nrate = '1 MB/s'\nburst = '100 kB'\nreach = 'server'
    [tenant.honest]\nrate = '2 MB/s'\nburst = '200 kB'\nreach = 'server'
    [tenant.server]\nreach = 'rogue'
    [tenant.secret]";
const LEN: usize = 8192;

struct Scene {
    honest: Flow,
    server: Device,
    site: Site,
}

impl Scene {
    fn new(mode: Mode) -> Option<Self> {
        let site = Site::start(mode, CONFIG)?;
        let server = site.join("server");
        let honest = Flow::start(&site.join("honest"), &server, Verb::Write, LEN);
        honest.advance(1);
        Some(Self { honest, server, site })
    }

    fn rogue(&self) -> Rogue {
        Rogue::join(&self.site, "rogue")
    }

    /// The honest flow goes on and has lost nothing, and the daemon still admits and serves others.
    #[track_caller]
    fn assert_unharmed(self) {
        self.honest.advance(50);
        assert_eq!(self.honest.finish() * LEN as u64, self.site.account("honest").bytes);
        Flow::start(&self.site.join("honest"), &self.server, Verb::Read, LEN).advance(1);
    }
}

/// A queue pair that is willing to hear the rogue.
fn facing(device: &Device, rogue: &Rogue) -> End {
    let end = End::new(device, LEN);
    end.pair.connect(LID, rogue.number).unwrap();
    end
}

fn is_blank(end: &End) -> bool {
    end.bytes(0..LEN) == [0; LEN]
}

fn garbage_in_every_page_harms_nobody_else(mode: Mode) {
    let Some(scene) = Scene::new(mode) else { return };
    let (rogue, mut random) = (scene.rogue(), SmallRng::seed_from_u64(1));
    let target = facing(&scene.server, &rogue);
    let mut link = rogue.busy_link(&target);
    // The daemon is writing to its inbox too.
    (0..100).for_each(|_| target.post(Operation::Send, 0..LEN));
    let peers = [rogue.owner(&target), rogue.id].map(|id| id.get());
    for _ in 0..3 {
        scribble(&rogue.inbox, &mut random);
        scribble(&rogue.outbox.inbox, &mut random);
        link.staging.iter().for_each(|staging| scribble(staging, &mut random));
        link.outbound.notify();
        // Garbage that names nobody would be ignored.
        for (lane, owner) in rogue.outbox.inbox.head.lane_owners.iter().enumerate() {
            owner.store(peers[lane % 2], SeqCst);
            rogue.outbox.inbox.head.marks.add(lane);
        }
        rogue.outbox.ring();
        scene.site.fabric.cordage().privileged().arg("status").succeed();
        scene.honest.advance(10);
    }
    drop((link, rogue));
    assert_ne!(target.next(), Status::Success);
    assert!(is_blank(&target));
    scene.assert_unharmed();
}

fn random_frames_harm_nobody_else(mode: Mode) {
    let Some(scene) = Scene::new(mode) else { return };
    let bystander = End::new(&scene.server, LEN);
    for seed in 0..16 {
        let (rogue, mut random) = (scene.rogue(), SmallRng::seed_from_u64(seed));
        let mut noise = [0; 1024];
        random.fill_bytes(&mut noise);
        let targets = [(); 8].map(|()| facing(&scene.server, &rogue));
        for target in &targets {
            target.pair.post_receive(0, &[target.memory.piece(0..LEN)]).unwrap();
            target.post(Operation::Read(target.memory.remote(0)), 0..LEN);
        }
        let mut link = rogue.busy_link(&bystander);
        for _ in 0..200 {
            let len = [0, 8, 16, random.random_range(0..noise.len())][random.random_range(0..4)];
            let honest = rogue.header(Op::Send, &targets[random.random_range(0..8)], len as u32);
            let op = random.random_range(0..=Op::Nak as u32);
            // Each field is mostly plausible, so that the frame gets far.
            let mut field = |usual: u32| match random.random_range(0..8) {
                0 => random.random(),
                1 => random.random_range(0..4),
                _ => usual,
            };
            let header = Header {
                kind: field((Service::Rc as u32) << 4 | op) as u8,
                flags: Flags::from_bits_retain(field(honest.flags.bits().into()) as u8),
                detail: field(honest.detail.into()) as u8,
                qp: [honest.qp, bystander.pair.number(), 1, MULTICAST_QP][field(0) as usize % 4],
                psn: field(0),
                ack: field(0),
                immediate: field(bystander.memory.key()),
                key: field(honest.key),
                total: field(honest.total),
                srq: field(0),
                addr: honest.addr.wrapping_add(field(0).into()),
                ..honest
            };
            link.send(&header, &noise[..len]);
        }
        link.outbound.push(tag::MANAGEMENT, DATAGRAM_LEN, copy_of(noise[..DATAGRAM_LEN].into()));
        wait_until("the frames are taken", || link.is_taken());
        // It ends with a marker that is out of place, or a record of no known kind.
        link.outbound.push(seed as u8 % 8, 4, copy_of(noise[..4].into()));
        link.outbound.notify();
    }
    assert!(scene.site.account("rogue").messages > 100 && is_blank(&bystander));
    scene.assert_unharmed();
}

fn forged_sources_and_keys_move_nothing(mode: Mode) {
    let Some(scene) = Scene::new(mode) else { return };
    let rogue = scene.rogue();
    let (client, victim) = End::connected(&scene.site.join("honest"), &scene.server, LEN);
    let [wrong_key, past_the_end, proper] = [(); 3].map(|()| facing(&scene.server, &rogue));
    let mut link = rogue.busy_link(&proper);
    let write = |to| rogue.header(Op::Write, to, 8);
    for header in [
        Header { source_qp: client.pair.number(), ..write(&victim) },
        Header { source_lid: LID + 1, ..write(&victim) },
        write(&victim),
        Header { qp: wrong_key.pair.number(), ..write(&victim) },
        Header { addr: write(&past_the_end).addr + LEN as u64 - 7, ..write(&past_the_end) },
        write(&proper),
    ] {
        link.deliver(&header, b"intruder");
    }
    wait_until("the one proper frame lands", || proper.bytes(0..8) == b"intruder");
    assert!([&victim, &wrong_key, &past_the_end].into_iter().all(is_blank));
    assert_eq!(scene.site.account("rogue").forged, 2);
    client.post(Operation::Write(victim.memory.remote(0)), 0..0);
    assert_eq!(client.next(), Status::Success);
    scene.assert_unharmed();
}

fn a_forbidden_tenant_cannot_be_reached(mode: Mode) {
    let Some(scene) = Scene::new(mode) else { return };
    let rogue = scene.rogue();
    // The rogue knows the key, and the queue pair would hear it. Only policy is in the way.
    let secret = facing(&scene.site.join("secret"), &rogue);
    let mut link = rogue.link(&secret);
    link.deliver(&rogue.header(Op::Write, &secret, 8), b"intruder");
    link.deliver(&rogue.header(Op::Read, &secret, 8), &[]);
    link.deliver(&rogue.header(Op::Response, &secret, 8), b"intruder");
    link.outbound.push_or_keep(tag::MANAGEMENT, &[0; DATAGRAM_LEN]);
    wait_until("the datagram is taken", || link.is_taken());
    assert_eq!(scene.site.account("rogue").denied, 4);
    let promoted = rogue.client.call(&Request::Promote(rogue.owner(&secret))).0;
    assert!(matches!(promoted, Reply::Refused(..)), "{promoted:?}");

    // A link leads where it was made to lead, whatever its frames say.
    let open = facing(&scene.server, &rogue);
    rogue.busy_link(&open).deliver(&rogue.header(Op::Write, &secret, 8), b"intruder");
    let endpoints = scene.site.snapshot().endpoints;
    let inbox = endpoints.iter().find(|it| it.id == rogue.owner(&secret).get()).unwrap();
    assert!(inbox.links.is_empty() && is_blank(&secret));
    assert_eq!(rogue.inbox.senders().count(), 0);
    scene.assert_unharmed();
}

#[test]
fn nobody_elses_memory_can_be_obtained_or_changed() {
    let Some(scene) = Scene::new(Mode::Relay) else { return };
    // The second is of a tenant that may be direct, as are the server and the secret.
    for rogue in [scene.rogue(), Rogue::join(&scene.site, "server")] {
        let [sibling, secret] = ["rogue", "secret"].map(|name| Rogue::join(&scene.site, name));
        secret.client.call(&Request::ShareInbox);
        let device = scene.site.open("secret", Some(Mode::Direct)).unwrap();
        let server = rogue.owner(&End::new(&scene.server, 8));
        let direct = rogue.owner(&End::new(&device, 8));
        for other in [server, sibling.id, secret.id, direct] {
            for request in [Request::Meet, Request::MapInbox, Request::TakeGate] {
                let request = request(other);
                assert!(rogue.client.call(&request).1.is_empty(), "{request:?}");
            }
        }

        let directory = rogue.directory_file.as_fd();
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        assert!(Segment::<Directory>::open(directory).is_err());
        assert!(rustix::io::pwrite(directory, b"x", 0).is_err());
        assert!(fs::fallocate(directory, hole, 0, 4096).is_err());
        // A shorter file would give the daemon SIGBUS.
        assert!(
            fs::ftruncate(directory, 0).is_err() && fs::ftruncate(&rogue.inbox_file, 0).is_err()
        );
    }
    scene.assert_unharmed();
}

fn a_flood_of_any_kind_of_frame_keeps_to_the_rate(mode: Mode) {
    let Some(scene) = Scene::new(mode) else { return };
    let (start, rogues) = (Instant::now(), [Op::Write, Op::Response].map(|op| (op, scene.rogue())));
    let target = End::new(&scene.server, LEN);
    let mut floods = rogues
        .each_ref()
        .map(|(op, rogue)| (rogue.busy_link(&target), rogue.header(*op, &target, LEN as u32)));
    // It is measured at the rings, so traffic that the accounts had missed would show.
    let mut taken = 0.0;
    while taken < RATE + BURST {
        for (link, header) in &mut floods {
            (0..64).take_while(|_| link.send(header, &[0; LEN])).count();
        }
        taken = floods.iter().map(|(link, _)| link.outbound.progress().1 as f64).sum();
        let seconds = start.elapsed().as_secs_f64();
        assert!(
            taken <= 1.05 * (RATE * seconds + BURST) + 4.0 * LEN as f64,
            "{taken} in {seconds} s"
        );
        assert!(seconds < 60.0, "only {taken} bytes have passed");
        std::thread::sleep(Duration::from_millis(1));
    }
    scene.assert_unharmed();
}

#[test]
fn floods_of_connections_and_requests_shut_nobody_else_out() {
    const MOST: usize = 1100;
    let Some(scene) = Scene::new(Mode::Relay) else { return };
    let mut limit = process::getrlimit(Resource::Nofile);
    limit.current = limit.current.map(|current| current.max(4096));
    cordage_testkit::require!(
        process::setrlimit(Resource::Nofile, limit).is_ok(),
        "too few descriptors"
    );

    // It makes its own status as costly as it can.
    let rogue = scene.rogue();
    (1..MAX_BLOCKS).for_each(|_| _ = rogue.client.call(&Request::ClaimBlock));
    assert!(matches!(rogue.client.call(&Request::ClaimBlock).0, Reply::Refused(..)));
    rogue.inbox.head.record_count.store(MAX_QUEUE_PAIRS, SeqCst);

    let clients: Vec<_> = (1..MOST).map(|_| Rogue::connect(&scene.site, "rogue")).collect();
    let (excess, mut refusal) = (Rogue::connect(&scene.site, "rogue"), [0; 256]);
    let len = rustix::io::read(&excess.0, &mut refusal).unwrap();
    assert!(String::from_utf8_lossy(&refusal[..len]).contains("1100 connections"));

    let mut random = SmallRng::seed_from_u64(2);
    for (index, client) in clients.iter().enumerate() {
        // No reply is read, and the daemon hangs up when it likes.
        for _ in 0..4 {
            let _ = match index % 3 {
                0 => socket::tell(client.0.as_fd(), &Request::Status),
                1 => socket::tell(client.0.as_fd(), &Request::Directory),
                _ => {
                    let mut packet = vec![0; random.random_range(3..2000)];
                    random.fill_bytes(&mut packet);
                    packet[..3].copy_from_slice(&[socket::VERSION, 0, random.random_range(0..24)]);
                    socket::send(client.0.as_fd(), &packet, &[])
                }
            };
        }
    }
    scene.assert_unharmed();
}

fn an_inbox_that_is_never_read_stalls_nobody_else(mode: Mode) {
    let Some(scene) = Scene::new(mode) else { return };
    let rogue = scene.rogue();
    let stuck = facing(&scene.server, &rogue);
    (0..128).for_each(|_| stuck.post(Operation::Send, 0..LEN));
    wait_until("frames reach the rogue", || rogue.inbox.senders().count() == 1);
    // It also asks for more than its inbox could ever hold.
    let (target, mut link) = (facing(&scene.server, &rogue), rogue.link(&stuck));
    for psn in (0..32).step_by(2) {
        link.deliver(&Header { psn, ..rogue.header(Op::Read, &target, LEN as u32) }, &[]);
    }
    Flow::start(&scene.server, &scene.site.join("server"), Verb::Send, LEN).advance(200);
    assert_eq!(stuck.poll(), None);
    drop((link, rogue));
    assert_eq!(stuck.next(), Status::RetryExceeded);
    scene.assert_unharmed();
}

fn a_death_in_mid_frame_delivers_no_part_of_it(mode: Mode) {
    let Some(scene) = Scene::new(mode) else { return };
    let rogue = scene.rogue();
    let (id, target) = (rogue.id.get(), facing(&scene.server, &rogue));
    let mut link = rogue.busy_link(&target);
    let first = Header { flags: Flags::FIRST, ..rogue.header(Op::Write, &target, LEN as u32) };
    link.deliver(&first, &[1; LEN / 2]);
    let half_written = |space: Space<'_>| {
        space.fill([2; LEN / 4][..].into());
        Err(Denied)
    };
    link.outbound.push_frame(
        &Header { flags: Flags::LAST, psn: 1, ..first },
        LEN / 2,
        half_written,
    );
    link.outbound.notify();
    wait_until("the whole frame lands", || target.bytes(0..LEN / 2) == [1; LEN / 2]);
    drop((link, rogue));
    wait_until("nothing is left of the rogue", || {
        let endpoints = scene.site.snapshot().endpoints;
        endpoints.iter().all(|it| it.id != id && it.links.iter().all(|link| link.from != id))
    });
    assert_eq!(target.bytes(LEN / 2..LEN), [0; LEN / 2]);
    scene.assert_unharmed();
}

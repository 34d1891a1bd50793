//! The one-call connect and published regions, between two hosts' daemons.

use std::sync::Arc;

use cordage_fabric::dial::{BindOptions, Event};
use cordage_fabric::{
    Access, CompletionQueue, CompletionQueueOptions, Device, Operation, Options, ProtectionDomain,
    QueuePairOptions, Region, Result, SendFlags, SendRequest, Service, Sge, Status,
};
use cordage_testkit::{Cluster, Fabric, Signal, example, wait_until};

use crate::figure;

fn open(host: &Fabric) -> (ProtectionDomain, CompletionQueue) {
    let mut options = Options::default();
    options.fabric = Some(host.directory_from_outside());
    let device = Device::open(&options).unwrap();
    let completions = device.completion_queue(&CompletionQueueOptions::new(64)).unwrap();
    (device.protection_domain().unwrap(), completions)
}

fn next<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> T {
    let mut found = None;
    wait_until("something came", || {
        found = poll().unwrap();
        found.is_some()
    });
    found.unwrap()
}

fn signalled<'a>(operation: Operation, list: &'a [Sge]) -> SendRequest<'a> {
    SendRequest { flags: SendFlags::SIGNALED, ..SendRequest::new(0, operation, list) }
}

#[test]
fn ports_and_regions_are_reached_by_name_address_or_lid() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let ((server, _), (client, completions)) = (open(&cluster[0]), open(&cluster[1]));
    let options = QueuePairOptions::new(Service::Rc, &completions);
    let theirs = Arc::new(server.register(4096, Access::LOCAL_WRITE).unwrap());
    let ours = client.register(4096, Access::LOCAL_WRITE).unwrap();
    let text = |region: &Region| {
        let mut bytes = [0; 2];
        region.read(0, &mut bytes);
        bytes
    };
    let refusal = |host, port| client.connect(host, port, &options).unwrap_err().errno();

    let bound = server.bind(7, &BindOptions::default()).unwrap();
    for (round, host) in ["H1", "192.0.2.1", "1"].into_iter().enumerate() {
        bound.post_receive(0, &[theirs.piece(0..4096)]).unwrap();
        ours.write(0, &[round as u8, 9]);
        let pair = client.connect(host, 7, &options).unwrap();
        pair.post_send(&signalled(Operation::Send, &[ours.piece(0..2)])).unwrap();
        let Event::Message(caller, _) = next(|| bound.pop()) else { panic!("no message") };
        assert_eq!(text(&theirs), [round as u8, 9]);
        let identity = caller.identity();
        assert_eq!((identity.lid, identity.process), (2, Some(std::process::id())));
        assert_eq!(identity.tenant.as_deref(), Some("user:0"));
        assert_eq!(next(|| completions.poll()).status, Status::Success);
        drop(pair);
        assert!(matches!(next(|| bound.pop()), Event::Closed(_)));
    }
    // A message and a hang-up for each connection: there is no handshake.
    let frames = figure(&cluster[0], "h2", "received_frames");
    assert!((6..=6 + cluster[1].total("retries")).contains(&frames), "{frames} frames");
    assert_eq!([refusal("h1", 8), refusal("h9", 7)], [libc::ECONNREFUSED, libc::EHOSTUNREACH]);
    drop(bound);
    wait_until("the port was forgotten", || client.connect("h1", 7, &options).is_err());

    theirs.write(0, b"ok");
    let _published =
        theirs.publish("a name that takes several entries", Access::REMOTE_READ).unwrap();
    let region = client.look_up("h1", "a name that takes several entries", &options).unwrap();
    let list = [ours.piece(0..2)];
    region.queue_pair().post_send(&signalled(Operation::Read(region.at(0)), &list)).unwrap();
    assert_eq!(next(|| completions.poll()).status, Status::Success);
    assert_eq!((&text(&ours), region.len()), (b"ok", 4096));
    assert_eq!(client.look_up("h1", "another", &options).unwrap_err().errno(), libc::ENOENT);
}

#[test]
fn a_look_up_is_kept_for_new_processes_until_the_name_changes_or_policy_does() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let (server, _) = open(&cluster[0]);
    let publish = |len| {
        let region = Arc::new(server.register(len, Access::LOCAL_WRITE).unwrap());
        region.publish("table", Access::REMOTE_READ).unwrap()
    };
    let look_up = |(domain, completions): &(ProtectionDomain, CompletionQueue)| {
        let found = domain.look_up("h1", "table", &QueuePairOptions::new(Service::Rc, completions));
        found.map(|region| region.len()).map_err(|error| error.errno())
    };
    let published = publish(4096);
    assert_eq!(look_up(&open(&cluster[1])), Ok(4096));

    // Nothing can be read from a daemon that is stopped.
    cluster[0].with_daemon(|daemon| daemon.signal(Signal::STOP));
    let kept = look_up(&open(&cluster[1]));
    cluster[0].with_daemon(|daemon| daemon.signal(Signal::CONT));
    assert_eq!(kept, Ok(4096));

    drop(published);
    let _published = publish(8192);
    wait_until("the new region was found", || look_up(&open(&cluster[1])) == Ok(8192));

    let policy = |reach| format!("[tenant.a]\nusers = 0\nreach = [{reach}]\n");
    (0..2).for_each(|index| cluster[index].reload(&cluster.config(index, &policy(""))));
    let early = open(&cluster[1]);
    wait_until("its new tenant was known", || look_up(&early) == Ok(8192));
    let introduced = open(&cluster[1]);
    cluster[1].reload(&cluster.config(1, &policy("{ tenant = 'self', host = 'local' }")));
    assert_eq!(look_up(&introduced), Err(libc::EACCES));
}

#[test]
fn more_busy_senders_than_the_receiver_has_large_rings_lose_nothing() {
    const SENDERS: usize = 20;
    const LEN: usize = 100_000;
    let Some(cluster) = Cluster::start(2, "") else { return };
    let (server, _) = open(&cluster[0]);
    let memory = Arc::new(server.register(SENDERS * LEN, Access::LOCAL_WRITE).unwrap());
    let _published = memory.publish("memory", Access::REMOTE_WRITE).unwrap();
    let senders = [(); SENDERS].map(|()| {
        let (domain, completions) = open(&cluster[1]);
        let options = QueuePairOptions::new(Service::Rc, &completions);
        let region = domain.look_up("h1", "memory", &options).unwrap();
        (region, domain.register(LEN, Access::LOCAL_WRITE).unwrap(), completions)
    });
    for round in 0..6 {
        let sent: Vec<_> = (0..SENDERS * LEN).map(|at| (at % 251 + round) as u8).collect();
        for (index, (region, source, _)) in senders.iter().enumerate() {
            source.write(0, &sent[index * LEN..][..LEN]);
            let (write, list) =
                (Operation::Write(region.at((index * LEN) as u64)), [source.piece(0..LEN)]);
            region.queue_pair().post_send(&signalled(write, &list)).unwrap();
        }
        for (_, _, completions) in &senders {
            assert_eq!(next(|| completions.poll()).status, Status::Success);
        }
        let mut arrived = vec![0; sent.len()];
        memory.read(0, &mut arrived);
        assert!(arrived == sent, "round {round}");
    }
}

#[test]
fn the_key_value_example_serves_clients_on_other_hosts() {
    let Some(cluster) = Cluster::start(4, "") else { return };
    let program = cluster[0].stage(example("key-value"));
    let _nodes = [0, 1].map(|index| {
        let mut node = cluster[index].plain(&program).words("node table 4").spawn();
        node.wait_for_output("serving");
        node
    });
    let client = |index: usize, words: &str| {
        cluster[index].plain(&program).arg("h1/table,h2/table").words(words)
    };
    client(2, "put colour green").succeed();
    assert_eq!(client(3, "get colour").succeed().stdout, "green\n");
    for writer in [0, 2, 3].map(|index| client(index, "add 3 20").spawn()) {
        writer.succeed();
    }
    for key in 0..3 {
        assert_eq!(client(3, &format!("get counter-{key}")).succeed().stdout, "60\n");
    }
    assert!(figure(&cluster[2], "h1", "sent_frames") > 0);
}

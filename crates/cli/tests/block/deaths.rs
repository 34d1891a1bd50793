//! SIGKILL, at any moment.

use std::time::SystemTime;

use cordage_testkit::{Command, Fabric, NbdClient, Signal, have_program, require, wait_until};

use crate::site::{MIB, Site, URI, noise, start};

/// Random writes to 2 MiB, whose pattern tells each round from the last.
fn fio(fabric: &Fabric, offset: usize, round: usize) -> Command {
    (fabric
        .plain("fio")
        .words("--name=v --ioengine=nbd --thread --rw=randwrite --bs=4k --iodepth=16 --size=2m"))
    .words("--verify=pattern --verify_fatal=1 --verify_state_save=0 --fsync=128 --end_fsync=1")
    .words(&format!("--uri={URI} --offset={offset} --verify_pattern=0x{:02x}%o", round + 1))
}

fn modified(fabric: &Fabric, file: &str) -> SystemTime {
    fabric.scratch().join(file).metadata().unwrap().modified().unwrap()
}

#[test]
fn fio_verifies_while_the_stores_are_killed_in_turn() {
    require!(have_program("fio"), "it needs fio");
    let (fabric, names) = (Fabric::new(), ["a", "b"]);
    let mut stores = names.map(|name| Some(fabric.store(name)));
    let _server = fabric.serve("--size 4MiB --stores a,b");
    for round in 0..6 {
        let (victim, before) = (round % 2, modified(&fabric, "a.img"));
        let writer = fio(&fabric, 0, round).spawn();
        wait_until("fio writes", || modified(&fabric, "a.img") != before);
        stores[victim] = None;
        // In the last rounds nothing is left for a while.
        if round >= 4 {
            stores = [None, None];
        }
        for (store, name) in stores.iter_mut().zip(names) {
            store.get_or_insert_with(|| fabric.store(name));
        }
        writer.succeed();
        fabric.wait_for("healthy");
    }
    stores[0] = None;
    fio(&fabric, 0, 5).arg("--verify_only").succeed();
}

#[test]
fn flushed_writes_survive_the_death_of_every_process() {
    require!(have_program("fio"), "it needs fio");
    let fabric = Fabric::new();
    let serve = |round: usize| {
        let mode = ["write-back", "write-through"][round / 2 % 2];
        fabric.serve(&format!(
            "--size 5MiB --stores a,b --cache v.cache --cache-size 3MiB --cache-mode {mode}"
        ))
    };
    let (mut stores, mut server) = (["a", "b"].map(|name| fabric.store(name)), serve(0));
    for round in 0..4 {
        fio(&fabric, 0, round).arg("--do_verify=0").succeed();
        let _doomed = fio(&fabric, 2 * MIB, round).arg("--loops=1000").spawn();
        // Neighbouring sectors of a block, each with FUA, until the server dies.
        let (mut client, data) = (fabric.client(), noise(round as u64, MIB));
        let (sender, receiver) = std::sync::mpsc::channel();
        let acknowledged = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let written = |(index, sector): &(usize, &[u8])| {
                    client.write(4 * MIB + index * 512, sector).is_ok() && sender.send(()).is_ok()
                };
                let count = data.chunks(512).enumerate().take_while(written).count();
                drop(sender);
                count
            });
            receiver.iter().nth(20 + 7 * round).unwrap();
            server.signal(Signal::KILL);
            if round % 2 == 1 {
                stores.iter().for_each(|store| store.signal(Signal::KILL));
            }
            writer.join().unwrap()
        });
        drop(server);
        if round % 2 == 1 {
            drop(stores);
            stores = ["a", "b"].map(|name| fabric.store(name));
        }
        server = serve(round + 1);
        fio(&fabric, 0, round).arg("--verify_only").succeed();
        fabric.client().expect(4 * MIB, &data[..acknowledged * 512]);
    }
}

#[test]
fn a_stale_store_waits_and_then_copies_only_what_changed() {
    let fabric = Fabric::new();
    let [a, b] = ["a", "b"].map(|name| fabric.store(name));
    let (server, mut data) = (fabric.serve("--size 4MiB --stores a,b"), noise(1, 4 * MIB));
    fabric.client().write(0, &data).unwrap();
    drop(a);
    data[MIB..MIB + 8192].fill(5);
    fabric.client().write(MIB, &[5; 8192]).unwrap();
    drop((server, b));

    let _a = fabric.store("a");
    let mut server =
        start(fabric.server("--stores a,b"), "waiting for store b, which may have newer data");
    let b = fabric.store("b");
    server.wait_for_output("serving");
    assert_eq!(fabric.wait_for("healthy")["stores"][0]["copied_bytes"], 8192);
    drop((server, b));

    // The loss of all but one replica.
    std::fs::remove_file(fabric.scratch().join("b.img")).unwrap();
    let _server = fabric.serve("--stores a,b --without b");
    fabric.client().expect(0, &data);
    let _b = fabric.store("b");
    assert_eq!(fabric.wait_for("healthy")["stores"][1]["copied_bytes"], 4 * MIB);
}

#[test]
fn a_store_that_hangs_is_left_out() {
    let fabric = Fabric::new();
    let [a, _b] = ["a", "b"].map(|name| fabric.store(name));
    let serve = "serve --volume v --nbd-socket v.sock --size 1MiB --stores a,b --store-timeout 2s";
    let _server = start(fabric.block(serve), "serving");
    fabric.wait_for("healthy");
    a.signal(Signal::STOP);
    let writer = std::thread::spawn({
        let mut client = fabric.client();
        move || client.write(0, b"goes on")
    });
    wait_until("a is away", || {
        fabric.json("status --volume v --stores b")["stores"][0]["state"] == "away"
    });
    a.signal(Signal::CONT);
    writer.join().unwrap().unwrap();
    fabric.wait_for("healthy");
    fabric.client().expect(0, b"goes on");
}

#[test]
fn a_second_server_fences_the_first() {
    let fabric = Fabric::new();
    let _stores = ["a", "b"].map(|name| fabric.store(name));
    let first = fabric.serve("--size 1MiB --stores a,b");
    let mut client = fabric.client();
    client.write(0, b"first").unwrap();
    let _second = start(fabric.block("serve --volume v --stores b --nbd-socket w.sock"), "serving");
    assert!(client.write(0, b"stale").is_err());
    assert_eq!(
        first.output().assert_contains("another server has taken the volume over").status.code(),
        Some(1)
    );
    NbdClient::connect(&fabric.scratch().join("w.sock")).expect(0, b"first");
}

//! list, status, scrub, replace, cache and delete.

use std::os::unix::fs::FileExt;

use cordage_testkit::{Fabric, Signal, wait_until};

use crate::site::{MIB, Site, noise, refused};

/// Changes a byte of the block that starts like `block`.
fn corrupt(fabric: &Fabric, file: &str, block: &[u8]) {
    let path = fabric.scratch().join(file);
    let index = std::fs::read(&path)
        .unwrap()
        .chunks(4096)
        .position(|found| found.starts_with(&block[..64]));
    let file = std::fs::OpenOptions::new().write(true).open(path).unwrap();
    file.write_all_at(&[!block[100]], index.unwrap() as u64 * 4096 + 100).unwrap();
}

#[test]
fn a_volume_is_listed_and_deleted() {
    let fabric = Fabric::new();
    let [_a, b] = ["a", "b"].map(|name| fabric.store(name));
    let free = || fabric.json("list")["stores"][0]["free_bytes"].as_u64().unwrap();
    let before = free();
    refused(fabric.server("--stores a,b"), "give --size");
    refused(fabric.server("--stores a,b --size 1GiB"), "store a is too full");
    refused(fabric.server("--stores a,b --size 1000"), "multiple of 512");
    refused(fabric.server("--stores a,a --size 1MiB"), "named twice");
    refused(fabric.server("--stores a,b --size 1MiB --replicas 3"), "at least 3 stores");
    assert_eq!(free(), before);

    let server = fabric.serve("--stores a,b --size 4MiB");
    assert_eq!(free(), before - 4 * MIB as u64);
    fabric
        .block("list")
        .succeed()
        .assert_contains("v       4 MiB  1        2         a,b     healthy  yes");
    fabric.block("status").succeed().assert_contains("volume v: healthy, served");
    refused(
        fabric.block("serve --volume v --stores a --size 8MiB --nbd-socket w.sock"),
        "exists with --size 4194304",
    );
    refused(fabric.server("--stores a,b"), "another process listens");
    refused(fabric.block("delete --volume v"), "it is being served");
    fabric.client().write(0, b"secret").unwrap();
    server.signal(Signal::TERM);
    server.succeed();
    assert!(!fabric.scratch().join("v.sock").exists());

    drop(b);
    refused(fabric.block("delete --volume v"), "--without b");
    let _b = fabric.store("b");
    wait_until("it is not served", || fabric.json("status --volume v")["served"] == false);
    fabric.block("delete --volume v").succeed().assert_contains("deleted from a, b");
    assert_eq!(free(), before);
    let _server = fabric.serve("--stores a,b --size 4MiB");
    fabric.client().expect(0, &[0; 4096]);
}

#[test]
fn a_scrub_repairs_what_it_can_and_the_rest_fails() {
    let fabric = Fabric::new();
    let _stores = ["a", "b"].map(|name| fabric.store(name));
    let (server, data) = (fabric.serve("--stores a,b --size 1MiB"), noise(1, MIB));
    let mut client = fabric.client();
    client.write(0, &data).unwrap();
    for (file, offset) in [("a.img", 0), ("b.img", 4096), ("a.img", 8192), ("b.img", 8192)] {
        corrupt(&fabric, file, &data[offset..]);
    }
    client.expect(0, &data[..4096]);
    assert_eq!(client.read(8192, 512).unwrap_err().raw_os_error(), Some(libc::EIO));
    refused(fabric.block("scrub --volume v"), "1 MiB checked, 1 blocks repaired, 1 lost");
    client.write(8192, &data[8192..12288]).unwrap();
    client.expect(0, &data);

    drop(server);
    wait_until("it is not served", || fabric.json("status --volume v")["served"] == false);
    corrupt(&fabric, "b.img", &data[MIB / 2..]);
    let scrub = fabric.json("scrub --volume v");
    assert_eq!((&scrub["repaired_blocks"], &scrub["lost_blocks"]), (&1.into(), &0.into()));
}

#[test]
fn a_dead_store_and_a_live_one_are_replaced() {
    let fabric = Fabric::new();
    let [a, _b, _c, _d] = ["a", "b", "c", "d"].map(|name| fabric.store(name));
    let (server, data) = (fabric.serve("--stores a,b --size 2MiB --stripes 2"), noise(1, 2 * MIB));
    fabric.client().write(0, &data).unwrap();
    drop(a);
    refused(fabric.block("replace --volume v --old a --new e"), "store e: it is not running");
    refused(fabric.block("replace --volume v --old a --new b"), "already");
    fabric.block("replace --volume v --old a --new c").succeed();
    fabric.wait_for("healthy");
    drop(server);
    wait_until("it is not served", || fabric.json("status --volume v")["served"] == false);
    fabric.block("replace --volume v --old b --new d").succeed();
    let listing = fabric.json("list --stores b");
    assert_eq!(listing["stores"][0]["free_bytes"], listing["stores"][0]["size_bytes"]);
    let _server = fabric.serve("--stores d");
    fabric.client().expect(0, &data);
}

#[test]
fn the_cache_changes_mode_while_running_and_is_warm_after_a_restart() {
    let fabric = Fabric::new();
    let _stores = ["a", "b"].map(|name| fabric.store(name));
    let words = "--stores a,b --size 4MiB --cache v.cache --cache-size 8MiB";
    let (server, data) = (fabric.serve(words), noise(1, MIB));
    let cache =
        |field: &str| fabric.json("status --volume v")["cache"][field].as_u64().unwrap() as usize;
    fabric.block("cache --volume v --mode Write_Back --dirty-threshold 90%").succeed();
    fabric.client().write(0, &data).unwrap();
    assert_eq!(cache("dirty_bytes"), MIB);
    drop(server);
    refused(fabric.server("--stores a,b"), "--abandon-cache");

    let server = fabric.serve(&format!("{words} --cache-mode write-back"));
    fabric.client().expect(0, &data);
    assert_eq!(fabric.json("cache --volume v --mode pass-through")["cache"]["dirty_bytes"], 0);
    fabric.client().expect(0, &data);
    assert_eq!((cache("hits"), cache("misses")), (256, 256));
    fabric.block("cache --volume v --mode write-back").succeed();
    fabric.client().write(MIB, &data).unwrap();
    server.signal(Signal::TERM);
    server.succeed();

    let server = fabric.serve("--stores a,b");
    fabric.client().expect(MIB, &data);
    drop(server);
    let _server = fabric.serve(words);
    fabric.client().expect(0, &data.repeat(2));
    assert_eq!((cache("hits"), cache("misses")), (512, 0));
}

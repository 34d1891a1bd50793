//! Files that must be refused, and files that must be opened for ever.

use cordage_testkit::{Fabric, Setup, repository};

use crate::site::{MIB, Site, refused, start};

#[test]
fn a_wrong_file_is_refused_and_left_as_it_is() {
    let fabric = Fabric::new();
    let store = start(fabric.block("store --name a --file a.img --size 2MiB"), "is ready");
    refused(
        fabric.block("store --name a --file other.img --size 2MiB"),
        "a store of that name already",
    );
    refused(fabric.block("store --name b --file a.img"), "another process is using it");
    refused(fabric.block("store --name b --file other.img"), "give a size");
    refused(fabric.block("store --name b --file other.img --size 1MiB"), "from 2 MiB");
    refused(
        fabric.block("store --name b --file . --size 2MiB"),
        "neither a file nor a block device",
    );
    assert!(!fabric.scratch().join("other.img").exists());
    drop(store);

    let path = fabric.scratch().join("a.img");
    let good = std::fs::read(&path).unwrap();
    let with = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    let store = "store --name a --file a.img";
    for (bytes, words, why) in [
        (
            b"my notes".to_vec(),
            "store --name a --file a.img --size 2MiB --format",
            "it is not a cordage store",
        ),
        (vec![], "store --name a --file a.img --size 2MiB", "it is not a cordage store"),
        (vec![0; 2 * MIB], "store --name a --file a.img --size 2MiB", "it is not a cordage store"),
        (good[..MIB].to_vec(), store, "truncated"),
        (good[..18].to_vec(), store, "truncated"),
        (with(16, 2), store, "format 2, which is newer"),
        (with(33, 0x55), store, "its header is damaged"),
        (good.clone(), "store --name b --file a.img", "it belongs to \"a\""),
        (good.clone(), "store --name a --file a.img --size 4MiB", "cannot be resized"),
        (
            good.clone(),
            "serve --volume a --stores a --nbd-socket s --cache a.img",
            "it is a store, not a cache",
        ),
        (good.clone(), "serve --volume a --stores a --nbd-socket a.img", "is not a socket"),
    ] {
        std::fs::write(&path, &bytes).unwrap();
        refused(fabric.block(words), why);
        assert!(std::fs::read(&path).unwrap() == bytes, "`{words}` has changed the file");
    }
}

#[test]
fn a_full_disk_is_an_error_and_leaves_no_file() {
    let Some(fabric) = Setup::default().shm_bytes(16 * MIB as u64).start() else { return };
    refused(
        fabric.block("store --name a --file /dev/shm/a.img --size 32MiB"),
        "there is no room for 32 MiB",
    );
    assert_eq!(fabric.plain("ls").words("-A /dev/shm").succeed().stdout, "fabric\n");
}

/// `samples/make` says what is in them.
#[test]
fn the_stored_samples_of_every_format_are_opened() {
    let samples = repository().join("crates/cli/tests/block/samples").read_dir().unwrap();
    let formats: Vec<_> =
        samples.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!formats.is_empty());
    for format in formats {
        let fabric = Fabric::embedded();
        for file in ["a.img", "b.img", "v.cache"] {
            let packed = std::fs::read(format.join(format!("{file}.gz"))).unwrap();
            fabric.plain("sh").args(["-c", &format!("gzip -d >{file}")]).input(packed).succeed();
        }
        let [a, _b] = ["a", "b"].map(|name| {
            start(fabric.block(&format!("store --name {name} --file {name}.img")), "is ready")
        });
        let listing = fabric.json("list");
        assert_eq!(listing["volumes"][0]["stores"][1]["state"], "stale");
        assert_eq!(listing["volumes"][0]["needs_cache"], true);
        let _server = fabric.serve("--stores a,b --cache v.cache");
        let mut expected = vec![0; MIB];
        for (kib, len, byte) in [(0, 296, 1), (8, 4, 2), (16, 4, 3), (1020, 4, 4)] {
            expected[kib << 10..(kib + len) << 10].fill(byte);
        }
        fabric.client().expect(0, &expected);
        assert!(fabric.wait_for("healthy")["cache"]["hits"].as_u64() > Some(1));
        fabric.block("cache --volume v --mode pass-through").succeed();
        drop(a);
        fabric.client().expect(0, &expected);
    }
}

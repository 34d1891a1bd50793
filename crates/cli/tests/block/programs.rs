//! Stock NBD clients.

use cordage_testkit::{Fabric, have_program, require};

use crate::site::{MIB, Site, URI, noise};

#[test]
fn qemu_and_nbdcopy_use_a_striped_volume_by_socket_and_by_tcp() {
    require!(
        have_program("qemu-io") && have_program("nbdcopy"),
        "it needs qemu-utils and libnbd-bin"
    );
    let fabric = Fabric::new();
    let (_stores, port) = (["a", "b", "c"].map(|name| fabric.store(name)), fabric.free_port());
    let _server = fabric
        .serve(&format!("--size 9MiB --stores a,b,c --stripes 3 --replicas 2 --nbd-listen {port}"));
    let tcp = format!("nbd://127.0.0.1:{port}/v");
    let info = fabric.plain("nbdinfo").arg(&tcp).succeed();
    for ability in ["flush", "fua", "trim", "zero", "multi_conn"] {
        info.assert_contains(&format!("can_{ability}: true"));
    }
    fabric.plain("nbdinfo").args(["--list", URI]).succeed().assert_contains("export=\"v\"");

    let mut expected = noise(1, 9 * MIB);
    std::fs::write(fabric.scratch().join("in"), &expected).unwrap();
    fabric.plain("nbdcopy").words("--connections=4 --threads=4 --flush in").arg(&tcp).succeed();
    let mut qemu = fabric.plain("qemu-io").args(["-f", "raw", URI]);
    for (command, offset, len, byte) in [
        ("write -P 7", 262_000, 5_000_001, 7),
        ("write -f -P 8", 1, 3, 8),
        ("write -z", 300_000, 700_000, 0),
        ("write -z -u", 2 * MIB + 512, 512, 0),
        ("discard", 8 * MIB, MIB, 0),
    ] {
        qemu = qemu.args(["-c", &format!("{command} {offset} {len}")]);
        expected[offset..offset + len].fill(byte);
    }
    qemu.args(["-c", "flush"]).succeed();
    fabric.plain("nbdcopy").args([URI, "out"]).succeed();
    assert!(std::fs::read(fabric.scratch().join("out")).unwrap() == expected);
    fabric.client().expect(0, &expected);
    fabric.assert_carried(1, 30 * MIB as u64);
}

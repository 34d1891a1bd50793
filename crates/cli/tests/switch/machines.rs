//! vhost-user ports, with a monitor that the test plays.

use std::io::Write;

use cordage_testkit::{Cluster, Switch, wait_until};

use crate::monitor::{MEMORY, Monitor, TRANSMIT};
use crate::{reaches, transfer};

/// A broadcast from the station with this number.
fn frame(sender: u8, rest: &[u8]) -> Vec<u8> {
    [&[0xff; 6], &[2, 0, 0, 0, 1, sender][..], rest].concat()
}

fn plug(switch: &Switch<'_>, socket: &std::path::Path, name: &str, options: &str) -> Monitor {
    switch.command(&format!("add {name} --vhost-user {name}.sock {options}")).succeed();
    let monitor = Monitor::connect(&socket.join(format!("{name}.sock")));
    switch.wait_for(name, "up");
    monitor
}

#[test]
fn bad_frames_and_descriptors_are_counted_and_the_machine_can_start_again() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (folder, switch) = (hosts[0].scratch(), Switch::start(&hosts[0], ""));
    let mut vm = plug(&switch, folder, "vm", "--vlan 7");
    let mut trunk = plug(&switch, folder, "trunk", "--tagged 7");
    let mut crosses = |vm: &mut Monitor, sender| {
        vm.send([0; 12], &frame(sender, b"\x88\xb5hello"));
        assert_eq!(trunk.receive(), frame(sender, b"\x81\0\0\x07\x88\xb5hello"));
    };
    crosses(&mut vm, 1);
    vm.send([0; 12], &[1; 10]);
    vm.send([0; 12], &frame(1, &[9; 2000]));
    vm.send([1, 0, 0, 0, 0, 0, 200, 0, 16, 0, 0, 0], &frame(1, &[9; 60]));
    vm.send([0; 12], &frame(2, &[9; 60]));
    vm.send([0; 12], &frame(1, b"\x81\0\0\x08\x88\xb5hello"));
    // Beyond the memory, a loop, and the wrong direction.
    for (address, flags) in [(MEMORY - 10, 0), (1 << 20, 1), (1 << 20, 2)] {
        vm.offer(TRANSMIT, address, 100, flags);
    }
    crosses(&mut vm, 1);
    let counters = ["runt", "oversized", "malformed", "spoofed", "denied", "bad_descriptors"];
    assert_eq!(counters.map(|counter| switch.count("vm", counter)), [1, 1, 1, 1, 1, 3]);

    vm.set_available(TRANSMIT, 5000);
    switch.wait_for("vm", "down");
    vm.reboot();
    switch.wait_for("vm", "up");
    crosses(&mut vm, 3);

    vm.memory.set_len(0).unwrap();
    vm.kick(TRANSMIT);
    switch.wait_for("vm", "down");
    vm.socket.write_all(&[0xee; 64]).unwrap();
    let mut next = Monitor::connect(&folder.join("vm.sock"));
    switch.wait_for("vm", "up");
    crosses(&mut next, 4);
}

#[test]
fn a_machine_that_stalls_and_a_container_that_floods_it_harm_nobody() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (folder, switch) = (hosts[0].scratch(), Switch::start(&hosts[0], ""));
    let mut stalled = plug(&switch, folder, "stalled", "");
    stalled.socket.write_all(&[1, 0]).unwrap();
    let mut quiet = plug(&switch, folder, "quiet", "");
    let [one, two, loud] = [1, 2, 3].map(|number| switch.container(number, ""));
    let flood = loud
        .sh("while :; do busybox ping -q -c 200 -i 0.0001 -w 1 -s 60000 10.0.0.255 || :; done")
        .spawn();
    wait_until("its queue had overflowed", || switch.count("stalled", "overflow") > 0);
    reaches(&one, 2);
    transfer(&one, (&two, 2), "-n 4M");
    drop(flood);
    // Another sender's frame finds room, and does not wait for all of the flood's.
    quiet.send([0; 12], &frame(1, b"\x88\xb5hello"));
    wait_until("it had been read", || switch.count("quiet", "sent_frames") == 1);
    assert!((0..8).any(|_| stalled.receive().ends_with(b"hello")));
    switch.command("remove stalled").succeed();
    assert!(!folder.join("stalled.sock").exists());
}

#[test]
fn a_guest_without_offloads_is_given_segments() {
    let Some(hosts) = Cluster::network(1) else { return };
    let (folder, switch) = (hosts[0].scratch(), Switch::start(&hosts[0], ""));
    let [mut from, mut to] = ["from", "to"].map(|name| plug(&switch, folder, name, ""));
    let mut packet = [7; 2 + 40 + 3000];
    packet[..12].copy_from_slice(&[8, 0, 0x45, 0, 0x0b, 0xe0, 0, 0, 0x40, 0, 64, 6]);
    packet[2 + 32] = 0x50;
    // TCP over IPv4, in segments of 1,280 bytes.
    from.send([1, 1, 54, 0, 0, 5, 34, 0, 16, 0, 0, 0], &frame(1, &packet));
    assert_eq!([(); 3].map(|()| to.receive().len() - 54), [1280, 1280, 440]);
    assert_eq!(switch.count("from", "sent_frames"), 3);
}

//! Learning, ageing, VLANs, posing and reach.

use cordage_fuzz::{Rng, fuzz};

use crate::forwarding::{Bridge, Mac, Reason, Role, Rules};

const ALL: u8 = 0xff;

fn mac(number: u8) -> Mac {
    Mac(if number == ALL { [ALL; 6] } else { [2, 0, 0, 0, 0, number] })
}

/// Ports 0 and 1 have the addresses 0 and 1, port 2 adopts one, and port 3 has 3 and learns two more.
/// Then come an uplink and two peers, which learn three each. All but port 1 carry VLAN 2 as well.
fn bridge() -> Bridge {
    let mut bridge = Bridge::default();
    bridge.tenants = super::tenants("[tenant.a]\n[tenant.b]\n[tenant.c]\nreach = 'a'\n");
    let roles = [[Role::Edge; 4].as_slice(), &[Role::Uplink, Role::Peer, Role::Peer]].concat();
    for (port, role) in roles.into_iter().enumerate() {
        let macs = Vec::from_iter([0, 1, 3].contains(&port).then(|| mac(port as u8)));
        let vlans = if port == 1 { "1" } else { "1-2" }.parse().unwrap();
        let (addresses, tenant) = ([0, 0, 0, 2, 3, 3, 3][port], (port == 0).then_some(0));
        bridge.add(port, Rules { role, tenant, vlans, macs, addresses });
        bridge.set_up(port, true);
    }
    bridge
}

fn send(
    bridge: &mut Bridge,
    now: u64,
    (port, tci, tenant): (usize, u16, Option<usize>),
    from: u8,
    to: u8,
) -> Result<Vec<usize>, Reason> {
    let (bytes, mut targets) = ([&mac(to).0[..], &mac(from).0, &[9; 9]].concat(), Vec::new());
    let mut frame = super::frame(port, &bytes);
    (frame.meta.tci, frame.meta.tenant) = (tci, tenant);
    if bridge.admit(now, &frame)? {
        bridge.route(&frame, &mut targets)?;
    }
    Ok(targets)
}

#[test]
fn addresses_are_learnt_move_and_age() {
    let bridge = &mut bridge();
    let on = |port| (port, 1, None);
    assert_eq!(send(bridge, 0, on(0), 0, 50), Ok(vec![2, 3, 4, 5, 6]));
    assert_eq!(send(bridge, 0, on(5), 50, ALL), Ok(vec![0, 1, 2, 3, 4]));
    assert_eq!(send(bridge, 0, on(0), 0, 50), Ok(vec![5]));
    assert_eq!(send(bridge, 0, on(3), 50, 0), Err(Reason::Spoofed));
    assert_eq!(send(bridge, 0, on(2), 50, 0), Err(Reason::Spoofed));
    assert_eq!(send(bridge, 9, on(4), 50, 0), Ok(vec![0]));
    bridge.expire(9);
    assert_eq!(send(bridge, 9, on(0), 0, 50), Ok(vec![4]));
    assert_eq!(send(bridge, 9, on(2), 2, 0), Ok(vec![0]));
    bridge.expire(10);
    assert_eq!(send(bridge, 10, on(0), 0, 50), Ok(vec![3, 4, 5, 6]));
    bridge.set_standby(4, "2".parse().unwrap());
    assert_eq!(send(bridge, 10, (4, 2, None), 50, ALL), Ok(vec![]));
    assert_eq!(send(bridge, 10, (0, 2, None), 0, ALL), Ok(vec![2, 3, 5, 6]));
}

#[test]
fn tenants_meet_if_either_reaches_the_other() {
    let bridge = &mut bridge();
    for (name, passes) in [("a", true), ("b", false), ("c", true), ("", true), ("unknown", false)] {
        let from = (5, 1, bridge.tenants.named(name.as_bytes()));
        for to in [0, ALL] {
            assert_eq!(
                send(bridge, 0, from, 50, to).is_ok_and(|it| it.contains(&0)),
                passes,
                "{name}"
            );
        }
    }
}

#[test]
fn no_history_lets_a_port_pose_leave_its_vlans_or_pass_its_bound() {
    fuzz(200, |random| {
        let bridge = &mut bridge();
        for now in 0..150u64 {
            let (port, vlan) = (random.random_range(0..7), random.random_range(1..4));
            let (from, to) = (random.random_range(0..12), *random.pick(&[0, 1, 3, 5, 8, ALL]));
            let holder = bridge
                .addresses()
                .find(|it| it.mac == mac(from) && it.learnt.is_none_or(|it| it.0 == vlan));
            if let Ok(targets) = send(bridge, now, (port, vlan, None), from, to) {
                assert!(holder.is_none_or(|it| it.port == port || it.port.min(port) >= 4));
                assert!(
                    vlan < 3
                        && !targets.contains(&port)
                        && (port >= 2 || usize::from(from) == port)
                );
                assert!(vlan == 1 || port != 1 && !targets.contains(&1));
                assert!(port < 5 || targets.iter().all(|target| *target < 5));
            }
            if random.one_in(20) {
                bridge.expire(now.saturating_sub(30));
                [false, true].into_iter().for_each(|is_up| bridge.set_up(port, is_up));
            }
            let count = bridge.addresses().filter(|it| it.port == port).count() as u64;
            assert!(count == bridge.address_count(port) && count <= [1, 1, 1, 3, 3, 3, 3][port]);
        }
    });
}

#[test]
fn multicast_floods_its_vlan_unless_it_is_for_one_link() {
    let (mut bridge, mut targets) = (bridge(), Vec::new());
    let [group, spanning_tree] = [[1, 0, 0x5e, 0, 0, 9], [1, 0x80, 0xc2, 0, 0, 0]]
        .map(|to| [&to[..], &mac(0).0, &[9; 9]].concat());
    assert_eq!(bridge.admit(0, &super::frame(0, &spanning_tree)), Err(Reason::Denied));
    assert_eq!(bridge.admit(0, &super::frame(0, &group)), Ok(true));
    bridge.route(&super::frame(0, &group), &mut targets).unwrap();
    assert_eq!(targets, [1, 2, 3, 4, 5, 6]);
}

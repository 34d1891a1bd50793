//! Membership, reloads, quotas, states and modes.

use cordage_policy::Verdict::{Drop, Pass, Wait};
use cordage_policy::{Identity, Mode, Reason, Refusal, State};
use cordage_transport::frame::Op;

use crate::world::{World, parse, user};

#[test]
fn a_socket_comes_before_a_user_and_a_user_before_a_group() {
    let mut world = World::new(
        "[tenant.z]\ngroups = [7]\n[tenant.g]\ngroups = [8]\n[tenant.u]\nusers = [1]\n\
         [tenant.s]\nsocket = '/run/s/daemon.sock'",
    );
    for (identity, name) in [
        (Identity::User { uid: 1, groups: vec![7] }, "u"),
        (Identity::User { uid: 2, groups: vec![8, 7] }, "z"),
        (Identity::Socket("/run/s/daemon.sock".into()), "s"),
        (user(3), "user:3"),
    ] {
        let seat = world.try_join(&identity).unwrap();
        assert_eq!(world.governor.tenant_of(seat).unwrap().1.name, name);
    }
    assert_eq!(world.try_join(&Identity::Socket("/run/t".into())), Err(Refusal::Stranger));
    assert_eq!(world.reload("[daemon]\nother_users = 'refuse'").evicted.len(), 4);
    assert_eq!(world.try_join(&user(3)), Err(Refusal::Stranger));
}

#[test]
fn other_users_reach_only_themselves_and_a_star_reaches_them() {
    let mut world = World::new(
        "[tenant.a]\nusers = [1]\nreach = ['*', { tenant = 'b', operations = [] }]\n[tenant.b]\nusers = [2]",
    );
    let [a, b, c, c2, d] = [1, 2, 3, 3, 4].map(|uid| world.join(uid));
    for (from, to, passes) in
        [(c, c2, true), (c, d, false), (a, c, true), (c, a, false), (a, b, false)]
    {
        assert_eq!(world.send(from, to, Op::Send, 8) == Pass, passes);
    }
}

#[test]
fn a_reload_moves_users_and_cuts_off_a_tenant_that_has_gone() {
    let mut world = World::new("[tenant.old]\nusers = [1]\n[tenant.kept]\nusers = [2]");
    let [old, kept, loose] = [1, 2, 3].map(|uid| world.join(uid));
    let index = world.governor.tenant_of(kept).unwrap().0;
    assert_eq!(world.send(loose, loose, Op::Send, 5), Pass);

    let applied =
        world.reload("[tenant.new]\nusers = [3]\nrate = '1kbit'\n[tenant.kept]\nusers = [2]");
    assert_eq!((applied.moved, applied.evicted), (vec![loose], vec![old]));
    assert_eq!(world.governor.tenant_of(kept).unwrap().0, index);
    assert_eq!(world.send(old, old, Op::Send, 8), Drop(Reason::CutOff));
    assert_eq!(world.send(loose, loose, Op::Send, 7), Pass);
    assert!(matches!(world.send(loose, loose, Op::Send, 7), Wait(_)));
    assert_eq!((world.traffic("user:3").bytes, world.traffic("new").bytes), (5, 7));

    world.governor.set_tenant_state("new", State::Suspended).unwrap();
    world.reload("[tenant.old]\nusers = [1]\n[tenant.new]");
    assert_eq!(world.governor.state(loose), Ok(State::Suspended));
    assert_eq!(world.governor.set_endpoint_state(old, State::Running), Err(Refusal::Evicted));
    let again = world.join(1);
    assert_eq!(world.send(again, again, Op::Send, 8), Pass);
}

#[test]
fn a_reload_that_does_not_fit_changes_nothing() {
    let mut world = World::new("[tenant.a]\nusers = [0]\nreach = '*'\nrate = '1kbit'");
    let seats: Vec<_> = (0..256).map(|uid| world.join(uid)).collect();
    let full = Refusal::Full { what: "tenants", limit: 256 };
    assert_eq!(world.try_join(&user(256)), Err(full.clone()));
    let before = (world.governor.accounts(), world.governor.config().clone());
    assert_eq!(world.governor.apply(world.now, parse("[tenant.b]").unwrap()), Err(full));
    assert_eq!((world.governor.accounts(), world.governor.config().clone()), before);

    // The next holder of an index inherits nothing.
    world.reload("");
    world.governor.release(world.now, seats[0]);
    let heir = world.join(256);
    assert_eq!(world.governor.tenant_of(heir).unwrap().0, 0);
    assert_eq!(world.send(heir, seats[1], Op::Send, 8), Drop(Reason::Denied));
    assert_eq!([(); 2].map(|()| world.send(heir, heir, Op::Send, 4096)), [Pass; 2]);
}

#[test]
fn quotas_hold_for_the_tenant_and_return_when_an_endpoint_goes() {
    let mut world = World::new("[tenant.a]\nusers = [1]\nmax_endpoints = 2\nmax_queue_pairs = 10");
    let (one, two) = (world.join(1), world.join(1));
    assert_eq!(
        world.try_join(&user(1)).unwrap_err().to_string(),
        "tenant a would pass its quota of 2 endpoints; it has 2"
    );
    assert!(matches!(world.governor.grant_block(two, one.id), Err(Refusal::Taken(_))));
    world.governor.grant_block(one, 100).unwrap();
    assert!(matches!(world.governor.grant_block(one, 101), Err(Refusal::Full { .. })));

    assert_eq!(world.send(one, two, Op::Send, 9), Pass);
    world.governor.release(world.now, one);
    assert_eq!(world.traffic("a").bytes, 9);
    assert_eq!(world.send(two, one, Op::Send, 8), Drop(Reason::Gone));
    world.governor.grant_block(two, 100).unwrap();
}

#[test]
fn a_slots_next_holder_is_not_its_last() {
    let mut world = World::new("");
    let first = world.join(1);
    assert_eq!(world.send(first, first, Op::Send, 8), Pass);
    (1..4096).for_each(|_| _ = world.join(1));
    assert_eq!(world.try_join(&user(2)), Err(Refusal::Full { what: "endpoints", limit: 4096 }));
    world.governor.release(world.now, first);
    let next = world.join(2);
    assert_eq!(next.slot, first.slot);
    world.governor.release(world.now, first);
    assert_eq!(world.send(first, next, Op::Send, 8), Drop(Reason::Gone));
    assert_eq!(world.send(next, next, Op::Send, 3), Pass);
    assert_eq!(world.traffic("user:2").bytes, 3);
}

#[test]
fn suspension_delays_and_a_cut_off_drops_in_both_directions() {
    let config = "[tenant.a]\nusers = [1]\nreach = 'b'\n[tenant.b]\nusers = [2]\nreach = 'a'";
    let mut world = World::new(config);
    let (a, b) = (world.join(1), world.join(2));
    for whole in [true, false] {
        for state in [State::Suspended, State::CutOff, State::Running] {
            match whole {
                true => world.governor.set_tenant_state("a", state).unwrap(),
                false => world.governor.set_endpoint_state(a, state).unwrap(),
            }
            world.reload(config);
            for verdict in [world.send(a, b, Op::Send, 8), world.send(b, a, Op::Send, 8)] {
                assert!(matches!(
                    (state, verdict),
                    (State::Running, Pass)
                        | (State::Suspended, Wait(_))
                        | (State::CutOff, Drop(Reason::CutOff))
                ));
            }
            assert_eq!(world.governor.permits(a, Mode::Direct).is_ok(), state == State::Running);
            assert_eq!(world.try_join(&user(1)).is_err(), whole && state == State::CutOff);
        }
    }
}

#[test]
fn direct_is_refused_with_the_reason() {
    for (keys, reason) in [
        ("rate = '1gbit'", "it has a rate to enforce"),
        ("message_rate = 5", "it has a message rate to enforce"),
        ("reach = { tenant = 'self', operations = 'send' }", "its operations are restricted"),
        ("modes = ['relay']", "its `modes` leave that out"),
        ("[device]\nrate = '1gbit'", "it shares a capped device"),
        ("[daemon]\nbpf_policy = '/p.o'", "a BPF policy has to see every frame"),
    ] {
        let mut world = World::new(&format!("[tenant.a]\nusers = [1]\n{keys}"));
        let seat = world.join(1);
        assert_eq!(
            world.governor.permits(seat, Mode::Direct).unwrap_err().to_string(),
            format!("tenant a may not use direct mode, since {reason}")
        );
        assert_eq!(world.governor.permits(seat, Mode::Relay), Ok(()));
    }
}

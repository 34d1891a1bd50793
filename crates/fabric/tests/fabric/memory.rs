//! Keys, windows and the shortcut.

use cordage_fabric::*;

use crate::node::*;

#[test]
fn every_size_and_alignment_is_copied_exactly() {
    let net = Net::new();
    let a = net.node();
    let (pair, _target) = a.connect(&a);
    let sink = a.domain.register(1024, EVERYTHING).unwrap();
    for len in 0..400 {
        let (from, to) = (len % 13, 64 + len * 5 % 67);
        a.memory.write(from, &pattern(len, len));
        sink.write(0, &[0xee; 1024]);
        let list = [a.memory.piece(from..from + len), a.memory.piece(0..0)];
        pair.post_send(&SendRequest::new(0, Operation::Write(sink.remote(to)), &list)).unwrap();
        assert_eq!(a.next().status, Status::Success);
        let (mut found, mut expected) = ([0; 1024], [0xee; 1024]);
        sink.read(0, &mut found);
        expected[to..to + len].copy_from_slice(&pattern(len, len));
        assert_eq!(found, expected, "{len} bytes");
    }
}

#[test]
fn the_shortcut_ends_with_the_key_or_the_queue_pair() {
    let net = Net::new();
    let (a, b) = (net.node(), net.node());
    type End = fn(&mut Option<Region>, &mut Option<QueuePair>);
    let endings: [(End, _); 2] = [
        (|region, _| *region = None, Status::RemoteAccess),
        (|_, pair| *pair = None, Status::RetryExceeded),
    ];
    for (end, status) in endings {
        let (pair, target) = a.connect(&b);
        let region = b.domain.register(64, EVERYTHING).unwrap();
        let write = Operation::Write(region.remote(0));
        let before = net.snapshot().totals.shortcut_operations;
        until("a shortcut", || {
            assert_eq!(a.run(&pair, write, 64), Status::Success);
            (net.snapshot().totals.shortcut_operations > before).then_some(())
        });
        let (mut region, mut target) = (Some(region), Some(target));
        end(&mut region, &mut target);
        assert_eq!(a.run(&pair, write, 64), status);
    }
}

#[test]
fn a_window_of_type_two_serves_its_range_and_its_queue_pair_until_invalidated() {
    let net = Net::new();
    let (a, b) = (net.node(), net.node());
    let window = b.domain.window(WindowKind::Two).unwrap();
    let at = |offset| Remote { key: window.key(), ..b.memory.remote(offset) };
    let bound = |tag| {
        let (pair, target) = a.connect(&b);
        let (region, addr) = (b.memory.key(), at(100).addr);
        let bind =
            Bind { window: window.key(), tag, region, addr, len: 16, access: Access::REMOTE_WRITE };
        assert_eq!(b.run(&target, Operation::Bind(bind), 0), Status::Success);
        assert_eq!(window.key() as u8, tag);
        assert_eq!(a.run(&pair, Operation::Write(at(100)), 16), Status::Success);
        (pair, target)
    };

    let (pair, target) = bound(7);
    let (other, _other_target) = a.connect(&b);
    assert_eq!(a.run(&other, Operation::Write(at(100)), 16), Status::RemoteAccess);
    target.post_receive(0, &[]).unwrap();
    assert_eq!(a.run(&pair, Operation::SendWithInvalidate(window.key()), 0), Status::Success);
    assert_eq!(b.next().flags, CompletionFlags::INVALIDATED);
    assert_eq!(a.run(&pair, Operation::Write(at(100)), 16), Status::RemoteAccess);

    let (pair, _target) = bound(8);
    assert_eq!(a.run(&pair, Operation::Write(at(101)), 16), Status::RemoteAccess);
}

#[test]
fn dropping_a_region_unbinds_its_windows() {
    let net = Net::new();
    let (a, b) = (net.node(), net.node());
    let (pair, target) = a.connect(&b);
    let (window, region) =
        (b.domain.window(WindowKind::One).unwrap(), b.domain.register(8, EVERYTHING).unwrap());
    let Remote { addr, key } = region.remote(0);
    let bind = Bind {
        window: window.key(),
        tag: 9,
        region: key,
        addr,
        len: 8,
        access: Access::REMOTE_READ,
    };
    assert_eq!(b.run(&target, Operation::Bind(bind), 0), Status::Success);
    let read = Operation::Read(Remote { addr, key: window.key() });
    assert_eq!(a.run(&pair, read, 8), Status::Success);
    drop(region);
    assert_eq!(a.run(&pair, read, 8), Status::RemoteAccess);
}

/// No other shortcut is a mebibyte long.
#[test]
fn mappable_memory_is_copied_plainly_within_its_key() {
    const LEN: usize = 1 << 20;
    let net = Net::new();
    let (a, b) = (net.node(), net.node());
    let shortcuts = || net.snapshot().totals.shortcut_operations;
    let region = b.domain.register_mappable(LEN + 9, EVERYTHING).unwrap();
    let (pair, _target) = a.connect(&b);
    a.memory.write(0, &pattern(1, LEN));
    assert_eq!(a.run(&pair, Operation::Write(region.remote(9)), LEN), Status::Success);
    let mut found = vec![1; LEN + 9];
    region.read(0, &mut found);
    assert!(found == [vec![0; 9], pattern(1, LEN)].concat());
    region.write(0, &pattern(2, LEN));
    assert_eq!(a.run(&pair, Operation::Read(region.remote(0)), LEN), Status::Success);
    assert!(a.bytes(0, LEN) == pattern(2, LEN));
    assert_eq!(shortcuts(), 2);
    assert_eq!(a.run(&pair, Operation::Write(region.remote(10)), LEN), Status::RemoteAccess);

    let read_only = b.domain.register_mappable(8, Access::REMOTE_READ).unwrap();
    let (pair, _target) = a.connect(&b);
    assert_eq!(a.run(&pair, Operation::Write(read_only.remote(0)), 8), Status::RemoteAccess);

    let ((pair, _target), at) = (a.connect(&b), region.remote(0));
    drop(region);
    assert_eq!(a.run(&pair, Operation::Read(at), 8), Status::RemoteAccess);
    assert_eq!(shortcuts(), 2);
}

#[test]
fn more_mappable_regions_than_stay_mapped_are_told_apart() {
    let net = Net::new();
    let (a, b) = (net.node(), net.node());
    let (pair, _target) = a.connect(&b);
    let make = |seed| {
        let region = b.domain.register_mappable(16, EVERYTHING).unwrap();
        region.write(0, &pattern(seed, 16));
        region
    };
    let regions: Vec<_> = (0..70).map(make).collect();
    for seed in (0..70).chain(0..70) {
        assert_eq!(a.run(&pair, Operation::Read(regions[seed].remote(0)), 16), Status::Success);
        assert_eq!(a.bytes(0, 16), pattern(seed, 16));
    }
    assert_eq!(net.snapshot().totals.shortcut_operations, 140);
    let refusal = b.domain.register_mappable(usize::MAX / 4, EVERYTHING).unwrap_err();
    assert_eq!(refusal.errno(), libc::ENOMEM);
}

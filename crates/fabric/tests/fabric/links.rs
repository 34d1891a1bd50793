//! Lanes, dedicated rings, and the queue pairs that share them.

use std::fs;

use cordage_fabric::*;

use crate::node::*;

#[test]
fn messages_stay_whole_and_in_order_while_the_link_changes_rings() {
    let net = Net::new();
    let (a, b) = (net.node(), net.node());
    let (sender, receiver) = a.connect(&b);
    let mut sent = 0;
    let mut burst = || {
        let lens: Vec<_> = (sent..sent + 32).map(|n| n * 7919 % 50_000).collect();
        for (slot, len) in lens.iter().enumerate() {
            let at = slot << 16;
            a.memory.write(at, &pattern(sent + slot, *len));
            receiver.post_receive(slot as u64, &[b.memory.piece(at..at + len)]).unwrap();
            let list = [a.memory.piece(at..at + len)];
            sender.post_send(&SendRequest::new(slot as u64, Operation::Send, &list)).unwrap();
        }
        for (slot, len) in lens.iter().enumerate() {
            for completion in [a.next(), b.next()] {
                assert_eq!((completion.id, completion.status), (slot as u64, Status::Success));
            }
            assert_eq!(b.bytes(slot << 16, *len), pattern(sent + slot, *len));
        }
        sent += lens.len();
    };
    for _ in 0..2 {
        until("promotion", || {
            burst();
            (net.dedicated_links() > 0).then_some(())
        });
        burst();
        until("demotion", || {
            std::thread::sleep(std::time::Duration::from_millis(10));
            (net.dedicated_links() == 0).then_some(())
        });
    }
    burst();
    assert_eq!(net.snapshot().totals.retries, 0);
}

#[test]
fn a_small_message_does_not_wait_for_another_pairs_bulk() {
    let net = Net::new();
    let (a, b) = (net.node(), net.node());
    let ((bulk, bulk_target), (small, _small_target)) = (a.connect(&b), a.connect(&b));
    let write = Operation::WriteWithImmediate(b.memory.remote(0), 0);
    // However late the small one is posted, no more than these can be ahead of it.
    (0..10).for_each(|id| bulk_target.post_receive(id, &[]).unwrap());
    let list = [a.memory.piece(0..4 << 20)];
    bulk.post_batch((0..100).map(|id| SendRequest::new(id, write, &list))).unwrap();
    let add = Operation::FetchAdd(b.memory.remote(0), 1);
    small.post_send(&SendRequest::new(100, add, &[a.memory.piece(0..8)])).unwrap();
    (10..100).for_each(|id| bulk_target.post_receive(id, &[]).unwrap());
    let place = (0..=100).position(|_| a.next().id == 100).unwrap();
    assert!(place < 50, "it completed after {place} of 100 bulk writes");
}

#[test]
fn a_peer_that_leaves_gives_retry_exceeded_and_frees_its_lane() {
    let net = Net::new();
    let (a, b) = (net.node(), net.node());
    let (mine, theirs) = a.connect(&b);
    let read = Operation::Read(b.memory.remote(0));
    assert_eq!(a.run(&mine, Operation::FetchAdd(b.memory.remote(0), 1), 8), Status::Success);
    drop((theirs, b));
    assert_eq!(a.run(&mine, read, 8), Status::RetryExceeded);
    until("the lane to be freed", || net.snapshot().endpoints[0].links.is_empty().then_some(()));
    assert_eq!(fs::read_dir(net.0.path()).unwrap().count(), 4);
}

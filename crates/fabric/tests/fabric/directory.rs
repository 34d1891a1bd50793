//! The fabric directory.

use std::fs;

use cordage_fabric::status::Snapshot;
use cordage_fabric::*;

use crate::node::*;

#[test]
fn endpoints_come_and_go_at_once_and_leave_only_their_totals() {
    let net = Net::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..10 {
                    let node = net.node();
                    let (pair, _target) = node.connect(&node);
                    assert_eq!(
                        node.run(&pair, Operation::Write(node.memory.remote(8)), 8),
                        Status::Success
                    );
                }
            });
        }
    });
    let Snapshot { endpoints, totals, .. } = net.snapshot();
    assert!(endpoints.is_empty());
    assert_eq!((totals.messages_sent, totals.bytes_received), (40, 320));
    assert_eq!(fs::read_dir(net.0.path()).unwrap().count(), 1);
}

#[test]
fn another_layout_is_refused_and_left_alone() {
    let net = Net::new();
    let file = net.0.path().join("directory");
    fs::write(&file, "something else").unwrap();
    assert!(matches!(Device::open(&net.options()), Err(Error::Version(_))));
    assert_eq!(fs::read_to_string(&file).unwrap(), "something else");
}

#[test]
fn numbers_rest_before_they_are_used_again() {
    let net = Net::new();
    let node = net.node();
    let numbers: Vec<_> = (0..2000).map(|_| node.pair(Service::Rc).number()).collect();
    assert!(numbers.windows(500).all(|run| !run[1..].contains(&run[0])));
    assert!(numbers.iter().all(|number| number.abs_diff(numbers[0]) < 1024), "one block is enough");
}

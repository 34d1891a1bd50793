//! The parts that do no I/O, and the rings against a driver in the same process.

mod bridge;
mod frames;
mod queue;
mod rings;

use cordage_policy::Config;

use crate::forwarding::{Frame, MAX_PORTS, Meta, Tenants};
use crate::report::{Bulletin, Counters, Drops, Kind, State, Summary};

fn tenants(policy: &str) -> Tenants {
    let mut tenants = Tenants::default();
    tenants.load(&Config::parse(policy, |_| None).unwrap());
    tenants
}

fn frame(source: usize, bytes: &[u8]) -> Frame<'_> {
    Frame { meta: Meta { source, tci: 1, ..Meta::default() }, bytes }
}

#[test]
fn the_longest_bulletin_can_be_posted() {
    let n = u64::MAX;
    let drops: Drops = postcard::from_bytes(&postcard::to_stdvec(&[n; 9]).unwrap()).unwrap();
    let [sent_frames, sent_bytes, received_frames, received_bytes, throttled] = [n; 5];
    let counters =
        Counters { sent_frames, sent_bytes, received_frames, received_bytes, throttled, drops };
    let (port, owner) = ("p".repeat(crate::options::MAX_NAME), Some("t".repeat(64)));
    let (switch, kind, state) = (port.clone(), Kind::Peer, State::Up);
    let ports = vec![Summary { port, owner, kind, state, addresses: n, counters }; MAX_PORTS];
    let directory = tempfile::tempdir().unwrap();
    let options = cordage_fabric::Options::in_directory(directory.path().join("fabric"));
    let device = cordage_fabric::Device::open(&options).unwrap();
    device.post_bulletin(&Bulletin { switch, ports }.encode()).unwrap();
    let snapshot = cordage_fabric::Fabric::open(&options).unwrap().snapshot().unwrap();
    let rows = crate::report::sections(&snapshot.endpoints).map(|section| section.rows.len());
    assert_eq!(rows.collect::<Vec<_>>(), [MAX_PORTS; 2]);
}

#[test]
fn vlans_are_read_as_people_write_them() {
    let read = |text: &str| text.parse::<crate::Vlans>().map(|set| set.to_string());
    assert_eq!(read(" 20 - 29, 10,30").unwrap(), "10,20-30");
    assert_eq!(read("ALL").unwrap(), "1-4094");
    assert!(["0", "4095", "9-3", "", "1,,2"].into_iter().all(|text| read(text).is_err()));
}

//! The connection manager against a capture of Linux's, in scripted exchanges and over lossy links.

mod capture;
mod exchanges;
mod simulation;

use std::net::IpAddr;
use std::time::Duration;

use cordage_cm::{Config, ConnectionId, Manager, Offer, Route, Transport, ip};

const SERVICE: u64 = 0x0106_1c06;
const LOCALHOST: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

/// A peer's address is its place in a list of managers.
type Node = Manager<usize>;

fn config(seed: u64) -> Config {
    Config::new(0x1000 + seed, seed)
}

fn offer(qpn: u32, private_data: &[u8]) -> Offer {
    let mut offer = Offer::default();
    offer.qpn = qpn;
    offer.private_data = private_data.to_vec();
    offer
}

fn route() -> Route {
    let mut route = Route { mtu: 5, pkey: 0xffff, ..Route::default() };
    route.path.ack_timeout = 17;
    route
}

fn addressed(qpn: u32, destination: IpAddr, private_data: &[u8]) -> Offer {
    let header = ip::Header { source: (destination, 40000).into(), destination };
    offer(qpn, &[&header.encode(), private_data].concat())
}

fn connect(
    node: &mut Node,
    now: Duration,
    peer: usize,
    transport: Transport,
    qpn: u32,
) -> ConnectionId {
    node.connect(now, peer, SERVICE, transport, route(), &addressed(qpn, LOCALHOST, b"hello"))
        .unwrap()
}

//! The queue pair attributes that follow from a connection's terms, as Linux sets them.

use cordage_cm::wire::Path;
use cordage_cm::{Negotiated, Route};
use cordage_transport::{Access, Address, Attributes, Mask, Mtu, Service, State};

use super::Error;
use crate::Port;

/// The Q_Key of datagram services and multicast groups.
pub(super) const QKEY: u32 = 0x0123_4567;
/// About half a second, as on Linux's RoCE devices. It is also the length of timewait.
const ACK_TIMEOUT: u8 = 17;
/// `IBV_RATE_100_GBPS`.
const RATE: u8 = 16;

/// The way from a port to the processes of its own host.
pub(super) fn route(port: Port) -> Route {
    let mut path = Path::default();
    (path.local_lid, path.remote_lid) = (port.lid, port.lid);
    (path.local_gid, path.remote_gid) = (port.gid.0, port.gid.0);
    (path.rate, path.subnet_local, path.ack_timeout) = (RATE, true, ACK_TIMEOUT);
    Route { path, mtu: Mtu::B4096 as u8, pkey: 0xffff }
}

/// The same route, to the port with another LID.
pub(super) fn towards(mut route: Route, lid: u16) -> Route {
    (route.path.remote_lid, route.path.remote_gid) = (lid, Port::with_lid(lid).gid.0);
    route
}

/// The same route, from this port. A request that was made before anybody listened names another.
pub(super) fn starting_at(mut route: Route, port: Port) -> Route {
    (route.path.local_lid, route.path.local_gid) = (port.lid, port.gid.0);
    route
}

pub(super) fn address(route: &Route) -> Address {
    Address { service_level: route.path.service_level, ..Address::to(route.path.remote_lid) }
}

pub(super) fn attributes(
    state: State,
    service: Service,
    terms: Option<&Negotiated>,
) -> Result<(Attributes, Mask), Error> {
    let mut attributes = Attributes::default();
    (attributes.state, attributes.port) = (state, 1);
    let when = |wanted, mask| if wanted { mask } else { Mask::empty() };
    let mask = match (state, terms.and_then(|terms| Some((terms, terms.remote_qpn?)))) {
        (State::Init, _) if service == Service::Ud => {
            attributes.qkey = QKEY;
            Mask::PKEY_INDEX | Mask::PORT | Mask::QKEY
        }
        (State::Rtr, _) if service == Service::Ud => Mask::empty(),
        (State::Rts, _) if service == Service::Ud => Mask::SEND_PSN,
        (State::Init, _) => {
            attributes.access = match terms {
                None => Access::empty(),
                Some(terms) if terms.responder_resources == 0 => Access::REMOTE_WRITE,
                Some(_) => Access::REMOTE,
            };
            Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS
        }
        (State::Rtr, Some((terms, peer_qp))) => {
            attributes.address = address(&terms.route);
            attributes.mtu = Mtu::from_code(terms.route.mtu.into()).unwrap_or_default();
            attributes.peer_qp = peer_qp;
            attributes.receive_psn = terms.receive_psn;
            attributes.max_peer_reads = terms.responder_resources;
            let responds = matches!(service, Service::Rc | Service::XrcReceive);
            Mask::ADDRESS
                | Mask::MTU
                | Mask::PEER_QP
                | Mask::RECEIVE_PSN
                | when(responds, Mask::MAX_PEER_READS | Mask::RNR_TIMER)
        }
        (State::Rts, Some((terms, _))) => {
            attributes.send_psn = terms.send_psn;
            attributes.timeout = terms.route.path.ack_timeout;
            attributes.retries = terms.retry_count;
            attributes.rnr_retries = terms.rnr_retry_count;
            attributes.max_reads = terms.initiator_depth;
            let requests = matches!(service, Service::Rc | Service::XrcSend);
            Mask::SEND_PSN
                | when(service.is_reliable(), Mask::TIMEOUT)
                | when(requests, Mask::RETRIES | Mask::RNR_RETRIES | Mask::MAX_READS)
        }
        _ => return Err(Error::invalid("the connection has no attributes for that state")),
    };
    Ok((attributes, mask | Mask::STATE))
}

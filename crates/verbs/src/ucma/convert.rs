//! Between the fabric's connection types and the kernel's structures.

use std::ffi::c_int;

use cordage_abi::ucma::event::*;
use cordage_abi::ucma::*;
use cordage_fabric::connection::{Event, Id, Offer, Route, ServiceStatus, service_id};
use cordage_fabric::{Address, Attributes, Mask};

use super::address;

const PORT: u8 = 1;
/// The selector of a path record that means "exactly this".
const EXACTLY: u8 = 2;

pub fn offer(param: &rdma_ucm_conn_param, ece: rdma_ucm_ece) -> Offer {
    let mut offer = Offer::default();
    offer.qpn = param.qp_num;
    offer.qkey = param.qkey;
    offer.responder_resources = param.responder_resources;
    offer.initiator_depth = param.initiator_depth;
    offer.retry_count = param.retry_count;
    offer.rnr_retry_count = param.rnr_retry_count;
    offer.flow_control = param.flow_control != 0;
    offer.srq = param.srq != 0;
    offer.vendor = ece.vendor_id;
    offer.vendor_options = ece.attr_mod;
    offer.private_data = param.private_data[..param.private_data_len.into()].to_vec();
    offer
}

/// An event of `id` as the kernel would report it, but for the handle and the uid.
pub fn event(id: &Id, event: Event) -> Option<rdma_ucm_event_resp> {
    let mut bare = Offer::default();
    let (code, status, offer) = match event {
        Event::Requested { offer, .. } => (RDMA_CM_EVENT_CONNECT_REQUEST, 0, offer),
        Event::Replied(offer) => (RDMA_CM_EVENT_CONNECT_RESPONSE, 0, offer),
        Event::Established => (RDMA_CM_EVENT_ESTABLISHED, 0, bare),
        Event::Rejected { reason, private_data } => {
            bare.private_data = private_data;
            (RDMA_CM_EVENT_REJECTED, reason.0.into(), bare)
        }
        Event::Resolved { status: ServiceStatus::VALID, offer } => {
            (RDMA_CM_EVENT_ESTABLISHED, 0, offer)
        }
        Event::Resolved { status, offer } => (RDMA_CM_EVENT_UNREACHABLE, status.0.into(), offer),
        Event::Unreachable => (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT, bare),
        Event::Disconnected { timed_out: true } => {
            (RDMA_CM_EVENT_DISCONNECTED, -libc::ETIMEDOUT, bare)
        }
        Event::Disconnected { timed_out: false } => (RDMA_CM_EVENT_DISCONNECTED, 0, bare),
        Event::TimewaitOver => (RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, bare),
        _ => return None,
    };
    let mut private_data = [0; 256];
    private_data[..offer.private_data.len()].copy_from_slice(&offer.private_data);
    let private_data_len = offer.private_data.len() as u8;

    let mut response = plain_event(code, status);
    response.ece = rdma_ucm_ece { vendor_id: offer.vendor, attr_mod: offer.vendor_options };
    if id.is_datagram() {
        let (qp_num, qkey, ah_attr) = (offer.qpn, offer.qkey, address_vector(&id.peer_port()));
        response.param.ud = rdma_ucm_ud_param {
            qp_num,
            qkey,
            ah_attr,
            private_data,
            private_data_len,
            reserved: [0; _],
        };
    } else {
        // The two depths are given from the reader's side: what the peer issues, it has to serve.
        response.param.conn = rdma_ucm_conn_param {
            qp_num: offer.qpn,
            qkey: 0,
            private_data,
            private_data_len,
            srq: offer.srq.into(),
            responder_resources: offer.initiator_depth,
            initiator_depth: offer.responder_resources,
            flow_control: offer.flow_control.into(),
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
            valid: 0,
        };
    }
    Some(response)
}

pub fn plain_event(event: u32, status: c_int) -> rdma_ucm_event_resp {
    rdma_ucm_event_resp { event, status, ..Default::default() }
}

pub fn joined(group: &Address, qkey: u32) -> rdma_ucm_event_resp {
    let mut response = plain_event(RDMA_CM_EVENT_MULTICAST_JOIN, 0);
    response.param.ud = rdma_ucm_ud_param {
        qp_num: 0xff_ffff,
        qkey,
        ah_attr: address_vector(group),
        ..Default::default()
    };
    response
}

/// The event that a program writes to itself. Its argument takes the place of the first two words.
pub fn written(command: &rdma_ucm_write_cm_event) -> rdma_ucm_event_resp {
    let mut response = plain_event(command.event, command.status);
    let bytes = command.arg.to_ne_bytes();
    let word = |at: usize| u32::from_ne_bytes(std::array::from_fn(|index| bytes[at + index]));
    response.param.ud = rdma_ucm_ud_param { qp_num: word(0), qkey: word(4), ..Default::default() };
    response
}

fn address_vector(address: &Address) -> ib_uverbs_ah_attr {
    let global = address.global.unwrap_or_default();
    ib_uverbs_ah_attr {
        grh: ib_uverbs_global_route {
            dgid: global.gid.0,
            flow_label: global.flow_label,
            sgid_index: global.source_index,
            hop_limit: global.hop_limit,
            traffic_class: global.traffic_class,
            reserved: 0,
        },
        dlid: address.lid,
        sl: address.service_level,
        is_global: address.global.is_some().into(),
        port_num: PORT,
        ..Default::default()
    }
}

pub fn attributes(attributes: &Attributes, mask: Mask) -> ib_uverbs_qp_attr {
    ib_uverbs_qp_attr {
        qp_attr_mask: mask.bits(),
        qp_state: attributes.state as u32,
        path_mtu: attributes.mtu as u32,
        qkey: attributes.qkey,
        rq_psn: attributes.receive_psn,
        sq_psn: attributes.send_psn,
        dest_qp_num: attributes.peer_qp,
        qp_access_flags: attributes.access.bits(),
        ah_attr: address_vector(&attributes.address),
        pkey_index: attributes.pkey_index,
        max_rd_atomic: attributes.max_reads,
        max_dest_rd_atomic: attributes.max_peer_reads,
        min_rnr_timer: attributes.rnr_timer,
        port_num: attributes.port,
        timeout: attributes.timeout,
        retry_cnt: attributes.retries,
        rnr_retry: attributes.rnr_retries,
        ..Default::default()
    }
}

/// The device's GUID and port, or zeroes while the id is on none. librdmacm finds the device by GUID.
fn device(id: &Id) -> (u64, u8) {
    id.guid().map_or((0, 0), |guid| (guid.to_be(), PORT))
}

pub fn route(id: &Id) -> rdma_ucm_query_route_resp {
    let ((node_guid, port_num), Route { path, mtu, pkey }) = (device(id), id.route());
    let num_paths = id.is_routed().into();
    let mut response = rdma_ucm_query_route_resp {
        node_guid,
        port_num,
        num_paths,
        ibdev_index: u32::MAX,
        ..Default::default()
    };
    address::put(id.local_address(), &mut response.src_addr);
    address::put(id.peer_address(), &mut response.dst_addr);
    response.ib_route[0] = ib_user_path_rec {
        dgid: path.remote_gid,
        sgid: path.local_gid,
        dlid: path.remote_lid.to_be(),
        slid: path.local_lid.to_be(),
        raw_traffic: 0,
        flow_label: path.flow_label.to_be(),
        reversible: 1,
        mtu: mtu.into(),
        pkey: pkey.to_be(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        numb_path: 1,
        sl: path.service_level,
        mtu_selector: EXACTLY,
        rate_selector: EXACTLY,
        rate: path.rate,
        packet_life_time_selector: EXACTLY,
        packet_life_time: path.ack_timeout.saturating_sub(1),
        preference: 0,
    };
    response
}

/// The two ends, as IP addresses or as GIDs.
pub fn ends(id: &Id, as_gids: bool) -> rdma_ucm_query_addr_resp {
    let ((node_guid, port_num), Route { path, pkey, .. }) = (device(id), id.route());
    let mut response = rdma_ucm_query_addr_resp {
        node_guid,
        port_num,
        pkey: pkey.to_be(),
        ibdev_index: u32::MAX,
        ..Default::default()
    };
    let put = |address: Option<std::net::SocketAddr>, gid, bytes: &mut [u8]| match as_gids {
        true => address::put_gid(
            gid,
            pkey,
            service_id(id.space() as u16, address.map_or(0, |it| it.port())),
            bytes,
        ),
        false => address::put(address, bytes),
    };
    response.src_size = put(id.local_address(), path.local_gid, &mut response.src_addr);
    response.dst_size = put(id.peer_address(), path.remote_gid, &mut response.dst_addr);
    response
}

pub fn path(id: &Id) -> ibv_path_data {
    let record = route(id).ib_route[0];
    let port = id.peer_address().map_or(0, |address| address.port());
    ibv_path_data {
        flags: IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL,
        reserved: 0,
        path: ibv_path_record {
            service_id: service_id(id.space() as u16, port).to_be(),
            dgid: record.dgid,
            sgid: record.sgid,
            dlid: record.dlid,
            slid: record.slid,
            flowlabel_hoplimit: (u32::from_be(record.flow_label) << 8
                | u32::from(record.hop_limit))
            .to_be(),
            tclass: record.traffic_class,
            reversible_numpath: 0x81,
            pkey: record.pkey,
            qosclass_sl: u16::from(record.sl).to_be(),
            mtu: EXACTLY << 6 | record.mtu as u8,
            rate: EXACTLY << 6 | record.rate,
            packetlifetime: EXACTLY << 6 | record.packet_life_time,
            ..Default::default()
        },
    }
}

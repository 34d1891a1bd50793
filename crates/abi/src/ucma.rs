//! The commands that librdmacm writes to `/dev/infiniband/rdma_cm`, from `<rdma/rdma_user_cm.h>`.
//!
//! A command is an [`rdma_ucm_cmd_hdr`] and a body, whose `response` is the address to answer at.
//! An answer that is a single handle or count is a `u32`. Socket addresses are left as bytes, and
//! GUIDs, LIDs, P_Keys and path records are big-endian. No structure has implicit padding.

#![allow(non_camel_case_types, missing_docs)]

layouts! {
    struct rdma_ucm_cmd_hdr {
        cmd: u32,
        r#in: u16,
        out: u16,
    }

    struct rdma_ucm_create_id {
        uid: u64,
        response: u64,
        ps: u16,
        qp_type: u8,
        reserved: [u8; 5],
    }

    struct rdma_ucm_destroy_id {
        response: u64,
        id: u32,
        reserved: u32,
    }

    struct rdma_ucm_bind_ip {
        response: u64,
        addr: [u8; 28],
        id: u32,
    }

    struct rdma_ucm_bind {
        id: u32,
        addr_size: u16,
        reserved: u16,
        addr: [u8; 128],
    }

    struct rdma_ucm_resolve_ip {
        src_addr: [u8; 28],
        dst_addr: [u8; 28],
        id: u32,
        timeout_ms: u32,
    }

    struct rdma_ucm_resolve_addr {
        id: u32,
        timeout_ms: u32,
        src_size: u16,
        dst_size: u16,
        reserved: u32,
        src_addr: [u8; 128],
        dst_addr: [u8; 128],
    }

    struct rdma_ucm_resolve_route {
        id: u32,
        timeout_ms: u32,
    }

    struct rdma_ucm_query {
        response: u64,
        id: u32,
        option: u32,
    }

    struct ib_user_path_rec {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        raw_traffic: u32,
        flow_label: u32,
        reversible: u32,
        mtu: u32,
        pkey: u16,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    struct rdma_ucm_query_route_resp {
        node_guid: u64,
        ib_route: [ib_user_path_rec; 2],
        src_addr: [u8; 28],
        dst_addr: [u8; 28],
        num_paths: u32,
        port_num: u8,
        reserved: [u8; 3],
        ibdev_index: u32,
        reserved1: u32,
    }

    struct rdma_ucm_query_addr_resp {
        node_guid: u64,
        port_num: u8,
        reserved: u8,
        pkey: u16,
        src_size: u16,
        dst_size: u16,
        src_addr: [u8; 128],
        dst_addr: [u8; 128],
        ibdev_index: u32,
        reserved1: u32,
    }

    struct rdma_ucm_query_path_resp {
        num_paths: u32,
        reserved: u32,
    }

    struct ibv_path_record {
        service_id: u64,
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        flowlabel_hoplimit: u32,
        tclass: u8,
        reversible_numpath: u8,
        pkey: u16,
        qosclass_sl: u16,
        mtu: u8,
        rate: u8,
        packetlifetime: u8,
        preference: u8,
        reserved: [u8; 6],
    }

    struct ibv_path_data {
        flags: u32,
        reserved: u32,
        path: ibv_path_record,
    }

    struct ib_uverbs_global_route {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
    }

    struct ib_uverbs_ah_attr {
        grh: ib_uverbs_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }

    struct ib_uverbs_qp_attr {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: ib_uverbs_ah_attr,
        alt_ah_attr: ib_uverbs_ah_attr,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }

    struct rdma_ucm_conn_param {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; 256],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }

    struct rdma_ucm_ud_param {
        qp_num: u32,
        qkey: u32,
        ah_attr: ib_uverbs_ah_attr,
        private_data: [u8; 256],
        private_data_len: u8,
        reserved: [u8; 7],
    }

    struct rdma_ucm_ece {
        vendor_id: u32,
        attr_mod: u32,
    }

    struct rdma_ucm_connect {
        conn_param: rdma_ucm_conn_param,
        id: u32,
        reserved: u32,
        ece: rdma_ucm_ece,
    }

    struct rdma_ucm_listen {
        id: u32,
        backlog: u32,
    }

    struct rdma_ucm_accept {
        uid: u64,
        conn_param: rdma_ucm_conn_param,
        id: u32,
        reserved: u32,
        ece: rdma_ucm_ece,
    }

    struct rdma_ucm_reject {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; 256],
    }

    struct rdma_ucm_disconnect {
        id: u32,
    }

    struct rdma_ucm_init_qp_attr {
        response: u64,
        id: u32,
        qp_state: u32,
    }

    struct rdma_ucm_notify {
        id: u32,
        event: u32,
    }

    struct rdma_ucm_join_ip_mcast {
        response: u64,
        uid: u64,
        addr: [u8; 28],
        id: u32,
    }

    struct rdma_ucm_join_mcast {
        response: u64,
        uid: u64,
        id: u32,
        addr_size: u16,
        join_flags: u16,
        addr: [u8; 128],
    }

    struct rdma_ucm_get_event {
        response: u64,
    }

    union rdma_ucm_event_param {
        conn: rdma_ucm_conn_param,
        ud: rdma_ucm_ud_param,
    }

    struct rdma_ucm_event_resp {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        param: rdma_ucm_event_param,
        reserved: u32,
        ece: rdma_ucm_ece,
    }

    struct rdma_ucm_set_option {
        optval: u64,
        id: u32,
        level: u32,
        optname: u32,
        optlen: u32,
    }

    struct rdma_ucm_migrate_id {
        response: u64,
        id: u32,
        fd: u32,
    }
}

constants! {
    RDMA_USER_CM_CMD_CREATE_ID: u32 = 0;
    RDMA_USER_CM_CMD_DESTROY_ID: u32 = 1;
    RDMA_USER_CM_CMD_BIND_IP: u32 = 2;
    RDMA_USER_CM_CMD_RESOLVE_IP: u32 = 3;
    RDMA_USER_CM_CMD_RESOLVE_ROUTE: u32 = 4;
    RDMA_USER_CM_CMD_QUERY_ROUTE: u32 = 5;
    RDMA_USER_CM_CMD_CONNECT: u32 = 6;
    RDMA_USER_CM_CMD_LISTEN: u32 = 7;
    RDMA_USER_CM_CMD_ACCEPT: u32 = 8;
    RDMA_USER_CM_CMD_REJECT: u32 = 9;
    RDMA_USER_CM_CMD_DISCONNECT: u32 = 10;
    RDMA_USER_CM_CMD_INIT_QP_ATTR: u32 = 11;
    RDMA_USER_CM_CMD_GET_EVENT: u32 = 12;
    RDMA_USER_CM_CMD_GET_OPTION: u32 = 13;
    RDMA_USER_CM_CMD_SET_OPTION: u32 = 14;
    RDMA_USER_CM_CMD_NOTIFY: u32 = 15;
    RDMA_USER_CM_CMD_JOIN_IP_MCAST: u32 = 16;
    RDMA_USER_CM_CMD_LEAVE_MCAST: u32 = 17;
    RDMA_USER_CM_CMD_MIGRATE_ID: u32 = 18;
    RDMA_USER_CM_CMD_QUERY: u32 = 19;
    RDMA_USER_CM_CMD_BIND: u32 = 20;
    RDMA_USER_CM_CMD_RESOLVE_ADDR: u32 = 21;
    RDMA_USER_CM_CMD_JOIN_MCAST: u32 = 22;

    RDMA_USER_CM_QUERY_ADDR: u32 = 0;
    RDMA_USER_CM_QUERY_PATH: u32 = 1;
    RDMA_USER_CM_QUERY_GID: u32 = 2;

    RDMA_OPTION_ID: u32 = 0;
    RDMA_OPTION_IB: u32 = 1;

    RDMA_OPTION_ID_TOS: u32 = 0;
    RDMA_OPTION_ID_REUSEADDR: u32 = 1;
    RDMA_OPTION_ID_AFONLY: u32 = 2;
    RDMA_OPTION_ID_ACK_TIMEOUT: u32 = 3;
    RDMA_OPTION_IB_PATH: u32 = 1;

    RDMA_MC_JOIN_FLAG_RESERVED: u16 = 2;
    IB_PATH_GMP: u32 = 1;
    IB_PATH_PRIMARY: u32 = 2;
    IB_PATH_BIDIRECTIONAL: u32 = 0x28;
}

/// `enum rdma_cm_event_type` of `<rdma/rdma_cma.h>`, which cannot be included beside the kernel's header.
pub mod event {
    constants! {
        RDMA_CM_EVENT_ADDR_RESOLVED: u32 = 0;
        RDMA_CM_EVENT_ADDR_ERROR: u32 = 1;
        RDMA_CM_EVENT_ROUTE_RESOLVED: u32 = 2;
        RDMA_CM_EVENT_CONNECT_REQUEST: u32 = 4;
        RDMA_CM_EVENT_CONNECT_RESPONSE: u32 = 5;
        RDMA_CM_EVENT_UNREACHABLE: u32 = 7;
        RDMA_CM_EVENT_REJECTED: u32 = 8;
        RDMA_CM_EVENT_ESTABLISHED: u32 = 9;
        RDMA_CM_EVENT_DISCONNECTED: u32 = 10;
        RDMA_CM_EVENT_MULTICAST_JOIN: u32 = 12;
        RDMA_CM_EVENT_MULTICAST_ERROR: u32 = 13;
        RDMA_CM_EVENT_TIMEWAIT_EXIT: u32 = 15;
    }
}

// What follows is newer than Debian 12's headers, so the test cannot check it.

pub const RDMA_USER_CM_CMD_RESOLVE_IB_SERVICE: u32 = 23;
pub const RDMA_USER_CM_CMD_WRITE_CM_EVENT: u32 = 24;
pub const RDMA_CM_EVENT_USER: u32 = 18;
pub const RDMA_CM_EVENT_INTERNAL: u32 = 19;

/// The start of the command. The rest of the union that `arg` is in goes unused.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct rdma_ucm_write_cm_event {
    pub id: u32,
    pub reserved: u32,
    pub event: u32,
    pub status: i32,
    pub arg: u64,
}

#[cfg(test)]
mod tests {
    use crate::verbs::tests::check;

    #[test]
    fn layouts_and_constants_match_the_system_headers() {
        check(&["infiniband/sa.h", "rdma/rdma_user_cm.h"], super::LAYOUTS, super::CONSTANTS);
        check(&["rdma/rdma_cma.h"], [], super::event::CONSTANTS);
    }

    #[test]
    fn no_structure_has_padding() {
        for layout in super::LAYOUTS.iter().filter(|layout| layout.name != "rdma_ucm_event_param") {
            assert_eq!(
                layout.fields.iter().map(|field| field.2).sum::<usize>(),
                layout.size,
                "{}",
                layout.name
            );
        }
    }
}

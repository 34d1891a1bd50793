//! The symbols and version nodes of the stand-in `libibverbs.so.1`.
//!
//! It exports every public verb that takes a device or an object. The loader finds the rest in
//! the stock library: helpers such as `ibv_wc_status_str`, the providers' private interface, and
//! the `IBVERBS_1.0` forms of verbs that `IBVERBS_1.1` replaced.

use std::ffi::CStr;
use std::ops::RangeInclusive;

/// The name by which the stand-in needs the stock library. The launcher decides what it leads to.
pub const STOCK_LIBRARY: &str = "libcordage-stock-verbs.so";

/// The `N` of the `IBVERBS_1.N` nodes to declare, with room for releases to come.
pub const PUBLIC_NODES: RangeInclusive<u32> = 0..=31;

/// The `N` of the `IBVERBS_PRIVATE_N` nodes to declare. They are empty: the loader only checks
/// that a node exists in the library of that name, then looks for the symbol everywhere.
pub const PRIVATE_NODES: RangeInclusive<u32> = 17..=127;

/// The exported verbs by version node, as of rdma-core 65.
pub const VERBS: &[(&CStr, &[&str])] = &[
    (c"IBVERBS_1.0", &["ibv_create_comp_channel", "ibv_destroy_comp_channel"]),
    (
        c"IBVERBS_1.1",
        &[
            "ibv_ack_async_event",
            "ibv_ack_cq_events",
            "ibv_alloc_pd",
            "ibv_attach_mcast",
            "ibv_close_device",
            "ibv_create_ah",
            "ibv_create_ah_from_wc",
            "ibv_create_cq",
            "ibv_create_qp",
            "ibv_create_srq",
            "ibv_dealloc_pd",
            "ibv_dereg_mr",
            "ibv_destroy_ah",
            "ibv_destroy_cq",
            "ibv_destroy_qp",
            "ibv_destroy_srq",
            "ibv_detach_mcast",
            "ibv_fork_init",
            "ibv_free_device_list",
            "ibv_get_async_event",
            "ibv_get_cq_event",
            "ibv_get_device_guid",
            "ibv_get_device_list",
            "ibv_get_device_name",
            "ibv_init_ah_from_wc",
            "ibv_modify_qp",
            "ibv_modify_srq",
            "ibv_open_device",
            "ibv_query_device",
            "ibv_query_gid",
            "ibv_query_pkey",
            "ibv_query_port",
            "ibv_query_qp",
            "ibv_query_srq",
            "ibv_reg_mr",
            "ibv_rereg_mr",
            "ibv_resize_cq",
            "ibv_resolve_eth_l2_from_gid",
        ],
    ),
    (c"IBVERBS_1.5", &["ibv_get_pkey_index"]),
    (c"IBVERBS_1.6", &["ibv_qp_to_qp_ex"]),
    (c"IBVERBS_1.7", &["ibv_reg_mr_iova"]),
    (c"IBVERBS_1.8", &["ibv_reg_mr_iova2"]),
    (c"IBVERBS_1.9", &["ibv_get_device_index"]),
    (
        c"IBVERBS_1.10",
        &[
            "ibv_import_device",
            "ibv_import_mr",
            "ibv_import_pd",
            "ibv_query_ece",
            "ibv_set_ece",
            "ibv_unimport_mr",
            "ibv_unimport_pd",
        ],
    ),
    (c"IBVERBS_1.11", &["_ibv_query_gid_ex", "_ibv_query_gid_table"]),
    (c"IBVERBS_1.12", &["ibv_reg_dmabuf_mr"]),
    (c"IBVERBS_1.13", &["ibv_import_dm", "ibv_is_fork_initialized", "ibv_unimport_dm"]),
    (c"IBVERBS_1.14", &["ibv_query_qp_data_in_order"]),
    (c"IBVERBS_1.15", &["ibv_alloc_dmah", "ibv_dealloc_dmah", "ibv_reg_mr_ex"]),
    (c"IBVERBS_1.16", &["ibv_dm_export_dmabuf_fd", "ibv_query_port_speed"]),
    (c"IBVERBS_1.17", &["ibv_alloc_buf", "ibv_free_buf", "ibv_reg_buf_mr"]),
    (
        c"IBVERBS_1.18",
        &[
            "_ibv_query_comp_cntr_caps",
            "ibv_create_comp_cntr",
            "ibv_destroy_comp_cntr",
            "ibv_export_buf_dmabuf_fd",
            "ibv_inc_comp_cntr",
            "ibv_inc_err_comp_cntr",
            "ibv_qp_attach_comp_cntr",
            "ibv_read_comp_cntr",
            "ibv_read_err_comp_cntr",
            "ibv_set_comp_cntr",
            "ibv_set_err_comp_cntr",
        ],
    ),
];

/// The version node of an exported verb.
pub fn version_of(verb: &str) -> Option<&'static CStr> {
    VERBS.iter().find(|(_, verbs)| verbs.contains(&verb)).map(|&(node, _)| node)
}

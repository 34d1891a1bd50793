//! What the device and its port say about themselves.

use std::mem::offset_of;

use cordage_abi::view::PORT_CAPABILITIES;
use fabric::Ethernet;
use fabric::limits::*;
use rustix::time::{ClockId, clock_gettime};

use super::device::c_string;
use super::device_memory;
use super::prelude::*;

/// The number of the one port.
pub const PORT: u8 = 1;
/// The one partition: the default, with full membership.
const PKEY: u16 = 0xffff;
/// For objects that only memory limits.
const PLENTY: c_int = 1 << 24;
const PART_ID: u32 = 1;

// The nominal link: four EDR lanes.
const WIDTH_4X: u8 = 2;
const SPEED_EDR: u8 = 32;
const MEGABITS: u64 = 100_000;
const LINK_UP: u8 = 5;
const LINK_POLLING: u8 = 2;
const PORT_DOWN: u32 = 1;

fn check_port(port: u32) -> Result<()> {
    require(port == PORT.into(), INVALID).because("the only port is 1")
}

fn limits(context: &Context) -> ibv_device_attr {
    let guid = context.device.port().guid;
    let on_infiniband = |value| if context.device.ethernet().is_none() { value } else { 0 };
    ibv_device_attr {
        fw_ver: const { c_string("", env!("CARGO_PKG_VERSION")) },
        node_guid: guid.to_be(),
        sys_image_guid: guid.to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !(rustix::param::page_size() as u64 - 1),
        // The GUID's prefix is locally administered, so it is no manufacturer's.
        vendor_id: (fabric::Port::EMBEDDED.guid >> 40) as u32,
        vendor_part_id: PART_ID,
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_UD_AV_PORT_ENFORCE
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_SRQ_RESIZE
            | on_infiniband(IBV_DEVICE_XRC)
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B
            | IBV_DEVICE_MEM_MGT_EXTENSIONS,
        max_qp: MAX_QUEUE_PAIRS as c_int,
        max_qp_wr: MAX_REQUESTS as c_int,
        max_sge: MAX_PIECES as c_int,
        max_sge_rd: MAX_PIECES as c_int,
        max_cq: PLENTY,
        max_cqe: MAX_COMPLETIONS as c_int,
        max_mr: MAX_KEYS as c_int,
        max_mw: MAX_KEYS as c_int,
        max_pd: PLENTY,
        max_ah: PLENTY,
        max_qp_rd_atom: MAX_READS.into(),
        max_qp_init_rd_atom: MAX_READS.into(),
        max_res_rd_atom: c_int::from(MAX_READS) * MAX_QUEUE_PAIRS as c_int,
        // They are atomic against the processor too, but UCX uses none unless it finds this value.
        atomic_cap: IBV_ATOMIC_HCA,
        max_mcast_grp: on_infiniband(MAX_GROUPS) as c_int,
        max_mcast_qp_attach: on_infiniband(MAX_GROUP_MEMBERS) as c_int,
        max_total_mcast_qp_attach: on_infiniband(MAX_GROUPS * MAX_GROUP_MEMBERS) as c_int,
        max_srq: MAX_QUEUE_PAIRS as c_int,
        max_srq_wr: MAX_REQUESTS as c_int,
        max_srq_sge: MAX_PIECES as c_int,
        max_pkeys: 1,
        local_ca_ack_delay: 12,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

pub fn device(context: &Context, result: Out<'_, ibv_device_attr>) -> Result<()> {
    result.write(limits(context));
    Ok(())
}

pub unsafe fn device_extended(
    context: &Context,
    _input: *const c_void,
    result: *mut ibv_device_attr_ex,
    size: usize,
) -> Result<()> {
    const DATAGRAM: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    const UNRELIABLE: u32 = DATAGRAM | IBV_ODP_SUPPORT_WRITE;
    const RELIABLE: u32 = UNRELIABLE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    require(size >= size_of::<ibv_device_attr>(), INVALID).because("the structure is too short")?;
    let orig_attr = limits(context);
    let attributes = ibv_device_attr_ex {
        orig_attr,
        device_cap_flags_ex: orig_attr.device_cap_flags.into(),
        odp_caps: ibv_odp_caps {
            general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
            per_transport_caps: [RELIABLE, UNRELIABLE, DATAGRAM],
        },
        xrc_odp_caps: RELIABLE,
        // Timestamps count nanoseconds; the clock is in kilohertz.
        completion_timestamp_mask: u64::MAX,
        hca_core_clock: 1_000_000,
        max_dm_size: device_memory::SIZE as u64,
        phys_port_cnt_ex: 1,
        ..Default::default()
    };
    // SAFETY: the caller's promise.
    unsafe { write_sized(result, size, &attributes) }
}

pub unsafe fn port(
    context: &Context,
    port: u8,
    result: *mut ibv_port_attr,
    size: usize,
) -> Result<()> {
    check_port(port.into())?;
    let lid = context.device.port().lid;
    let is_up = context.device.is_port_up();
    let mut attributes = ibv_port_attr {
        state: if is_up { IBV_PORT_ACTIVE } else { PORT_DOWN },
        max_mtu: IBV_MTU_4096,
        active_mtu: IBV_MTU_4096,
        gid_tbl_len: 1,
        port_cap_flags: PORT_CAPABILITIES,
        max_msg_sz: MAX_MESSAGE,
        pkey_tbl_len: 1,
        lid,
        sm_lid: lid,
        max_vl_num: 1,
        subnet_timeout: 18,
        active_width: WIDTH_4X,
        active_speed: SPEED_EDR,
        phys_state: if is_up { LINK_UP } else { LINK_POLLING },
        link_layer: IBV_LINK_LAYER_INFINIBAND as u8,
        ..Default::default()
    };
    if let Some(interface) = context.device.ethernet() {
        attributes.active_mtu = interface.mtu() as u32;
        attributes.gid_tbl_len = interface.addresses.len() as c_int;
        attributes.port_cap_flags |= IBV_PORT_IP_BASED_GIDS;
        attributes.link_layer = IBV_LINK_LAYER_ETHERNET as u8;
        attributes.flags = IBV_QPF_GRH_REQUIRED as u8;
    }
    // SAFETY: the caller's promise.
    unsafe { write_sized(result, size, &attributes) }
}

/// The exported verb, whose callers may have the structure from before it grew.
pub unsafe fn old_port(context: &Context, number: u8, result: *mut ibv_port_attr) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { port(context, number, result, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

pub fn speed(_: &Context, port: u32, result: Out<'_, u64>) -> Result<()> {
    check_port(port)?;
    result.write(MEGABITS / 100);
    Ok(())
}

fn entry(context: &Context, port: u32, index: u32) -> Result<ibv_gid_entry> {
    check_port(port)?;
    if let Some(interface) = context.device.ethernet() {
        let address = interface
            .addresses
            .get(index as usize)
            .ok_or(INVALID)
            .because("the GID table has no entry with that index")?;
        return Ok(ibv_gid_entry {
            gid: ibv_gid { raw: Ethernet::gid_of(*address).0 },
            gid_index: index,
            port_num: port,
            gid_type: IBV_GID_TYPE_ROCE_V2,
            ndev_ifindex: interface.index,
        });
    }
    require(index == 0, INVALID).because("the table has one entry, with index 0")?;
    let gid = ibv_gid { raw: context.device.port().gid.0 };
    Ok(ibv_gid_entry { gid, port_num: port, gid_type: IBV_GID_TYPE_IB, ..Default::default() })
}

pub fn gid(context: &Context, port: u8, index: c_int, result: Out<'_, [u8; 16]>) -> Result<()> {
    result.write(entry(context, port.into(), index as u32)?.gid.raw);
    Ok(())
}

/// The type as sysfs names it, where zero is "IB/RoCE v1" and one is "RoCE v2".
pub fn gid_type(context: &Context, port: u8, index: u32, result: Out<'_, u32>) -> Result<()> {
    result.write((entry(context, port.into(), index)?.gid_type == IBV_GID_TYPE_ROCE_V2).into());
    Ok(())
}

pub unsafe fn gid_entry(
    context: &Context,
    port: u32,
    index: u32,
    result: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> Result<()> {
    require(flags == 0 && size >= size_of::<ibv_gid_entry>(), INVALID)
        .because("flags must be zero, and the entry whole")?;
    // SAFETY: the caller's promise.
    unsafe { write_sized(result, size, &entry(context, port, index)?) }
}

pub unsafe fn gid_table(
    context: &Context,
    result: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> Result<isize> {
    let count = context.device.ethernet().map_or(1, |interface| interface.addresses.len());
    require(room >= count, INVALID).because("there is no room for the whole table")?;
    for index in 0..count {
        let place = result.wrapping_byte_add(index * size);
        // SAFETY: the caller's promise of `room` entries of this size.
        unsafe { gid_entry(context, PORT.into(), index as u32, place, flags, size)? };
    }
    Ok(count as isize)
}

pub fn pkey(_: &Context, port: u8, index: c_int, result: Out<'_, u16>) -> Result<()> {
    check_port(port.into())?;
    require(index == 0, INVALID).because("the table has one entry, with index 0")?;
    result.write(PKEY.to_be());
    Ok(())
}

pub fn pkey_index(_: &Context, port: u8, pkey: u16) -> Result<c_int> {
    check_port(port.into())?;
    require(pkey == PKEY.to_be(), Errno(libc::ENOENT))
        .because("the only partition key is 0xffff")
        .map(|()| 0)
}

pub fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The clock of completion timestamps. Like hardware, it puts the whole count in `tv_nsec`.
pub fn clock(_: &Context, values: &mut ibv_values_ex) -> Result<()> {
    only(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK, INVALID)?;
    if values.comp_mask != 0 {
        values.raw_clock.tv_sec = 0;
        values.raw_clock.tv_nsec = nanoseconds(ClockId::Monotonic) as _;
    }
    Ok(())
}

//! Addresses and address handles.

use fabric::{Address, Gid, GlobalRoute};

use super::domain::Pd;
use super::prelude::*;
use super::query::PORT;

pub struct Ah(pub Address);

impl Object for Ah {
    type C = ibv_ah;
}

pub fn from_c(c: &ibv_ah_attr) -> Result<Address> {
    require(c.port_num == PORT, INVALID)?;
    let global = (c.is_global != 0).then_some(GlobalRoute {
        gid: Gid(c.grh.dgid.raw),
        flow_label: c.grh.flow_label,
        source_index: c.grh.sgid_index,
        hop_limit: c.grh.hop_limit,
        traffic_class: c.grh.traffic_class,
    });
    let address = Address { lid: c.dlid, service_level: c.sl & 0xf, global };
    address.check().map_err(fabric::Error::from)?;
    Ok(address)
}

pub fn to_c(address: &Address, port_num: u8) -> ibv_ah_attr {
    let route = address.global.unwrap_or_default();
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid { raw: route.gid.0 },
            flow_label: route.flow_label,
            sgid_index: route.source_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        },
        dlid: address.lid,
        sl: address.service_level,
        is_global: address.global.is_some().into(),
        port_num,
        ..Default::default()
    }
}

pub fn create(pd: Handle<Pd>, address: &ibv_ah_attr) -> Result<*mut ibv_ah> {
    let draft = Draft::within(&pd);
    let c = ibv_ah { pd: pd.c(), handle: draft.number(), ..Default::default() };
    draft.finish(c, Ah(from_c(address)?))
}

/// The way back to a datagram's sender.
unsafe fn of_sender(port: u8, completion: &ibv_wc, header: *mut ibv_grh) -> Result<ibv_ah_attr> {
    let mut global = None;
    if completion.wc_flags & IBV_WC_GRH != 0 {
        require(!header.is_null(), INVALID)?;
        // SAFETY: the caller's promise. The header is in a receive buffer, at any alignment.
        let header = unsafe { header.read_unaligned() };
        let first = u32::from_be(header.version_tclass_flow);
        require(first >> 28 == 6, INVALID)?;
        global = Some(GlobalRoute {
            gid: Gid(header.sgid.raw),
            flow_label: first & 0xf_ffff,
            source_index: 0,
            hop_limit: header.hop_limit,
            traffic_class: (first >> 20) as u8,
        });
    }
    Ok(to_c(&Address { lid: completion.slid, service_level: completion.sl, global }, port))
}

pub unsafe fn describe_sender(
    _: &Context,
    port: u8,
    completion: &ibv_wc,
    header: *mut ibv_grh,
    result: Out<'_, ibv_ah_attr>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    result.write(unsafe { of_sender(port, completion, header)? });
    Ok(())
}

pub unsafe fn create_for_sender(
    pd: Handle<Pd>,
    completion: &ibv_wc,
    header: *mut ibv_grh,
    port: u8,
) -> Result<*mut ibv_ah> {
    // SAFETY: the caller's promise.
    create(pd, &unsafe { of_sender(port, completion, header)? })
}

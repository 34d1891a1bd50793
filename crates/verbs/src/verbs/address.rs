//! Addresses and address handles.

use std::net::IpAddr;

use fabric::{Address, Device, Ethernet, Gid, GlobalRoute};

use super::domain::Pd;
use super::prelude::*;
use super::query::PORT;

pub struct Ah(pub Address);

impl Object for Ah {
    type C = ibv_ah;
}

pub fn from_c(c: &ibv_ah_attr) -> Result<Address> {
    require(c.port_num == PORT, INVALID).because("the only port is 1")?;
    let global = (c.is_global != 0).then_some(GlobalRoute {
        gid: Gid(c.grh.dgid.raw),
        flow_label: c.grh.flow_label,
        source_index: c.grh.sgid_index,
        hop_limit: c.grh.hop_limit,
        traffic_class: c.grh.traffic_class,
    });
    Ok(Address { lid: c.dlid, service_level: c.sl & 0xf, global })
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
    draft.finish(c, Ah(pd.domain.device().locate(from_c(address)?)?))
}

/// The way back along the IP header that a datagram from Ethernet has in place of a global route header.
/// One of IPv4 is in the last 20 bytes.
fn back_along(interface: &Ethernet, header: [u8; 40]) -> Result<GlobalRoute> {
    fn address<const N: usize>(bytes: &[u8]) -> IpAddr
    where
        IpAddr: From<[u8; N]>,
    {
        std::array::from_fn(|index| bytes[index]).into()
    }
    let (traffic_class, source, destination) = match (header[0] >> 4, header[20] >> 4) {
        (6, _) => (
            header[0] << 4 | header[1] >> 4,
            address::<16>(&header[8..]),
            address::<16>(&header[24..]),
        ),
        (_, 4) => (header[21], address::<4>(&header[32..]), address::<4>(&header[36..])),
        _ => return Err(INVALID).because("the route header is of no known IP version"),
    };
    let source_index = interface
        .index_of(destination)
        .ok_or(INVALID)
        .because("the route header's destination is none of the port's GIDs")?;
    let gid = Ethernet::gid_of(source);
    Ok(GlobalRoute { gid, flow_label: 0, source_index, hop_limit: u8::MAX, traffic_class })
}

/// The way back to a datagram's sender.
unsafe fn of_sender(
    device: &Device,
    port: u8,
    completion: &ibv_wc,
    header: *mut ibv_grh,
) -> Result<ibv_ah_attr> {
    let mut global = None;
    if completion.wc_flags & IBV_WC_GRH != 0 {
        require(!header.is_null(), INVALID)?;
        if let Some(interface) = device.ethernet() {
            // SAFETY: the caller's promise.
            let global = Some(back_along(interface, unsafe { header.cast::<[u8; 40]>().read() })?);
            return Ok(to_c(&Address { global, ..Address::default() }, port));
        }
        // SAFETY: the caller's promise. The header is in a receive buffer, at any alignment.
        let header = unsafe { header.read_unaligned() };
        let first = u32::from_be(header.version_tclass_flow);
        require(first >> 28 == 6, INVALID).because("the route header is not of IP version 6")?;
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
    context: &Context,
    port: u8,
    completion: &ibv_wc,
    header: *mut ibv_grh,
    result: Out<'_, ibv_ah_attr>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    result.write(unsafe { of_sender(&context.device, port, completion, header)? });
    Ok(())
}

pub unsafe fn create_for_sender(
    pd: Handle<Pd>,
    completion: &ibv_wc,
    header: *mut ibv_grh,
    port: u8,
) -> Result<*mut ibv_ah> {
    // SAFETY: the caller's promise.
    create(pd, &unsafe { of_sender(pd.domain.device(), port, completion, header)? })
}

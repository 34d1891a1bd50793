//! What IP addresses mean on the fabric.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use cordage_transport::{Address, Gid, GlobalRoute};

/// Whether this host has the address. Loopback addresses always count, even where IPv6 is turned off.
pub fn is_local(mut address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    address.set_port(0);
    // The kernel lets a socket bind to its own addresses, and to some that name no host.
    let names_a_host = !ip.is_unspecified() && !ip.is_multicast() && ip != Ipv4Addr::BROADCAST;
    ip.is_loopback() || names_a_host && UdpSocket::bind(address).is_ok()
}

/// The address that this host would send to another from. Nothing is sent.
pub(super) fn source_for(mut destination: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if destination.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    destination.set_port(destination.port().max(1));
    socket.connect(destination).ok()?;
    socket.local_addr().ok().map(|own| own.ip())
}

/// The loopback address of the same family.
pub(super) fn loopback_like(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

/// Whether an IPv6 wildcard leaves IPv4 out unless told otherwise.
pub(super) fn ipv6_only_by_default() -> bool {
    std::fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|value| value.starts_with(b"1"))
}

/// The multicast group for an address, as Linux derives it for InfiniBand (after RFC 4391, section 4).
/// The unspecified address gets a new group, made from `unique`.
pub(super) fn group(address: IpAddr, ipoib: bool, unique: u64) -> Address {
    const ASSIGNED: u128 = 0xff10_a01b;
    let bits = match address {
        _ if address.is_unspecified() => 0xff12_a01b_ffff << 80 | u128::from(unique),
        IpAddr::V6(gid) if gid.to_bits() >> 96 & 0xfff0_ffff == ASSIGNED => gid.to_bits(),
        IpAddr::V6(ip) => {
            (if ipoib { 0xff12_601b_ffff } else { 0xff12_6001_ffff }) << 80
                | ip.to_bits() & u128::MAX >> 48
        }
        IpAddr::V4(ip) => {
            (if ipoib { 0xff12_401b_ffff } else { 0xff12_4001_ffff }) << 80
                | u128::from(ip.to_bits() & 0x0fff_ffff)
        }
    };
    // Delivery goes by GID alone, so groups may share a LID.
    let lid = 0xc000 + (bits % 0x3fff) as u16;
    let global =
        GlobalRoute { gid: Gid(bits.to_be_bytes()), hop_limit: 1, ..GlobalRoute::default() };
    Address { global: Some(global), ..Address::to(lid) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_have_the_standard_gids() {
        for (address, ipoib, gid) in [
            ("224.0.0.2", true, "ff12:401b:ffff::2"),
            ("239.1.2.3", false, "ff12:4001:ffff::f01:203"),
            ("ff02::1:2", true, "ff12:601b:ffff::1:2"),
            ("0.0.0.0", false, "ff12:a01b:ffff::7"),
            ("ff12:a01b:ffff::9", false, "ff12:a01b:ffff::9"),
        ] {
            let group = group(address.parse().unwrap(), ipoib, 7);
            assert_eq!(Ipv6Addr::from(group.global.unwrap().gid.0).to_string(), gid);
            assert!((0xc000..0xffff).contains(&group.lid));
        }
    }
}

//! The host's addresses. Nothing is sent to find them out.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;

const MOST_ADDRESSES: usize = 16;

/// The advertised one first: the one that is given or on the given interface, or else on that of the default route.
pub(super) fn addresses(advertise: Option<&str>) -> Result<Vec<String>, String> {
    let interfaces =
        getifaddrs().map_err(|error| error.to_string())?.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
    let mut found: Vec<(String, IpAddr)> = interfaces
        .filter_map(|interface| {
            let address = interface.address?;
            let v6 = || {
                address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from)
            };
            Some((interface.interface_name, address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(v6)?))
        })
        .collect();
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let default =
        routes.lines().find_map(|line| line.split_once("\t00000000\t").filter(|(name, _)| !name.contains('\t')));
    let preferred = advertise.or(default.map(|(interface, _)| interface));
    found.sort_by_key(|(interface, ip)| (Some(&**interface) != preferred, ip.is_loopback(), ip.is_ipv6()));
    let given: Option<IpAddr> = advertise.and_then(|text| text.parse().ok());
    if let Some(name) = advertise.filter(|name| given.is_none() && found.first().is_none_or(|(first, _)| first != name))
    {
        return Err(format!("the interface {name:?} of --advertise has no address"));
    }
    let others = found.into_iter().map(|(_, ip)| ip).filter(|ip| Some(*ip) != given);
    Ok(given.into_iter().chain(others).take(MOST_ADDRESSES).map(|ip| ip.to_string()).collect())
}

//! The names and addresses of this machine, for certificates and join tokens.

use std::net::{IpAddr, SocketAddr};

use roost_client::Address;

/// More would make a token too long to paste. The host name comes on top.
const MAX_ADVERTISED_IPS: usize = 5;
/// So many of those places are kept for IPv6, if there are such addresses.
const KEPT_FOR_IPV6: usize = 2;

#[derive(Debug)]
pub(super) struct Names {
    pub(super) bound: SocketAddr,
    pub(super) advertise: Vec<Address>,
}

impl Names {
    pub(super) fn for_certificate(&self) -> Vec<String> {
        let host = roost_host::host_name();
        let mut names = vec![
            format!("{host}.local"),
            host,
            "localhost".into(),
            "127.0.0.1".into(),
            "::1".into(),
        ];
        names.extend(self.advertise.iter().map(|address| address.host.clone()));
        let ips = interface_addresses().into_iter().chain([self.bound.ip()]);
        names.extend(
            ips.filter(|ip| !ip.is_unspecified())
                .map(|ip| ip.to_string()),
        );
        names.retain(|name| name.is_ascii());
        names.sort();
        names.dedup();
        names
    }

    pub(super) fn for_token(&self) -> Vec<String> {
        let at = |host: String| {
            Address {
                host,
                port: self.bound.port(),
            }
            .to_string()
        };
        if !self.advertise.is_empty() {
            return self.advertise.iter().map(Address::to_string).collect();
        } else if !self.bound.ip().is_unspecified() {
            return vec![at(self.bound.ip().to_string())];
        }
        let mut reachable = interface_addresses();
        reachable.retain(|ip| ip.is_ipv4() || self.bound.is_ipv6());
        // Addresses come first: a static agent cannot resolve `.local` names. The name outlasts a new DHCP lease.
        let hosts = few_of(reachable).into_iter().map(|ip| ip.to_string());
        hosts.chain([roost_host::host_name()]).map(at).collect()
    }
}

/// The first of each family.
fn few_of(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let (mut few, ipv6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(IpAddr::is_ipv4);
    few.truncate(MAX_ADVERTISED_IPS - ipv6.len().min(KEPT_FOR_IPV6));
    few.extend(ipv6);
    few.truncate(MAX_ADVERTISED_IPS);
    few
}

/// Those that another machine might reach. Container bridges come last, and a provider's IPv6 prefix, which can
/// change, after the house's own.
fn interface_addresses() -> Vec<IpAddr> {
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    interfaces.retain(|interface| !interface.is_loopback() && !interface.is_link_local());
    interfaces.sort_by_key(|it| {
        let is_bridge = ["docker", "br-", "veth", "virbr"]
            .iter()
            .any(|kind| it.name.starts_with(kind));
        let is_global = matches!(it.ip(), IpAddr::V6(ip) if !ip.is_unique_local());
        (is_bridge, is_global)
    });
    interfaces.iter().map(if_addrs::Interface::ip).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_container_bridges_do_not_crowd_ipv6_out_of_a_token() {
        let mut addresses: Vec<IpAddr> = (17..27).map(|net| [172, net, 0, 1].into()).collect();
        addresses.push("fd00::5".parse().unwrap());
        let few = few_of(addresses.clone());
        assert_eq!(few, [&addresses[..4], &addresses[10..]].concat());
    }
}

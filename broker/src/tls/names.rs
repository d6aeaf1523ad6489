//! The names and addresses of this machine, for certificates and join tokens.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
};

use roost_client::Address;

/// More would make a token too long to paste. The host name comes on top.
const MAX_ADVERTISED_IPS: usize = 5;
/// So many of those places are kept for IPv6, if there are such addresses.
const KEPT_FOR_IPV6: usize = 2;

#[derive(Debug)]
pub(super) struct Names {
    pub(super) bound: Vec<SocketAddr>,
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
        let ips = interface_addresses()
            .into_iter()
            .chain(self.bound.iter().map(SocketAddr::ip));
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
        if !self.advertise.is_empty() {
            return self.advertise.iter().map(Address::to_string).collect();
        }
        let addresses = dialable(
            &self.bound,
            &interface_addresses(),
            &roost_host::host_name(),
        );
        addresses.iter().map(Address::to_string).collect()
    }
}

/// Where a box can reach these listeners.
fn dialable(bound: &[SocketAddr], interfaces: &[IpAddr], host_name: &str) -> Vec<Address> {
    let mut sockets = Vec::new();
    for listener in bound {
        if listener.ip().is_unspecified() {
            let ips = interfaces
                .iter()
                .filter(|ip| ip.is_ipv4() || listener.is_ipv6());
            sockets.extend(ips.map(|&ip| SocketAddr::new(ip, listener.port())));
        } else {
            sockets.push(*listener);
        }
    }
    let mut seen = HashSet::new();
    sockets.retain(|&socket| seen.insert(socket));
    let wildcard = bound.iter().find(|listener| listener.ip().is_unspecified());
    if wildcard.is_some() || sockets.iter().any(|socket| !socket.ip().is_loopback()) {
        sockets.retain(|socket| !socket.ip().is_loopback());
    }
    let by_ip = few_of(sockets).into_iter().map(|socket| Address {
        host: socket.ip().to_string(),
        port: socket.port(),
    });
    // Addresses come first: a static agent cannot resolve `.local` names. The name outlasts a new DHCP lease.
    let by_name = wildcard.map(|listener| Address {
        host: host_name.into(),
        port: listener.port(),
    });
    by_ip.chain(by_name).collect()
}

/// The first of each family.
fn few_of(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let (mut few, ipv6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(SocketAddr::is_ipv4);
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

    fn in_token(bound: &str, interfaces: &[IpAddr]) -> String {
        let bound: Vec<_> = bound.split(' ').map(|it| it.parse().unwrap()).collect();
        let addresses = dialable(&bound, interfaces, "nas");
        let addresses: Vec<_> = addresses.iter().map(Address::to_string).collect();
        addresses.join(" ")
    }

    #[test]
    fn many_container_bridges_do_not_crowd_ipv6_out_of_a_token() {
        let mut interfaces: Vec<IpAddr> = (17..27).map(|net| [172, net, 0, 1].into()).collect();
        interfaces.push("fd00::5".parse().unwrap());
        assert_eq!(
            in_token("[::]:1", &interfaces),
            "172.17.0.1:1 172.18.0.1:1 172.19.0.1:1 172.20.0.1:1 [fd00::5]:1 nas:1"
        );
    }

    #[test]
    fn a_token_has_every_listener_that_another_machine_can_reach() {
        let interfaces = ["10.0.0.5", "fd00::5"].map(|ip| ip.parse().unwrap());
        for (bound, expected) in [
            ("127.0.0.1:1", "127.0.0.1:1"),
            ("127.0.0.1:1 [::1]:1 10.0.0.5:2", "10.0.0.5:2"),
            ("10.0.0.5:1 [fd00::5]:1", "10.0.0.5:1 [fd00::5]:1"),
            ("0.0.0.0:1", "10.0.0.5:1 nas:1"),
            ("0.0.0.0:1 [::]:1", "10.0.0.5:1 [fd00::5]:1 nas:1"),
        ] {
            assert_eq!(in_token(bound, &interfaces), expected);
        }
    }
}

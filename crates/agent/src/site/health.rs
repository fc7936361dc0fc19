//! Why this node can't serve jobs.

use std::net::IpAddr;

use authkey_cluster::wire::NodeHealth;
use authkey_proto::DenyReason::{NoAuthority, NodeRevoked};
use if_addrs::IfAddr;
use ipnet::IpNet;

use super::ipsec;
use super::node::Node;

/// The gravest comes first. The authority judges the clock, and its own outage is no fault of a node's.
pub(super) fn problems_but_clock(node: &Node) -> Vec<String> {
    let refusal = node.client.offline_reason().filter(|why| why.reason != NoAuthority);
    let audit_failure = node.client.trail.health().failing;
    let state = node.state();
    let certified = state.cache.certificate().map(|certificate| certificate.addresses().to_vec());
    let (tpm_failure, boot_failure) = (state.tpm_failure.clone(), state.boot_failure.clone());
    let ipsec_problem = ipsec::problem(node, &state);
    drop(state);
    let lost = certified.and_then(|certified| lost_address(&certified, &interfaces()?));
    let name = &node.client.name;
    let wrong_address = lost.map(|ip| {
        format!("the node no longer has its enrolled address {ip}; restore that, or run `authkey node admit {name} --address IP`")
    });
    let all = [
        refusal.map(|why| match why.reason {
            NodeRevoked => format!(
                "the node is revoked; lift that with `authkey node admit {name} --reinstate`"
            ),
            _ => why.to_string(),
        }),
        tpm_failure,
        boot_failure,
        wrong_address,
        ipsec_problem,
        audit_failure,
    ];
    let mut problems: Vec<_> = all.into_iter().flatten().collect();
    problems.dedup();
    problems
}

pub(super) fn problems(node: &Node) -> Vec<String> {
    let mut problems = problems_but_clock(node);
    let skew = node
        .client
        .skew()
        .filter(|skew| NodeHealth::is_skewed(*skew) && node.state().is_clock_wrong);
    problems.extend(skew.map(NodeHealth::clock_problem));
    problems
}

/// Each of the host's addresses, with its network.
fn interfaces() -> Option<Vec<IpNet>> {
    let network = |interface: if_addrs::Interface| {
        let prefix_len = match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        IpNet::new(interface.ip(), prefix_len).ok()
    };
    Some(if_addrs::get_if_addrs().ok()?.into_iter().filter_map(network).collect())
}

/// A `certified` address that is gone, if no other is left or its network has only another. A
/// container's bridge or a temporary IPv6 address may go without harm.
fn lost_address(certified: &[IpAddr], interfaces: &[IpNet]) -> Option<IpAddr> {
    let (kept, lost): (Vec<IpAddr>, Vec<_>) = certified
        .iter()
        .filter(|ip| !ip.is_loopback())
        .partition(|ip| interfaces.iter().any(|network| network.addr() == **ip));
    let is_replaced = |ip: &IpAddr| {
        let mut in_network = interfaces.iter().filter(|network| network.contains(ip)).peekable();
        in_network.peek().is_some() && in_network.all(|network| !kept.contains(&network.addr()))
    };
    lost.into_iter().find(|ip| kept.is_empty() || is_replaced(ip))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_jobs_would_miss_is_lost() {
        let lost = |certified: &str, present: &str| {
            let certified: Vec<_> = certified.split(' ').map(|ip| ip.parse().unwrap()).collect();
            let present = present.split(' ').map(|network| network.parse().unwrap());
            lost_address(&certified, &present.collect::<Vec<_>>()).map(|ip| ip.to_string())
        };
        assert_eq!(lost("10.0.0.1 127.0.0.1 ::1", "10.0.0.1/24"), None);
        assert_eq!(lost("10.0.0.1 172.17.0.1", "10.0.0.1/24"), None);
        assert_eq!(lost("fd00::1 fd00::2", "fd00::1/64 fd00::3/64"), None);
        assert_eq!(lost("10.0.0.1 127.0.0.1", "10.9.0.1/24 127.0.0.1/8").unwrap(), "10.0.0.1");
        assert_eq!(lost("10.0.0.1 10.1.0.1", "10.0.0.1/24 10.1.0.2/24").unwrap(), "10.1.0.1");
    }
}

//! The policies that are measured. The worst case is taken: one port's host is in every job.

use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, SystemTime};

use authkey_filter::{Filter, Layout, Nftables, Path, Paths};

use crate::network::Place::{A, B};

pub const JOBS: usize = 1000;
pub const HOSTS_PER_JOB: usize = 10;
pub const HOSTS: usize = JOBS * HOSTS_PER_JOB;

/// A host's IPv4 and IPv6 address.
pub fn addresses(host: usize) -> [IpAddr; 2] {
    let [high, low] = (host as u16).to_be_bytes();
    [[10, 1, high, low].into(), Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 1, host as u16).into()]
}

pub fn layout() -> Layout {
    let fabric = ["10.0.0.0/8", "fd00::/64"].map(|network| network.parse().unwrap());
    Layout::new(vec![A.bound(), B.bound()], fabric.into(), Vec::new()).unwrap()
}

/// Paths to both addresses of each host, for an hour from now.
pub fn paths(hosts: impl Iterator<Item = usize>) -> Paths {
    let (port, end) = (A.bound().interface, SystemTime::now() + Duration::from_secs(3600));
    hosts.flat_map(addresses).map(|peer| (Path { port: port.clone(), peer }, end)).collect()
}

/// Guards this thread's namespace, with paths to so many hosts.
pub fn guard(hosts: usize) -> Filter {
    let mut filter = Filter::start(Box::new(Nftables::default()), layout()).unwrap();
    filter.replace(layout(), paths(0..hosts)).unwrap();
    filter
}

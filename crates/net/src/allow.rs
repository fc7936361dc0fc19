//! The site's allow-list: what a host may reach with no job, such as storage and management.

use std::fmt;

use ipnet::IpNet;
use serde::Deserialize;

use crate::Error;

/// The UDP port to which every RoCEv2 packet goes.
const ROCE_PORT: u16 = 4791;

/// One entry. In TOML: `{ network = "10.1.0.0/24", protocol = "tcp", port = 2049 }`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct AllowRule {
    /// The addresses at the other end.
    pub network: IpNet,
    /// None means TCP, UDP and ICMP, but never RoCE.
    pub protocol: Option<Protocol>,
    /// The service's ports, for TCP or UDP. None means all.
    pub port: Option<PortRange>,
    #[serde(default)]
    pub opened_by: Opener,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    /// UDP, apart from RoCE.
    Udp,
    /// Echoes and error reports, of ICMP or ICMPv6.
    Icmp,
    /// RoCEv2, as for storage over RDMA.
    Roce,
}

/// The end that may open a connection. The service's port is at the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Opener {
    /// The guarded host.
    Host,
    /// A machine in the entry's network.
    Network,
    #[default]
    Either,
}

/// TCP or UDP ports, both ends included, written `2049` or `"60001-63000"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "PortsInToml")]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    pub const ROCE: Self = Self { first: ROCE_PORT, last: ROCE_PORT };
    /// The UDP port of the nodes' key exchange. It is not IKE's usual one, which a site may be using.
    pub const IKE: Self = Self { first: 7462, last: 7462 };

    pub fn first(self) -> u16 {
        self.first
    }

    pub fn last(self) -> u16 {
        self.last
    }

    pub fn new(first: u16, last: u16) -> Result<Self, Error> {
        if first == 0 || first > last {
            return Err(bad_ports(format_args!("{first}-{last}")));
        }
        Ok(Self { first, last })
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { write!(f, "{first}") } else { write!(f, "{first}-{last}") }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a port from 1 to 65535, or a range such as \"60001-63000\"")]
enum PortsInToml {
    Number(u16),
    Text(String),
}

impl TryFrom<PortsInToml> for PortRange {
    type Error = Error;

    fn try_from(ports: PortsInToml) -> Result<Self, Error> {
        match ports {
            PortsInToml::Number(port) => Self::new(port, port),
            PortsInToml::Text(text) => {
                let (first, last) = text.split_once('-').unwrap_or((&text, &text));
                let port =
                    |port: &str| port.parse().map_err(|_| bad_ports(format_args!("{text:?}")));
                Self::new(port(first)?, port(last)?)
            }
        }
    }
}

fn bad_ports(what: fmt::Arguments<'_>) -> Error {
    Error(format!("{what} is not a range of ports; use 1 to 65535, the lower one first"))
}

impl AllowRule {
    /// Refuses an entry that contradicts itself, or that would open a whole fabric network.
    pub fn check(&self, fabric: &[IpNet]) -> Result<(), Error> {
        use Protocol::{Icmp, Roce, Tcp, Udp};
        let refuse =
            |why: &str| Err(Error(format!("the allow-list's entry for {} {why}", self.network)));
        let covers_fabric = fabric.iter().any(|network| self.network.contains(network));
        match (self.protocol, self.port) {
            _ if self.network != self.network.trunc() => {
                refuse(&format!("has host bits set; write {}", self.network.trunc()))
            }
            (None | Some(Icmp | Roce), Some(_)) => refuse("has a port; set protocol to tcp or udp"),
            (Some(Udp), Some(PortRange { first: ROCE_PORT, last: ROCE_PORT })) => {
                refuse("names RoCE's port; set protocol to roce, with no port")
            }
            (None | Some(Tcp | Roce), None) if covers_fabric => refuse(
                "would open a whole fabric network to every host; name the servers' own \
                 addresses, or a TCP or UDP port",
            ),
            (protocol, None) if protocol != Some(Tcp) && self.opened_by != Opener::Either => {
                refuse("can't tell who opens; set protocol to tcp, name a port, or drop opened-by")
            }
            _ => Ok(()),
        }
    }
}

//! The `[ipsec]` table.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use ipnet::Ipv4Net;
use serde::Deserialize;

use super::values::{ConfigDuration, InRange};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct IpsecConfig {
    /// The networks of the nodes' protected addresses. With none, IPsec is off.
    pub networks: Networks<16>,
    /// The addresses in them that are not nodes'.
    pub except: Networks<64>,
    /// The TCP ports that stay open between nodes that share no job, apart from the authority's.
    pub clear_ports: Vec<InRange<1, 65535>>,
    /// How often an association gets new keys.
    pub rekey: ConfigDuration<5>,
}

impl Default for IpsecConfig {
    fn default() -> Self {
        Self {
            networks: Networks::default(),
            except: Networks::default(),
            // slurmctld and slurmd.
            clear_ports: vec![InRange(6817), InRange(6818)],
            rekey: ConfigDuration(Duration::from_secs(60 * 60)),
        }
    }
}

impl IpsecConfig {
    pub fn is_on(&self) -> bool {
        !self.networks.0.is_empty()
    }

    pub fn is_excepted(&self, address: IpAddr) -> bool {
        let IpAddr::V4(address) = address.to_canonical() else { return false };
        self.except.0.iter().any(|network| network.contains(&address))
    }

    /// The first of the networks that protects `address`.
    pub fn network_of(&self, address: IpAddr) -> Option<(Ipv4Net, Ipv4Addr)> {
        let IpAddr::V4(address) = address.to_canonical() else { return None };
        let network = self.networks.0.iter().find(|network| network.contains(&address))?;
        (!self.is_excepted(address.into())).then_some((*network, address))
    }
}

/// At most `MAX` networks. A bare address is a network of one.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Networks<const MAX: usize>(pub Vec<Ipv4Net>);

impl<const MAX: usize> TryFrom<Vec<String>> for Networks<MAX> {
    type Error = String;

    fn try_from(texts: Vec<String>) -> Result<Self, String> {
        if texts.len() > MAX {
            return Err(format!("it may list {MAX} networks; join some into larger ones"));
        }
        let parse = |text: &String| {
            let network =
                text.trim().parse().or_else(|_| text.trim().parse::<Ipv4Addr>().map(Ipv4Net::from));
            let network = network
                .map_err(|_| format!(r#"{text:?} is not an IPv4 network such as "10.1.0.0/16""#))?;
            if network.contains(&Ipv4Addr::LOCALHOST) {
                return Err(format!(
                    "{text:?} takes in the loopback network; name the fabric's own"
                ));
            }
            Ok(network.trunc())
        };
        texts.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

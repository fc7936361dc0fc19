use std::net::IpAddr;

use authkey_net::{AllowRule, Port};
use ipnet::IpNet;

use super::{Family, Field};
use crate::{Direction, Layout};

/// One direction of one port.
#[derive(Clone, Copy)]
pub(crate) struct Side<'a> {
    pub(crate) port: &'a Port,
    pub(crate) direction: Direction,
    pub(super) allow: &'a [AllowRule],
    pub(super) carries_ipsec: bool,
}

impl<'a> Side<'a> {
    pub(crate) fn both(layout: &'a Layout, port: &'a Port) -> [Self; 2] {
        Direction::ALL.map(|direction| Self {
            port,
            direction,
            allow: &layout.allow,
            carries_ipsec: layout.carries_ipsec,
        })
    }

    pub(crate) fn is_from_host(self) -> bool {
        self.direction == Direction::FromHost
    }

    /// Tests the address at the host's end.
    pub(crate) fn host(self, address: IpAddr) -> Field {
        let field = if self.is_from_host() { Field::Source } else { Field::Destination };
        field(address.into())
    }

    /// Tests the address at the other end.
    pub(crate) fn peer(self, network: IpNet) -> Field {
        if self.is_from_host() { Field::Destination(network) } else { Field::Source(network) }
    }

    /// The host's addresses, with the link-local one that each of its MACs gives (RFC 4291).
    pub(super) fn addresses(self, family: Family) -> impl Iterator<Item = IpAddr> {
        let link_local = self.port.macs.iter().map(|mac| {
            let [a, b, c, d, e, f] = mac.octets();
            IpAddr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
        });
        let all = self.port.addresses.iter().copied().chain(link_local);
        all.filter(move |address| Family::of(*address) == family)
    }
}

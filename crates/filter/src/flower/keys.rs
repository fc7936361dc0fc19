//! Writes tests in the languages of the flower and u32 classifiers.

use authkey_net::PortRange;
use ipnet::IpNet;

use crate::rules::{ESP, Field, Link, TCP, UDP, octets};

pub(super) const TO_GROUP: &str = "dst_mac 01:00:00:00:00:00/01:00:00:00:00:00";
pub(super) const TO_ONE: &str = "dst_mac 00:00:00:00:00:00/01:00:00:00:00:00";

/// Each protocol under which a test must be filed, with its flower keys there.
pub(super) fn link(test: Link) -> Vec<(String, String)> {
    let any = |keys: &str| vec![("all".into(), keys.into())];
    match test {
        Link::From(mac) => any(&format!("src_mac {mac}")),
        Link::To(mac) => any(&format!("dst_mac {mac}")),
        Link::ToGroup => any(TO_GROUP),
        Link::ToBridge => any("dst_mac 01:80:c2:00:00:00/ff:ff:ff:ff:ff:f0"),
        Link::Vlan(id) => vec![("802.1Q".into(), format!("vlan_id {id}"))],
        Link::Tagged(kind) => vec![(format!("{kind:#06x}"), String::new())],
        Link::Carries(kind) => vec![
            (format!("{kind:#06x}"), String::new()),
            ("802.1Q".into(), format!("vlan_ethtype {kind:#06x}")),
        ],
    }
}

/// Flower's keys for the tests, if mlx5 can match them all and they are of TCP or UDP.
pub(super) fn offloadable(fields: &[Field]) -> Option<String> {
    let single = |ports: &PortRange| (ports.first() == ports.last()).then_some(ports.first());
    let key = |field: &Field| match field {
        Field::Source(network) => Some(format!("src_ip {network}")),
        Field::Destination(network) => Some(format!("dst_ip {network}")),
        Field::Protocol(_, TCP) => Some("ip_proto tcp".into()),
        Field::Protocol(_, UDP) => Some("ip_proto udp".into()),
        Field::Protocol(_, ESP) => Some(format!("ip_proto {ESP:#x}")),
        Field::SourcePort(_, ports) => Some(format!("src_port {}", single(ports)?)),
        Field::DestinationPort(_, ports) => Some(format!("dst_port {}", single(ports)?)),
        Field::Flag(_, flag) => Some(format!("tcp_flags {flag:#x}/{flag:#x}")),
        _ => None,
    };
    fields.iter().map(key).collect::<Option<Vec<_>>>().map(|keys| keys.join(" "))
}

/// u32 selectors, of which one matches if all the tests hold.
pub(super) fn selectors(fields: &[Field]) -> Vec<String> {
    fields.iter().fold(vec![String::new()], |so_far, field| {
        let choices = choices(field);
        so_far
            .iter()
            .flat_map(|start| choices.iter().map(move |next| format!("{start}{next}")))
            .collect()
    })
}

fn choices(field: &Field) -> Vec<String> {
    let exact = |offset, bytes: &[u8]| words(offset, bytes, &vec![0xff; bytes.len()]);
    let prefix = |network: &IpNet, v4, v6| {
        let offset = if network.addr().is_ipv4() { v4 } else { v6 };
        words(offset, &octets(network.network()), &octets(network.netmask()))
    };
    let range = |offset, ports: &PortRange| {
        let block =
            |(first, mask): (u16, u16)| words(offset, &first.to_be_bytes(), &mask.to_be_bytes());
        blocks(*ports).into_iter().map(block).collect()
    };
    match field {
        Field::Source(network) => vec![prefix(network, 12, 8)],
        Field::Destination(network) => vec![prefix(network, 16, 24)],
        Field::Protocol(family, number) => vec![exact(family.pick(9, 6), &[*number])],
        Field::SourcePort(family, ports) => range(family.header_len(), ports),
        Field::DestinationPort(family, ports) => range(family.header_len() + 2, ports),
        Field::Flag(family, flag) => vec![words(family.header_len() + 13, &[*flag], &[*flag])],
        Field::IcmpType(family, kind) => vec![exact(family.header_len(), &[*kind])],
        Field::Bytes(offset, bytes) => vec![exact(*offset, bytes)],
        Field::Unfragmented => vec![words(6, &[0, 0], &[0x3f, 0xff])],
    }
}

/// u32 compares aligned words.
fn words(offset: usize, value: &[u8], mask: &[u8]) -> String {
    let word = |bytes: &[u8], start: usize| {
        let byte = |at: usize| at.checked_sub(offset).and_then(|index| bytes.get(index).copied());
        u32::from_be_bytes([0, 1, 2, 3].map(|index| byte(start + index).unwrap_or(0)))
    };
    let starts = (offset / 4 * 4..offset + value.len()).step_by(4);
    let key = |at| format!(" match u32 {:#010x} {:#010x} at {at}", word(value, at), word(mask, at));
    starts.map(key).collect()
}

/// The fewest pairs of value and mask that cover the range.
fn blocks(ports: PortRange) -> Vec<(u16, u16)> {
    let (mut next, end) = (u32::from(ports.first()), u32::from(ports.last()) + 1);
    let mut blocks = Vec::new();
    while next < end {
        let size = 1 << next.trailing_zeros().min((end - next).ilog2());
        blocks.push((next as u16, !(size - 1) as u16));
        next += size;
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_cover_a_range_and_no_more() {
        for (first, last) in [(1, 65535), (22, 22), (60001, 63000), (65535, 65535), (1024, 2047)] {
            let blocks = blocks(PortRange::new(first, last).unwrap());
            for port in 0..=u16::MAX {
                let matched = blocks.iter().any(|(value, mask)| port & mask == *value);
                assert_eq!(matched, (first..=last).contains(&port), "{port} in {first}-{last}");
            }
        }
    }

    #[test]
    fn bytes_that_straddle_words_are_split() {
        assert_eq!(
            selectors(&[Field::Bytes(14, vec![10, 0, 0, 1])]),
            [" match u32 0x00000a00 0x0000ffff at 12 match u32 0x00010000 0xffff0000 at 16"]
        );
    }
}

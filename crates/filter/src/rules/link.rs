//! The rules for the Ethernet header.

use super::Verdict::{Drop, Goto};
use super::{Chain, Family, Link, Side, Stage};
use crate::DropReason;

pub(super) fn chains(side: Side<'_>) -> Vec<Chain> {
    let mut mac = Chain::new(Stage::Mac, Drop(DropReason::Mac));
    if side.is_from_host() {
        mac.link(Link::ToBridge, Drop(DropReason::Local));
    }
    let is_own = if side.is_from_host() { Link::From } else { Link::To };
    for own in &side.port.macs {
        mac.link(is_own(*own), Goto(Stage::Tag));
    }
    if !side.is_from_host() {
        mac.link(Link::ToGroup, Goto(Stage::Tag));
    }

    // Number 0 names no VLAN: it only carries the priority that lossless RoCE needs.
    let mut tag = Chain::new(Stage::Tag, Goto(Stage::Kind));
    for vlan in side.port.vlans.iter().map(|vlan| u16::from(*vlan)).chain([0]) {
        tag.link(Link::Vlan(vlan), Goto(Stage::Kind));
    }
    tag.link(Link::Tagged(0x8100), Drop(DropReason::Vlan));
    tag.link(Link::Tagged(0x88a8), Drop(DropReason::Protocol));

    let mut kind = Chain::new(Stage::Kind, Drop(DropReason::Protocol));
    kind.link(Link::Carries(0x0800), Goto(Stage::Header(Family::V4)));
    kind.link(Link::Carries(0x86dd), Goto(Stage::Header(Family::V6)));
    kind.link(Link::Carries(0x0806), Goto(Stage::Arp));

    vec![mac, tag, kind]
}

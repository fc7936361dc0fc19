//! The names of our tables and sets. The sets outlive the process, so a change to what they hold
//! needs new names.

use crate::rules::Family;

pub(super) const TABLE: &str = "bridge authkey";
pub(super) const PORT_TABLE: &str = "netdev authkey";
pub(super) const FALLBACK_TABLE: &str = "bridge authkey_fallback";
pub(super) const DROP_SET: &str = "drops_v1";

pub(super) fn path_set(family: Family) -> &'static str {
    family.pick("paths4_v1", "paths6_v1")
}

pub(super) fn dropped_peer_set(family: Family) -> &'static str {
    family.pick("strangers4_v1", "strangers6_v1")
}

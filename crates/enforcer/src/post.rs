//! What one port lets through, and why.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_cluster::wire::Binding;
use authkey_filter::{Layout, Path, Paths};
use authkey_net::Interface;
use authkey_proto::JobId;

/// The addresses of a job's hosts. Two handles on the same one compare equal at no cost.
pub(crate) type Crew = Arc<BTreeSet<IpAddr>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Leave {
    pub(crate) uid: u32,
    pub(crate) key_id: Option<String>,
    /// By this machine's clock.
    pub(crate) end: SystemTime,
    pub(crate) crew: Crew,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Post {
    pub(crate) binding: Binding,
    pub(crate) leaves: BTreeMap<JobId, Leave>,
}

impl Post {
    /// Each lasts as long as the last job that gives it.
    pub(crate) fn paths(&self, port: &Interface, layout: &Layout) -> Paths {
        let mut paths = Paths::new();
        for leave in self.leaves.values() {
            for path in leave.crew.iter().filter_map(|peer| path(port, *peer, layout)) {
                let end = paths.entry(path).or_insert(leave.end);
                *end = leave.end.max(*end);
            }
        }
        paths
    }
}

/// The path from `port` to `peer`, unless that is the host itself or is not on the fabric.
pub(crate) fn path(port: &Interface, peer: IpAddr, layout: &Layout) -> Option<Path> {
    let is_other = !layout.port(port)?.addresses.contains(&peer);
    Some(Path { port: port.clone(), peer }).filter(|path| is_other && layout.admits(path))
}

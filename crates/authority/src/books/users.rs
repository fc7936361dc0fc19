//! The nodes on which each user may make grants of their own.

use std::collections::HashMap;

use authkey_cluster::config::{Config, NodeSet};
use authkey_cluster::wire::Refusal;
use authkey_proto::{DenyReason, NodeName};
use nix::unistd::User;
use tracing::warn;

pub(crate) struct Users {
    named: HashMap<u32, NodeSet>,
    others: Option<NodeSet>,
}

impl Users {
    /// Names are looked up once, so that no request waits on a directory. One that is unknown must
    /// not stop the authority, since a directory may be away.
    pub(crate) fn new(config: &Config) -> Self {
        let (mut named, mut others) = (HashMap::new(), config.users.get("*").cloned());
        for (name, nodes) in config.users.iter().filter(|(name, _)| *name != "*") {
            let known = || Some(User::from_name(name).ok()??.uid.as_raw());
            if let Some(uid) = name.parse().ok().or_else(known) {
                named.insert(uid, nodes.clone());
                continue;
            }
            // It might give that user more than their own line does.
            others = None;
            warn!(
                "the key {name:?} under [users] is no user of this host, so neither it nor \"*\" \
                 applies; correct it or write the uid, and restart the authority"
            );
        }
        Self { named, others }
    }

    pub(crate) fn check(&self, uid: u32, node: &NodeName) -> Result<(), Refusal> {
        if self.named.get(&uid).or(self.others.as_ref()).is_some_and(|it| it.contains(node)) {
            return Ok(());
        }
        Err(Refusal::new(
            DenyReason::NotPermitted,
            format_args!(
                "uid {uid} may not use {node} outside a scheduler's job; ask the administrator to \
                 list it under [users]"
            ),
        ))
    }
}

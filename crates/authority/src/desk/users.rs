//! The nodes on which each user may make grants of their own.

use std::collections::HashMap;

use authkey_cluster::config::{Config, Nodes};
use authkey_cluster::wire::Refusal;
use authkey_proto::{DenyReason, NodeName};
use nix::unistd::User;

use crate::Error;

pub(super) struct Users {
    named: HashMap<u32, Nodes>,
    others: Option<Nodes>,
}

impl Users {
    /// Names are looked up once, so that no request waits on a directory.
    pub(super) fn new(config: &Config) -> Result<Self, Error> {
        let mut named = HashMap::new();
        for (name, nodes) in config.users.iter().filter(|(name, _)| *name != "*") {
            let known = || Some(User::from_name(name).ok()??.uid.as_raw());
            let uid = name.parse().ok().or_else(known).ok_or_else(|| {
                Error::Invalid(format!(
                    "the configuration's key {name:?} under [users] is no user of this host; \
                     correct it, or write the uid"
                ))
            })?;
            named.insert(uid, nodes.clone());
        }
        Ok(Self { named, others: config.users.get("*").cloned() })
    }

    pub(super) fn check(&self, uid: u32, node: &NodeName) -> Result<(), Refusal> {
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

//! The nodes on which each user may run jobs outside the scheduler.

use std::collections::HashMap;

use authkey_cluster::config::{Config, NodeSet};
use authkey_cluster::wire::Refusal;
use authkey_proto::{DenyReason, NodeName};
use nix::unistd::User;
use tracing::warn;

pub struct Users {
    named: HashMap<u32, NodeSet>,
    others: Option<NodeSet>,
}

impl Users {
    /// Names are looked up once, so that no request waits for a directory service. An unknown name
    /// must not stop the authority, because that service may be down.
    pub fn new(config: &Config) -> Self {
        let mut named = HashMap::new();
        let mut others = config.users.get("*").cloned();
        for (name, nodes) in config.users.iter().filter(|(name, _)| *name != "*") {
            let look_up = || Some(User::from_name(name).ok()??.uid.as_raw());
            if let Some(uid) = name.parse().ok().or_else(look_up) {
                named.insert(uid, nodes.clone());
                continue;
            }
            // The rule for everyone might give the unknown user more than their own rule does.
            others = None;
            warn!(
                "the key {name:?} under [users] is no user of this host, so neither it nor \"*\" \
                 applies; correct it or write the uid, and restart the authority"
            );
        }
        Self { named, others }
    }

    pub fn check(&self, uid: u32, node: &NodeName) -> Result<(), Refusal> {
        let allowed = self.named.get(&uid).or(self.others.as_ref());
        if allowed.is_some_and(|nodes| nodes.contains(node)) {
            return Ok(());
        }
        let remedy = "ask the administrator to list it under [users]";
        let why = format!("uid {uid} may not use {node} outside a scheduler's job; {remedy}");
        Err(Refusal::new(DenyReason::NotPermitted, why))
    }
}

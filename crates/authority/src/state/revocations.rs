//! Works out the changes that a revocation makes.

use std::time::SystemTime;

use authkey_policy::{AclEntry, KeyEntry};
use authkey_proto::NodeName;
use authkey_proto::shared::Member;
use authkey_trust::enrol::Enrolment;

use super::jobs::{JobChanges, allocation_in};
use super::nodes::NodeChanges;
use super::{Records, State};
use crate::model::{Change, JobChange, Node, Revocation, add_recent};

impl Records {
    /// A node that loses its enrolment, or changes its TPM, also loses its jobs for good.
    pub fn node_changes(&self, nodes: NodeChanges) -> Vec<Change> {
        let mut jobs = JobChanges::new();
        for (name, node) in &nodes {
            let new_ek = node.enrolment.as_ref().map(Enrolment::ek);
            if self.nodes.enrolment(name).is_some_and(|old| new_ek != Some(old.ek())) {
                for (job_name, job) in self.jobs.on_node(name) {
                    let change =
                        jobs.entry(job_name.clone()).or_insert_with(|| JobChange::new(&job.record));
                    allocation_in(change, Some(job), name).revoked = true;
                }
            }
        }
        let mut changes = self.jobs.changes(jobs);
        changes.push(Change::Nodes(
            nodes.into_iter().map(|(name, node)| (name, Some(node))).collect(),
        ));
        changes
    }

    /// There are none if the revocation is in force already, or concerns nothing that is known.
    pub fn revocation_changes(&self, revocation: &Revocation, now: SystemTime) -> Vec<Change> {
        let change = match revocation {
            // An unknown node is recorded too, so that it can't hand back its enrolment.
            Revocation::Node(name) => return self.edit_node(name, Node::revoke),
            Revocation::Tpm(name, _) | Revocation::OtherTpms(name, _) => {
                return self.edit_node(name, |node| {
                    let is_barred = |ek| revocation.bars(name, ek);
                    let is_other = matches!(revocation, Revocation::OtherTpms(..));
                    if !node.revoked && node.ek.map_or(is_other, is_barred) {
                        node.revoked_ek = node.ek.take().or(node.revoked_ek);
                        (node.token, node.enrolment) = (None, None);
                    }
                });
            }
            Revocation::Token(name) => return self.edit_node(name, |node| node.token = None),
            Revocation::Identity(name) => {
                let is_known = self.identities.values().any(|identity| identity.name == *name);
                is_known.then(|| Change::Identity(name.clone(), None))
            }
            // Without any boot state, every state would be allowed.
            Revocation::BootState(name) => (self.boot_states.contains_key(name)
                && self.boot_states.len() > 1)
                .then(|| Change::BootState(name.clone(), None)),
            Revocation::Port(enforcer, port) => {
                let mut ports = self.enforcers.bindings.get(enforcer).cloned().unwrap_or_default();
                ports.remove(port).map(|_| Change::Bindings([(enforcer.clone(), ports)].into()))
            }
            Revocation::Key(id, member) => self.shared_keys.with_id(id).and_then(|(key, old)| {
                let mut entry = old.clone();
                revoke_key(&mut entry, member.as_ref(), now);
                (entry != *old).then_some(Change::SharedKey(*key, Some(entry)))
            }),
            Revocation::Job(name, revoker, until) => {
                let old = self
                    .shared_keys
                    .revoked_jobs
                    .get(name)
                    .and_then(|revokers| revokers.get(revoker));
                (old < Some(until))
                    .then(|| Change::JobRevocation(name.clone(), *revoker, Some(*until)))
            }
        };
        Vec::from_iter(change)
    }

    fn edit_node(&self, name: &NodeName, edit: impl FnOnce(&mut Node)) -> Vec<Change> {
        let old = self.nodes.get_or_default(name);
        let mut new = old.clone();
        edit(&mut new);
        if new == old { Vec::new() } else { self.node_changes([(name.clone(), new)].into()) }
    }
}

/// Denies the key to `member`, or without one ends it.
pub fn revoke_key(entry: &mut KeyEntry, member: Option<&Member>, now: SystemTime) {
    match member {
        _ if !entry.is_live(now) => {}
        Some(member) => drop(entry.acl.insert(member.clone(), AclEntry::Denied)),
        None => entry.revoke(now),
    }
}

impl State {
    /// The change that adds `made` to the recent revocations.
    pub fn remember(&self, made: impl IntoIterator<Item = Revocation>) -> Option<Change> {
        self.edit_recent(made, |_| false)
    }

    /// The same, and it removes those that are lifted.
    pub fn edit_recent(
        &self,
        made: impl IntoIterator<Item = Revocation>,
        is_lifted: impl Fn(&Revocation) -> bool,
    ) -> Option<Change> {
        let old = &*self.records.recent_revocations;
        let mut recent = old.clone();
        recent.retain(|(_, revocation)| !is_lifted(revocation));
        add_recent(&mut recent, made.into_iter().map(|made| (self.stamp.revision, made)));
        (recent != *old).then_some(Change::RecentRevocations(recent))
    }
}

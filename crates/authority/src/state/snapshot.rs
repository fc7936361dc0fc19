//! What a node's agent is told.

use std::collections::BTreeMap;
use std::time::SystemTime;

use authkey_cluster::wire::{JobAssignment, NodeSnapshot};
use authkey_policy::{JobPolicy, Policy};
use authkey_proto::shared::Member;
use authkey_proto::{DenyReason, JobId, NodeName, rpc};
use aws_lc_rs::digest::{SHA256, digest};

use super::jobs::Job;
use super::{Records, State};

impl State {
    pub fn node_snapshot(&self, node: &NodeName, now: SystemTime) -> NodeSnapshot {
        let records = &self.records;
        let running = records.jobs.on_node(node).filter(|(_, job)| job.check_runs_on(node).is_ok());
        let jobs = running.map(|(name, job)| JobAssignment {
            job: name.clone(),
            uid: job.record.uid,
            since: job.record.since,
            attempts: job.attempts_on(node),
            job_policy: records.job_policy(name, job, now),
        });
        let unanswered = records.quotes.get(node).filter(|request| request.answer.is_none());
        NodeSnapshot {
            roots: self.keyring.roots.clone(),
            certificate: self.certificate_tag(node),
            jobs: jobs.collect(),
            quote_challenge: unanswered.map(|request| request.challenge),
        }
    }

    /// A digest of all that goes into a node's certificate, apart from its dates.
    pub fn certificate_tag(&self, name: &NodeName) -> u64 {
        let node = self.records.nodes.all.get(name).map(|node| (&node.addresses, &node.enrolment));
        tag(&(node, self.keyring.signer.root().der()))
    }
}

/// A number by which a node notices that `value` has changed.
pub(super) fn tag(value: &impl serde::Serialize) -> u64 {
    let hash = digest(&SHA256, &rpc::encode(value));
    u64::from_be_bytes(*hash.as_ref().first_chunk().expect("a digest has 32 bytes"))
}

impl Records {
    /// The part of the policy that one job needs.
    fn job_policy(&self, name: &JobId, job: &Job, now: SystemTime) -> JobPolicy {
        let keys = self.shared_keys.of_job(job.record.uid, name);
        let keys: BTreeMap<_, _> = keys.map(|(key, entry)| (*key, entry.clone())).collect();
        let live = keys.values().filter(|entry| entry.is_live(now));
        let listed = live.flat_map(|entry| entry.acl.keys().cloned());
        let mut active = self.jobs.active(&listed.chain([Member::Job(name.clone())]).collect());
        let mut revoked = BTreeMap::new();
        for ((uid, other_name), removed) in &mut active.0 {
            if let Some(until) = self.shared_keys.revoked_until(*uid, other_name) {
                revoked.insert((*uid, other_name.clone()), until);
            }
            // A job in its grace has no rights between jobs. Our own grant shows that of our job.
            let other = &self.jobs.all[other_name];
            if other.record.is_lapsed && !job.record.is_lapsed {
                removed.extend(other.nodes().map(|node| (node.clone(), DenyReason::GrantExpired)));
            }
        }
        Policy::of_cluster(keys, revoked, active).into()
    }
}

//! What a node's agent is told.

use std::time::SystemTime;

use authkey_cluster::wire::{JobAssignment, NodeSnapshot};
use authkey_proto::{NodeName, rpc};
use aws_lc_rs::digest::{SHA256, digest};

use super::State;

impl State {
    pub fn node_snapshot(&self, node: &NodeName, now: SystemTime) -> NodeSnapshot {
        let running = self.jobs.on_node(node).filter(|(_, job)| job.check_runs_on(node).is_ok());
        let active = |members| self.jobs.active(&members);
        let jobs = running.map(|(name, job)| JobAssignment {
            job: name.clone(),
            uid: job.record.uid,
            since: job.record.since,
            attempts: job.attempts_on(node),
            job_policy: self.policy.for_job(job.record.uid, name, active, now),
        });
        let awaited = self.watchers.awaited_quotes.get(node);
        let awaited = awaited.filter(|(_, administrator)| !administrator.is_closed());
        NodeSnapshot {
            roots: self.keyring.roots.clone(),
            certificate: self.certificate_tag(node),
            jobs: jobs.collect(),
            quote_challenge: awaited.map(|(challenge, _)| *challenge),
        }
    }

    /// A digest of all that goes into a node's certificate, apart from its dates.
    pub fn certificate_tag(&self, name: &NodeName) -> u64 {
        let node = self.nodes.all.get(name).map(|node| (&node.addresses, &node.enrolment));
        let hash = digest(&SHA256, &rpc::encode(&(node, self.keyring.signer.root().der())));
        u64::from_be_bytes(*hash.as_ref().first_chunk().expect("a digest has 32 bytes"))
    }
}

//! What each node is told, and when.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::time::SystemTime;

use authkey_cluster::wire::{JobAssignment, NodeSnapshot, QuoteChallenge, Revision};
use authkey_io::host;
use authkey_policy::ActiveJobs;
use authkey_proto::shared::Member;
use authkey_proto::{JobId, NodeName};
use authkey_trust::boot::PcrValues;
use aws_lc_rs::digest::{SHA256, digest};
use tokio::sync::{oneshot, watch};

use super::Books;
use super::jobs::Job;

pub(crate) struct Newsroom {
    stamp: Revision,
    /// Rung when a node's news may have changed.
    bells: HashMap<NodeName, watch::Sender<()>>,
    /// Jobs whose news can wait for the next sweep.
    pub(crate) postponed: BTreeSet<JobId>,
    /// The quotes that administrators wait for.
    pub(crate) demands: HashMap<NodeName, (QuoteChallenge, oneshot::Sender<PcrValues>)>,
}

impl Newsroom {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            stamp: Revision { start: u64::from_ne_bytes(host::random()?), serial: 0 },
            bells: HashMap::new(),
            postponed: BTreeSet::new(),
            demands: HashMap::new(),
        })
    }

    pub(crate) fn subscribe(&mut self, node: &NodeName) -> watch::Receiver<()> {
        self.bells.entry(node.clone()).or_default().subscribe()
    }

    pub(crate) fn is_listening(&self, node: &NodeName) -> bool {
        self.bells.get(node).is_some_and(|bell| !bell.is_closed())
    }

    pub(crate) fn tell(&self, node: &NodeName) {
        self.bells.get(node).inspect(|bell| bell.send_replace(()));
    }

    pub(crate) fn tell_all(&self) {
        self.bells.values().for_each(|bell| bell.send_replace(()));
    }
}

impl Books {
    /// Tells the nodes of a job, and those of any job that it may share a key with.
    pub(crate) fn tell_of(&self, name: &JobId) {
        let Some(job) = self.jobs.all.get(name) else { return };
        self.tell_members(&self.policy.related_members(job.facts.uid, name));
    }

    /// Tells the nodes of the jobs that `members` stand for, and their enforcers.
    pub(super) fn tell_members(&self, members: &BTreeSet<Member>) {
        let nodes = self.jobs_of(members).flat_map(|(_, job)| job.seats.keys());
        let all = nodes.flat_map(|node| self.guards.of(node).chain([node]));
        all.for_each(|name| self.newsroom.tell(name));
    }

    pub(crate) fn news(&mut self, node: &NodeName, now: SystemTime) -> (Revision, NodeSnapshot) {
        let posting = |(name, job): (&JobId, &Job)| JobAssignment {
            job: name.clone(),
            uid: job.facts.uid,
            since: job.facts.since,
            attempts: job.slots_on(node),
            job_policy: self.policy.for_job(
                job.facts.uid,
                name,
                |members| self.active_jobs(&members),
                now,
            ),
        };
        let quote_challenge =
            self.newsroom.demands.get(node).filter(|(_, asker)| !asker.is_closed());
        let news = NodeSnapshot {
            roots: self.keyring.roots.clone(),
            certificate: self.certificate_tag(node),
            jobs: self
                .jobs
                .on(node)
                .filter(|(_, job)| job.check(node).is_ok())
                .map(posting)
                .collect(),
            quote_challenge: quote_challenge.map(|(quote_challenge, _)| *quote_challenge),
        };
        self.newsroom.stamp.serial += 1;
        (self.newsroom.stamp, news)
    }

    /// Stands for all that goes into a node's certificate, apart from its dates.
    pub(crate) fn certificate_tag(&self, node: &NodeName) -> u64 {
        let node = self.nodes.get(node).map(|node| (&node.addresses, &node.enrolment));
        let parts = authkey_proto::rpc::encode(&(node, self.keyring.signer.root().der()));
        digest(&SHA256, &parts).as_ref().iter().take(8).fold(0, |tag, it| tag << 8 | u64::from(*it))
    }

    /// The running jobs that `members` stand for.
    pub(crate) fn active_jobs(&self, members: &BTreeSet<Member>) -> ActiveJobs {
        let running = self.jobs_of(members).filter(|(_, job)| job.runs());
        ActiveJobs(
            running
                .map(|(name, job)| ((job.facts.uid, name.clone()), job.absent.clone()))
                .collect(),
        )
    }

    fn jobs_of(&self, members: &BTreeSet<Member>) -> impl Iterator<Item = (&JobId, &Job)> {
        let named = members.iter().filter_map(|member| match member {
            Member::Job(name) => self.jobs.all.get_key_value(name),
            Member::Uid(_) => None,
        });
        // Users sort after jobs, and a list that names none needs no search.
        let searched = matches!(members.last(), Some(Member::Uid(_))).then_some(&self.jobs.all);
        let users = searched.into_iter().flatten();
        let users = users.filter(|(_, job)| members.contains(&Member::Uid(job.facts.uid)));
        named.chain(users)
    }
}

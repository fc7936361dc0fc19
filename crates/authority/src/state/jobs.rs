//! Jobs, and their allocations on nodes.
//!
//! An allocation stays on record after its node has left the job. That way the job's other nodes
//! learn of the departure, and a late list from the scheduler does not bring the node back.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::str::FromStr;
use std::time::{Instant, SystemTime};

use authkey_cluster::wire::JobAttempt;
use authkey_policy::{ActiveJobs, RemovedNodes};
use authkey_proto::shared::Member;
use authkey_proto::{DenyReason, JobId, NodeName};
use serde::{Deserialize, Serialize};

use super::multi_map::MultiMap;
use crate::error::Result;
use crate::store::{Store, Stored};

/// What is stored of a job, apart from its allocations, of which there may be thousands.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub uid: u32,
    /// Whether a user registered the job, rather than the scheduler.
    pub is_user_job: bool,
    /// The run of each component, by its id. A scheduler's job has a component for each of its job
    /// numbers, and a user job has one for each `authkey run` that registered it.
    pub runs: BTreeMap<u32, u32>,
    pub since: SystemTime,
    /// No grant for the job lasts beyond this.
    pub until: SystemTime,
    pub ended: Option<SystemTime>,
    /// Whether a node has seen the job use the provider.
    pub used: bool,
    pub is_end_audited: bool,
}

impl Stored for JobRecord {
    const TABLE: &str = "job";
}

/// One node's part in a job.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    /// The components that the node has had in their present runs, and whether it still has each.
    pub components: BTreeMap<u32, bool>,
    /// Whether the node lost its enrolment.
    pub revoked: bool,
}

impl Stored for Allocation {
    const TABLE: &str = "seat";
}

impl Allocation {
    /// Checks that the node is still in the job.
    pub fn check(&self) -> Result<(), DenyReason> {
        if self.revoked {
            Err(DenyReason::NodeRevoked)
        } else if self.components.values().any(|is_held| *is_held) {
            Ok(())
        } else {
            Err(DenyReason::NotInGrant)
        }
    }
}

/// The name of a record that concerns one job on one node.
pub struct AllocationName(pub JobId, pub NodeName);

impl AllocationName {
    pub fn format(job: &JobId, node: &NodeName) -> String {
        format!("{job} {node}")
    }
}

impl FromStr for AllocationName {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let (job, node) = name.split_once(' ').ok_or(())?;
        Ok(Self(job.parse().map_err(drop)?, node.parse().map_err(drop)?))
    }
}

pub struct Job {
    pub record: JobRecord,
    pub allocations: BTreeMap<NodeName, Allocation>,
    /// The allocations that fail their check. They are listed apart because most jobs have none.
    pub removed_nodes: RemovedNodes,
    /// When the scheduler last said that the job starts.
    pub announced: Option<Instant>,
    /// Since when the scheduler has said that all of the job is finishing.
    pub finishing: Option<SystemTime>,
}

impl Job {
    pub fn is_running(&self) -> bool {
        self.record.ended.is_none()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.allocations.keys().filter(|node| !self.removed_nodes.contains_key(node))
    }

    pub fn check_runs_on(&self, node: &NodeName) -> Result<(), DenyReason> {
        if !self.is_running() {
            return Err(DenyReason::JobEnded);
        }
        self.allocations.get(node).ok_or(DenyReason::NotInGrant)?.check()
    }

    /// What the scheduler runs of this job on `node`.
    pub fn attempts_on(&self, node: &NodeName) -> BTreeSet<JobAttempt> {
        let allocation = self.allocations.get(node).filter(|_| !self.record.is_user_job);
        let is_held = |id| allocation.is_some_and(|held| held.components.get(id) == Some(&true));
        let held = self.record.runs.iter().filter(|(id, _)| is_held(*id));
        held.map(|(&id, &run)| JobAttempt { id, run }).collect()
    }
}

/// A job's new record, and those of its allocations that change.
#[derive(Clone)]
pub struct JobChange {
    pub record: JobRecord,
    pub allocations: BTreeMap<NodeName, Allocation>,
}

pub type JobChanges = BTreeMap<JobId, JobChange>;

impl JobChange {
    pub fn new(record: &JobRecord) -> Self {
        Self { record: record.clone(), allocations: BTreeMap::new() }
    }

    /// The allocation on `node` as it will be after the change to `job`.
    pub fn allocation(&mut self, job: Option<&Job>, node: &NodeName) -> &mut Allocation {
        let present = || job.and_then(|job| job.allocations.get(node)).cloned().unwrap_or_default();
        self.allocations.entry(node.clone()).or_insert_with(present)
    }

    /// Takes the component `id` from `nodes`. A job that is left with no node has ended.
    pub fn release<'a>(
        &mut self,
        job: &Job,
        id: u32,
        nodes: impl IntoIterator<Item = &'a NodeName>,
        now: SystemTime,
    ) {
        for node in nodes {
            self.allocation(Some(job), node).components.entry(id).and_modify(|held| *held = false);
        }
        if !self.keeps_a_node() && job.nodes().all(|node| self.allocations.contains_key(node)) {
            self.record.ended.get_or_insert(now);
        }
    }

    /// Whether any of the nodes that the change concerns will be in the job.
    pub fn keeps_a_node(&self) -> bool {
        self.allocations.values().any(|allocation| allocation.check().is_ok())
    }
}

#[derive(Default)]
pub struct Jobs {
    pub all: BTreeMap<JobId, Job>,
    by_node: MultiMap<NodeName, JobId>,
    by_number: HashMap<u32, JobId>,
}

impl Jobs {
    pub fn load(store: &dyn Store) -> Result<Self> {
        let records: Vec<(JobId, JobRecord)> = store.all()?;
        let allocations: Vec<(AllocationName, Allocation)> = store.all()?;
        let mut changes: JobChanges =
            records.into_iter().map(|(name, record)| (name, JobChange::new(&record))).collect();
        for (AllocationName(job, node), allocation) in allocations {
            if let Some(change) = changes.get_mut(&job) {
                change.allocations.insert(node, allocation);
            }
        }
        let mut jobs = Self::default();
        for (name, change) in changes {
            jobs.apply(name, change);
        }
        Ok(jobs)
    }

    pub fn running(&self) -> impl Iterator<Item = (&JobId, &Job)> {
        self.all.iter().filter(|(_, job)| job.is_running())
    }

    /// The jobs, running or not, that have had an allocation on `node`.
    pub fn on_node(&self, node: &NodeName) -> impl Iterator<Item = (&JobId, &Job)> {
        self.by_node.get(node).filter_map(|name| self.all.get_key_value(name))
    }

    /// The job that has one of the scheduler's job numbers as a component.
    pub fn with_number(&self, number: u32) -> Option<(&JobId, &Job)> {
        self.all.get_key_value(self.by_number.get(&number)?)
    }

    /// The jobs that `members` name, and all the jobs of the users that they name.
    pub fn of_members(&self, members: &BTreeSet<Member>) -> Vec<(&JobId, &Job)> {
        let mut jobs = Vec::new();
        for member in members {
            if let Member::Job(name) = member {
                jobs.extend(self.all.get_key_value(name));
            }
        }
        // Users sort after jobs, so the last member shows whether all jobs must be searched.
        if let Some(Member::Uid(_)) = members.last() {
            let is_listed = |job: &Job| members.contains(&Member::Uid(job.record.uid));
            jobs.extend(self.all.iter().filter(|(_, job)| is_listed(job)));
        }
        jobs
    }

    pub fn active(&self, members: &BTreeSet<Member>) -> ActiveJobs {
        let mut active = ActiveJobs::default();
        for (name, job) in self.of_members(members) {
            if job.is_running() {
                active.0.insert((job.record.uid, name.clone()), job.removed_nodes.clone());
            }
        }
        active
    }

    pub(super) fn apply(&mut self, name: JobId, JobChange { record, allocations }: JobChange) {
        if !record.is_user_job {
            self.by_number.extend(record.runs.keys().map(|number| (*number, name.clone())));
        }
        let job = self.all.entry(name.clone()).or_insert_with(|| Job {
            record: record.clone(),
            allocations: BTreeMap::new(),
            removed_nodes: RemovedNodes::new(),
            announced: None,
            finishing: None,
        });
        if job.record.since != record.since {
            job.finishing = None;
        }
        job.record = record;
        for (node, allocation) in allocations {
            match allocation.check() {
                Ok(()) => job.removed_nodes.remove(&node),
                Err(reason) => job.removed_nodes.insert(node.clone(), reason),
            };
            self.by_node.insert(node.clone(), name.clone());
            job.allocations.insert(node, allocation);
        }
    }

    pub(super) fn remove(&mut self, name: &JobId) {
        let Some(job) = self.all.remove(name) else { return };
        for number in job.record.runs.keys() {
            if self.by_number.get(number) == Some(name) {
                self.by_number.remove(number);
            }
        }
        for node in job.allocations.keys() {
            self.by_node.remove(node, name);
        }
    }
}

//! The jobs, with indexes by node, component and user.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use authkey_cluster::wire::JobAttempt;
use authkey_policy::{ActiveJobs, RemovedNodes};
use authkey_proto::shared::Member;
use authkey_proto::{DenyReason, JobId, NodeName};

use super::multi_map::MultiMap;
use crate::model::{Allocation, Change, JobChange, JobRecord};

pub struct Job {
    pub record: JobRecord,
    pub allocations: BTreeMap<NodeName, Allocation>,
    /// The allocations that fail their check. They are listed apart because most jobs have none.
    pub removed_nodes: RemovedNodes,
    /// Since when this instance has seen all the nodes of a lapsed user job online.
    pub reachable_since: Option<SystemTime>,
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

    /// Takes the component `id` from `nodes`. A job that is left with no node has ended.
    pub fn release<'a>(
        &self,
        change: &mut JobChange,
        id: u32,
        nodes: impl IntoIterator<Item = &'a NodeName>,
        now: SystemTime,
    ) {
        for node in nodes {
            allocation_in(change, Some(self), node)
                .components
                .entry(id)
                .and_modify(|held| *held = false);
        }
        if !change.keeps_a_node() && self.nodes().all(|node| change.allocations.contains_key(node))
        {
            change.record.ended.get_or_insert(now);
        }
    }
}

/// The allocation on `node` as it will be after `change` to `job`, which may be new.
pub fn allocation_in<'a>(
    change: &'a mut JobChange,
    job: Option<&Job>,
    node: &NodeName,
) -> &'a mut Allocation {
    let present = || job.and_then(|job| job.allocations.get(node)).cloned().unwrap_or_default();
    change.allocations.entry(node.clone()).or_insert_with(present)
}

pub type JobChanges = BTreeMap<JobId, JobChange>;

#[derive(Default)]
pub struct Jobs {
    pub all: BTreeMap<JobId, Job>,
    by_node: MultiMap<NodeName, JobId>,
    by_component: HashMap<JobId, JobId>,
    by_user: MultiMap<u32, JobId>,
}

impl Jobs {
    /// Leaves out of `changes` what is so already.
    pub fn changes(&self, changes: JobChanges) -> Vec<Change> {
        let mut needed = Vec::new();
        for (name, mut change) in changes {
            let old = self.all.get(&name);
            if let Some(old) = old {
                change.allocations.retain(|node, new| old.allocations.get(node) != Some(new));
            }
            if !change.allocations.is_empty() || old.is_none_or(|old| old.record != change.record) {
                needed.push(Change::Job(name, Some(change)));
            }
        }
        needed
    }

    pub fn of_user(&self, uid: u32) -> impl Iterator<Item = (&JobId, &Job)> {
        self.by_user.get(&uid).filter_map(|name| self.all.get_key_value(name))
    }

    pub fn running(&self) -> impl Iterator<Item = (&JobId, &Job)> {
        self.all.iter().filter(|(_, job)| job.is_running())
    }

    /// The jobs, running or not, that have had an allocation on `node`.
    pub fn on_node(&self, node: &NodeName) -> impl Iterator<Item = (&JobId, &Job)> {
        self.by_node.get(node).filter_map(|name| self.all.get_key_value(name))
    }

    /// The Slurm job with a component that would have this name if it were a job by itself.
    pub fn with_component(&self, component: &JobId) -> Option<(&JobId, &Job)> {
        self.all.get_key_value(self.by_component.get(component)?)
    }

    /// The jobs that `members` name, and all the jobs of the users that they name.
    pub fn of_members(&self, members: &BTreeSet<Member>) -> Vec<(&JobId, &Job)> {
        let mut jobs = Vec::new();
        for member in members {
            match member {
                Member::Job(name) => jobs.extend(self.all.get_key_value(name)),
                Member::Uid(uid) => jobs.extend(self.of_user(*uid)),
            }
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
        self.by_component.extend(components(&name, &record).map(|part| (part, name.clone())));
        let job = self.all.entry(name.clone()).or_insert_with(|| Job {
            record: record.clone(),
            allocations: BTreeMap::new(),
            removed_nodes: RemovedNodes::new(),
            reachable_since: None,
        });
        self.by_user.remove(&job.record.uid, &name);
        self.by_user.insert(record.uid, name.clone());
        job.record = record;
        job.reachable_since = None;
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
        self.by_user.remove(&job.record.uid, name);
        for part in components(name, &job.record) {
            if self.by_component.get(&part) == Some(name) {
                self.by_component.remove(&part);
            }
        }
        for node in job.allocations.keys() {
            self.by_node.remove(node, name);
        }
    }
}

/// Only Slurm's jobs have any.
fn components(name: &JobId, record: &JobRecord) -> impl Iterator<Item = JobId> {
    let is_numbered = |id: &&u32| !record.is_user_job && **id != JobAttempt::NAMED.id;
    let prefix = name.prefix();
    record.runs.keys().filter(is_numbered).map(move |id| JobId::numbered(prefix.as_ref(), *id))
}

//! Jobs, and their seats on nodes.
//!
//! A seat that a node has left stays on record, so that the job's other nodes are told and a late
//! list from the scheduler doesn't give it back.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::str::FromStr;
use std::time::{Instant, SystemTime};

use authkey_cluster::wire::JobAttempt;
use authkey_policy::RemovedNodes;
use authkey_proto::{DenyReason, JobId, NodeName};
use serde::{Deserialize, Serialize};

use super::Books;
use super::uses::Word;
use crate::Error;
use crate::store::{Batch, Store, Stored};

/// What is stored of a job apart from its seats, of which there may be thousands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub(crate) uid: u32,
    /// Whether its user made it, and not the scheduler.
    pub(crate) own: bool,
    /// The run of each of the scheduler's numbers for it, or of each of its user's holds.
    pub(crate) runs: BTreeMap<u32, u32>,
    pub(crate) since: SystemTime,
    /// No grant lasts longer.
    pub(crate) until: SystemTime,
    pub(crate) ended: Option<SystemTime>,
    pub(crate) used: bool,
    /// Whether its end has been audited.
    pub(crate) closed: bool,
}

impl Stored for Facts {
    const SHELF: &str = "job";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seat {
    /// The numbers that the node has had in their present runs, and whether it has them still.
    pub(crate) attempts: BTreeMap<u32, bool>,
    /// The node lost its enrolment.
    pub(crate) ousted: bool,
}

impl Stored for Seat {
    const SHELF: &str = "seat";
}

impl Seat {
    pub(crate) fn absence(&self) -> Option<DenyReason> {
        match (self.ousted, self.attempts.values().any(|held| *held)) {
            (true, _) => Some(DenyReason::NodeRevoked),
            (false, false) => Some(DenyReason::NotInGrant),
            (false, true) => None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) facts: Facts,
    pub(crate) seats: BTreeMap<NodeName, Seat>,
    pub(crate) absent: RemovedNodes,
    /// When the scheduler last said that it starts.
    pub(crate) announced: Option<Instant>,
    /// Since when the scheduler has said that all of it is finishing.
    pub(crate) finishing: Option<SystemTime>,
}

impl Job {
    pub(crate) fn runs(&self) -> bool {
        self.facts.ended.is_none()
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.seats.keys().filter(|node| !self.absent.contains_key(node))
    }

    /// Checks that it runs on `node`.
    pub(crate) fn check(&self, node: &NodeName) -> Result<(), DenyReason> {
        if !self.runs() {
            return Err(DenyReason::JobEnded);
        }
        self.seats.get(node).ok_or(DenyReason::NotInGrant)?.absence().map_or(Ok(()), Err)
    }

    pub(crate) fn slots_on(&self, node: &NodeName) -> BTreeSet<JobAttempt> {
        let attempts = self.seats.get(node).filter(|_| !self.facts.own).into_iter();
        let held = attempts.flat_map(|seat| &seat.attempts).filter(|(_, held)| **held);
        held.filter_map(|(id, _)| Some(JobAttempt { id: *id, run: *self.facts.runs.get(id)? }))
            .collect()
    }
}

/// A job's new facts, and those of its seats that change.
#[derive(Debug)]
pub(crate) struct Change {
    pub(crate) facts: Facts,
    pub(crate) seats: BTreeMap<NodeName, Seat>,
}

pub(crate) type Changes = BTreeMap<JobId, Change>;

impl Change {
    pub(crate) fn of(job: &Job) -> Self {
        Self { facts: job.facts.clone(), seats: BTreeMap::new() }
    }

    /// The seat of `node` as it will be.
    pub(crate) fn seat(&mut self, job: Option<&Job>, node: &NodeName) -> &mut Seat {
        let present = || job.and_then(|job| job.seats.get(node)).cloned().unwrap_or_default();
        self.seats.entry(node.clone()).or_insert_with(present)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Jobs {
    pub(crate) all: BTreeMap<JobId, Job>,
    on_node: HashMap<NodeName, BTreeSet<JobId>>,
    by_number: HashMap<u32, JobId>,
}

/// The name of a seat's record.
pub(super) struct SeatName(pub(super) JobId, pub(super) NodeName);

impl FromStr for SeatName {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let (job, node) = name.split_once(' ').ok_or(())?;
        Ok(Self(job.parse().map_err(drop)?, node.parse().map_err(drop)?))
    }
}

pub(super) fn seat_name(job: &JobId, node: &NodeName) -> String {
    format!("{job} {node}")
}

impl Jobs {
    pub(super) fn load(store: &dyn Store) -> Result<Self, Error> {
        let blank = |(name, facts)| (name, Change { facts, seats: BTreeMap::new() });
        let mut changes: Changes = store.all()?.into_iter().map(blank).collect();
        for (SeatName(job, node), seat) in store.all()? {
            changes.entry(job).and_modify(|change| drop(change.seats.insert(node, seat)));
        }
        let mut jobs = Self::default();
        changes.into_iter().for_each(|(name, change)| jobs.apply(name, change));
        Ok(jobs)
    }

    /// The jobs, running or not, that have had a seat on `node`.
    pub(crate) fn on(&self, node: &NodeName) -> impl Iterator<Item = (&JobId, &Job)> {
        self.on_node.get(node).into_iter().flatten().filter_map(|it| self.all.get_key_value(it))
    }

    /// The job that has this one of the scheduler's numbers.
    pub(crate) fn numbered(&self, id: u32) -> Option<(&JobId, &Job)> {
        self.all.get_key_value(self.by_number.get(&id)?)
    }

    pub(super) fn oust<'a>(&self, nodes: impl Iterator<Item = &'a NodeName>) -> Changes {
        let mut changes = Changes::new();
        for node in nodes {
            for (name, job) in self.on(node) {
                let change = changes.entry(name.clone()).or_insert_with(|| Change::of(job));
                change.seat(Some(job), node).ousted = true;
            }
        }
        changes
    }

    fn apply(&mut self, name: JobId, Change { facts, seats }: Change) {
        if !facts.own {
            self.by_number.extend(facts.runs.keys().map(|id| (*id, name.clone())));
        }
        let job = self.all.entry(name.clone()).or_insert_with(|| Job {
            facts: facts.clone(),
            seats: BTreeMap::new(),
            absent: RemovedNodes::new(),
            announced: None,
            finishing: None,
        });
        job.finishing.take_if(|_| job.facts.since != facts.since);
        job.facts = facts;
        for (node, seat) in seats {
            match seat.absence() {
                Some(reason) => job.absent.insert(node.clone(), reason),
                None => job.absent.remove(&node),
            };
            self.on_node.entry(node.clone()).or_default().insert(name.clone());
            job.seats.insert(node, seat);
        }
    }
}

impl Books {
    /// Stores `changes` with the rest of `batch`, and tells the nodes that they concern.
    pub(crate) fn set_jobs(&mut self, mut changes: Changes, mut batch: Batch) -> Result<(), Error> {
        let mut newsworthy = Vec::new();
        for (name, change) in &mut changes {
            let old = self.jobs.all.get(name);
            change.seats.retain(|node, seat| old.is_none_or(|it| it.seats.get(node) != Some(seat)));
            if old.is_none_or(|old| old.facts != change.facts) {
                batch.put(name, &change.facts);
            }
            for (node, seat) in &change.seats {
                batch.put(seat_name(name, node), seat);
            }
            let shape = |it: &Facts| (it.since, it.ended.is_some(), it.runs.clone());
            let is_reshaped = old.is_none_or(|old| shape(&old.facts) != shape(&change.facts));
            if is_reshaped || !change.seats.is_empty() {
                // When a large job ends, each node's leaving would be news to all the others.
                let only_leaves = |seat: &Seat| seat.absence() == Some(DenyReason::NotInGrant);
                newsworthy
                    .push((name.clone(), is_reshaped || !change.seats.values().all(only_leaves)));
            }
        }
        self.store.commit(&batch)?;
        for (name, change) in changes {
            if self.jobs.all.get(&name).is_some_and(|old| old.facts.since != change.facts.since) {
                self.uses.forget(&name, |_| true);
            }
            self.jobs.apply(name, change);
        }
        for (name, is_urgent) in newsworthy {
            self.crews.remove(&name);
            match is_urgent {
                true => self.tell_of(&name),
                false => drop(self.newsroom.postponed.insert(name)),
            }
        }
        Ok(())
    }

    pub(crate) fn forget_jobs(&mut self, names: Vec<JobId>) -> Result<(), Error> {
        let mut batch = Batch::default();
        for (name, job) in names.iter().filter_map(|name| self.jobs.all.get_key_value(name)) {
            batch.remove::<Facts>(name);
            for node in job.seats.keys() {
                let name = seat_name(name, node);
                batch.remove::<Seat>(&name).remove::<Word>(name);
            }
        }
        self.store.commit(&batch)?;
        let Jobs { all, on_node, by_number } = &mut self.jobs;
        for (name, job) in names.iter().filter_map(|name| all.remove_entry(name)) {
            self.uses.forget(&name, |_| true);
            self.crews.remove(&name);
            for id in job.facts.runs.keys() {
                if by_number.get(id) == Some(&name) {
                    by_number.remove(id);
                }
            }
            for node in job.seats.keys() {
                if on_node.get_mut(node).is_some_and(|jobs| jobs.remove(&name) && jobs.is_empty()) {
                    on_node.remove(node);
                }
            }
        }
        Ok(())
    }
}

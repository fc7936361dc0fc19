//! Shared keys and revoked jobs, indexed so that one user's keys cost the others nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use authkey_policy::{ActiveJobs, KeyEntry, Policy};
use authkey_proto::JobId;
use authkey_proto::shared::{Member, SharedKey};

use super::multi_map::MultiMap;
use crate::model::{Change, Revoker};

#[derive(Default)]
pub struct SharedKeys {
    pub all: BTreeMap<SharedKey, KeyEntry>,
    /// Each revocation lasts until this time, and then until the job ends.
    pub revoked_jobs: BTreeMap<JobId, BTreeMap<Revoker, SystemTime>>,
    by_owner: MultiMap<u32, SharedKey>,
    /// The job that made a key is listed here too.
    by_member: MultiMap<Member, SharedKey>,
    revoked_by_owner: MultiMap<u32, JobId>,
}

fn mentioned(entry: &KeyEntry) -> impl Iterator<Item = Member> {
    entry.acl.keys().cloned().chain(entry.creator.job.clone().map(Member::Job))
}

impl SharedKeys {
    /// The users who have keys.
    pub fn owners(&self) -> impl ExactSizeIterator<Item = &u32> {
        self.by_owner.keys()
    }

    /// How many users have keys or revocations. Those with both count twice.
    pub fn user_count(&self) -> usize {
        self.by_owner.keys().len() + self.revoked_by_owner.keys().len()
    }

    /// The key that has this name in audit records.
    pub fn with_id(&self, id: &str) -> Option<(&SharedKey, &KeyEntry)> {
        self.all.range(SharedKey::least_with_id(id)?..).next().filter(|(key, _)| key.id() == id)
    }

    pub fn revoked_until(&self, uid: u32, job: &JobId) -> Option<SystemTime> {
        let revokers = self.revoked_jobs.get(job)?;
        revokers.get(&Revoker::Admin).max(revokers.get(&Revoker::Owner(uid))).copied()
    }

    pub fn is_revoked(&self, uid: u32, job: &JobId) -> bool {
        self.revoked_until(uid, job).is_some()
    }

    /// The keys that name a job or its user.
    pub fn of_job(&self, uid: u32, job: &JobId) -> impl Iterator<Item = (&SharedKey, &KeyEntry)> {
        let keys = self
            .by_member
            .get(&Member::Uid(uid))
            .chain(self.by_member.get(&Member::Job(job.clone())));
        keys.filter_map(|key| self.all.get_key_value(key))
    }

    /// That job, and all who are on a list with it or its user.
    pub fn related_members(&self, uid: u32, job: &JobId) -> BTreeSet<Member> {
        let listed = self.of_job(uid, job).flat_map(|(_, entry)| entry.acl.keys().cloned());
        listed.chain([Member::Job(job.clone())]).collect()
    }

    /// The jobs that a key or a revocation names.
    pub fn mentioned_jobs(&self) -> impl Iterator<Item = &JobId> {
        let members = self.by_member.keys().filter_map(|member| match member {
            Member::Job(job) => Some(job),
            Member::Uid(_) => None,
        });
        members.chain(self.revoked_jobs.keys())
    }

    pub fn mentions(&self, job: &JobId) -> bool {
        self.revoked_jobs.contains_key(job)
            || self.by_member.get(&Member::Job(job.clone())).next().is_some()
    }

    /// The keys and the revocations that a user has made.
    pub fn policy_of(&self, uid: u32, active_jobs: ActiveJobs) -> Policy {
        let keys = self.by_owner.get(&uid).map(|key| (*key, self.all[key].clone()));
        let until = |job| self.revoked_jobs[job][&Revoker::Owner(uid)];
        let revoked = self.revoked_by_owner.get(&uid).map(|job| ((uid, job.clone()), until(job)));
        Policy::of_cluster(keys.collect(), revoked.collect(), active_jobs)
    }

    /// The changes that make `new` the [policy of](Self::policy_of) that user.
    pub fn changes_to(&self, uid: u32, new: &Policy) -> Vec<Change> {
        let mut changes = Vec::new();
        for key in self.by_owner.get(&uid).filter(|key| !new.keys().contains_key(key)) {
            changes.push(Change::SharedKey(*key, None));
        }
        for (key, entry) in
            new.keys().iter().filter(|(key, entry)| self.all.get(key) != Some(entry))
        {
            changes.push(Change::SharedKey(*key, Some(entry.clone())));
        }
        let revoker = Revoker::Owner(uid);
        let jobs =
            self.revoked_by_owner.get(&uid).chain(new.revoked_jobs().keys().map(|(_, job)| job));
        for job in BTreeSet::from_iter(jobs) {
            let until = new.revoked_jobs().get(&(uid, job.clone()));
            if until != self.revoked_jobs.get(job).and_then(|revokers| revokers.get(&revoker)) {
                changes.push(Change::JobRevocation(job.clone(), revoker, until.copied()));
            }
        }
        changes
    }

    /// The changes that remove all that names `jobs`, so that none of it passes to later jobs.
    pub fn changes_to_forget(&self, jobs: &BTreeSet<JobId>) -> Vec<Change> {
        let mut changes = Vec::new();
        let mut keys = BTreeMap::new();
        for job in jobs {
            let member = Member::Job(job.clone());
            for key in self.by_member.get(&member) {
                let entry = keys.entry(*key).or_insert_with(|| self.all[key].clone());
                entry.acl.remove(&member);
                entry.creator.job.take_if(|creator| creator == job);
            }
            for revoker in self.revoked_jobs.get(job).into_iter().flat_map(BTreeMap::keys) {
                changes.push(Change::JobRevocation(job.clone(), *revoker, None));
            }
        }
        changes.extend(keys.into_iter().map(|(key, entry)| Change::SharedKey(key, Some(entry))));
        changes
    }

    /// Gives the members that the key had or has.
    pub(super) fn set(&mut self, key: SharedKey, entry: Option<KeyEntry>) -> Vec<Member> {
        let mut members = Vec::new();
        if let Some(old) = self.all.remove(&key) {
            self.by_owner.remove(&old.creator.uid, &key);
            for member in mentioned(&old) {
                self.by_member.remove(&member, &key);
                members.push(member);
            }
        }
        if let Some(new) = entry {
            self.by_owner.insert(new.creator.uid, key);
            for member in mentioned(&new) {
                self.by_member.insert(member.clone(), key);
                members.push(member);
            }
            self.all.insert(key, new);
        }
        members
    }

    pub(super) fn set_revocation(
        &mut self,
        job: JobId,
        revoker: Revoker,
        until: Option<SystemTime>,
    ) {
        let mut revokers = self.revoked_jobs.remove(&job).unwrap_or_default();
        revokers.remove(&revoker);
        revokers.extend(until.map(|until| (revoker, until)));
        match (revoker, until) {
            (Revoker::Owner(uid), Some(_)) => self.revoked_by_owner.insert(uid, job.clone()),
            (Revoker::Owner(uid), None) => self.revoked_by_owner.remove(&uid, &job),
            (Revoker::Admin, _) => {}
        }
        if !revokers.is_empty() {
            self.revoked_jobs.insert(job, revokers);
        }
    }
}

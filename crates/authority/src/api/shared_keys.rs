//! Users' requests to make, share, revoke and use shared keys, and to revoke their own jobs.

use std::collections::BTreeSet;
use std::time::SystemTime;

use authkey_audit::{Event, Origin, Record};
use authkey_cluster::wire::{Refusal, Response};
use authkey_io::{host, lock};
use authkey_policy::{ActiveJobs, PolicyChange, Requester};
use authkey_proto::DenyReason::{JobRevoked, NoGrant, NotPermitted};
use authkey_proto::shared::{KeyError, KeyRequest, Member, SharedKey};
use authkey_proto::{Clock, Identity, JobId};

use super::access::{AdminHandler, NodeHandler};
use super::quota;
use crate::error::Result;
use crate::model::{Change, KeyUseRecord, Revoker};

impl NodeHandler<'_> {
    pub fn manage_keys(mut self, by: Requester, request: KeyRequest) -> Result<Response> {
        self.connection.subject = Some((by.job.clone(), by.uid));
        self.check_requester(&by)?;
        if let KeyRequest::Next(after) = request {
            let policy = self.state.records.shared_keys.policy_of(by.uid, ActiveJobs::default());
            return Ok(Response::Keys(Ok(policy.list(by.uid, after, &*self.api.clock))));
        }
        let (changes, mut change) = match self.change_policy(by, request, host::random()?) {
            Ok(changed) => changed,
            Err(error) => return Ok(Response::Keys(Err(error))),
        };
        for record in &mut change.records {
            record.peer = Some(self.connection.from);
            record.peer_node = Some(self.node.name().to_string());
        }
        if change.adds_rights {
            for record in change.records {
                self.api.audit_or_refuse(record)?;
            }
            self.state.commit(changes)?;
        } else {
            self.api.revoke(&mut self.state, changes, change.records)?;
        }
        Ok(Response::Keys(Ok(change.response)))
    }

    /// A node may speak for a job that runs on it, and for a user who is allowed on it.
    fn check_requester(&self, by: &Requester) -> Result<(), Refusal> {
        let Some(name) = &by.job else { return self.state.users.check(by.uid, self.node.name()) };
        if self.state.records.shared_keys.is_revoked(by.uid, name) {
            return Err(JobRevoked.into());
        }
        let job = self.state.records.jobs.all.get(name).ok_or(NoGrant)?;
        if job.record.uid != by.uid {
            return Err(NotPermitted.into());
        }
        Ok(job.check_runs_on(self.node.name())?)
    }

    /// Applies `request` to a copy of the user's policy, within their quota.
    fn change_policy(
        &self,
        Requester { uid, job }: Requester,
        request: KeyRequest,
        random: [u8; 16],
    ) -> Result<(Vec<Change>, PolicyChange), KeyError> {
        let Self { api, now, .. } = *self;
        let (keys, jobs) = (&self.state.records.shared_keys, &self.state.records.jobs);
        // Only the running jobs of these members can affect the outcome.
        let mut members = BTreeSet::from([Member::Uid(uid)]);
        match &request {
            KeyRequest::Revoke(_, Some(member)) => drop(members.insert(member.clone())),
            KeyRequest::RevokeJob(name, _)
                if jobs
                    .all
                    .get(name)
                    .is_some_and(|job| job.is_running() && job.record.uid != uid) =>
            {
                return Err(KeyError::Unavailable(format!(
                    "job {name} is another user's; an administrator can revoke it on the authority's host, or with --identity"
                )));
            }
            KeyRequest::ReinstateJob(name)
                if keys
                    .revoked_jobs
                    .get(name)
                    .is_some_and(|by| by.contains_key(&Revoker::Admin)) =>
            {
                return Err(KeyError::Unavailable(format!(
                    "an administrator has revoked job {name}; ask them to lift that"
                )));
            }
            _ => {}
        }
        let mut policy = keys.policy_of(uid, jobs.active(&members));
        if policy.keys().is_empty() && policy.revoked_jobs().is_empty() {
            quota::check_room_for_user(keys.user_count())?;
        }
        policy.prune(now);
        if policy.usage(uid, now).acl_entries >= quota::MAX_ACL_ENTRIES {
            policy.remove_expired_entries(uid, now);
        }
        let before = policy.usage(uid, now);
        let origin = Origin { job, uid, node: api.origin.node.clone() };
        let change = policy.apply(&origin, request, SharedKey::new(random), now, &*api.clock)?;
        quota::check(before, policy.usage(uid, now), change.adds_rights)?;
        lock(&api.key_change_rates).charge(uid, change.adds_rights, now)?;
        Ok((keys.changes_to(uid, &policy), change))
    }

    /// A report that comes after the run or its right has ended is ignored, and is not an error.
    pub fn report_key_use(
        mut self,
        name: JobId,
        since: SystemTime,
        key: SharedKey,
    ) -> Result<Response> {
        let records = &self.state.records;
        let Some(job) = records.jobs.all.get(&name) else { return Ok(Response::Done) };
        let who = Identity { job: name, uid: job.record.uid, node: self.node.name().clone() };
        let is_listed = |key: &SharedKey| {
            records
                .shared_keys
                .all
                .get(key)
                .is_some_and(|entry| entry.listed_until(&who, self.now).is_ok())
        };
        let mut keys = records.key_uses.keys_reported_by(&who.job, &who.node);
        if job.record.since != since
            || job.check_runs_on(&who.node).is_err()
            || !is_listed(&key)
            || keys.contains(&key)
        {
            return Ok(Response::Done);
        }
        self.connection.subject = Some((Some(who.job.clone()), who.uid));
        if !records.key_uses.is_reported(&who.job, job, &key) {
            let record = Record { key_id: Some(key.id()), ..self.api.record(Event::KeyUse) };
            self.api.audit_or_refuse(self.connection.describe(record))?;
        }
        // Dropping the ended keys makes the limits on live keys a limit on uses too.
        keys.retain(|key| {
            records.shared_keys.all.get(key).is_some_and(|entry| entry.is_live(self.now))
        });
        keys.push(key);
        self.state.commit(vec![Change::KeyUses(
            who.job,
            who.node,
            KeyUseRecord { since, keys },
        )])?;
        Ok(Response::Done)
    }
}

impl AdminHandler<'_> {
    pub fn revoke_keys(&self, uid: u32) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let now = self.api.clock.now();
        let policy = state.records.shared_keys.policy_of(uid, ActiveJobs::default());
        let (mut changes, mut records) = (Vec::new(), Vec::new());
        for (key, mut entry) in
            policy.keys().clone().into_iter().filter(|(_, entry)| entry.is_live(now))
        {
            entry.revoke(now);
            changes.push(Change::SharedKey(key, Some(entry)));
            let record = self.record(Event::KeyRevoke, "revoked all of the user's keys");
            records.push(Record { uid, key_id: Some(key.id()), ..record });
        }
        if changes.is_empty() {
            return state.check_stored().map(|()| Response::NoChange);
        }
        self.api.revoke(&mut state, changes, records)?;
        Ok(Response::Done)
    }
}

//! Requests to make, share, revoke and use shared keys, and to revoke a job.

use std::collections::BTreeSet;
use std::time::SystemTime;

use authkey_audit::{Event, Origin, Record};
use authkey_cluster::wire::{Refusal, Response};
use authkey_io::{host, lock};
use authkey_policy::{Policy, PolicyChange, Requester};
use authkey_proto::DenyReason::{JobRevoked, NoGrant, NotPermitted};
use authkey_proto::shared::{KeyError, KeyRequest, Member, SharedKey};
use authkey_proto::{Clock, Identity, JobId};

use super::access::{AdminHandler, NodeHandler};
use super::quota;
use crate::error::{Result, ensure};

impl NodeHandler<'_> {
    pub fn manage_keys(mut self, by: Requester, request: KeyRequest) -> Result<Response> {
        self.connection.subject = Some((by.job.clone(), by.uid));
        self.check_requester(&by)?;
        if let KeyRequest::Next(after) = request {
            return Ok(Response::Keys(Ok(self.state.policy.list(by.uid, after, &self.api.clock))));
        }
        let (policy, mut change) = match self.change_policy(by, request, host::random()?) {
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
            self.state.set_policy(policy)?;
        } else {
            self.state.set_policy(policy)?;
            for record in change.records {
                self.api.audit_best_effort(record);
            }
        }
        Ok(Response::Keys(Ok(change.response)))
    }

    /// A node may speak for a job that runs on it, and for a user who is allowed on it.
    fn check_requester(&self, by: &Requester) -> Result<(), Refusal> {
        let Some(name) = &by.job else { return self.state.users.check(by.uid, self.node.name()) };
        if self.state.policy.is_revoked(by.uid, name, self.now) {
            return Err(JobRevoked.into());
        }
        let job = self.state.jobs.all.get(name).ok_or(NoGrant)?;
        if job.record.uid != by.uid {
            return Err(NotPermitted.into());
        }
        Ok(job.check_runs_on(self.node.name())?)
    }

    /// Applies `request` to a copy of the policy, within the user's quota.
    fn change_policy(
        &self,
        Requester { uid, job }: Requester,
        request: KeyRequest,
        random: [u8; 16],
    ) -> Result<(Policy, PolicyChange), KeyError> {
        let Self { api, ref state, now, .. } = *self;
        // Only the running jobs of these members can affect the outcome.
        let mut members = BTreeSet::from([Member::Uid(uid)]);
        if let KeyRequest::Revoke(_, Some(member)) = &request {
            members.insert(member.clone());
        }
        let mut policy = state.policy.clone().with_active_jobs(state.jobs.active(&members));
        policy.prune(now);
        if policy.usage(uid, now).acl_entries >= quota::MAX_ACL_ENTRIES {
            policy.remove_expired_entries(uid, now);
        }
        let before = policy.usage(uid, now);
        let origin = Origin { job, uid, node: api.origin.node.clone() };
        let change = policy.apply(&origin, request, SharedKey::new(random), now, &api.clock)?;
        quota::check(before, policy.usage(uid, now), change.adds_rights)?;
        lock(&api.key_change_rates).charge(uid, change.adds_rights, now)?;
        Ok((policy.with_active_jobs(Default::default()), change))
    }

    /// A report that comes after the run or its right has ended is ignored, and is not an error.
    pub fn report_key_use(
        mut self,
        name: JobId,
        since: SystemTime,
        key: SharedKey,
    ) -> Result<Response> {
        let Some(job) = self.state.jobs.all.get(&name) else { return Ok(Response::Done) };
        let who = Identity { job: name, uid: job.record.uid, node: self.node.name().clone() };
        if job.record.since != since
            || job.check_runs_on(&who.node).is_err()
            || self.state.policy.listed_until(&key, &who, self.now).is_err()
        {
            return Ok(Response::Done);
        }
        self.connection.subject = Some((Some(who.job.clone()), who.uid));
        let is_first_report = !self.state.key_uses.is_reported(&who.job, job, &key);
        if is_first_report {
            let record = Record { key_id: Some(key.id()), ..self.api.record(Event::KeyUse) };
            self.api.audit_or_refuse(self.connection.describe(record))?;
        }
        self.state.add_key_use(&who, since, key, self.now)?;
        if is_first_report {
            self.state.notify_job(&who.job);
        }
        Ok(Response::Done)
    }
}

impl AdminHandler<'_> {
    pub fn revoke_keys(&self, uid: u32) -> Result<Response> {
        let mut state = self.api.state();
        let mut policy = state.policy.clone();
        let keys = policy.revoke_all(uid, self.api.clock.now());
        ensure!(
            !keys.is_empty(),
            "uid {uid} has no live key, so nothing was revoked; check the uid"
        );
        state.set_policy(policy)?;
        for key in keys {
            let record = self.record(Event::KeyRevoke, "revoked all of the user's keys");
            self.api.audit_best_effort(Record { uid, key_id: Some(key.id()), ..record });
        }
        Ok(Response::Done)
    }
}

//! Users' requests about shared keys and their own jobs.

use std::sync::MutexGuard;
use std::time::SystemTime;

use authkey_audit::{Event, Origin, Record};
use authkey_cluster::wire::Response;
use authkey_io::{host, lock};
use authkey_policy::Requester;
use authkey_proto::DenyReason::{JobRevoked, NoGrant, NotPermitted};
use authkey_proto::shared::{KeyRequest, Member, SharedKey};
use authkey_proto::{Clock, Identity, JobId, NodeName};

use super::admin::Admin;
use super::{Desk, Visit, quota};
use crate::Error;
use crate::books::Books;
use crate::books::jobs::Job;
use crate::error::ensure;

impl Desk {
    pub(super) fn manage_keys(
        &self,
        mut books: MutexGuard<'_, Books>,
        visit: &mut Visit,
        node: &NodeName,
        by: Requester,
        request: KeyRequest,
    ) -> Result<Response, Error> {
        let now = self.clock.now();
        visit.concern = Some((by.job.clone(), by.uid));
        match &by.job {
            Some(name) if books.policy.is_revoked(by.uid, name, now) => {
                return Err(JobRevoked.into());
            }
            Some(name) => {
                let job = books.jobs.all.get(name).ok_or(NoGrant)?;
                (job.facts.uid == by.uid).then_some(job).ok_or(NotPermitted)?.check(node)?;
            }
            None => books.users.check(by.uid, node)?,
        }
        if let KeyRequest::Next(after) = request {
            return Ok(Response::Keys(Ok(books.policy.list(by.uid, after, &self.clock))));
        }

        // The users whose running jobs bear on the answer.
        let mut users = std::collections::BTreeSet::from([Member::Uid(by.uid)]);
        if let KeyRequest::Revoke(_, Some(member)) = &request {
            users.insert(member.clone());
        }
        let mut policy = books.policy.clone().with_active_jobs(books.active_jobs(&users));
        policy.prune(now);
        if policy.usage(by.uid, now).acl_entries >= quota::MAX_PLACES {
            policy.remove_expired_entries(by.uid, now);
        }
        let origin = Origin { job: by.job, uid: by.uid, node: self.origin.node.clone() };
        let (before, fresh) = (policy.usage(by.uid, now), SharedKey::new(host::random()?));
        let change = policy.apply(&origin, request, fresh, now, &self.clock).and_then(|change| {
            quota::check(before, policy.usage(by.uid, now), change.adds_rights)?;
            lock(&self.debts).charge(by.uid, change.adds_rights, now).map(|()| change)
        });
        let change = match change {
            Ok(change) => change,
            Err(error) => return Ok(Response::Keys(Err(error))),
        };
        let (peer, peer_node) = (Some(visit.from), Some(node.to_string()));
        let mut records = (change.records.into_iter()).map(|record| Record {
            peer,
            peer_node: peer_node.clone(),
            ..record
        });
        if change.adds_rights {
            records.try_for_each(|record| self.permit(record))?;
        }
        books.set_ledger(policy.with_active_jobs(Default::default()))?;
        records.for_each(|record| self.note(record));
        Ok(Response::Keys(Ok(change.response)))
    }

    /// Word that comes too late is no fault, and opens nothing.
    pub(super) fn take_use(
        &self,
        mut books: MutexGuard<'_, Books>,
        visit: &mut Visit,
        node: &NodeName,
        (name, since): (JobId, SystemTime),
        key: SharedKey,
    ) -> Result<Response, Error> {
        let is_current = |job: &&Job| job.facts.since == since && job.check(node).is_ok();
        let Some(job) = books.jobs.all.get(&name).filter(is_current) else {
            return Ok(Response::Done);
        };
        let is_news = !books.uses.is_vouched(&name, job, &key);
        let who = Identity { job: name, uid: job.facts.uid, node: node.clone() };
        let now = self.clock.now();
        if books.policy.listed_until(&key, &who, now).is_err() {
            return Ok(Response::Done);
        }
        visit.concern = Some((Some(who.job.clone()), who.uid));
        if is_news {
            self.permit(Record { key_id: Some(key.id()), ..self.record_of(Event::KeyUse, visit) })?;
        }
        books.add_use(&who, since, key, now)?;
        if is_news {
            books.tell_of(&who.job);
        }
        Ok(Response::Done)
    }
}

impl Admin<'_> {
    pub(super) fn revoke_keys(&self, uid: u32) -> Result<Response, Error> {
        let mut books = self.desk.books();
        let mut policy = books.policy.clone();
        let keys = policy.revoke_all(uid, self.desk.clock.now());
        ensure!(
            !keys.is_empty(),
            "uid {uid} has no live key, so nothing was revoked; check the uid"
        );
        books.set_ledger(policy)?;
        for key in keys {
            let record = self.record(Event::KeyRevoke, "revoked all of the user's keys");
            self.desk.note(Record { uid, key_id: Some(key.id()), ..record });
        }
        Ok(Response::Done)
    }
}

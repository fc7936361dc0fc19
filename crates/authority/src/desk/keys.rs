//! Users' requests about shared keys and their own jobs.

use std::sync::MutexGuard;

use authkey_cluster::wire::Response;
use authkey_io::host;
use authkey_proto::DenyReason::{JobRevoked, NoGrant, NotPermitted};
use authkey_proto::NodeName;
use authkey_proto::audit::{Origin, Record};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, Member, SharedKey};
use authkey_trust::ledger::Manager;

use super::{Desk, Visit};
use crate::Error;
use crate::books::Books;

/// The most live keys, and revoked jobs, of one user: the ledger's own limits are everybody's.
const MAX_KEYS: usize = 32;
const MAX_REVOKED: usize = 128;

impl Desk {
    pub(super) fn manage_keys(
        &self,
        mut books: MutexGuard<'_, Books>,
        visit: &mut Visit,
        node: &NodeName,
        by: Manager,
        request: KeyRequest,
    ) -> Result<Response, Error> {
        let now = self.clock.now();
        visit.concern = Some((by.job.clone(), by.uid));
        match &by.job {
            Some(name) if books.ledger.is_revoked(by.uid, name, now) => {
                return Err(JobRevoked.into());
            }
            Some(name) => {
                let job = books.jobs.all.get(name).ok_or(NoGrant)?;
                (job.facts.uid == by.uid).then_some(job).ok_or(NotPermitted)?.check(node)?;
            }
            None => self.users.check(by.uid, node)?,
        }
        if let KeyRequest::Next(after) = request {
            return Ok(Response::Keys(Ok(KeyResponse::Next(
                books.ledger.next(by.uid, after, now),
            ))));
        }

        // The users whose running jobs bear on the answer.
        let mut users = std::collections::BTreeSet::from([Member::Uid(by.uid)]);
        if let KeyRequest::Revoke(_, Some(member)) = &request {
            users.insert(member.clone());
        }
        let mut ledger = books.ledger.clone().among(books.roster(&users));
        ledger.prune(now);
        let origin = Origin { job: by.job, uid: by.uid, node: self.origin.node.clone() };
        let (before, fresh) = (ledger.holdings(by.uid, now), SharedKey::new(host::random()?));
        let change = ledger.change(&origin, request, fresh, now).and_then(|change| {
            let (keys, revoked) = ledger.holdings(by.uid, now);
            let fits = keys <= MAX_KEYS.max(before.0) && revoked <= MAX_REVOKED.max(before.1);
            fits.then_some(change).ok_or(KeyError::Full)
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
        if change.gives {
            records.try_for_each(|record| self.permit(record))?;
        }
        books.set_ledger(ledger.among(Default::default()))?;
        records.for_each(|record| self.note(record));
        Ok(Response::Keys(Ok(change.response)))
    }
}

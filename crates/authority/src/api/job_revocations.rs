//! How an administrator revokes any user's job, and lifts a job's revocation.

use std::time::Duration;

use authkey_audit::Event;
use authkey_cluster::wire::Response;
use authkey_proto::shared::{KeyError, KeyResponse, MAX_LIFETIME, Member};
use authkey_proto::{Clock, JobId};

use super::access::AdminHandler;
use crate::error::{Result, ensure};
use crate::model::{Change, Revocation, Revoker};

impl AdminHandler<'_> {
    pub fn revoke_job(&self, name: JobId, lifetime: Duration) -> Result<Response> {
        ensure!(lifetime <= MAX_LIFETIME, "{}", KeyError::Lifetime);
        let mut state = self.api.state_for_change()?;
        let now = self.api.clock.now();
        let revokers = state.records.shared_keys.revoked_jobs.get(&name);
        // A command that is repeated a moment later asks for nearly the same end.
        let nearly = now + lifetime - lifetime / 100;
        if revokers.and_then(|all| all.get(&Revoker::Admin)).is_some_and(|until| nearly <= *until) {
            return state.check_stored().map(|()| Response::NoChange);
        }
        let is_running = state.records.jobs.all.get(&name).is_some_and(|job| job.is_running());
        let record =
            self.record(Event::JobRevoke, "revoked").with_member(&Member::Job(name.clone()));
        let revocation = Revocation::Job(name, Revoker::Admin, now + lifetime);
        let record = record.until(self.api.clock.to_wall(now + lifetime));
        self.api.revoke_and_remember(&mut state, revocation, record)?;
        Ok(Response::Keys(Ok(if is_running { KeyResponse::Done } else { KeyResponse::NotRunning })))
    }

    pub fn reinstate_job(&self, name: JobId) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let revokers = state.records.shared_keys.revoked_jobs.get(&name).into_iter().flatten();
        let mut changes: Vec<_> = revokers
            .map(|(revoker, _)| Change::JobRevocation(name.clone(), *revoker, None))
            .collect();
        if changes.is_empty() {
            return Ok(Response::NoChange);
        }
        changes.extend(
            state.edit_recent([], |old| matches!(old, Revocation::Job(job, ..) if *job == name)),
        );
        self.api.audit_or_refuse(
            self.record(Event::Reinstate, "reinstated").with_member(&Member::Job(name)),
        )?;
        state.commit(changes)?;
        Ok(Response::Done)
    }
}

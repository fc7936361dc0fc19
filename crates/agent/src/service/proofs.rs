//! The requests that use a session.
//!
//! Several jobs may listen at one IP, so the session in a knock is a guess. A wrong one must end in
//! "no session", after which a handshake finds out who is there: never in a denial.

use std::sync::Arc;

use authkey_audit::Event;
use authkey_proto::rpc::Response;
use authkey_proto::{Attempt, DenyReason, Identity, Key, Mac, Method, Role, Statement, Step};
use authkey_trust::handshake::Session;

use super::{NO_SESSION, Outcome, Service, require};
use crate::auditor::Subject;
use crate::lock;

impl Service {
    pub(super) fn find_session(&self, attempt: Attempt, subject: &mut Subject) -> Outcome {
        subject.attempt = Some(attempt);
        self.rights.standing(&attempt)?;
        let suitable =
            |peer: &Identity| self.rights.lease_as_known(&attempt.key, Some(peer)).is_ok();
        let found = lock(&self.sessions).find(&attempt, self.us(), suitable, self.clock.now());
        Ok(found.map_or(NO_SESSION, Response::Session))
    }

    pub(super) fn prove(&self, statement: &Statement, subject: &mut Subject) -> Outcome {
        subject.attempt = Some(statement.attempt);
        require(statement.step.sender() == statement.attempt.role, DenyReason::Malformed)?;
        let Some(session) = self.session_for(statement)? else { return Ok(NO_SESSION) };
        self.check_addresses(statement, &session)?;
        subject.peer = Some(session.peer().clone());
        match self.rights.lease(&statement.attempt.key, Some(session.peer())) {
            Ok(_) => Ok(Response::Proof(session.prove(statement))),
            // Whoever listens there may be another job than this session's.
            Err(_) if statement.step == Step::Knock => Ok(NO_SESSION),
            Err(reason) => Err(reason),
        }
    }

    pub(super) fn verify(
        &self,
        statement: &Statement,
        mac: &Mac,
        subject: &mut Subject,
    ) -> Outcome {
        let attempt = &statement.attempt;
        subject.attempt = Some(*attempt);
        require(statement.step.sender() != attempt.role, DenyReason::Malformed)?;
        let Some(session) = self.session_for(statement)? else { return Ok(NO_SESSION) };
        if self.is_wrong_guess(statement, mac, &session) {
            return Ok(NO_SESSION);
        }
        self.check_addresses(statement, &session)?;
        // Anyone can name a session, so until its proof holds nothing is known of the peer.
        session.verify(statement, mac)?;
        let peer = subject.peer.insert(session.peer().clone()).clone();
        let lease = self.rights.lease(&attempt.key, Some(&peer))?;
        if statement.step == Step::Answer {
            lock(&self.sessions).heard(attempt.listener, &peer);
        }
        if statement.step.is_decisive() {
            self.auditor.permit(Event::Allow, subject)?;
        }
        Ok(Response::Verified(peer, lease))
    }

    /// The conditions of every proof that concern us alone, and then its session.
    fn session_for(&self, statement: &Statement) -> Result<Option<Arc<Session>>, DenyReason> {
        require(statement.attempt.method == Some(Method::Tpm), DenyReason::Malformed)?;
        self.rights.standing(&statement.attempt)?;
        Ok(lock(&self.sessions).get(&statement.session, self.clock.now()))
    }

    /// Whether a knock names a session with another job that can't be meant for this listener:
    /// because its key doesn't cross jobs, or because the caller is a process of our own.
    fn is_wrong_guess(&self, statement: &Statement, mac: &Mac, session: &Session) -> bool {
        statement.step == Step::Knock
            && !session.peer().same_job(self.us())
            && (!matches!(statement.attempt.key, Key::Shared(_)) || session.is_ours(statement, mac))
    }

    fn check_addresses(&self, statement: &Statement, session: &Session) -> Result<(), DenyReason> {
        let attempt = &statement.attempt;
        let our_ip = attempt.local().ip().to_canonical();
        let unbound = (statement.step, attempt.role) == (Step::Knock, Role::Caller)
            && our_ip.is_unspecified();
        require(
            unbound || self.endpoint().credential().node().owns(our_ip),
            DenyReason::WrongAddress,
        )?;
        require(session.peer_node().owns(attempt.peer().ip()), DenyReason::WrongAddress)
    }
}

//! The requests that prove and verify a connection with a session.
//!
//! Several jobs may listen at one IP address, so the session in a knock is a guess. A wrong guess
//! must end in "no session", never in a denial. A handshake then finds out who is there.

use std::sync::Arc;

use authkey_audit::Event;
use authkey_io::lock;
use authkey_proto::DenyReason::{self, Malformed, WrongAddress};
use authkey_proto::rpc::Response;
use authkey_proto::{Attempt, Identity, Key, Mac, Method, Role, Statement, Step};
use authkey_trust::handshake::Session;

use super::handler::{Decision, NO_SESSION, RequestHandler, deny_unless};

impl RequestHandler<'_> {
    pub(super) fn find_session(&mut self, attempt: Attempt) -> Decision {
        let job = self.job;
        self.auditor.subject.attempt = Some(attempt);
        job.authorizer.authorize_attempt(&attempt)?;
        let is_allowed = |peer: &Identity| job.authorizer.check(&attempt.key, Some(peer)).is_ok();
        let found = lock(&job.sessions).find(&attempt, &job.identity, is_allowed, job.now());
        Ok(found.map_or(NO_SESSION, Response::Session))
    }

    pub(super) fn prove(&mut self, statement: &Statement) -> Decision {
        self.auditor.subject.attempt = Some(statement.attempt);
        deny_unless(statement.step.sender() == statement.attempt.role, Malformed)?;
        let Some(session) = self.session_for(statement)? else { return Ok(NO_SESSION) };
        self.check_addresses(statement, &session)?;
        self.auditor.subject.peer = Some(session.peer().clone());
        match self.job.authorizer.authorize(&statement.attempt.key, Some(session.peer())) {
            Ok(_) => Ok(Response::Proof(session.prove(statement))),
            // The listener may belong to another job than the peer of this session.
            Err(_) if statement.step == Step::Knock => Ok(NO_SESSION),
            Err(reason) => Err(reason),
        }
    }

    pub(super) fn verify(&mut self, statement: &Statement, mac: &Mac) -> Decision {
        let attempt = &statement.attempt;
        self.auditor.subject.attempt = Some(*attempt);
        deny_unless(statement.step.sender() != attempt.role, Malformed)?;
        let Some(session) = self.session_for(statement)? else { return Ok(NO_SESSION) };
        if self.is_wrong_guess(statement, mac, &session) {
            return Ok(NO_SESSION);
        }
        self.check_addresses(statement, &session)?;
        // Anyone can name a session, so nothing is known of the peer until its proof holds.
        session.verify(statement, mac)?;
        let peer = session.peer();
        self.auditor.subject.peer = Some(peer.clone());
        let lease = self.job.authorizer.authorize(&attempt.key, Some(peer))?;
        if statement.step == Step::Answer {
            lock(&self.job.sessions).on_listener_proved(attempt.listener, peer);
        }
        if statement.step.is_decisive() {
            self.auditor.audit_or_deny(Event::Allow)?;
        }
        Ok(Response::Verified(peer.clone(), lease))
    }

    /// Makes the checks that concern our own job alone, and then looks up the session.
    fn session_for(&self, statement: &Statement) -> Result<Option<Arc<Session>>, DenyReason> {
        deny_unless(statement.attempt.method == Some(Method::Tpm), Malformed)?;
        self.job.authorizer.authorize_attempt(&statement.attempt)?;
        Ok(lock(&self.job.sessions).get(&statement.session, self.job.now()))
    }

    /// Whether a knock names a session with another job that can't be meant for this listener. That
    /// is so if its key doesn't cross jobs, or if the caller is a process of our own job.
    fn is_wrong_guess(&self, statement: &Statement, mac: &Mac, session: &Session) -> bool {
        statement.step == Step::Knock
            && !session.peer().same_job(&self.job.identity)
            && (!matches!(statement.attempt.key, Key::Shared(_)) || session.is_ours(statement, mac))
    }

    /// Each end's address must be in its node's certificate. Only a knock may come before a bind.
    fn check_addresses(&self, statement: &Statement, session: &Session) -> Result<(), DenyReason> {
        let attempt = &statement.attempt;
        let our_ip = attempt.local().ip().to_canonical();
        let is_unbound = statement.step == Step::Knock
            && attempt.role == Role::Caller
            && our_ip.is_unspecified();
        deny_unless(is_unbound || self.job.tls().credential().node().owns(our_ip), WrongAddress)?;
        deny_unless(session.peer_node().owns(attempt.peer().ip()), WrongAddress)
    }
}

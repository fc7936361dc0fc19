//! Reads a client's requests, hands each to its handler, and audits every denial.

use std::io;
use std::os::fd::AsFd;

use authkey_audit::Event;
use authkey_io::{Wakeup, frame, lock};
use authkey_proto::DenyReason::{Malformed, NoLedger, Version, WrongUser};
use authkey_proto::rpc::{self, Request, Response};
use authkey_proto::shared::KeyRequest;
use authkey_proto::{Attempt, Denial, Epoch, Key, Lease, Method};

use super::handler::{Decision, RequestHandler, deny_unless};
use crate::auditor::Subject;

impl RequestHandler<'_> {
    /// Answers `opening` and every request after it. It calls `on_decision` before each response.
    pub(crate) fn serve(&mut self, opening: &Request, on_decision: impl Fn()) -> io::Result<()> {
        let stream = &*self.client.stream;
        let decision = self.open(opening);
        let response = self.audit_denial(decision);
        on_decision();
        frame::send(stream, &response)?;
        match response {
            Response::Welcome(_) if matches!(opening, Request::Delegations { .. }) => {
                return self.serve_delegations();
            }
            Response::Welcome(_) => stream.set_read_timeout(None)?,
            Response::Epoch(epoch) => return self.push_epochs(epoch),
            _ => return Ok(()),
        }
        loop {
            let decision = match (opening, frame::receive(stream)?) {
                (Request::Hello { .. }, request)
                | (Request::Renewals { .. }, request @ Request::Renew(..))
                | (Request::Manage { .. }, request @ Request::Keys(_)) => self.dispatch(request),
                (Request::Manage { .. }, Request::Unprotected(detail))
                    if detail.chars().count() <= rpc::MAX_DETAIL =>
                {
                    self.auditor.record_unprotected(&detail).map(|()| Response::Done)
                }
                _ => Err(Malformed),
            };
            let response = self.audit_denial(decision);
            on_decision();
            frame::send(stream, &response)?;
        }
    }

    /// Drops what the client left unfinished, and records that its connections have ended.
    pub(crate) fn on_disconnect(mut self) {
        lock(&self.job.handshakes).remove_client(self.client.id);
        lock(&self.job.single_flight).end(|(client, _)| client == self.client.id);
        self.auditor.close_all();
    }

    /// This is the one place where a denial becomes a response, so that none goes unrecorded.
    fn audit_denial(&mut self, decision: Decision) -> Response {
        if let Err(reason) = decision {
            self.auditor.record_denial(Denial::ours(reason));
        }
        self.auditor.subject = Subject::default();
        decision.unwrap_or_else(Response::from)
    }

    /// Decides on a connection's first request. A revoked job may connect, to report its cuts.
    fn open(&mut self, opening: &Request) -> Decision {
        let authorizer = &self.job.authorizer;
        deny_unless(authorizer.is_job_user(self.client.uid), WrongUser)?;
        let (Request::Hello { version }
        | Request::Watch { version }
        | Request::Renewals { version }
        | Request::Delegations { version }
        | Request::Manage { version }) = *opening
        else {
            return Err(Malformed);
        };
        deny_unless(rpc::SERVED_VERSIONS.contains(&version), Version)?;
        match opening {
            Request::Watch { .. } => Ok(Response::Epoch(authorizer.policy.policy_cache().read().0)),
            // If the job's rights have ended, each renewal is told the true reason.
            Request::Renewals { .. } | Request::Delegations { .. } => {
                Ok(Response::Welcome(self.job.identity.job.clone()))
            }
            _ => {
                let grant = authorizer.live_grant()?;
                if matches!(opening, Request::Hello { .. }) {
                    self.auditor.audit_or_deny(Event::Open)?;
                }
                Ok(Response::Welcome(grant.identity().job.clone()))
            }
        }
    }

    /// Sends each epoch after `sent`, until the process disconnects or writes. A process that
    /// doesn't read holds up only this thread, and later gets the newest epoch.
    fn push_epochs(&self, mut sent: Epoch) -> io::Result<()> {
        let policy_cache = self.job.authorizer.policy.policy_cache();
        let waker = policy_cache.watch()?;
        loop {
            let (epoch, _) = policy_cache.read();
            if epoch != sent {
                frame::send(&self.client.stream, &Response::Epoch(epoch))?;
                sent = epoch;
            }
            if waker.wait(&[self.client.stream.as_fd()], None) == Wakeup::Ready {
                return Ok(());
            }
        }
    }

    fn dispatch(&mut self, request: Request) -> Decision {
        match request {
            Request::Hello { .. }
            | Request::Watch { .. }
            | Request::Manage { .. }
            | Request::Renewals { .. }
            | Request::Delegations { .. }
            | Request::Delegate(..)
            | Request::Withdraw(_)
            | Request::Control { .. }
            | Request::Addresses
            | Request::Unprotected(_)
            | Request::Echo(..) => Err(Malformed),
            Request::Use(key) => {
                self.auditor.subject.key = Some(key);
                Ok(self.give_lease(key, self.job.authorizer.authorize(&key, None)?))
            }
            Request::Renew(key, peer) => match self.job.authorizer.renew(&key, peer.as_ref()) {
                Ok(lease) => Ok(self.give_lease(key, lease)),
                // The process reports the cut that follows, and that is what is audited.
                Err(reason) => Ok(reason.into()),
            },
            Request::Keys(request) => self.manage_keys(request),
            Request::FindSession(attempt) => self.find_session(attempt),
            Request::Prove(statement) => self.prove(&statement),
            Request::Verify(statement, mac) => self.verify(&statement, &mac),
            Request::OfferHandshake(id, attempt) => self.offer_handshake(id, attempt),
            Request::AwaitHandshake(ip) => self.await_handshake(ip),
            Request::StartHandshake(id, attempt, flight) => {
                self.start_handshake(id, attempt, &flight)
            }
            Request::ContinueHandshake(id, flight) => {
                let decision = self.continue_handshake(id, &flight);
                self.release_waiters(id, decision)
            }
            Request::AbandonHandshake(id) => {
                lock(&self.job.handshakes).remove((self.client.id, id));
                self.release_waiters(id, Ok(Response::Done))
            }
            Request::Allowed(attempt) => self.allow_without_tpm(attempt),
            Request::Denied(attempt, denial) => {
                self.auditor.subject.attempt = Some(attempt);
                self.auditor.record_denial(denial);
                Ok(Response::Done)
            }
            Request::Cut(attempt, peer, reason) => {
                self.auditor.record_cut(attempt, peer, reason);
                Ok(Response::Done)
            }
            Request::Closed(attempt) => {
                self.auditor.record_close(&attempt);
                Ok(Response::Done)
            }
        }
    }

    fn give_lease(&self, key: Key, lease: Lease) -> Response {
        if let Key::Shared(key) = key {
            self.job.authorizer.policy.on_key_use(key);
        }
        Response::Lease(lease)
    }

    fn manage_keys(&self, request: KeyRequest) -> Decision {
        let source = &self.job.authorizer.policy;
        // A revoked job must not add others to a key, or lift its own revocation.
        source.refresh();
        match self.job.authorizer.check(&Key::Default, None) {
            Ok(_) => Ok(Response::Keys(source.manage(request))),
            // Only the source can say what is wrong with the ledger, and a listing changes nothing.
            Err(NoLedger) => match source.manage(KeyRequest::Next(None)) {
                Err(error) => Ok(Response::Keys(Err(error))),
                Ok(_) => Err(NoLedger),
            },
            Err(reason) => Err(reason),
        }
    }

    /// Decides on a connection whose peer the process has checked by itself, with a weaker method.
    fn allow_without_tpm(&mut self, attempt: Attempt) -> Decision {
        self.auditor.subject.attempt = Some(attempt);
        // Only the agent may say that a peer has proved itself under `tpm`.
        deny_unless(attempt.method.is_some_and(|method| method != Method::Tpm), Malformed)?;
        // Only `tpm` proves that a peer is a member of a shared key.
        deny_unless(!matches!(attempt.key, Key::Shared(_)), Malformed)?;
        self.job.authorizer.authorize_attempt(&attempt)?;
        self.auditor.audit_or_deny(Event::Allow)?;
        Ok(Response::Done)
    }
}

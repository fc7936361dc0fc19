//! Keeps an enrolled node's certificate and grants fresh, starts its jobs' services, and reports to
//! the authority.

use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use authkey_audit::Event;
use authkey_authority_client::enrolment::tpm_failed;
use authkey_authority_client::{
    Backoff, CallError, Connection, HeadReporter, REQUEST_TIMEOUT, ask,
};
use authkey_cluster::wire::{Evidence, NodeReport, NodeRequest, QuoteChallenge, Refusal, Response};
use authkey_io::lock;
use authkey_proto::DenyReason::{NoAuthority, NoTpm, PcrMismatch};
use authkey_proto::{Clock, Identity};
use authkey_tpm::LoadedNodeKey;
use authkey_trust::boot::Quote;
use authkey_trust::{Grant, JobCredential, NodeCertificate, ike};
use tracing::warn;

use super::job::{Job, JobShared};
use super::job_source::JobSource;
use super::node::Node;
use super::state::State;
use crate::authorizer::Authorizer;
use crate::service::JobService;

/// The wall clock may be set at any time, and the IKE credential must then be made anew.
const IKE_CHECK_INTERVAL: Duration = Duration::from_secs(30);
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_millis(250);
/// The first and the longest pause after a request to the authority has failed.
const FIRST_REQUEST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_REQUEST_BACKOFF: Duration = Duration::from_secs(2);
/// The lifetime that is assumed of a new certificate which seems to have expired already.
const FALLBACK_LIFETIME: Duration = Duration::from_secs(240);

pub(super) struct Renewer<'a> {
    node: &'a Arc<Node>,
    /// The key is dropped when the TPM fails. Live grants are renewed without it.
    tpm: Option<LoadedNodeKey>,
    /// Why the TPM failed, until the credential manager takes that.
    pub(super) tpm_failure: Option<Refusal>,
    /// It is open only during [`Self::run_due`].
    connection: Option<Connection>,
    next_attempt: Instant,
    backoff: Backoff,
    /// The times at which the certificate needs no renewal. This is a range because it goes by the
    /// authority's clock, which may turn out to be behind what this node took it to be.
    certificate_fresh: Range<SystemTime>,
    /// The same for the IKE credential, by the wall clock.
    ike_fresh: Range<SystemTime>,
    heads: HeadReporter,
    answered_challenge: Option<QuoteChallenge>,
    /// The boot policy against which the node was last checked.
    checked_boot_policy: Option<u64>,
}

impl<'a> Renewer<'a> {
    pub(super) fn new(node: &'a Arc<Node>, tpm: LoadedNodeKey) -> Self {
        Self {
            node,
            tpm: Some(tpm),
            tpm_failure: None,
            connection: None,
            next_attempt: Instant::now(),
            backoff: Backoff::new(FIRST_REQUEST_BACKOFF, MAX_REQUEST_BACKOFF),
            certificate_fresh: UNIX_EPOCH..UNIX_EPOCH,
            ike_fresh: UNIX_EPOCH..UNIX_EPOCH,
            heads: HeadReporter::default(),
            answered_challenge: None,
            checked_boot_policy: None,
        }
    }

    pub(super) fn has_tpm(&self) -> bool {
        self.tpm.is_some()
    }

    /// Does what is due, and gives the time at which more will be.
    pub(super) fn run_due(&mut self) -> Instant {
        // These come first, because after a restart they need no authority.
        self.start_services();
        self.renew_ike_credential();
        if self.next_attempt <= Instant::now() {
            match self.renew_and_report() {
                Ok(()) => self.backoff.reset(),
                Err(why) => {
                    if !self.backoff.is_failing() && why.reason != NoAuthority {
                        warn!("{why}");
                    }
                    self.next_attempt = Instant::now() + self.backoff.next_delay();
                }
            }
            self.connection = None;
        }
        if self.backoff.is_failing() {
            return self.next_attempt;
        }
        let fresh_for = self.certificate_fresh.end.duration_since(self.node.client.clock.now());
        let mut due = self.heads.due().min(Instant::now() + fresh_for.unwrap_or_default());
        if self.node.client.config.ipsec.is_on() {
            due = due.min(Instant::now() + IKE_CHECK_INTERVAL);
        }
        self.node.state().jobs.values().map(|job| job.grant_due).fold(due, Instant::min)
    }

    fn renew_and_report(&mut self) -> Result<(), Refusal> {
        self.renew_certificate()?;
        // There is at most one renewal for each job, so that a busy node still gets to report.
        let jobs = self.node.state().jobs.len();
        for _ in 0..jobs {
            let Some((job, held)) = next_grant_due(&self.node.state()) else { break };
            self.renew_grant(&job, held)?;
            self.start_services();
        }
        self.answer_quote_challenge()?;
        self.report_jobs()?;
        self.report_key_use()?;
        self.check_boot()
    }

    fn call(&mut self, request: NodeRequest) -> Result<Response, CallError> {
        match &mut self.connection {
            Some(connection) => connection.call(request),
            None => self.connection.insert(self.node.connect(REQUEST_TIMEOUT)?).call(request),
        }
    }

    fn renew_certificate(&mut self) -> Result<(), CallError> {
        let node = self.node;
        if has_wanted_certificate(&node.state())
            && self.certificate_fresh.contains(&node.client.clock.now())
        {
            return Ok(());
        }
        let (der, tag) =
            ask!(self, NodeRequest::Certify, Response::Certificate(der, tag) => (der, tag))?;
        let certificate = NodeCertificate::from_der(&der).or(Err(CallError::UnexpectedResponse))?;
        let now = node.client.clock.now();
        let lifetime = certificate.expires().duration_since(now).unwrap_or(FALLBACK_LIFETIME);
        self.certificate_fresh = now..now + renewal_interval(lifetime);
        node.update(|state| state.cache.certificate = Some((der, tag)));
        if !has_wanted_certificate(&node.state()) {
            // The snapshot is older than the certificate, and would have it renewed without end.
            node.poll_snapshot(&mut node.connect(REQUEST_TIMEOUT)?)?;
        }
        Ok(())
    }

    /// A refusal of the grant concerns only this job, and so is not an error of this function.
    fn renew_grant(
        &mut self,
        shared: &Arc<JobShared>,
        held: Option<Grant>,
    ) -> Result<(), CallError> {
        let name = &shared.identity.job;
        let request = |evidence| NodeRequest::Grant(name.clone(), evidence);
        let mut response = self.call(request(held.map_or(Evidence::None, Evidence::Grant)));
        let mut has_quoted = false;
        if let Ok(Response::QuoteChallenge(challenge)) = response {
            has_quoted = true;
            response = match self.quote(challenge) {
                Ok(quote) => self.call(request(Evidence::Quote(quote))),
                Err(why) => Err(why.into()),
            };
        }
        let client = &self.node.client;
        match response {
            Ok(Response::Grant(grant)) => self.node.update(|state| {
                let is_first = state.cache.grant(name).is_none();
                if has_quoted || is_first {
                    state.boot_failure = None;
                }
                // A job that is not being renewed gets ever shorter grants, and must not ask ever more often.
                let min_lifetime =
                    state.cache.update.as_ref().map_or(Duration::ZERO, |update| update.lease / 4);
                // A restored authority may have an older expiry on record than the grant that is held.
                let is_better = |held: &Grant| {
                    held.expires() > grant.expires()
                        && grant.lifetime().is_zero()
                        && held.is_signed_by(state.cache.roots())
                };
                let grant = state
                    .cache
                    .grant(name)
                    .filter(|held| is_better(held))
                    .cloned()
                    .unwrap_or(grant);
                let Some(job) = current_run(state, shared) else { return };
                job.grant_due =
                    Instant::now() + renewal_interval(grant.lifetime().max(min_lifetime));
                job.grant_refusal = None;
                job.grant_backoff.reset();
                let since = job.assignment.since;
                state.cache.grants.insert(name.clone(), (since, grant));
                if is_first {
                    client.audit_best_effort(shared.record(client, Event::JobStart));
                }
            }),
            Err(CallError::Refused(why)) => self.node.update(|state| {
                if why.reason == PcrMismatch {
                    state.boot_failure = Some(why.to_string());
                }
                let Some(job) = current_run(state, shared) else { return };
                if job.grant_refusal.as_ref() != Some(&why) {
                    client.audit_denial(shared.record(client, Event::Deny), &why);
                }
                job.grant_due = Instant::now() + job.grant_backoff.next_delay();
                job.grant_refusal = Some(why);
            }),
            Ok(_) => return Err(CallError::UnexpectedResponse),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Has the TPM sign a key for each job that has a grant and no service yet.
    fn start_services(&mut self) {
        let node = self.node;
        loop {
            let Some((shared, certificate)) = next_without_service(&node.state()) else { return };
            let Identity { job, uid, .. } = shared.identity.clone();
            let now = node.client.clock.now();
            let signed = self.with_tpm(|tpm| JobCredential::new(certificate, tpm, job, uid, now));
            let Ok(credential) = signed else { return };
            node.client.audit_best_effort(shared.record(&node.client, Event::TpmSign));
            if let Err(why) = node.update(|state| start_service(node, state, &shared, credential)) {
                return self.give_up_tpm(tpm_failed(why));
            }
        }
    }

    fn renew_ike_credential(&mut self) {
        let (client, wall) = (&self.node.client, self.node.client.clock.wall());
        if !client.config.ipsec.is_on() || self.ike_fresh.contains(&wall) {
            return;
        }
        let sign = |tpm: &mut LoadedNodeKey| ike::Credential::new(&tpm.public().clone(), tpm, wall);
        let Ok(credential) = self.with_tpm(sign) else { return };
        client.audit_best_effort(client.record(Event::TpmSign).detailed("IKE key"));
        self.ike_fresh = wall..wall + renewal_interval(ike::Credential::LIFETIME);
        self.node.update(|state| state.ike_credential = Some(credential));
    }

    fn with_tpm<T, E: Display>(
        &mut self,
        sign: impl FnOnce(&mut LoadedNodeKey) -> Result<T, E>,
    ) -> Result<T, Refusal> {
        let tpm = self.tpm.as_mut().ok_or(NoTpm)?;
        let outcome = self.node.tpm_latency.time(|| sign(tpm)).map_err(tpm_failed);
        outcome.inspect_err(|why| self.give_up_tpm(why.clone()))
    }

    fn give_up_tpm(&mut self, why: Refusal) {
        self.tpm = None;
        self.tpm_failure = Some(why);
    }

    fn answer_quote_challenge(&mut self) -> Result<(), Refusal> {
        let challenge =
            self.node.state().cache.snapshot.as_ref().and_then(|snapshot| snapshot.quote_challenge);
        if let Some(challenge) = challenge
            && self.answered_challenge.replace(challenge) != Some(challenge)
        {
            let quote = self.quote(challenge)?;
            self.call(NodeRequest::Attest(quote))?;
        }
        Ok(())
    }

    /// A node that is drained gets no job, so it must find out by itself that it could join one.
    fn check_boot(&mut self) -> Result<(), Refusal> {
        let policy = self.node.state().cache.update.as_ref().map(|update| update.boot_policy);
        if policy == self.checked_boot_policy || !self.has_tpm() {
            return Ok(());
        }
        let mut response = if policy == Some(0) {
            Ok(Response::Done)
        } else {
            self.call(NodeRequest::CheckBoot(None))
        };
        if let Ok(Response::QuoteChallenge(challenge)) = response {
            let quote = self.quote(challenge)?;
            response = self.call(NodeRequest::CheckBoot(Some(quote)));
        }
        self.node.state().boot_failure = match response {
            Ok(Response::Done) => None,
            Err(CallError::Refused(why)) if why.reason == PcrMismatch => Some(why.to_string()),
            // The policy has changed meanwhile, and the next update says so.
            Ok(_) => return Ok(()),
            Err(why) => return Err(why.into()),
        };
        self.checked_boot_policy = policy;
        Ok(())
    }

    fn quote(&mut self, challenge: QuoteChallenge) -> Result<Quote, Refusal> {
        let quote = self.with_tpm(|tpm| tpm.quote(&challenge.nonce, challenge.selection))?;
        let client = &self.node.client;
        client.audit_best_effort(client.record(Event::TpmSign).detailed("quote"));
        Ok(quote)
    }

    /// Reports the jobs that have used authkey or have finished, and the head of the audit trail.
    fn report_jobs(&mut self) -> Result<(), CallError> {
        let mut report = self.node.state().cache.unreported.clone();
        report.head = self.heads.take_due(&self.node.client.trail);
        if report == NodeReport::default() {
            return Ok(());
        }
        self.call(NodeRequest::Report(report.clone()))?;
        if !report.finished.is_empty()
            && let Some(mut connection) = self.connection.take()
        {
            // An older snapshot may still arrive, and without a newer one it would bring them back.
            self.node.poll_snapshot(&mut connection)?;
        }
        if let Some(head) = report.head {
            self.heads.confirm(head);
        }
        self.node.update(|state| {
            state.cache.unreported.used.retain(|job| !report.used.contains(job));
            state.cache.unreported.finished.retain(|attempt| !report.finished.contains(attempt));
        });
        Ok(())
    }

    /// Reports the shared keys that jobs have begun to use, so that enforcers open paths for them.
    fn report_key_use(&mut self) -> Result<(), Refusal> {
        let run = |job: &Job| (job.shared.clone(), job.assignment.since);
        let runs: Vec<_> = self.node.state().jobs.values().map(run).collect();
        for (job, since) in runs {
            let used_keys = lock(&job.used_keys).clone();
            for (key, _) in used_keys.into_iter().filter(|(_, is_reported)| !is_reported) {
                self.call(NodeRequest::ReportKeyUse(job.identity.job.clone(), since, key))?;
                lock(&job.used_keys).insert(key, true);
            }
        }
        Ok(())
    }
}

/// Whether the node has a certificate, and the snapshot asks for no other.
fn has_wanted_certificate(state: &State) -> bool {
    let Some((_, tag)) = state.cache.certificate else { return false };
    state.cache.snapshot.as_ref().is_none_or(|snapshot| snapshot.certificate == tag)
}

/// The job that most needs a grant, and the grant that it holds. The scheduler's jobs come first.
fn next_grant_due(state: &State) -> Option<(Arc<JobShared>, Option<Grant>)> {
    let held = |job: &Job| state.cache.grant(&job.assignment.job);
    let is_due = |job: &&Job| {
        let is_untrusted =
            || held(job).is_some_and(|grant| !grant.is_signed_by(state.cache.roots()));
        job.grant_due <= Instant::now() || (!job.grant_backoff.is_failing() && is_untrusted())
    };
    let job =
        state.jobs.values().filter(is_due).min_by_key(|job| (job.is_user_job(), job.grant_due))?;
    Some((job.shared.clone(), held(job).cloned()))
}

fn next_without_service(state: &State) -> Option<(Arc<JobShared>, NodeCertificate)> {
    let mut waiting = state.jobs.values().filter(|job| job.service.is_none());
    let job = waiting.find(|job| state.cache.grant(&job.assignment.job).is_some())?;
    Some((job.shared.clone(), state.cache.certificate()?))
}

fn start_service(
    node: &Arc<Node>,
    state: &mut State,
    shared: &Arc<JobShared>,
    credential: JobCredential,
) -> Result<(), crate::Error> {
    let roots = state.cache.roots().clone();
    let Some(grant) = state.cache.grant(&shared.identity.job).cloned() else { return Ok(()) };
    let Some(run) = current_run(state, shared).map(|job| job.assignment.clone()) else {
        return Ok(());
    };
    let grant = Arc::new(Mutex::new((grant, state.cache.grace(&run))));
    let source = Arc::new(JobSource { node: Arc::downgrade(node), job: shared.clone() });
    let authorizer = Authorizer::new(grant.clone(), source.clone(), node.client.clock.clone());
    let mut service = JobService::new(credential, roots, authorizer, source)?;
    service.handshake_latency = node.handshake_latency.clone();
    if let Some(job) = current_run(state, shared) {
        job.service = Some((service.into(), grant));
    }
    Ok(())
}

/// The job that `shared` is part of, unless it has ended or been requeued meanwhile.
fn current_run<'a>(state: &'a mut State, shared: &Arc<JobShared>) -> Option<&'a mut Job> {
    state.jobs.get_mut(&shared.identity.job).filter(|job| Arc::ptr_eq(&job.shared, shared))
}

/// Renewal comes after a quarter of the lifetime, so that an outage of the rest breaks nothing.
fn renewal_interval(lifetime: Duration) -> Duration {
    (lifetime / 4).max(MIN_RENEWAL_INTERVAL)
}

//! What an enrolled node must keep doing: its certificate, its jobs' grants and keys, its reports.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use authkey_audit::Event;
use authkey_authority_client::enrolment::tpm_failed;
use authkey_authority_client::{Backoff, CallError, Connection, HeadReporter, REQUEST_TIMEOUT};
use authkey_cluster::wire::{Evidence, NodeRequest, QuoteChallenge, Refusal, Response};
use authkey_proto::Clock;
use authkey_proto::DenyReason::{NoAuthority, NoTpm, PcrMismatch};
use authkey_tpm::LoadedNodeKey;
use authkey_trust::boot::Quote;
use authkey_trust::{Grant, JobCredential, NodeCertificate};
use tracing::warn;

use crate::lock;
use crate::site::job::{Job, Sources};
use crate::site::node::{Node, State};

const SHORTEST_RENEWAL: Duration = Duration::from_millis(250);
/// The first and the longest pause after the authority was away.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const AWAY_PAUSE: Duration = Duration::from_secs(2);
/// The lifetime that is assumed of a certificate which seems to have expired already.
const FALLBACK_LIFETIME: Duration = Duration::from_secs(240);

pub(super) struct Chores {
    node: Arc<Node>,
    /// Gone once it has failed. Live grants are renewed without it.
    tpm: Option<LoadedNodeKey>,
    /// For the keeper to take.
    pub(super) tpm_failure: Option<Refusal>,
    /// Open only during a turn.
    link: Option<Connection>,
    /// Until when the authority is left alone.
    resume: Instant,
    backoff: Backoff,
    /// From when until when the certificate needs no renewal. It goes by the authority's time,
    /// which may jump, or turn out to differ from what this node took it to be.
    certificate_fresh: Range<SystemTime>,
    heads: HeadReporter,
    attested: Option<QuoteChallenge>,
}

impl Chores {
    pub(super) fn new(node: Arc<Node>, tpm: LoadedNodeKey) -> Self {
        let now = Instant::now();
        Self {
            node,
            tpm: Some(tpm),
            tpm_failure: None,
            link: None,
            resume: now,
            backoff: Backoff::new(FIRST_BACKOFF, AWAY_PAUSE),
            certificate_fresh: UNIX_EPOCH..UNIX_EPOCH,
            heads: HeadReporter::default(),
            attested: None,
        }
    }

    pub(super) fn has_tpm(&self) -> bool {
        self.tpm.is_some()
    }

    /// Does what is due, and gives when more will be.
    pub(super) fn turn(&mut self) -> Instant {
        // First, since after a restart this needs no authority.
        self.make_keys();
        if self.resume <= Instant::now() {
            let outcome = self.deal();
            self.link = None;
            match outcome {
                Ok(()) => self.backoff.reset(),
                Err(why) => {
                    if !self.backoff.is_failing() && why.reason != NoAuthority {
                        warn!("{why}");
                    }
                    self.resume = Instant::now() + self.backoff.next_delay();
                }
            }
        }
        if self.backoff.is_failing() {
            return self.resume;
        }
        let renewals = self.node.state().jobs.values().map(|job| job.due).min();
        let wait = self
            .certificate_fresh
            .end
            .duration_since(self.node.client.clock.now())
            .unwrap_or_default();
        renewals.into_iter().fold(self.heads.due().min(Instant::now() + wait), Instant::min)
    }

    fn deal(&mut self) -> Result<(), Refusal> {
        self.certify()?;
        // Each job once, so that a busy node still reports.
        let jobs = self.node.state().jobs.len();
        for _ in 0..jobs {
            let Some((job, held)) = next_due(&self.node.state()) else { break };
            self.renew(&job, held)?;
            self.make_keys();
        }
        self.attest()?;
        self.report()?;
        self.report_keys()
    }

    fn call(&mut self, request: NodeRequest) -> Result<Response, CallError> {
        let link = self.link.take().map_or_else(|| self.node.dial(REQUEST_TIMEOUT), Ok)?;
        self.link.insert(link).call(request)
    }

    fn certify(&mut self) -> Result<(), Refusal> {
        let is_current = {
            let memory = &self.node.state().memory;
            let wanted = memory.news.as_ref().map(|news| news.certificate);
            memory.certificate.as_ref().is_some_and(|(_, tag)| wanted.is_none_or(|it| it == *tag))
        };
        if is_current && self.certificate_fresh.contains(&self.node.client.clock.now()) {
            return Ok(());
        }
        let Response::Certificate(der, tag) = self.call(NodeRequest::Certify)? else {
            return confused();
        };
        let Ok(certificate) = NodeCertificate::from_der(&der) else { return confused() };
        let now = self.node.client.clock.now();
        let lifetime = certificate.expires().duration_since(now);
        self.certificate_fresh = now..now + renewal_wait(lifetime.unwrap_or(FALLBACK_LIFETIME));
        let is_ahead = self.node.change(|state| {
            state.memory.certificate = Some((der, tag));
            state.memory.news.as_ref().is_some_and(|news| news.certificate != tag)
        });
        if is_ahead {
            // Or it would be asked for again and again until the listener has caught up.
            self.node.listen(&mut self.node.dial(REQUEST_TIMEOUT)?)?;
        }
        Ok(())
    }

    fn renew(&mut self, sources: &Arc<Sources>, held: Option<Grant>) -> Result<(), Refusal> {
        let name = &sources.us.job;
        let evidence = held.map_or(Evidence::None, Evidence::Grant);
        let mut answer = self.call(NodeRequest::Grant(name.clone(), evidence));
        let mut quoted = false;
        if let Ok(Response::QuoteChallenge(quote_challenge)) = answer {
            let quote = self.quote(quote_challenge).map(Evidence::Quote).map_err(CallError::from);
            answer = quote.and_then(|quote| self.call(NodeRequest::Grant(name.clone(), quote)));
            quoted = true;
        }
        let outcome = match answer {
            Ok(Response::Grant(grant)) => Ok(grant),
            Err(CallError::Refused(why)) => Err(why),
            Ok(_) => return confused(),
            Err(error) => return Err(error.into()),
        };
        let node = &self.node;
        node.change(|state| {
            match &outcome {
                Err(why) if why.reason == PcrMismatch => state.boot_failure = Some(why.to_string()),
                Ok(_) if quoted || !state.memory.grants.contains_key(name) => {
                    state.boot_failure = None
                }
                _ => {}
            }
            let Some(job) = same(state, sources) else { return };
            match outcome {
                Ok(grant) => {
                    job.due = Instant::now() + renewal_wait(grant.lifetime());
                    job.refusal = None;
                    job.backoff.reset();
                    let since = job.posting.since;
                    if state.memory.grants.insert(name.clone(), (since, grant)).is_none() {
                        node.client.audit_best_effort(sources.record(node, Event::JobStart));
                    }
                }
                Err(why) => {
                    if job.refusal.as_ref() != Some(&why) {
                        node.client.audit_denial(sources.record(node, Event::Deny), &why);
                    }
                    job.due = Instant::now() + job.backoff.next_delay();
                    job.refusal = Some(why);
                }
            }
        });
        Ok(())
    }

    /// Has the TPM sign a key for each job that has a grant and no service yet.
    fn make_keys(&mut self) {
        let node = self.node.clone();
        let next = |state: &State| {
            let waiting = state.jobs.values().filter(|job| job.service.is_none());
            let mut granted =
                waiting.filter(|job| state.memory.grants.contains_key(&job.posting.job));
            Some((granted.next()?.sources.clone(), state.certificate()?))
        };
        while let Some((sources, certificate)) = { next(&node.state()) } {
            let (us, now) = (&sources.us, node.client.clock.now());
            let sign =
                |tpm: &mut _| JobCredential::new(certificate, tpm, us.job.clone(), us.uid, now);
            let Ok(credential) = self.with_tpm(sign) else { return };
            node.client.audit_best_effort(sources.record(&node, Event::TpmSign));
            let served = node.change(|state| {
                let (grant, roots) =
                    (state.memory.grants.get(&us.job).cloned(), state.memory.roots().clone());
                Some(same(state, &sources)?.serve(
                    credential,
                    grant?.1,
                    roots,
                    node.handshake_latency.clone(),
                ))
            });
            if let Some(Err(why)) = served {
                return self.give_up_tpm(tpm_failed(why));
            }
        }
    }

    fn with_tpm<T, E: Display>(
        &mut self,
        work: impl FnOnce(&mut LoadedNodeKey) -> Result<T, E>,
    ) -> Result<T, Refusal> {
        let tpm = self.tpm.as_mut().ok_or(NoTpm)?;
        let outcome = self.node.tpm_latency.time(|| work(tpm)).map_err(tpm_failed);
        outcome.inspect_err(|why| self.give_up_tpm(why.clone()))
    }

    fn give_up_tpm(&mut self, why: Refusal) {
        (self.tpm, self.tpm_failure) = (None, Some(why));
    }

    fn attest(&mut self) -> Result<(), Refusal> {
        let quote_challenge =
            self.node.state().memory.news.as_ref().and_then(|news| news.quote_challenge);
        if let Some(quote_challenge) = quote_challenge.filter(|_| quote_challenge != self.attested)
        {
            self.attested = Some(quote_challenge);
            let quote = self.quote(quote_challenge)?;
            self.call(NodeRequest::Attest(quote))?;
        }
        Ok(())
    }

    fn quote(&mut self, quote_challenge: QuoteChallenge) -> Result<Quote, Refusal> {
        let quote =
            self.with_tpm(|tpm| tpm.quote(&quote_challenge.nonce, quote_challenge.selection))?;
        self.node
            .client
            .audit_best_effort(self.node.client.record(Event::TpmSign).detailed("quote"));
        Ok(quote)
    }

    fn report(&mut self) -> Result<(), Refusal> {
        let mut report = self.node.state().memory.outbox.clone();
        report.head = self.heads.take_due(&self.node.client.trail);
        if report == Default::default() {
            return Ok(());
        }
        self.call(NodeRequest::Report(report.clone()))?;
        if let Some(mut link) = self.link.take().filter(|_| !report.finished.is_empty()) {
            // Older news, which may yet arrive, would bring those jobs back.
            self.node.listen(&mut link)?;
        }
        if let Some(head) = report.head {
            self.heads.confirm(head);
        }
        self.node.change(|state| {
            state.memory.outbox.used.retain(|job| !report.used.contains(job));
            state.memory.outbox.finished.retain(|attempt| !report.finished.contains(attempt));
        });
        Ok(())
    }

    /// Tells of the shared keys that jobs have begun to use, which enforcers open paths for.
    fn report_keys(&mut self) -> Result<(), Refusal> {
        let run = |job: &Job| (job.sources.clone(), job.posting.since);
        let runs: Vec<_> = self.node.state().jobs.values().map(run).collect();
        for (sources, since) in runs {
            let keys = lock(&sources.keys).clone();
            for (key, _) in keys.into_iter().filter(|(_, is_told)| !is_told) {
                self.call(NodeRequest::ReportKeyUse(sources.us.job.clone(), since, key))?;
                lock(&sources.keys).insert(key, true);
            }
        }
        Ok(())
    }
}

/// The job that most needs a grant, and the one that it has. The scheduler's come first.
fn next_due(state: &State) -> Option<(Arc<Sources>, Option<Grant>)> {
    let held = |job: &Job| state.memory.grants.get(&job.posting.job).map(|(_, grant)| grant);
    let is_void = |job: &Job| held(job).is_some_and(|it| !it.is_signed_by(state.memory.roots()));
    let due = state
        .jobs
        .values()
        .filter(|job| job.due <= Instant::now() || (!job.backoff.is_failing() && is_void(job)));
    let job = due.min_by_key(|job| (job.posting.attempts.is_empty(), job.due))?;
    Some((job.sources.clone(), held(job).cloned()))
}

/// The job of `sources`, unless it has ended or been requeued meanwhile.
fn same<'a>(state: &'a mut State, sources: &Arc<Sources>) -> Option<&'a mut Job> {
    state.jobs.get_mut(&sources.us.job).filter(|job| Arc::ptr_eq(&job.sources, sources))
}

/// After a quarter of its life, so that an outage of the other three breaks nothing.
fn renewal_wait(lifetime: Duration) -> Duration {
    (lifetime / 4).max(SHORTEST_RENEWAL)
}

fn confused() -> Result<(), Refusal> {
    Err(CallError::UnexpectedResponse.into())
}

//! What an enrolled node must keep doing: its certificate, its jobs' grants and keys, its reports.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use authkey_cluster::wire::{Demand, Evidence, NodeRequest, Refusal, Response};
use authkey_cluster::{CallError, Link, log};
use authkey_monitor::Head;
use authkey_proto::DenyReason::{NoAuthority, NoTpm, PcrMismatch};
use authkey_proto::audit::Event;
use authkey_tpm::Resident;
use authkey_trust::boot::Quote;
use authkey_trust::{Clock, Grant, JobCredential, NodeCertificate};

use super::back_off;
use crate::lock;
use crate::site::enrolment::tpm_failed;
use crate::site::job::{Job, Sources};
use crate::site::node::{Node, PATIENCE, State};

/// How often the head of the audit trail is reported, if it has moved.
const HEAD_INTERVAL: Duration = Duration::from_secs(10);
const SHORTEST_RENEWAL: Duration = Duration::from_millis(250);
/// The longest pauses after the authority was away, and after it refused a grant.
const AWAY_PAUSE: Duration = Duration::from_secs(2);
const REFUSED_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Chores {
    node: Arc<Node>,
    /// Gone once it has failed. Live grants are renewed without it.
    tpm: Option<Resident>,
    /// For the keeper to take.
    pub(super) tpm_failure: Option<Refusal>,
    /// Open only during a turn.
    link: Option<Link>,
    /// Until when the authority is left alone, and how many calls in a row have failed.
    resume: Instant,
    failures: u32,
    /// From when until when the certificate needs no renewal. It goes by the authority's time,
    /// which may jump, or turn out to differ from what this node took it to be.
    certificate_fresh: Range<SystemTime>,
    head_due: Instant,
    reported: Option<Head>,
    attested: Option<Demand>,
}

impl Chores {
    pub(super) fn new(node: Arc<Node>, tpm: Resident) -> Self {
        let now = Instant::now();
        Self {
            node,
            tpm: Some(tpm),
            tpm_failure: None,
            link: None,
            resume: now,
            failures: 0,
            certificate_fresh: UNIX_EPOCH..UNIX_EPOCH,
            head_due: now,
            reported: None,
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
                Ok(()) => self.failures = 0,
                Err(why) => {
                    if self.failures == 0 && why.reason != NoAuthority {
                        log(why);
                    }
                    self.resume = Instant::now() + back_off(self.failures, AWAY_PAUSE);
                    self.failures += 1;
                }
            }
        }
        if self.failures > 0 {
            return self.resume;
        }
        let renewals = self.node.state().jobs.values().map(|job| job.due).min();
        let wait =
            self.certificate_fresh.end.duration_since(self.node.clock.now()).unwrap_or_default();
        renewals.into_iter().fold(self.head_due.min(Instant::now() + wait), Instant::min)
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
        let link = self.link.take().map_or_else(|| self.node.dial(PATIENCE), Ok)?;
        self.link.insert(link).call(request)
    }

    fn certify(&mut self) -> Result<(), Refusal> {
        let is_current = {
            let memory = &self.node.state().memory;
            let wanted = memory.news.as_ref().map(|news| news.certificate);
            memory.certificate.as_ref().is_some_and(|(_, tag)| wanted.is_none_or(|it| it == *tag))
        };
        if is_current && self.certificate_fresh.contains(&self.node.clock.now()) {
            return Ok(());
        }
        let Response::Certificate(der, tag) = self.call(NodeRequest::Certify)? else {
            return confused();
        };
        let Ok(certificate) = NodeCertificate::from_der(&der) else { return confused() };
        let now = self.node.clock.now();
        let lifetime = certificate.expires().duration_since(now);
        self.certificate_fresh = now..now + renewal_wait(lifetime.unwrap_or(4 * REFUSED_PAUSE));
        let is_ahead = self.node.change(|state| {
            state.memory.certificate = Some((der, tag));
            state.memory.news.as_ref().is_some_and(|news| news.certificate != tag)
        });
        if is_ahead {
            // Or it would be asked for again and again until the listener has caught up.
            self.node.listen(&mut self.node.dial(PATIENCE)?)?;
        }
        Ok(())
    }

    fn renew(&mut self, sources: &Arc<Sources>, held: Option<Grant>) -> Result<(), Refusal> {
        let name = &sources.us.job;
        let evidence = held.map_or(Evidence::None, Evidence::Grant);
        let mut answer = self.call(NodeRequest::Grant(name.clone(), evidence));
        let mut quoted = false;
        if let Ok(Response::Demand(demand)) = answer {
            let quote = self.quote(demand).map(Evidence::Quote).map_err(CallError::from);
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
                    (job.due, job.failures, job.refusal) =
                        (Instant::now() + renewal_wait(grant.lifetime()), 0, None);
                    let since = job.posting.since;
                    if state.memory.grants.insert(name.clone(), (since, grant)).is_none() {
                        node.note(sources.record(node, Event::JobStart));
                    }
                }
                Err(why) => {
                    if job.refusal.as_ref() != Some(&why) {
                        node.deny(sources.record(node, Event::Deny), &why);
                    }
                    job.due = Instant::now() + back_off(job.failures, REFUSED_PAUSE);
                    (job.failures, job.refusal) = (job.failures + 1, Some(why));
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
            let (us, now) = (&sources.us, node.clock.now());
            let sign =
                |tpm: &mut _| JobCredential::new(certificate, tpm, us.job.clone(), us.uid, now);
            let Ok(credential) = self.with_tpm(sign) else { return };
            node.note(sources.record(&node, Event::TpmSign));
            let served = node.change(|state| {
                let (grant, roots) =
                    (state.memory.grants.get(&us.job).cloned(), state.memory.roots().clone());
                Some(same(state, &sources)?.serve(credential, grant?.1, roots))
            });
            if let Some(Err(why)) = served {
                return self.give_up_tpm(tpm_failed(why));
            }
        }
    }

    fn with_tpm<T, E: Display>(
        &mut self,
        work: impl FnOnce(&mut Resident) -> Result<T, E>,
    ) -> Result<T, Refusal> {
        let outcome = work(self.tpm.as_mut().ok_or(NoTpm)?).map_err(tpm_failed);
        outcome.inspect_err(|why| self.give_up_tpm(why.clone()))
    }

    fn give_up_tpm(&mut self, why: Refusal) {
        (self.tpm, self.tpm_failure) = (None, Some(why));
    }

    fn attest(&mut self) -> Result<(), Refusal> {
        let demand = self.node.state().memory.news.as_ref().and_then(|news| news.demand);
        if let Some(demand) = demand.filter(|_| demand != self.attested) {
            self.attested = Some(demand);
            let quote = self.quote(demand)?;
            self.call(NodeRequest::Attest(quote))?;
        }
        Ok(())
    }

    fn quote(&mut self, demand: Demand) -> Result<Quote, Refusal> {
        let quote = self.with_tpm(|tpm| tpm.quote(&demand.nonce, demand.selection))?;
        self.node.note(self.node.record(Event::TpmSign).detailed("quote"));
        Ok(quote)
    }

    fn report(&mut self) -> Result<(), Refusal> {
        let mut report = self.node.state().memory.outbox.clone();
        if self.head_due <= Instant::now() {
            self.head_due = Instant::now() + HEAD_INTERVAL;
            report.head =
                self.node.trail.head().filter(|head| Some(head) != self.reported.as_ref());
        }
        if report == Default::default() {
            return Ok(());
        }
        self.call(NodeRequest::Report(report.clone()))?;
        if let Some(mut link) = self.link.take().filter(|_| !report.left.is_empty()) {
            // Older news, which may yet arrive, would bring those jobs back.
            self.node.listen(&mut link)?;
        }
        self.reported = report.head.or(self.reported.take());
        self.node.change(|state| {
            state.memory.outbox.used.retain(|job| !report.used.contains(job));
            state.memory.outbox.left.retain(|slot| !report.left.contains(slot));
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
                self.call(NodeRequest::Uses(sources.us.job.clone(), since, key))?;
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
        .filter(|job| job.due <= Instant::now() || (job.failures == 0 && is_void(job)));
    let job = due.min_by_key(|job| (job.posting.slots.is_empty(), job.due))?;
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
    Err(CallError::Confused.into())
}

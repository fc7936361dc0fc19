//! The jobs on this node, kept in step with what the agent remembers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use authkey_audit::{AuditSink, Event, Record};
use authkey_authority_client::{Backoff, ask};
use authkey_cluster::wire::{JobAssignment, NodeRequest, Refusal, Response};
use authkey_policy::{JobPolicy, MAX_KEYS, Requester};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, SharedKey};
use authkey_proto::{Clock, DenyReason, Identity};
use authkey_telemetry::LatencyHistogram;
use authkey_trust::{Grant, JobCredential, Roots};
use tracing::error;

use super::node::{Node, State};
use crate::rights::Rights;
use crate::service::Service;
use crate::{GrantSource, PolicyCache, PolicySource, lock};

/// The first and the longest pause after the authority refused a grant.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// News doesn't go stale: without the authority, it is the grant that runs out.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Debug)]
pub(super) struct Job {
    pub(super) posting: JobAssignment,
    pub(super) sources: Arc<Sources>,
    pub(super) service: Option<(Arc<Service>, Arc<Held>)>,
    /// Why the last attempt to get it a grant failed.
    pub(super) refusal: Option<Refusal>,
    /// When to ask for its next grant.
    pub(super) due: Instant,
    pub(super) backoff: Backoff,
    /// What its processes will be told when it goes.
    pub(super) fate: DenyReason,
    /// The certificate and the roots that its service has.
    equipped: Option<(Vec<u8>, Roots)>,
}

/// A job's newest grant.
#[derive(Debug)]
pub(super) struct Held(Mutex<Grant>);

impl GrantSource for Held {
    fn current(&self, _: SystemTime) -> Grant {
        lock(&self.0).clone()
    }
}

/// The node, as one job's service sees it.
#[derive(Debug)]
pub(super) struct Sources {
    pub(super) us: Identity,
    node: Weak<Node>,
    clock: Arc<dyn Clock>,
    policy_cache: PolicyCache,
    used: AtomicBool,
    /// The shared keys that it has used, and whether the authority has heard of each.
    pub(super) keys: Mutex<BTreeMap<SharedKey, bool>>,
}

impl Job {
    fn new(node: &Arc<Node>, posting: JobAssignment) -> io::Result<Self> {
        let us =
            Identity { job: posting.job.clone(), uid: posting.uid, node: node.client.name.clone() };
        let policy_cache = PolicyCache::new(us.clone())?;
        let (clock, node, keys) =
            (node.client.clock.clone(), Arc::downgrade(node), Mutex::default());
        let sources = Sources { us, node, clock, policy_cache, used: false.into(), keys };
        sources.post(posting.job_policy.clone());
        Ok(Self {
            posting,
            sources: sources.into(),
            service: None,
            refusal: None,
            due: Instant::now(),
            backoff: Backoff::new(FIRST_BACKOFF, MAX_BACKOFF),
            fate: DenyReason::JobEnded,
            equipped: None,
        })
    }

    /// Starts its service.
    pub(super) fn serve(
        &mut self,
        credential: JobCredential,
        grant: Grant,
        roots: Roots,
        handshake_latency: LatencyHistogram,
    ) -> Result<(), crate::Error> {
        let held = Arc::new(Held(grant.into()));
        let rights = Rights::new(held.clone(), self.sources.clone(), self.sources.clock.clone());
        self.service = Some((
            Service::new(credential, rights, roots, self.sources.clone(), handshake_latency)?
                .into(),
            held,
        ));
        Ok(())
    }
}

impl Sources {
    pub(super) fn record(&self, node: &Node, event: Event) -> Record {
        Record { job: Some(self.us.job.clone()), uid: self.us.uid, ..node.client.record(event) }
    }

    fn post(&self, job_policy: JobPolicy) {
        self.policy_cache.update(Arc::new(job_policy.into()), FOR_EVER, self.clock.now());
    }
}

impl PolicySource for Sources {
    fn policy_cache(&self) -> &PolicyCache {
        &self.policy_cache
    }

    fn catch_up(&self) {
        self.node.upgrade().inspect(Node::catch_up);
    }

    fn manage(&self, request: KeyRequest) -> Result<KeyResponse, KeyError> {
        let stopped = || KeyError::Unavailable("the agent is stopping; try again".into());
        let by = Requester { uid: self.us.uid, job: Some(self.us.job.clone()) };
        self.node.upgrade().ok_or_else(stopped)?.manage_keys(by, request)
    }

    fn uses(&self, key: SharedKey) {
        let mut keys = lock(&self.keys);
        if keys.contains_key(&key) {
            return;
        }
        // No more keys are live than this. Those that are still in use are told of again.
        if keys.len() >= MAX_KEYS {
            keys.retain(|_, is_told| !*is_told);
        }
        keys.insert(key, false);
        drop(keys);
        self.node.upgrade().inspect(|node| node.change(|_| ()));
    }
}

impl AuditSink for Sources {
    fn write(&self, record: Record) -> io::Result<()> {
        let node = self.node.upgrade().ok_or(io::ErrorKind::BrokenPipe)?;
        if record.event == Event::Open && !self.used.swap(true, Ordering::Relaxed) {
            node.change(|state| state.memory.outbox.used.insert(self.us.job.clone()));
        }
        node.client.trail.write(record)
    }
}

impl Node {
    pub(super) fn manage_keys(
        self: &Arc<Self>,
        by: Requester,
        request: KeyRequest,
    ) -> Result<KeyResponse, KeyError> {
        let outcome = self.dial_for(by.uid).and_then(|mut link| {
            let is_change = !matches!(request, KeyRequest::Next(_));
            let outcome = ask!(link, NodeRequest::Keys(by, request), Response::Keys(it) => it)?;
            // If this fails, the listener hears of the change.
            let _ = is_change.then(|| self.listen(&mut link));
            Ok(outcome)
        });
        outcome.map_err(|error| KeyError::Unavailable(authkey_proto::text::one_line(error)))?
    }
}

impl State {
    /// Takes out of the news what the scheduler has ended here, whether or not the authority knows.
    pub(super) fn prune(&mut self) {
        let memory = &mut self.memory;
        let Some(news) = &mut memory.news else { return };
        news.jobs.retain_mut(|posting| {
            let had_slots = !posting.attempts.is_empty();
            posting.attempts.retain(|attempt| !memory.outbox.finished.contains(attempt));
            !had_slots || !posting.attempts.is_empty()
        });
        let posted: BTreeSet<_> = news.jobs.iter().map(|it| (&it.job, it.since)).collect();
        memory.grants.retain(|job, (since, _)| posted.contains(&(job, *since)));
    }

    /// Brings the jobs into step with the memory.
    pub(super) fn settle(&mut self, node: &Arc<Node>) {
        let (certificate, roots) = (self.certificate(), self.memory.roots().clone());
        let mut gone = std::mem::take(&mut self.jobs);
        for posting in self.memory.news.iter().flat_map(|news| &news.jobs) {
            let is_same =
                |job: &Job| (job.posting.since, job.posting.uid) == (posting.since, posting.uid);
            let known =
                gone.get(&posting.job).is_some_and(is_same).then(|| gone.remove(&posting.job));
            let Ok(mut job) = known.flatten().map_or_else(|| Job::new(node, posting.clone()), Ok)
            else {
                continue;
            };
            if job.posting.job_policy != posting.job_policy {
                job.sources.post(posting.job_policy.clone());
            }
            job.posting = posting.clone();
            if let Some((service, held)) = &job.service {
                if let Some((_, grant)) = self.memory.grants.get(&posting.job) {
                    *lock(&held.0) = grant.clone();
                }
                let due = certificate.as_ref().map(|it| (it.der().to_vec(), roots.clone()));
                if let Some(certificate) = certificate.clone().filter(|_| due != job.equipped) {
                    if let Err(why) = service.refresh(certificate, roots.clone()) {
                        error!("{why}");
                    }
                    job.equipped = due;
                }
            }
            self.jobs.insert(posting.job.clone(), job);
        }
        // Their processes stay connected, and learn of the end when they renew their leases.
        for Job { sources, service, fate, .. } in gone.into_values() {
            sources.post(JobPolicy::without(&sources.us, fate));
            service.inspect(|_| node.client.audit_best_effort(sources.record(node, Event::JobEnd)));
        }
    }
}

//! What the agent's threads share.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use authkey_authority_client::{
    CallError, Client, Connection, Error, REQUEST_TIMEOUT, ServiceKind,
};
use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::{JoinToken, NodeRequest, NodeSnapshot, Refusal, Response, Revision};
use authkey_io::Waker;
use authkey_proto::{DenyReason, JobId, RateLimiter};
use authkey_scheduler::Scheduler;
use authkey_telemetry::LatencyHistogram;
use authkey_trust::mtls::ClientCredential;
use authkey_trust::{Fingerprint, NodeCertificate};

use super::cache_writer::CacheWriter;
use super::job::Job;
use super::memory::{self, Memory};
use crate::lock;

/// How long the authority may take over news that a process waits on, and how long it isn't
/// asked again if that ran out.
pub(super) const HASTE: Duration = Duration::from_millis(700);
const RESPITE: Duration = Duration::from_secs(5);
/// The least time between one user's requests that go on to the authority, and between fetches.
const PACE: Duration = Duration::from_millis(20);

/// An administrator's order to enrol, and where to send how it went.
pub(super) type Order = (Option<JoinToken>, SyncSender<Result<Vec<IpAddr>, Refusal>>);
/// A smaller correction of the clock leaves the grants' renewals as they are.
const LEAST_JUMP: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Node {
    pub(super) client: Client,
    pub(super) scheduler: Box<dyn Scheduler>,
    pub(super) cache_writer: CacheWriter<Memory>,
    /// Tells the keeper that the state has changed.
    pub(super) keeper_waker: Waker,
    pub(super) handshake_latency: LatencyHistogram,
    pub(super) tpm_latency: LatencyHistogram,
    state: Mutex<State>,
    changed: Condvar,
    /// When the last fetch of news began, and when the next may.
    fetches: Mutex<(Instant, Instant)>,
    turns: Mutex<HashMap<u32, RateLimiter>>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) memory: Memory,
    pub(super) jobs: BTreeMap<JobId, Job>,
    /// What to show the authority, once the TPM has made it.
    pub(super) credential: Option<ClientCredential>,
    pub(super) ek: Option<Fingerprint>,
    pub(super) tpm_failure: Option<String>,
    pub(super) boot_failure: Option<String>,
    pub(super) order: Option<Order>,
    pub(super) stopping: bool,
    stamp: Option<Revision>,
    /// As it was last given to the cache's writer.
    stored: Arc<Memory>,
}

impl State {
    pub(super) fn certificate(&self) -> Option<NodeCertificate> {
        NodeCertificate::from_der(&self.memory.certificate.as_ref()?.0).ok()
    }
}

impl Node {
    pub(super) fn open(config: Config) -> Result<Self, Error> {
        let client = Client::open(config, ServiceKind::Agent)?;
        let config = &client.config;
        let memory = Memory::load(&config.agent.state, pem::read_roots(&config.cluster.root)?);
        let cache = memory::cache(&config.agent.state);
        let state = State {
            stored: memory.clone().into(),
            memory,
            jobs: BTreeMap::new(),
            credential: None,
            ek: None,
            tpm_failure: None,
            boot_failure: None,
            order: None,
            stopping: false,
            stamp: None,
        };
        Ok(Self {
            scheduler: authkey_scheduler::configured(config),
            cache_writer: CacheWriter::start(move |memory| cache.store(memory))?,
            keeper_waker: Waker::new()?,
            handshake_latency: LatencyHistogram::default(),
            tpm_latency: LatencyHistogram::default(),
            state: state.into(),
            changed: Condvar::new(),
            fetches: (Instant::now(), Instant::now()).into(),
            turns: Mutex::default(),
            client,
        })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Changes the state. Jobs act on the change at once, and the disk gets it afterwards.
    pub(super) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let outcome = change(&mut state);
        if !state.stopping {
            state.prune();
            state.settle(self);
            if state.memory != *state.stored {
                state.stored = state.memory.clone().into();
                self.cache_writer.submit(state.stored.clone());
            }
        }
        self.keeper_waker.wake();
        self.changed.notify_all();
        outcome
    }

    /// Waits until `look` finds something, for at most `patience`.
    pub(super) fn wait_for<T>(
        &self,
        patience: Duration,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut found = None;
        let waited = self.changed.wait_timeout_while(self.state(), patience, |state| {
            found = look(state);
            found.is_none()
        });
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        found
    }

    pub(super) fn dial(&self, patience: Duration) -> Result<Connection, CallError> {
        let state = self.state();
        let Some(credential) = state.credential.clone() else {
            return Err(self
                .client
                .offline_reason()
                .unwrap_or(DenyReason::NotAdmitted.into())
                .into());
        };
        let roots = state.memory.roots().clone();
        drop(state);
        self.client.connect(&roots, &credential, patience)
    }

    /// Dials for a request of the user `uid`, when it is their turn.
    pub(super) fn dial_for(&self, uid: u32) -> Result<Connection, CallError> {
        let (mut turns, now) = (lock(&self.turns), Instant::now());
        turns.retain(|_, limiter| !limiter.is_full(now));
        let limiter = turns.entry(uid).or_insert_with(|| RateLimiter::new(1, PACE));
        if limiter.delay(now) > REQUEST_TIMEOUT {
            return Err(CallError::Failed("you have too many requests waiting; make fewer".into()));
        }
        let wait = limiter.reserve(now);
        drop(turns);
        thread::sleep(wait);
        self.dial(REQUEST_TIMEOUT)
    }

    /// Waits on `link` for news, and acts on it.
    pub(super) fn listen(self: &Arc<Self>, link: &mut Connection) -> Result<(), CallError> {
        let (Response::NodeSnapshot(news, _), moved) =
            self.client.watch(link, NodeRequest::Watch)?
        else {
            return Err(CallError::UnexpectedResponse);
        };
        let has_jumped = moved > LEAST_JUMP;
        self.change(|state| {
            // The grants are dated by the time before the jump.
            if has_jumped {
                state.jobs.values_mut().for_each(|job| job.due = Instant::now());
            }
            news.into_iter().for_each(|(stamp, news)| state.hear(stamp, news));
        });
        Ok(())
    }

    /// Fetches news that may be on its way, unless the authority is known to be away.
    pub(super) fn catch_up(self: &Arc<Self>) {
        let asked = Instant::now();
        let mut fetches = lock(&self.fetches);
        let (began, next) = *fetches;
        if asked < began || asked + PACE < next || self.client.offline_reason().is_some() {
            return;
        }
        thread::sleep(next.saturating_duration_since(Instant::now()));
        let began = Instant::now();
        *fetches = match self.dial(HASTE).and_then(|mut link| self.listen(&mut link)) {
            Ok(()) => (began, began + PACE),
            Err(_) => (Instant::now(), Instant::now() + RESPITE),
        };
    }

    /// Sets why the authority is out of reach, and wakes the processes that wait for a grant.
    pub(super) fn set_offline_reason(self: &Arc<Self>, why: Option<Refusal>) {
        if self.client.set_offline_reason(why) {
            self.change(|_| ());
        }
    }
}

impl State {
    /// News comes by more than one link, so the older may come last.
    fn hear(&mut self, stamp: Revision, news: NodeSnapshot) {
        let is_stale =
            self.stamp.is_some_and(|it| it.start == stamp.start && stamp.serial < it.serial);
        if !is_stale && self.credential.is_some() {
            (self.stamp, self.memory.news) = (Some(stamp), Some(news));
        }
    }

    /// Gives up the node's jobs and its standing, which the authority no longer honours.
    pub(super) fn disown(&mut self, why: Refusal) {
        self.memory.news.iter_mut().for_each(|news| news.jobs.clear());
        self.jobs.values_mut().for_each(|job| job.fate = why.reason);
        (self.credential, self.memory.certificate) = (None, None);
    }
}

//! What the agent's threads share: the node's state, and its way to the authority.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use authkey_authority_client::{CallError, Client, Connection, Error, REQUEST_TIMEOUT, ask};
use authkey_cluster::config::Config;
use authkey_cluster::wire::{NodeRequest, Response};
use authkey_io::{Waker, lock};
use authkey_policy::Requester;
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse};
use authkey_proto::{DenyReason, JobPrefix, RateLimiter, text};
use authkey_scheduler::Host;
use authkey_telemetry::LatencyHistogram;

use super::cache::CachedState;
use super::cache_writer::CacheWriter;
use super::state::State;
use super::summaries::Summaries;

/// How long the authority may take over an answer that a process is waiting for.
pub(super) const URGENT_TIMEOUT: Duration = Duration::from_millis(700);
/// After a refresh has failed, no other is tried for this long.
const REFRESH_BACKOFF: Duration = Duration::from_secs(5);
/// The least time between two refreshes, and between one user's requests to the authority.
const REQUEST_INTERVAL: Duration = Duration::from_millis(20);
/// A smaller correction of the clock leaves the times of the grants' renewals as they are.
const MIN_CLOCK_JUMP: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Node {
    pub(super) client: Client,
    pub(super) host: Host,
    pub(super) cache_writer: CacheWriter<CachedState>,
    pub(super) renewer_waker: Waker,
    pub(super) ipsec_waker: Waker,
    pub(super) summaries: Summaries,
    pub(super) handshake_latency: LatencyHistogram,
    pub(super) tpm_latency: LatencyHistogram,
    state: Mutex<State>,
    state_changed: Condvar,
    /// When the last refresh began, and when the next one may.
    refresh_times: Mutex<(Instant, Instant)>,
    user_limiters: Mutex<HashMap<u32, RateLimiter>>,
}

impl Node {
    pub(super) fn open(config: Config) -> Result<Self, Error> {
        let client = Client::open(config, "node")?.with_cluster_trail()?;
        let file = CachedState::file(&client.config);
        Ok(Self {
            state: State::new(CachedState::load(&client.config)?).into(),
            state_changed: Condvar::new(),
            host: Host::new(&client.config),
            cache_writer: CacheWriter::start(move |cache| file.store(cache))?,
            renewer_waker: Waker::new()?,
            ipsec_waker: Waker::new()?,
            summaries: Summaries::new()?,
            handshake_latency: LatencyHistogram::default(),
            tpm_latency: LatencyHistogram::default(),
            refresh_times: (Instant::now(), Instant::now()).into(),
            user_limiters: Mutex::default(),
            client,
        })
    }

    pub(super) fn slurm_prefix(&self) -> Option<&JobPrefix> {
        self.client.config.slurm.prefix.as_ref()
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Changes the state. Jobs act on the change at once, and the disk gets it afterwards.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let outcome = change(&mut state);
        if !state.is_stopping
            && let Some(cache) = state.commit(&self.client, &self.summaries)
        {
            self.cache_writer.submit(cache);
        }
        self.renewer_waker.wake();
        self.ipsec_waker.wake();
        self.state_changed.notify_all();
        outcome
    }

    /// Makes every thread that waits on the state look at it again.
    pub(super) fn notify(&self) {
        self.update(|_| ());
    }

    /// Waits until `find` gives something, for at most `timeout`.
    pub(super) fn wait_for<T>(
        &self,
        timeout: Duration,
        find: impl Fn(&State) -> Option<T>,
    ) -> Option<T> {
        let wait = self
            .state_changed
            .wait_timeout_while(self.state(), timeout, |state| find(state).is_none());
        find(&wait.unwrap_or_else(PoisonError::into_inner).0)
    }

    pub(super) fn connect(&self, timeout: Duration) -> Result<Connection, CallError> {
        let state = self.state();
        let Some(credential) = state.credential.clone() else {
            let why = self.client.offline_reason().unwrap_or(DenyReason::NotAdmitted.into());
            return Err(why.into());
        };
        let roots = state.cache.roots().clone();
        drop(state);
        self.client.connect(&roots, &credential, timeout)
    }

    /// Connects for a request of the user `uid`, as soon as that user's rate limit allows.
    pub(super) fn connect_for_user(&self, uid: u32) -> Result<Connection, CallError> {
        let mut limiters = lock(&self.user_limiters);
        let now = Instant::now();
        limiters.retain(|_, limiter| !limiter.is_full(now));
        let limiter = limiters.entry(uid).or_insert_with(|| RateLimiter::new(1, REQUEST_INTERVAL));
        if limiter.delay(now) > REQUEST_TIMEOUT {
            return Err(CallError::Failed("you have too many requests waiting; make fewer".into()));
        }
        let delay = limiter.reserve(now);
        drop(limiters);
        thread::sleep(delay);
        self.connect(REQUEST_TIMEOUT)
    }

    /// Waits for the authority's next snapshot, and acts on it. A connection's first comes at once.
    pub(super) fn poll_snapshot(&self, connection: &mut Connection) -> Result<(), CallError> {
        let watch = if self.client.config.ipsec.is_on() {
            NodeRequest::WatchWithPeers
        } else {
            NodeRequest::Watch
        };
        let request = || watch(self.state().cache.revision()).into();
        let last_received = || {
            let update = self.state().cache.update.clone()?;
            Some((update.receipt, Some(update.snapshot.into())))
        };
        let (response, clock_moved) = self.client.watch(connection, request, last_received)?;
        let update = match response {
            Response::NodeUpdate(update, _) => Some(update),
            Response::Unchanged(_) => None,
            _ => return Err(CallError::UnexpectedResponse),
        };
        self.update(|state| {
            // The grants are dated by the time before the jump, so all are renewed now.
            if clock_moved > MIN_CLOCK_JUMP {
                for job in state.jobs.values_mut() {
                    job.grant_due = Instant::now();
                }
            }
            if let Some(update) = update {
                state.accept_update(*update);
            }
        });
        Ok(())
    }

    /// Fetches a snapshot that may still be on its way, unless the authority is known to be away.
    pub(super) fn refresh(&self) {
        let asked = Instant::now();
        let mut times = lock(&self.refresh_times);
        let (last_began, next_allowed) = *times;
        let is_backing_off = asked + REQUEST_INTERVAL < next_allowed;
        // A refresh that began while this thread waited for the lock serves it too.
        if asked < last_began || is_backing_off || self.client.offline_reason().is_some() {
            return;
        }
        thread::sleep(next_allowed.saturating_duration_since(Instant::now()));
        let began = Instant::now();
        let connection = self.connect(URGENT_TIMEOUT);
        *times = match connection.and_then(|mut connection| self.poll_snapshot(&mut connection)) {
            Ok(()) => (began, began + REQUEST_INTERVAL),
            Err(_) => (Instant::now(), Instant::now() + REFRESH_BACKOFF),
        };
    }

    pub(super) fn manage_keys(
        &self,
        by: Requester,
        request: KeyRequest,
    ) -> Result<KeyResponse, KeyError> {
        let unavailable = |error| KeyError::Unavailable(text::one_line(error));
        let mut connection = self.connect_for_user(by.uid).map_err(unavailable)?;
        let is_change = !matches!(request, KeyRequest::Next(_));
        let outcome =
            ask!(connection, NodeRequest::Keys(by, request), Response::Keys(keys) => keys);
        if is_change && outcome.is_ok() {
            // If this fails, the sync thread brings the change a little later.
            let _ = self.poll_snapshot(&mut connection);
        }
        outcome.map_err(unavailable)?
    }
}

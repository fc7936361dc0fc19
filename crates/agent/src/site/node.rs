//! What the agent's threads share.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use authkey_cluster::config::{Address, Config};
use authkey_cluster::files::{self, FileError};
use authkey_cluster::wire::{News, NodeRequest, Refusal, Response, Stamp, Token};
use authkey_cluster::{CallError, Dialler, Link, SteadyClock, ask, log};
use authkey_io::{AuditSink, host};
use authkey_monitor::Trail;
use authkey_proto::audit::{Event, Origin, Record};
use authkey_proto::{Denial, DenyReason, JobId, NodeName};
use authkey_trust::link::Credential;
use authkey_trust::{Clock, Fingerprint, NodeCertificate, SystemClock};

use super::Error;
use super::job::Job;
use super::memory::Memory;
use crate::lock;
use crate::pace::take_turn;

/// How long the authority may take over each step of a request.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);
/// The same for news that a process waits on, and how long it isn't asked again if that ran out.
pub(super) const HASTE: Duration = Duration::from_millis(700);
const RESPITE: Duration = Duration::from_secs(5);
/// The least time between one user's requests that go on to the authority, and between fetches.
const PACE: Duration = Duration::from_millis(20);

/// An administrator's order to enrol, and where to send how it went.
pub(super) type Order = (Option<Token>, SyncSender<Result<Vec<IpAddr>, Refusal>>);
/// A smaller correction of the clock leaves the grants' renewals as they are.
const LEAST_JUMP: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Node {
    pub(super) config: Config,
    pub(super) name: NodeName,
    pub(super) authority: Address,
    pub(super) trail: Trail,
    /// The authority's time, as this node counts it between answers.
    pub(super) clock: Arc<SteadyClock>,
    origin: Origin,
    state: Mutex<State>,
    changed: Condvar,
    /// When the last fetch of news began, and when the next may.
    fetches: Mutex<(Instant, Instant)>,
    turns: Mutex<HashMap<u32, Instant>>,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) memory: Memory,
    pub(super) jobs: BTreeMap<JobId, Job>,
    /// What to show the authority, once the TPM has made it.
    pub(super) credential: Option<Credential>,
    pub(super) ek: Option<Fingerprint>,
    pub(super) tpm_failure: Option<String>,
    pub(super) boot_failure: Option<String>,
    /// Why the authority is not being heard.
    pub(super) cut_off: Option<Refusal>,
    pub(super) skew: Option<i64>,
    pub(super) order: Option<Order>,
    /// The keeper has something new to look at.
    pub(super) stirred: bool,
    pub(super) stopping: bool,
    stamp: Option<Stamp>,
    /// As it is on disk.
    stored: Memory,
}

impl State {
    pub(super) fn certificate(&self) -> Option<NodeCertificate> {
        NodeCertificate::from_der(&self.memory.certificate.as_ref()?.0).ok()
    }
}

impl Node {
    pub(super) fn open(config: Config) -> Result<Self, Error> {
        let authority = config.cluster.authority.clone().ok_or(Error::NoAuthority)?;
        let (name, audit) = (config.agent.node_name()?, &config.agent.audit);
        let memory = Memory::load(&config.agent.state, files::roots(&config.cluster.root)?);
        let origin = Origin { job: None, uid: host::uid(), node: name.to_string() };
        files::private_folder(audit)?;
        let trail = Trail::open(audit, origin.clone(), config.audit.settings());
        let state = State {
            stored: memory.clone(),
            memory,
            jobs: BTreeMap::new(),
            credential: None,
            ek: None,
            tpm_failure: None,
            boot_failure: None,
            cut_off: Some(Refusal::new(
                DenyReason::NoAuthority,
                "the agent is starting; wait a moment",
            )),
            skew: None,
            order: None,
            stirred: false,
            stopping: false,
            stamp: None,
        };
        Ok(Self {
            trail: trail.map_err(FileError::at(audit))?,
            clock: SteadyClock::open(Arc::new(SystemClock), config.agent.state.join("clock"), None)
                .into(),
            state: state.into(),
            changed: Condvar::new(),
            fetches: (Instant::now(), Instant::now()).into(),
            turns: Mutex::default(),
            config,
            name,
            authority,
            origin,
        })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Changes the state. What it remembers is on disk before any job acts on it.
    pub(super) fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let outcome = change(&mut state);
        if !state.stopping {
            state.prune();
            if state.memory != state.stored {
                state.memory.store(&self.config.agent.state);
                state.stored = state.memory.clone();
            }
            state.settle(self);
        }
        state.stirred = true;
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

    pub(super) fn dial(&self, patience: Duration) -> Result<Link, CallError> {
        let state = self.state();
        let Some(credential) = &state.credential else {
            return Err(state.cut_off.clone().unwrap_or(DenyReason::NotAdmitted.into()).into());
        };
        let dialler = Dialler::new(self.authority.clone(), state.memory.roots(), Some(credential));
        drop(state);
        dialler?.dial(patience)
    }

    /// Dials for a request of the user `uid`, when it is their turn.
    pub(super) fn dial_for(&self, uid: u32) -> Result<Link, CallError> {
        let (mut turns, now) = (lock(&self.turns), Instant::now());
        turns.retain(|_, next| now < *next);
        let next = turns.entry(uid).or_insert(now);
        if *next > now + PATIENCE {
            return Err(CallError::Failed("you have too many requests waiting; make fewer".into()));
        }
        let wait = take_turn(next, PACE, now);
        drop(turns);
        thread::sleep(wait);
        self.dial(PATIENCE)
    }

    /// Waits on `link` for news, and acts on it.
    pub(super) fn listen(self: &Arc<Self>, link: &mut Link) -> Result<(), CallError> {
        let asked = self.clock.uptime();
        let (news, theirs) =
            ask!(link, NodeRequest::Listen, Response::News(news, time) => (news, time))?;
        let has_jumped = self.clock.follow(theirs, asked) > LEAST_JUMP;
        let skew = match theirs.duration_since(SystemTime::now()) {
            Ok(ahead) => ahead.as_millis() as i64,
            Err(behind) => -(behind.duration().as_millis() as i64),
        };
        self.change(|state| {
            state.skew = Some(skew);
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
        if asked < began || asked + PACE < next || self.state().cut_off.is_some() {
            return;
        }
        thread::sleep(next.saturating_duration_since(Instant::now()));
        let began = Instant::now();
        *fetches = match self.dial(HASTE).and_then(|mut link| self.listen(&mut link)) {
            Ok(()) => (began, began + PACE),
            Err(_) => (Instant::now(), Instant::now() + RESPITE),
        };
    }

    /// Notes whether the authority is being heard, and says so when that changes.
    pub(super) fn set_cut_off(self: &Arc<Self>, why: Option<Refusal>) {
        if self.state().cut_off == why {
            return;
        }
        match &why {
            None => {
                log(format_args!("node {} hears the authority at {}", self.name, self.authority))
            }
            Some(why) => {
                log(why);
                if why.reason != DenyReason::NoAuthority {
                    self.deny(self.record(Event::Deny), why);
                }
            }
        }
        self.change(|state| state.cut_off = why);
    }

    pub(super) fn record(&self, event: Event) -> Record {
        Record::new(SystemTime::now(), event, &self.origin)
    }

    /// Records something that stands even if it can't be written.
    pub(super) fn note(&self, record: Record) {
        let _ = self.trail.write(record);
    }

    pub(super) fn deny(&self, record: Record, refusal: &Refusal) {
        let detail = refusal.detail.clone().or(record.detail.clone());
        self.note(Record { detail, ..record.because(Denial::ours(refusal.reason)) });
    }
}

impl State {
    /// News comes by more than one link, so the older may come last.
    fn hear(&mut self, stamp: Stamp, news: News) {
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

//! The thread that owns the filter. Orders come first, then each second's round, then renewals.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use authkey_audit::Event;
use authkey_authority_client::{Client, StaleCache};
use authkey_cluster::wire::Bindings;
use authkey_filter::{Error, Filter, MAX_PATHS};
use authkey_io::{Waker, WorkerContext};
use authkey_net::Interface;
use tracing::{error, info};

use crate::drops::Tallies;
use crate::guard::Guard;
use crate::lag::{Lag, Reading};
use crate::memory::{self, Memory};
use crate::policy::ResolvedPolicy;
use crate::settings;
use crate::station::Station;

const ROUND: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) enum Message {
    /// The authority was heard, with new orders or none. The sender is dropped when that is done.
    Heard(Option<ResolvedPolicy>, Reading, Sender<()>),
    /// It no longer honours this enforcer's enrolment, so no revocation would be heard of.
    Disowned,
}

/// Sends messages to the keeper's thread.
pub(crate) struct Inbox {
    pub(crate) sender: Sender<Message>,
    pub(crate) waker: Waker,
}

impl Inbox {
    /// A message for a keeper that has stopped is dropped.
    pub(crate) fn send(&self, message: Message) {
        let _ = self.sender.send(message);
        self.waker.wake();
    }
}

enum Standing {
    /// What an earlier process opened goes on until its end.
    Unheard,
    Ordered(Box<ResolvedPolicy>, Reading),
    Disowned,
}

pub(crate) struct Keeper {
    station: Arc<Station>,
    guard: Guard,
    memory: Memory,
    /// Whether `memory` is newer than its file.
    is_unstored: bool,
    standing: Standing,
    lag: Lag,
    tallies: Tallies,
    /// Why the kernel may not hold the policy.
    failure: Option<Error>,
    /// Why the file of `memory` could be neither replaced nor removed.
    stale_cache: Option<StaleCache>,
}

impl Keeper {
    pub(crate) fn new(station: Arc<Station>, filter: Filter, memory: Memory) -> Self {
        Self {
            station,
            guard: Guard::new(filter),
            memory,
            is_unstored: false,
            standing: Standing::Unheard,
            lag: Lag::default(),
            tallies: Tallies::default(),
            failure: None,
            stale_cache: None,
        }
    }

    pub(crate) fn run(mut self, messages: &Receiver<Message>, context: &WorkerContext) {
        let mut next_round = Instant::now() + ROUND;
        while !context.is_stopping() {
            self.publish();
            let has_renewals = self.failure.is_none() && self.guard.has_renewals(SystemTime::now());
            match messages.try_recv() {
                Ok(Message::Heard(policy, reading, _done)) => {
                    let started = policy.is_some().then(Instant::now);
                    self.hear(policy, reading);
                    if let Some(started) = started {
                        self.station.apply_latency.observe(started.elapsed());
                    }
                    self.publish();
                }
                Ok(Message::Disowned) => {
                    self.standing = Standing::Disowned;
                    self.enforce();
                }
                Err(_) if has_renewals => self.renew(),
                Err(_) => {
                    context.wait_until(&[], Some(next_round));
                }
            }
            if next_round <= Instant::now() {
                self.make_round();
                next_round = Instant::now() + ROUND;
            }
        }
        self.count_drops();
        let last = self.tallies.take_all(&self.station.client.record(Event::Drop));
        last.into_iter().for_each(|record| self.station.client.audit_best_effort(record));
    }

    fn hear(&mut self, policy: Option<ResolvedPolicy>, reading: Reading) {
        if let Some(policy) = policy {
            let (roots, bindings) = (policy.orders.roots.clone(), policy.bindings());
            let memory = Memory { anchors: self.memory.anchors.clone(), roots, bindings };
            if memory != self.memory {
                self.rebind(&memory.bindings);
                (self.memory, self.is_unstored) = (memory, true);
                self.store();
            }
            self.standing = Standing::Ordered(policy.into(), reading);
        } else if let Standing::Ordered(_, last) = &mut self.standing {
            *last = reading;
        }
        self.enforce();
    }

    /// Only once the kernel has it, so that no restart gives a port's new host the old one's paths.
    fn store(&mut self) {
        if self.is_unstored && self.failure.is_none() {
            self.stale_cache =
                memory::cache(&self.station.client.config.agent.state).store(&self.memory).err();
            self.is_unstored = self.stale_cache.is_some();
        }
    }

    fn rebind(&mut self, new: &Bindings) {
        // It was made of the same settings at the start, so it can be made again.
        let Ok(layout) = settings::layout(&self.station.client.config.enforcer, new) else {
            return;
        };
        // A new layout has new counters.
        self.count_drops();
        let old = &self.memory.bindings;
        let is_rebound =
            |port: &Interface| old.get(port).map(|it| &it.host) != new.get(port).map(|it| &it.host);
        let outcome = self.guard.rearrange(&self.station, layout, is_rebound);
        self.check(outcome);
    }

    fn enforce(&mut self) {
        let (station, now) = (&self.station, SystemTime::now());
        let outcome = match &self.standing {
            Standing::Unheard => Ok(()),
            Standing::Ordered(policy, reading) => {
                self.lag.observe(*reading, now);
                self.guard.enforce(station, |port| policy.post(port, self.lag, now))
            }
            Standing::Disowned => self.guard.enforce(station, |_| None),
        };
        self.check(outcome);
    }

    fn renew(&mut self) {
        if self.failure.is_none() {
            self.failure = self.guard.renew(SystemTime::now()).err();
        }
    }

    fn make_round(&mut self) {
        self.failure = self.guard.filter.maintain().err();
        if self.failure.is_none() {
            self.store();
            self.enforce();
            self.count_drops();
        }
        let due = self.tallies.take_due(Instant::now(), &self.station.client.record(Event::Drop));
        due.into_iter().for_each(|record| self.station.client.audit_best_effort(record));
    }

    fn count_drops(&mut self) {
        let drops = match self.guard.filter.drops() {
            Ok(drops) => drops,
            Err(error) => return self.check(Err(error)),
        };
        let mut state = self.station.state();
        for count in &drops.counts {
            let kind = (count.port.clone(), count.direction, count.reason);
            let total = state.dropped.entry(kind).or_default();
            *total = total.saturating_add(count.packets);
        }
        self.tallies.add(drops, Instant::now());
    }

    /// A failure stands until a round finds the kernel in step.
    fn check(&mut self, outcome: Result<(), Error>) {
        self.failure = outcome.err().or(self.failure.take());
    }

    fn publish(&self) {
        let last_error = self.last_error();
        let mut state = self.station.state();
        state.paths = self.guard.filter.paths().len();
        if state.last_error != last_error {
            match &last_error {
                Some(why) => error!("{why}"),
                None => info!("all orders are in force again"),
            }
            state.last_error = last_error;
        }
    }

    /// The worst of what keeps it from carrying out its orders.
    fn last_error(&self) -> Option<String> {
        let Client { config, name, trail, .. } = &self.station.client;
        let unguarded = self.memory.bindings.keys().find(|it| !config.enforcer.ports.contains(it));
        let unguarded = unguarded.map(|port| {
            format!(
                "{port} is bound but not guarded; add it to `ports` under [enforcer] on {name}, \
                 or unbind it"
            )
        });
        let unrecorded = trail.health().failing.map(|why| {
            format!(
                "no path opens while the audit trail can't be written ({why}); make room for it"
            )
        });
        let full = self.guard.is_full().then(|| {
            format!("its ports need more than {MAX_PATHS} paths; share them among more enforcers")
        });
        let failure = self.failure.as_ref().map(Error::to_string);
        let shut_out = self.guard.filter.last_error().as_ref().map(Error::to_string);
        failure
            .or(shut_out)
            .or(unguarded)
            .or(unrecorded)
            .or(full)
            .or(self.stale_cache.as_ref().map(StaleCache::to_string))
    }
}

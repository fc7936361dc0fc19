//! Decides whether the job has the right to a key and a peer, from its grant and the policy.
//!
//! A job that was started or allowed a moment ago must not be denied because the cached policy is
//! behind. So a denial that a newer policy could reverse first waits for a refresh of the cache.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use authkey_io::lock;
use authkey_proto::DenyReason::{
    self, GrantExpired, JobEnded, KeyExpired, KeyRevoked, NoLedger, NotListed,
};
use authkey_proto::{Attempt, Clock, Identity, Key, Lease, Role};
use authkey_trust::{Grace, Grant};

use crate::{GrantSource, PolicySource};

/// After this many denials of one query in a row, the next ones no longer wait for a refresh.
const MAX_REFRESHES: u32 = 8;
/// A streak of denials ends when there has been none for this long.
const STREAK_TIMEOUT: Duration = Duration::from_secs(1);
/// At this many streaks all are forgotten, which costs only more refreshes.
const MAX_STREAKS: usize = 4096;

#[derive(Debug)]
pub(crate) struct Authorizer {
    grants: Arc<dyn GrantSource>,
    pub(crate) policy: Arc<dyn PolicySource>,
    pub(crate) clock: Arc<dyn Clock>,
    streaks: Mutex<Streaks>,
}

/// How often in a row each query was denied, and when it last was.
type Streaks = HashMap<Query, (u32, SystemTime)>;

/// Denials are counted for each query apart, so that a flood of one costs no other its refresh.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Query {
    /// It is about our own job, or about a peer that has proved itself.
    Use(Key, Option<Identity>),
    /// Anyone on the network can make a listener ask this.
    Knock(Key),
    /// All renewals count as one, since a process makes them in turn and each wait delays a cut.
    Renewal,
}

impl Authorizer {
    pub(crate) fn new(
        grants: Arc<dyn GrantSource>,
        policy: Arc<dyn PolicySource>,
        clock: Arc<dyn Clock>,
    ) -> Self {
        Self { grants, policy, clock, streaks: Mutex::default() }
    }

    pub(crate) fn is_job_user(&self, uid: u32) -> bool {
        self.grants.current(self.clock.now()).identity().uid == uid
    }

    pub(crate) fn grace(&self) -> Grace {
        self.grants.grace()
    }

    /// The job's grant, if it still counts within the job.
    pub(crate) fn live_grant(&self) -> Result<Grant, DenyReason> {
        let now = self.clock.now();
        let grant = self.grants.current(now);
        self.grace().check(&grant, now).map(|()| grant)
    }

    /// Decides on the job's right to `key`, with `peer` if one is named.
    pub(crate) fn authorize(
        &self,
        key: &Key,
        peer: Option<&Identity>,
    ) -> Result<Lease, DenyReason> {
        self.decide(key, peer, Query::Use(*key, peer.cloned()))
    }

    /// Decides on the job's own right to the key of `attempt`, whose peer has proved nothing yet.
    pub(crate) fn authorize_attempt(&self, attempt: &Attempt) -> Result<Lease, DenyReason> {
        match attempt.role {
            Role::Caller => self.authorize(&attempt.key, None),
            Role::Listener => self.decide(&attempt.key, None, Query::Knock(attempt.key)),
        }
    }

    pub(crate) fn renew(&self, key: &Key, peer: Option<&Identity>) -> Result<Lease, DenyReason> {
        self.decide(key, peer, Query::Renewal)
    }

    /// Decides from the cached policy alone, without a refresh.
    pub(crate) fn check(&self, key: &Key, peer: Option<&Identity>) -> Result<Lease, DenyReason> {
        let grant = self.live_grant()?;
        let (epoch, policy) = self.policy.policy_cache().read();
        let is_own_job = peer.is_none_or(|peer| peer.same_job(grant.identity()));
        let grace = if is_own_job { self.grace() } else { Grace::NONE };
        let job = (grant.identity(), grace.end_of(&grant));
        let until = policy.ok_or(NoLedger)?.authorize(job, key, peer, self.clock.now())?;
        Ok(Lease { until: self.clock.to_wall(until), epoch })
    }

    fn decide(
        &self,
        key: &Key,
        peer: Option<&Identity>,
        query: Query,
    ) -> Result<Lease, DenyReason> {
        let mut decision = self.check(key, peer);
        let may_be_outdated = match decision {
            Err(GrantExpired | JobEnded | KeyExpired | NoLedger) => true,
            Err(NotListed | KeyRevoked) => query != Query::Renewal,
            _ => false,
        };
        if !may_be_outdated || self.is_beyond_refresh(key) {
            return decision;
        }
        let max_refreshes = if query == Query::Renewal { 1 } else { MAX_REFRESHES };
        if self.streak(&lock(&self.streaks), &query) < max_refreshes {
            self.policy.refresh();
            decision = self.check(key, peer);
        }
        // The denial is counted only now, so that all who ask during one refresh wait for it.
        decision.inspect_err(|_| self.count_denial(query))
    }

    /// Whether no change to the policy could give a right to `key`.
    fn is_beyond_refresh(&self, key: &Key) -> bool {
        let has_ended = match (key, self.policy.policy_cache().read().1) {
            (Key::Shared(key), Some(policy)) => policy.has_ended(key, self.clock.now()),
            _ => false,
        };
        has_ended || self.live_grant().is_err()
    }

    fn streak(&self, streaks: &Streaks, query: &Query) -> u32 {
        match streaks.get(query) {
            Some(&(count, last)) if (last..last + STREAK_TIMEOUT).contains(&self.clock.now()) => {
                count
            }
            _ => 0,
        }
    }

    fn count_denial(&self, query: Query) {
        let mut streaks = lock(&self.streaks);
        let count = self.streak(&streaks, &query).saturating_add(1);
        if streaks.len() >= MAX_STREAKS {
            streaks.clear();
        }
        streaks.insert(query, (count, self.clock.now()));
    }
}

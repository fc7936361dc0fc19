//! The job's rights at this moment: its grant and the ledger, put to the judgement.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use authkey_proto::DenyReason::{
    self, GrantExpired, JobEnded, KeyExpired, KeyRevoked, NoLedger, NotListed,
};
use authkey_proto::{Attempt, Clock, Identity, Key, Lease, Role};
use authkey_trust::Grant;

use crate::{GrantSource, PolicySource, lock};

/// How many refusals in a row of one new connection, or key, may each wait for news.
const TRIES: u32 = 8;
/// The pause that ends such a row.
const QUIET: Duration = Duration::from_secs(1);
/// At this many rows, all are forgotten. That costs only reads.
const MAX_ROWS: usize = 4096;

#[derive(Debug)]
pub(crate) struct Rights {
    pub(crate) grants: Arc<dyn GrantSource>,
    pub(crate) policy: Arc<dyn PolicySource>,
    pub(crate) clock: Arc<dyn Clock>,
    refused: Mutex<Rows>,
}

/// How often in a row each question was refused, and when last.
type Rows = HashMap<Question, (u32, SystemTime)>;

/// Refusals of one question never keep another from waiting for news.
#[derive(Debug, PartialEq, Eq, Hash)]
enum Question {
    /// Asked for our own job, or about a peer that has proved itself.
    Use(Key, Option<Identity>),
    /// Anyone can have a listener ask this.
    Knock(Key),
    /// All count as one, since a process renews its leases in turn and each wait delays a cut.
    Renewal,
}

impl Rights {
    pub(crate) fn new(
        grants: Arc<dyn GrantSource>,
        policy: Arc<dyn PolicySource>,
        clock: Arc<dyn Clock>,
    ) -> Self {
        Self { grants, policy, clock, refused: Mutex::default() }
    }

    pub(crate) fn live_grant(&self) -> Result<Grant, DenyReason> {
        let now = self.clock.now();
        let grant = self.grants.current(now);
        grant.check_live(now).map(|()| grant)
    }

    /// The job's right to `key`, with `peer` if one is named.
    pub(crate) fn lease(&self, key: &Key, peer: Option<&Identity>) -> Result<Lease, DenyReason> {
        self.decide(key, peer, || Question::Use(*key, peer.cloned()))
    }

    /// The job's right to the key of `attempt`, whose peer has proved nothing yet.
    pub(crate) fn standing(&self, attempt: &Attempt) -> Result<Lease, DenyReason> {
        match attempt.role {
            Role::Caller => self.lease(&attempt.key, None),
            Role::Listener => self.decide(&attempt.key, None, || Question::Knock(attempt.key)),
        }
    }

    /// A right that the job had, once more.
    pub(crate) fn renew(&self, key: &Key, peer: Option<&Identity>) -> Result<Lease, DenyReason> {
        self.decide(key, peer, || Question::Renewal)
    }

    /// A right without asking for news, where a refusal denies nothing.
    pub(crate) fn lease_as_known(
        &self,
        key: &Key,
        peer: Option<&Identity>,
    ) -> Result<Lease, DenyReason> {
        let grant = self.live_grant()?;
        let (epoch, policy) = self.policy.policy_cache().read();
        let us = (grant.identity(), grant.expires());
        let until = policy.ok_or(NoLedger)?.authorize(us, key, peer, self.clock.now())?;
        Ok(Lease { until: self.clock.to_wall(until), epoch })
    }

    /// A job that was started or allowed a moment ago must not be turned away.
    fn decide(
        &self,
        key: &Key,
        peer: Option<&Identity>,
        question: impl FnOnce() -> Question,
    ) -> Result<Lease, DenyReason> {
        self.lease_as_known(key, peer).or_else(|reason| {
            let question = question();
            let (may_turn, tries) = match (&question, reason) {
                (Question::Renewal, _) => (may_be_late(reason), 1),
                _ => (may_be_late(reason) || matches!(reason, NotListed | KeyRevoked), TRIES),
            };
            if !may_turn || self.is_hopeless(key) {
                return Err(reason);
            }
            let mut answer = Err(reason);
            if self.row(&lock(&self.refused), &question) < tries {
                self.policy.catch_up();
                answer = self.lease_as_known(key, peer);
            }
            // Counted only now, so that all who ask during one read wait for it.
            answer.inspect_err(|_| self.count(question))
        })
    }

    /// Whether no change to the ledger could give a right to `key`.
    fn is_hopeless(&self, key: &Key) -> bool {
        let ended = match (key, self.policy.policy_cache().read().1) {
            (Key::Shared(key), Some(policy)) => policy.has_ended(key, self.clock.now()),
            _ => false,
        };
        ended || self.live_grant().is_err()
    }

    fn row(&self, refused: &Rows, question: &Question) -> u32 {
        let recent = |last| self.clock.now().duration_since(last).is_ok_and(|age| age < QUIET);
        refused.get(question).filter(|(_, last)| recent(*last)).map_or(0, |(count, _)| *count)
    }

    fn count(&self, question: Question) {
        let mut refused = lock(&self.refused);
        let count = self.row(&refused, &question).saturating_add(1);
        if refused.len() >= MAX_ROWS {
            refused.clear();
        }
        refused.insert(question, (count, self.clock.now()));
    }
}

/// Whether `reason` may mean only that an extension, or a good ledger, has yet to be read.
fn may_be_late(reason: DenyReason) -> bool {
    matches!(reason, GrantExpired | JobEnded | KeyExpired | NoLedger)
}

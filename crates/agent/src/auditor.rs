//! The agent's audit records.

use std::io;
use std::sync::Arc;

use authkey_io::{AuditLog, host};
use authkey_proto::audit::{Event, Origin, Record};
use authkey_proto::{Attempt, Denial, DenyReason, Key, Secret};
use authkey_trust::{Clock, Identity};

/// What a record is about, as far as is known.
#[derive(Clone, Default)]
pub(crate) struct Subject {
    pub(crate) attempt: Option<Attempt>,
    /// The key, where there is no attempt.
    pub(crate) key: Option<Key>,
    pub(crate) peer: Option<Identity>,
}

#[derive(Debug)]
pub(crate) struct Auditor {
    pub(crate) log: Arc<AuditLog>,
    origin: Origin,
    clock: Arc<dyn Clock>,
    /// Keeps a key id from helping anyone to guess the key.
    key_ids: Secret,
}

impl Auditor {
    pub(crate) fn new(
        log: Arc<AuditLog>,
        us: &Identity,
        clock: Arc<dyn Clock>,
    ) -> io::Result<Self> {
        Ok(Self { log, origin: origin(us), clock, key_ids: Secret::new(host::random()?) })
    }

    /// Records something that must not happen unrecorded.
    pub(crate) fn permit(&self, event: Event, subject: &Subject) -> Result<(), DenyReason> {
        self.log.write(self.record(event, subject)).map_err(|_| DenyReason::AuditFailed)
    }

    /// Records a denial, which stands even if it can't be written.
    pub(crate) fn deny(&self, denial: Denial, subject: &Subject) {
        let _ = self.log.write(self.record(Event::Deny, subject).because(denial));
    }

    /// Records a cut, which has happened whether or not it can be written.
    pub(crate) fn cut(&self, reason: DenyReason, subject: &Subject) {
        let _ = self.log.write(self.record(Event::Cut, subject).because(Denial::ours(reason)));
    }

    fn record(&self, event: Event, subject: &Subject) -> Record {
        let mut record = Record::new(self.clock.now(), event, &self.origin);
        record.key_id = subject.key.map(|key| self.key_ids.key_id(&key));
        if let Some(peer) = &subject.peer {
            record = record.with_peer(peer);
        }
        match &subject.attempt {
            Some(attempt) => record.about(attempt, self.key_ids.key_id(&attempt.key)),
            None => record,
        }
    }
}

pub(crate) fn origin(us: &Identity) -> Origin {
    Origin { job: Some(us.job.clone()), uid: us.uid, node: us.node.to_string() }
}

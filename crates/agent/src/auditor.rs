//! The agent's audit records.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use authkey_audit::{AuditSink, Event, Origin, Record};
use authkey_io::host;
use authkey_proto::{Attempt, Clock, Denial, DenyReason, Identity, Key, Nonce, Role, Secret};

use crate::client::{Caller, ClientId};
use crate::lock;

/// The most connections of one process whose end is awaited.
const MAX_OPEN: usize = 1 << 16;

/// What a record is about, as far as is known.
#[derive(Clone)]
pub(crate) struct Subject<'a> {
    pub(crate) caller: &'a Caller,
    pub(crate) attempt: Option<Attempt>,
    /// The key, where there is no attempt.
    pub(crate) key: Option<Key>,
    pub(crate) peer: Option<Identity>,
}

impl<'a> Subject<'a> {
    pub(crate) fn new(caller: &'a Caller) -> Self {
        Self { caller, attempt: None, key: None, peer: None }
    }
}

/// One process's connections that were allowed and have not ended.
type Open = HashMap<(Option<Nonce>, Role), (Attempt, Option<Identity>)>;

#[derive(Debug)]
pub(crate) struct Auditor {
    log: Arc<dyn AuditSink>,
    origin: Origin,
    clock: Arc<dyn Clock>,
    /// Keeps a key id from helping anyone to guess the key.
    key_ids: Secret,
    open: Mutex<HashMap<ClientId, Open>>,
}

impl Auditor {
    pub(crate) fn new(
        log: Arc<dyn AuditSink>,
        us: &Identity,
        clock: Arc<dyn Clock>,
    ) -> io::Result<Self> {
        let key_ids = Secret::new(host::random()?);
        Ok(Self { log, origin: origin(us), clock, key_ids, open: Mutex::default() })
    }

    /// Records something that must not happen unrecorded.
    pub(crate) fn permit(&self, event: Event, subject: &Subject) -> Result<(), DenyReason> {
        self.log.write(self.record(event, subject)).map_err(|_| DenyReason::AuditFailed)?;
        if let (Event::Allow, Some(attempt)) = (event, subject.attempt) {
            let mut all = lock(&self.open);
            let open = all.entry(subject.caller.id).or_default();
            if open.len() < MAX_OPEN {
                open.insert((attempt.nonce, attempt.role), (attempt, subject.peer.clone()));
            }
        }
        Ok(())
    }

    /// Records a denial, which stands even if it can't be written.
    pub(crate) fn deny(&self, denial: Denial, subject: &Subject) {
        let _ = self.log.write(self.record(Event::Deny, subject).because(denial));
    }

    /// Records what a process of the job says of its unprotected traffic.
    pub(crate) fn unprotected(&self, detail: &str, subject: &Subject) -> Result<(), DenyReason> {
        let record = self.record(Event::Unprotected, subject).detailed(detail);
        self.log.write(record).map_err(|_| DenyReason::AuditFailed)
    }

    /// Records a cut, which has happened whether or not it can be written.
    pub(crate) fn cut(&self, reason: DenyReason, subject: &Subject) {
        subject.attempt.inspect(|attempt| drop(self.take(subject.caller, attempt)));
        let _ = self.log.write(self.record(Event::Cut, subject).because(Denial::ours(reason)));
    }

    /// Records the end of one connection, as it was when it was allowed.
    pub(crate) fn close(&self, caller: &Caller, attempt: &Attempt) {
        self.take(caller, attempt).into_iter().for_each(|it| self.closed(caller, it));
    }

    /// Records the end of all the connections of a process that has gone.
    pub(crate) fn close_all(&self, caller: &Caller) {
        let open = lock(&self.open).remove(&caller.id).unwrap_or_default();
        open.into_values().for_each(|it| self.closed(caller, it));
    }

    fn take(&self, caller: &Caller, attempt: &Attempt) -> Option<(Attempt, Option<Identity>)> {
        lock(&self.open).get_mut(&caller.id)?.remove(&(attempt.nonce, attempt.role))
    }

    fn closed(&self, caller: &Caller, (attempt, peer): (Attempt, Option<Identity>)) {
        let subject = Subject { attempt: Some(attempt), peer, ..Subject::new(caller) };
        let _ = self.log.write(self.record(Event::Close, &subject));
    }

    fn record(&self, event: Event, subject: &Subject) -> Record {
        let mut record = Record::new(self.clock.wall(), event, &self.origin);
        (record.pid, record.step) = (Some(subject.caller.pid), subject.caller.step.clone());
        if subject.caller.uid != self.origin.uid {
            record = record.detailed(format_args!("asked by uid {}", subject.caller.uid));
        }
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

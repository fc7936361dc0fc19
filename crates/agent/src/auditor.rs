//! Writes the audit records of one client's requests.

use std::collections::HashMap;
use std::mem;

use authkey_audit::{Event, Origin, Record};
use authkey_proto::{Attempt, Denial, DenyReason, Identity, Key, Nonce, Role};

use crate::server::ClientProcess;
use crate::service::JobService;

/// Beyond this many open connections of one process, a new one gets no `close` record.
const MAX_OPEN: usize = 1 << 16;

/// What a record is about, as far as that is known.
#[derive(Clone, Default)]
pub(crate) struct Subject {
    pub(crate) attempt: Option<Attempt>,
    /// The key of a request that has no attempt.
    pub(crate) key: Option<Key>,
    pub(crate) peer: Option<Identity>,
}

pub(crate) struct Auditor<'a> {
    job: &'a JobService,
    client: &'a ClientProcess,
    /// The subject of the current request, which its handler fills in as it learns more.
    pub(crate) subject: Subject,
    /// The connections that were allowed and have not ended.
    open: HashMap<(Option<Nonce>, Role), Subject>,
}

impl<'a> Auditor<'a> {
    pub(crate) fn new(job: &'a JobService, client: &'a ClientProcess) -> Self {
        Self { job, client, subject: Subject::default(), open: HashMap::new() }
    }

    /// Records something that must be denied if it can't be recorded.
    pub(crate) fn audit_or_deny(&mut self, event: Event) -> Result<(), DenyReason> {
        self.write(self.record(event, &self.subject))?;
        if event == Event::Allow
            && let Some(attempt) = self.subject.attempt
            && self.open.len() < MAX_OPEN
        {
            self.open.insert((attempt.nonce, attempt.role), self.subject.clone());
        }
        Ok(())
    }

    /// Records a denial, which holds even if it can't be written.
    pub(crate) fn record_denial(&self, denial: Denial) {
        let _ = self.write(self.record(Event::Deny, &self.subject).because(denial));
    }

    /// Records what the process reports of traffic that went around authkey.
    pub(crate) fn record_unprotected(&self, detail: &str) -> Result<(), DenyReason> {
        self.write(self.record(Event::Unprotected, &self.subject).detailed(detail))
    }

    /// Records a cut, which has happened whether or not it can be written.
    pub(crate) fn record_cut(
        &mut self,
        attempt: Attempt,
        peer: Option<Identity>,
        reason: DenyReason,
    ) {
        self.open.remove(&(attempt.nonce, attempt.role));
        let subject = Subject { attempt: Some(attempt), key: None, peer };
        let _ = self.write(self.record(Event::Cut, &subject).because(Denial::ours(reason)));
    }

    /// Records the end of a connection, with the subject that it had when it was allowed.
    pub(crate) fn record_close(&mut self, attempt: &Attempt) {
        if let Some(subject) = self.open.remove(&(attempt.nonce, attempt.role)) {
            let _ = self.write(self.record(Event::Close, &subject));
        }
    }

    pub(crate) fn close_all(&mut self) {
        for subject in mem::take(&mut self.open).into_values() {
            let _ = self.write(self.record(Event::Close, &subject));
        }
    }

    fn write(&self, record: Record) -> Result<(), DenyReason> {
        self.job.audit.write(record).map_err(|_| DenyReason::AuditFailed)
    }

    fn record(&self, event: Event, subject: &Subject) -> Record {
        let JobService { identity, authorizer, key_id_secret, .. } = self.job;
        let mut record = Record::new(authorizer.clock.wall(), event, &origin(identity));
        record.pid = Some(self.client.pid);
        record.step = self.client.step.clone();
        record.key_id = subject.key.map(|key| key_id_secret.key_id(&key));
        if self.client.uid != identity.uid {
            record = record.detailed(format_args!("asked by uid {}", self.client.uid));
        }
        if let Some(peer) = &subject.peer {
            record = record.with_peer(peer);
        }
        if let Some(attempt) = &subject.attempt {
            record = record.about(attempt, key_id_secret.key_id(&attempt.key));
        }
        record
    }
}

pub(crate) fn origin(job: &Identity) -> Origin {
    Origin { job: Some(job.job.clone()), uid: job.uid, node: job.node.to_string() }
}

//! Writes the audit records of one client's requests.

use std::collections::HashMap;
use std::mem;

use authkey_audit::{Event, Origin, Record};
use authkey_io::lock;
use authkey_proto::{Attempt, Denial, DenyReason, Identity, Key, Nonce, Role};

use crate::server::ClientProcess;
use crate::service::{ConnectionId, JobService};

/// Beyond this many open connections of one process, a new one gets no `close` record.
const MAX_OPEN: usize = 1 << 16;
/// At this many audited cuts all are forgotten, which at worst gives some a second record.
const MAX_AUDITED_CUTS: usize = 1 << 16;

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
        {
            // The caller picks the nonce, and must not hide a cut by repeating an earlier one.
            lock(&self.job.audited_cuts).remove(&id_of(&attempt));
            if self.open.len() < MAX_OPEN {
                self.open.insert((attempt.nonce, attempt.role), self.subject.clone());
            }
        }
        Ok(())
    }

    /// Records a denial, which holds even if it can't be written.
    pub(crate) fn record_denial(&self, denial: Denial) {
        let _ = self.write(self.record(Event::Deny, &self.subject).because(denial));
    }

    /// Records that some traffic is unprotected, as `detail` says.
    pub(crate) fn record_unprotected(&self, detail: &str) -> Result<(), DenyReason> {
        self.write(self.record(Event::Unprotected, &self.subject).detailed(detail))
    }

    /// Records a cut once. It has happened whether or not it can be written.
    pub(crate) fn record_cut(
        &mut self,
        attempt: Attempt,
        peer: Option<Identity>,
        reason: DenyReason,
    ) {
        self.open.remove(&(attempt.nonce, attempt.role));
        let mut audited = lock(&self.job.audited_cuts);
        if audited.len() >= MAX_AUDITED_CUTS {
            audited.clear();
        }
        if !audited.insert(id_of(&attempt)) {
            return;
        }
        drop(audited);
        let subject = Subject { attempt: Some(attempt), key: None, peer };
        let _ = self.write(self.record(Event::Cut, &subject).because(Denial::ours(reason)));
    }

    /// Records the end of a connection, with the subject that it had when it was allowed.
    pub(crate) fn record_close(&mut self, attempt: &Attempt) {
        if let Some(subject) = self.open.remove(&(attempt.nonce, attempt.role)) {
            self.write_close(&subject);
        }
    }

    pub(crate) fn close_all(&mut self) {
        for subject in mem::take(&mut self.open).into_values() {
            self.write_close(&subject);
        }
    }

    /// A connection that the agent has cut for the process has had its last record.
    fn write_close(&self, subject: &Subject) {
        let was_cut = |attempt| lock(&self.job.audited_cuts).contains(&id_of(&attempt));
        if !subject.attempt.is_some_and(was_cut) {
            let _ = self.write(self.record(Event::Close, subject));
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

fn id_of(attempt: &Attempt) -> ConnectionId {
    (attempt.nonce, attempt.role, attempt.peer())
}

pub(crate) fn origin(job: &Identity) -> Origin {
    Origin { job: Some(job.job.clone()), uid: job.uid, node: job.node.to_string() }
}

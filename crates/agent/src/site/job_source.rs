//! The node, as the policy source and the audit sink of one job's service.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use authkey_audit::{AuditSink, Event, Record};
use authkey_io::lock;
use authkey_policy::{MAX_KEYS, Requester};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, SharedKey};

use super::ipsec;
use super::job::JobShared;
use super::node::Node;
use crate::{PolicyCache, PolicySource};

#[derive(Debug)]
pub(super) struct JobSource {
    pub(super) node: Weak<Node>,
    pub(super) job: Arc<JobShared>,
}

impl PolicySource for JobSource {
    fn policy_cache(&self) -> &PolicyCache {
        &self.job.policy_cache
    }

    fn refresh(&self) {
        if let Some(node) = self.node.upgrade() {
            node.refresh();
        }
    }

    fn manage(&self, request: KeyRequest) -> Result<KeyResponse, KeyError> {
        let stopped = || KeyError::Unavailable("the agent is stopping; try again".into());
        let job = &self.job.identity;
        let requester = Requester { uid: job.uid, job: Some(job.job.clone()) };
        self.node.upgrade().ok_or_else(stopped)?.manage_keys(requester, request)
    }

    fn on_key_use(&self, key: SharedKey) {
        let mut used_keys = lock(&self.job.used_keys);
        if used_keys.contains_key(&key) {
            return;
        }
        // No more keys than this can be live. Those that are still in use are reported again.
        if used_keys.len() >= MAX_KEYS {
            used_keys.retain(|_, is_reported| !*is_reported);
        }
        used_keys.insert(key, false);
        if let Some(node) = self.node.upgrade() {
            node.renewer_waker.wake();
        }
    }
}

impl AuditSink for JobSource {
    fn write(&self, mut record: Record) -> io::Result<()> {
        let node = self.node.upgrade().ok_or(io::ErrorKind::BrokenPipe)?;
        if record.event == Event::Open && !self.job.is_used.swap(true, Ordering::Relaxed) {
            node.update(|state| state.cache.unreported.used.insert(self.job.identity.job.clone()));
        }
        if let (Some(encrypted), Some(local), Some(peer)) =
            (&mut record.encrypted, record.local, record.peer)
        {
            *encrypted = ipsec::is_encrypted(&node, local, peer);
        }
        let connection = matches!(record.event, Event::Allow | Event::Close | Event::Cut)
            .then(|| record.clone());
        node.client.audit(record)?;
        if let Some(record) = connection {
            node.summaries.note(&record);
        }
        Ok(())
    }
}

//! Audits the opening and closing of one port's paths.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_audit::{AuditSink, Event, Record};
use authkey_authority_client::Client;
use authkey_filter::{Filter, PathChange};
use authkey_net::Interface;
use authkey_proto::JobId;

use crate::policy::{JobAccess, PortAccess, path_to};

/// The most addresses that a record names. The authority's trail has all of a job's hosts.
const MAX_NAMED: usize = 16;

pub(crate) struct PathAudit<'a> {
    pub(crate) client: &'a Client,
    pub(crate) filter: &'a Filter,
    pub(crate) port: &'a Interface,
}

impl PathAudit<'_> {
    pub(crate) fn audit_closed(&self, old: Option<&PortAccess>, new: Option<&PortAccess>) {
        for (job, access) in old.iter().flat_map(|old| &old.jobs) {
            let closed = self.peers_only_in(access, new.and_then(|new| new.jobs.get(job)));
            if closed.is_empty() {
                continue;
            }
            let mut record = self.record(Event::PathClose, job, access, &closed);
            if access.end <= SystemTime::now() {
                record = record.until(access.end);
            }
            self.client.audit_best_effort(record);
        }
    }

    /// A path that can't be recorded must not open, so its peer is taken out of `new`.
    pub(crate) fn audit_opened(&self, old: Option<&PortAccess>, new: &mut PortAccess) {
        for (job, access) in &mut new.jobs {
            let opened = self.peers_only_in(access, old.and_then(|old| old.jobs.get(job)));
            let record = || self.record(Event::PathOpen, job, access, &opened).until(access.end);
            if !opened.is_empty() && self.client.trail.write(record()).is_err() {
                for peer in opened.iter().filter(|peer| !self.is_open(**peer)) {
                    Arc::make_mut(&mut access.hosts).remove(peer);
                }
            }
        }
    }

    /// Records the closing of paths that an earlier process opened, for jobs that only it knew.
    pub(crate) fn audit_inherited(&self, changes: &[PathChange]) {
        let closed = changes.iter().filter(|(_, end)| end.is_none()).map(|(path, _)| path.peer);
        let closed: Vec<_> = closed.collect();
        if !closed.is_empty() {
            let record = self.client.record(Event::PathClose).detailed(self.detail(&closed));
            self.client.audit_best_effort(record);
        }
    }

    fn peers_only_in(&self, access: &JobAccess, other: Option<&JobAccess>) -> Vec<IpAddr> {
        let is_peer = |ip: &IpAddr| path_to(self.port, *ip, self.filter.layout()).is_some();
        match other {
            Some(other) if other.hosts == access.hosts => Vec::new(),
            Some(other) => access.hosts.difference(&other.hosts).copied().filter(is_peer).collect(),
            None => access.hosts.iter().copied().filter(is_peer).collect(),
        }
    }

    fn is_open(&self, peer: IpAddr) -> bool {
        let path = path_to(self.port, peer, self.filter.layout());
        path.is_some_and(|path| self.filter.paths().contains_key(&path))
    }

    fn record(&self, event: Event, job: &JobId, access: &JobAccess, peers: &[IpAddr]) -> Record {
        let record = self.client.record(event).detailed(self.detail(peers));
        Record { job: Some(job.clone()), uid: access.uid, key_id: access.key_id.clone(), ..record }
    }

    fn detail(&self, peers: &[IpAddr]) -> String {
        let mut text = self.port.to_string();
        text.extend(peers.iter().take(MAX_NAMED).map(|peer| format!(" {peer}")));
        if peers.len() > MAX_NAMED {
            text += &format!(" and {} more", peers.len() - MAX_NAMED);
        }
        text
    }
}

//! The records of a port's paths.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use authkey_audit::{AuditSink, Event, Record};
use authkey_filter::{Filter, PathChange};
use authkey_net::Interface;
use authkey_proto::JobId;

use crate::post::{self, Leave, Post};
use crate::station::Station;

/// The most addresses that a record names. The authority's trail has the job's hosts.
const MAX_NAMED: usize = 16;

pub(super) struct Journal<'a> {
    pub(super) station: &'a Station,
    pub(super) filter: &'a Filter,
    pub(super) port: &'a Interface,
}

impl Journal<'_> {
    /// Records the step from `old` to `new`. Gives `new`, less what could not be recorded.
    pub(super) fn record(&self, old: Option<&Post>, mut new: Option<Post>) -> Option<Post> {
        if let Some(old) = old {
            for (job, leave) in &old.leaves {
                let gone = self.lacking(leave, new.as_ref().and_then(|post| post.leaves.get(job)));
                if !gone.is_empty() {
                    let record = self.about(Event::PathClose, job, leave, &gone);
                    let ran_out = leave.end <= SystemTime::now();
                    self.station.client.audit_best_effort(if ran_out {
                        record.until(leave.end)
                    } else {
                        record
                    });
                }
            }
        }
        for (job, leave) in new.iter_mut().flat_map(|post| &mut post.leaves) {
            let come = self.lacking(leave, old.and_then(|post| post.leaves.get(job)));
            let record = || self.about(Event::PathOpen, job, leave, &come).until(leave.end);
            if !come.is_empty() && self.station.client.trail.write(record()).is_err() {
                let crew = Arc::make_mut(&mut leave.crew);
                come.iter().filter(|peer| !self.is_open(**peer)).for_each(|peer| {
                    crew.remove(peer);
                });
            }
        }
        new
    }

    /// Records the closing of paths that an earlier process opened, for jobs that it alone knew.
    pub(super) fn record_leftovers(&self, cuts: &[PathChange]) {
        let closed = cuts.iter().filter(|(_, end)| end.is_none()).map(|(path, _)| path.peer);
        let closed: Vec<_> = closed.collect();
        if !closed.is_empty() {
            self.station.client.audit_best_effort(
                self.station.client.record(Event::PathClose).detailed(self.list(&closed)),
            );
        }
    }

    /// The peers that `leave` gives and `other` doesn't.
    fn lacking(&self, leave: &Leave, other: Option<&Leave>) -> Vec<IpAddr> {
        let is_peer = |ip: &IpAddr| post::path(self.port, *ip, self.filter.layout()).is_some();
        match other {
            Some(other) if other.crew == leave.crew => Vec::new(),
            Some(other) => leave.crew.difference(&other.crew).copied().filter(is_peer).collect(),
            None => leave.crew.iter().copied().filter(is_peer).collect(),
        }
    }

    fn is_open(&self, peer: IpAddr) -> bool {
        let path = post::path(self.port, peer, self.filter.layout());
        path.is_some_and(|path| self.filter.paths().contains_key(&path))
    }

    fn about(&self, event: Event, job: &JobId, leave: &Leave, peers: &[IpAddr]) -> Record {
        let (job, key_id) = (Some(job.clone()), leave.key_id.clone());
        Record { job, uid: leave.uid, key_id, ..self.station.client.record(event) }
            .detailed(self.list(peers))
    }

    fn list(&self, peers: &[IpAddr]) -> String {
        let mut text = self.port.to_string();
        text.extend(peers.iter().take(MAX_NAMED).map(|peer| format!(" {peer}")));
        match peers.len().saturating_sub(MAX_NAMED) {
            0 => text,
            more => format!("{text} and {more} more"),
        }
    }
}

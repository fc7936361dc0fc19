//! What the authority says of itself.

use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use authkey_cluster::wire::{JobInfo, NodeInfo, NodeState, Overview};
use authkey_proto::{Clock, NodeName};
use authkey_telemetry::Metrics;

use super::Desk;
use crate::books::Books;

impl Desk {
    pub(super) fn overview(&self) -> Overview {
        let books = self.books();
        let to_wall = |time| self.clock.to_wall(time);
        let enrolled = books.nodes.iter().filter(|(_, node)| node.enrolment.is_some());
        Overview {
            key: books.keyring.signer.root().fingerprint(),
            key_in_tpm: books.keyring.is_in_tpm(),
            rotation: books.keyring.rotation().map(|(signs, ends)| (to_wall(signs), to_wall(ends))),
            lease: self.lease(),
            enrolled: enrolled.clone().count() as u64,
            online: enrolled.filter(|(name, _)| books.newsroom.is_listening(name)).count() as u64,
            pending_nodes: books.pending_nodes.recent(self.clock.now()).count() as u64,
            jobs: books.jobs.all.values().filter(|job| job.runs()).count() as u64,
            reconciled: books.reconciled.map(to_wall),
            audit_failure: self.trail.health().failing,
        }
    }

    pub(crate) fn metrics(&self) -> String {
        let now = self.overview();
        let reconciled = now.reconciled.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let [enforcers, online, troubled] = self.count_enforcers();
        Metrics::new(&self.trail)
            .gauge("nodes_enrolled", "Nodes that are enrolled", now.enrolled)
            .gauge("nodes_online", "Nodes whose agents are connected", now.online)
            .gauge("nodes_pending", "TPMs that wait to be admitted", now.pending_nodes)
            .gauge("jobs", "Jobs that run", now.jobs)
            .gauge("enforcers", "Enforcers that have a bound port", enforcers)
            .gauge("enforcers_online", "Those of them that are connected", online)
            .gauge("enforcers_troubled", "Those of them that can't enforce their policy", troubled)
            .gauge(
                "survey_timestamp_seconds",
                "When the scheduler last listed its jobs",
                reconciled.unwrap_or_default().as_secs(),
            )
            .counter("grants", "Grants signed", self.grants.load(Ordering::Relaxed))
            .histogram("request_duration_seconds", "Deciding a request", &self.request_latency)
            .encode()
    }

    pub(super) fn list_nodes(&self) -> Vec<NodeInfo> {
        let books = self.books();
        let known = books.nodes.iter().map(|(name, node)| NodeInfo {
            name: name.clone(),
            state: state_of(&books, name),
            ek: node.ek,
            addresses: node.addresses.clone(),
        });
        let waiting = books.pending_nodes.recent(self.clock.now()).map(|it| NodeInfo {
            name: it.name.clone(),
            state: if it.certified { NodeState::Pending } else { NodeState::Uncertified },
            ek: Some(it.ek),
            addresses: vec![it.from],
        });
        let mut all: Vec<_> = known.chain(waiting).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    pub(super) fn list_jobs(&self) -> Vec<JobInfo> {
        let books = self.books();
        let running = books.jobs.all.iter().filter(|(_, job)| job.runs());
        let info = running.map(|(name, job)| JobInfo {
            job: name.clone(),
            uid: job.facts.uid,
            nodes: job.nodes().cloned().collect(),
            until: self.clock.to_wall(job.facts.until),
            used: job.facts.used,
        });
        info.collect()
    }

    /// How many enforcers have a bound port, and how many of them are listening, and in trouble.
    fn count_enforcers(&self) -> [u64; 3] {
        let books = self.books();
        let all = books.guards.all.keys();
        let online = all.clone().filter(|name| state_of(&books, name) == NodeState::Online);
        let troubled = all.clone().filter(|name| books.guards.troubles.contains_key(name));
        [all.len(), online.count(), troubled.count()].map(|count| count as u64)
    }
}

pub(super) fn state_of(books: &Books, name: &NodeName) -> NodeState {
    match books.nodes.get(name).filter(|node| !node.revoked).map(|node| &node.enrolment) {
        None => NodeState::Revoked,
        Some(None) => NodeState::Admitted,
        Some(Some(_)) if books.newsroom.is_listening(name) => NodeState::Online,
        Some(Some(_)) => NodeState::Offline,
    }
}

//! Joins the cluster's records into edges between nodes.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, ensure};
use authkey_audit::{Event, Record};
use authkey_proto::{DenyReason, Role};

use super::join::{Edge, MAX_ITEMS, Vertex};

/// What the caller's node and the listener's have each said of an edge.
#[derive(Default)]
struct Sums {
    counts: [u64; 2],
    /// Each end's count of the bytes that the caller sent, and that the listener sent.
    bytes: [Option<[u64; 2]>; 2],
    period: Option<[String; 2]>,
    detail: Option<String>,
}

#[derive(Default)]
pub struct NodeJoiner(HashMap<([Vertex; 2], Event, Option<DenyReason>), Sums>);

impl NodeJoiner {
    pub fn add(&mut self, record: &Record) -> Result<()> {
        let outcome = match record.event {
            Event::Traffic => Event::Allow,
            Event::Deny | Event::Cut if record.role.is_some() => record.event,
            Event::Unprotected | Event::Protectable | Event::Unprotectable => Event::Unprotected,
            _ => return Ok(()),
        };
        ensure!(
            self.0.len() < MAX_ITEMS,
            "the graph has over {MAX_ITEMS} edges; narrow it with --since and --until"
        );
        let ours = Vertex {
            node: Some(record.node.clone()),
            job: record.job.clone(),
            ..Vertex::default()
        };
        let peer = Vertex {
            node: record.peer_node.clone(),
            address: record
                .peer
                .filter(|_| record.peer_node.is_none())
                .map(|peer| peer.ip().to_string()),
            // The monitor finds only traffic within the job.
            job: record
                .peer_job
                .clone()
                .or(record.job.clone().filter(|_| outcome == Event::Unprotected)),
            ..Vertex::default()
        };
        let own_end = usize::from(record.role != Some(Role::Caller));
        let mut ends = [ours, peer];
        ends.rotate_left(own_end);
        let sums = self.0.entry((ends, outcome, record.reason)).or_default();
        sums.counts[own_end] = sums.counts[own_end].saturating_add(record.count);
        if let (Some(sent), Some(received)) = (record.sent, record.received) {
            let bytes = sums.bytes[own_end].get_or_insert_default();
            bytes[own_end] = bytes[own_end].saturating_add(sent);
            bytes[1 - own_end] = bytes[1 - own_end].saturating_add(received);
        }
        let (began, ended) = (record.since.as_ref().unwrap_or(&record.time), &record.time);
        let [first, last] = sums.period.take().unwrap_or([began.clone(), ended.clone()]);
        sums.period = Some([first.min(began.clone()), last.max(ended.clone())]);
        sums.detail = sums.detail.take().or(record.detail.clone());
        Ok(())
    }

    /// Both ends count the same, unless one has lost some, so each figure is the larger of the two.
    pub fn edges(self) -> Vec<Edge> {
        let edge = |(([from, to], outcome, reason), Sums { counts, bytes, period, detail }): (
            ([_; 2], _, _),
            _,
        )| Edge {
            from: Rc::new(from),
            to: Rc::new(to),
            outcome,
            reason,
            count: counts[0].max(counts[1]),
            bytes: bytes.into_iter().flatten().reduce(|a, b| [a[0].max(b[0]), a[1].max(b[1])]),
            period,
            detail,
        };
        self.0.into_iter().map(edge).collect()
    }
}

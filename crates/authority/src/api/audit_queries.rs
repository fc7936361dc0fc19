//! Answers questions about the cluster's audit, and says what each answer lacks.

use std::collections::BTreeSet;
use std::time::SystemTime;

use authkey_audit::{Event, Origin, Record};
use authkey_cluster::wire::{AuditQuery, Gap, NodeState, Refusal, Response};
use authkey_proto::{DenyReason, JobId, NodeName};

use super::Api;
use super::access::NodeHandler;
use crate::error::{Result, ensure};
use crate::state::jobs::Job;
use crate::store::JobRecords;

/// A query waits for this many batches of the instance's own trail to be copied.
const MAX_OWN_BATCHES: usize = 4;
const MAX_NAMED_NODES: usize = 8;

impl NodeHandler<'_> {
    /// A node may speak for a user who has a job on it, or is allowed on it.
    pub fn query_audit(self, uid: u32, query: &AuditQuery) -> Result<Response> {
        self.connection.subject = Some((None, uid));
        let node = self.node.name();
        let runs_here =
            |(_, job): (_, &Job)| job.record.uid == uid && job.check_runs_on(node).is_ok();
        if !self.state.records.jobs.on_node(node).any(runs_here)
            && self.state.users.check(uid, node).is_err()
        {
            let why = format!(
                "uid {uid} has no job on {node}, and is not listed for it under [users]; ask in a job, or on the authority's host"
            );
            return Err(Refusal::new(DenyReason::NotPermitted, why).into());
        }
        drop(self.state);
        self.api.query_audit(query, Some(uid))
    }
}

impl Api {
    /// With a `reader`, the answer has only that user's records.
    pub fn query_audit(&self, query: &AuditQuery, reader: Option<u32>) -> Result<Response> {
        let longest = query.jobs.len().max(query.users.len()).max(query.events.len());
        ensure!(
            longest <= AuditQuery::MAX_VALUES,
            "a query has at most {} values for each option; ask several times",
            AuditQuery::MAX_VALUES
        );
        let mut gaps = Vec::new();
        if query.after.is_none() {
            // An administrator expects to see what they have just done.
            for _ in 0..MAX_OWN_BATCHES {
                match self.copy_own_trail() {
                    Ok(true) => continue,
                    Ok(false) => {}
                    Err(why) => gaps.push(Gap::Missing(why.to_string())),
                }
                break;
            }
            self.find_gaps(query, reader, &mut gaps)?;
        }
        let mut page = self.cluster_audit.store.page(query, reader)?;
        page.gaps = gaps;
        Ok(Response::AuditPage(page))
    }

    fn find_gaps(
        &self,
        query: &AuditQuery,
        reader: Option<u32>,
        gaps: &mut Vec<Gap>,
    ) -> Result<()> {
        let store = &self.cluster_audit.store;
        let complete_since = store.complete_since()?;
        let too_old = format!(
            "records from before {} are not kept",
            humantime::format_rfc3339_seconds(complete_since)
        );
        for job in BTreeSet::from_iter(&query.jobs) {
            let records = store.job_records(job, reader)?;
            let start = records
                .of_authority
                .iter()
                .filter(|record| record.event == Event::JobStart)
                .filter_map(time_of)
                .min();
            if let Some(start) = start.filter(|start| complete_since <= *start) {
                self.find_gaps_of_job(job, &records, gaps);
                gaps.extend(self.find_loss(start, &records)?);
                continue;
            }
            let whose = if reader.is_some() { " of yours" } else { "" };
            let older = if complete_since > SystemTime::UNIX_EPOCH {
                format!(", or be older: {too_old}")
            } else {
                String::new()
            };
            gaps.push(Gap::Missing(format!(
                "the start of no job {job}{whose} is on record; it may have another name or the level off{older}"
            )));
        }
        if !query.jobs.is_empty() {
            return Ok(());
        }
        if query.since.or(query.until).is_some_and(|earliest| earliest < complete_since) {
            gaps.push(Gap::Missing(too_old));
        }
        let mut behind = BTreeSet::from_iter(store.sources_behind()?);
        let nodes = self.list_nodes();
        behind.retain(|name| {
            nodes.iter().all(|node| node.name != *name || node.state == NodeState::Online)
        });
        if query.events.is_empty() || query.events.iter().any(|event| comes_from_nodes(*event)) {
            let is_in_period = |last: SystemTime| query.until.is_none_or(|until| last < until);
            let offline = nodes.into_iter().filter(|node| {
                node.state == NodeState::Offline && node.last_contact.is_none_or(is_in_period)
            });
            behind.extend(offline.map(|node| node.name));
        }
        gaps.extend(not_sent(&behind));
        Ok(())
    }

    /// Whether a node has lost records, of whichever job, between a job's `start` and its end there.
    fn find_loss(&self, start: SystemTime, records: &JobRecords) -> Result<Option<Gap>> {
        let ends = &records.of_nodes;
        let until = ends.values().filter_map(|(_, end)| humantime::parse_rfc3339(end).ok()).max();
        let query = AuditQuery {
            events: vec![Event::AuditGap],
            since: Some(start),
            until,
            ..AuditQuery::default()
        };
        let page = self.cluster_audit.store.page(&query, None)?;
        let mut losses = page.lines.lines().filter_map(|line| Record::from_line(line.as_bytes()));
        let is_in_job =
            |loss: &Record| ends.get(&loss.node).is_some_and(|(_, end)| loss.time <= *end);
        let loss = losses.find(|loss| loss.job.is_none() && is_in_job(loss));
        Ok(loss.map(|loss| Gap::Missing(format!("{} lost records at {}", loss.node, loss.time))))
    }

    /// Each of a job's nodes sends `job_end` after its other records of that job.
    fn find_gaps_of_job(
        &self,
        name: &JobId,
        JobRecords { of_authority, of_nodes }: &JobRecords,
        gaps: &mut Vec<Gap>,
    ) {
        let state = self.state_with_reports();
        let job = state.records.jobs.all.get(name);
        let has_ended = |node: &&NodeName| of_nodes.contains_key(node.as_str());
        if let Some(job) = job.filter(|job| !job.record.is_end_audited) {
            gaps.push(Gap::Running(name.clone()));
            let offline =
                job.allocations.keys().filter(|node| !state.is_online(node) && !has_ended(node));
            gaps.extend(not_sent(&offline.cloned().collect()));
            return;
        }
        let ends = of_authority.iter().filter(|record| record.event == Event::JobEnd);
        let (runs, expected) = (ends.clone().count(), ends.filter_map(node_count).sum::<usize>());
        // One node can't make up for another's silence by repeating itself.
        let received: usize = of_nodes.values().map(|(count, _)| runs.min(*count)).sum();
        if received < expected || expected == 0 {
            let known =
                job.iter().flat_map(|job| job.allocations.keys()).filter(|node| !has_ended(node));
            gaps.push(not_sent(&known.cloned().collect()).unwrap_or(Gap::Missing(format!(
                "only {} of the nodes of job {name} have sent all their records of it",
                of_nodes.len()
            ))));
        }
    }
}

fn time_of(record: &Record) -> Option<SystemTime> {
    humantime::parse_rfc3339(&record.time).ok()
}

/// The detail of the authority's `job_end` begins with the number of the job's nodes.
fn node_count(record: &Record) -> Option<usize> {
    record.detail.as_ref()?.split(' ').next()?.parse().ok()
}

fn comes_from_nodes(event: Event) -> bool {
    let origin = Origin { job: None, uid: 0, node: String::new() };
    let between_jobs = Record {
        peer_job: "0".parse().ok(),
        ..Record::new(SystemTime::UNIX_EPOCH, event, &origin)
    };
    between_jobs.is_for_cluster()
}

fn not_sent(nodes: &BTreeSet<NodeName>) -> Option<Gap> {
    let mut names = Vec::from_iter(nodes.iter().take(MAX_NAMED_NODES).map(ToString::to_string));
    if nodes.len() > MAX_NAMED_NODES {
        names.push(format!("and {} more", nodes.len() - MAX_NAMED_NODES));
    }
    let names = names.join(", ");
    (!nodes.is_empty())
        .then(|| Gap::Missing(format!("the latest records have yet to come from {names}")))
}

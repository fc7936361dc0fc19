//! What the authority does when its database has gone back to an earlier state.
//!
//! Each instance first applies the revocations in its own audit trail. Then each node may hand back
//! its last receipt and snapshot, once. Other requests wait until nodes have stopped doing so.

mod snapshot;

use std::mem;
use std::time::{Duration, Instant};

use authkey_audit::{Event, Record};
use authkey_cluster::wire::{
    EnforcerRequest, NodeRequest, NodeSnapshot, Receipt, Request, Response, Revision,
};
use authkey_io::lock;
use authkey_proto::{Clock, DenyReason, NodeName};
use tracing::{error, warn};

use super::Api;
use super::access::NodeHandler;
use super::connection::{Client, Connection};
use super::receipts::ReceiptContents;
use super::recovery_progress::Progress;
use crate::error::{Result, ensure};
use crate::model::{Change, RecentRevocations, Recovery, Revocation};
use crate::state::State;
use crate::trail;

/// This is longer than an agent waits between two attempts to connect.
const QUIET_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// Receipts count for this long after a restore. An ended key is remembered for as long, so none can
/// be brought back that has been revoked since.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

impl Api {
    /// The recovery for which receipts still count, if any.
    fn open_recovery<'a>(&self, state: &'a State) -> Option<&'a Recovery> {
        let is_open = |recovery: &&Recovery| {
            recovery.began.is_none_or(|began| self.clock.now() < began + RECEIPT_TIMEOUT)
        };
        state.records.recovery.as_ref().filter(is_open)
    }

    /// Whether `node`, which has the revision `known`, knows of changes that the database has lost.
    fn wants_receipt(&self, state: &State, node: &NodeName, known: Revision) -> bool {
        let is_lost = |recovery: &Recovery| {
            recovery.kept.revision < known && known.generation < state.stamp.revision.generation
        };
        state.stamp.revision < known
            || (self.open_recovery(state).is_some_and(is_lost)
                && !state.records.recovered.contains(node))
    }

    /// The changes that keep receipts from undoing what an administrator now does to `nodes`.
    pub(super) fn void_receipts<'a>(
        &self,
        state: &State,
        nodes: impl IntoIterator<Item = &'a NodeName>,
    ) -> Vec<Change> {
        let is_open = self.open_recovery(state).is_some();
        nodes.into_iter().filter(|_| is_open).cloned().map(Change::Recovered).collect()
    }

    /// The present revision, unless this host has yet to add what it knows to that generation.
    pub(super) fn recovered_revision(&self) -> Option<Revision> {
        let revision = self.state().stamp.revision;
        (lock(&self.recovery).generation == Some(revision.generation)).then_some(revision)
    }

    /// How long `request` must wait before it is tried again, if at all.
    pub(super) fn recovery_pause(
        &self,
        connection: &Connection,
        request: &Request,
    ) -> Option<Duration> {
        let state = self.state();
        let mut progress = lock(&self.recovery);
        if progress.generation != Some(state.stamp.revision.generation) {
            return Some(RETRY_INTERVAL);
        }
        let last_news =
            progress.waiting_since?.max(state.last_recovered.unwrap_or(progress.waiting_since?));
        let Some(pause) = QUIET_TIMEOUT.checked_sub(last_news.elapsed()) else {
            progress.waiting_since = None;
            return None;
        };
        let leads_to_receipt = match (request, &connection.client) {
            (Request::Recover(..), _) | (_, Client::UnprovenNode(_)) => {
                !matches!(request, Request::Enrol(_) | Request::Activate(_))
            }
            (
                Request::Node(NodeRequest::Watch(known) | NodeRequest::WatchWithPeers(known))
                | Request::Enforcer(EnforcerRequest::Watch(known)),
                Client::Node(node, _),
            ) => self.wants_receipt(&state, node.name(), *known),
            _ => false,
        };
        (!leads_to_receipt).then_some(pause)
    }

    /// If the database has gone back since this host last saw it, audits that and applies the
    /// revocations that this host knows of.
    pub(super) fn recover_own_knowledge(&self) -> Result<()> {
        let mut state = self.state();
        let generation = state.stamp.revision.generation;
        let last = lock(&self.recovery).generation;
        let recovery = if last.is_some() {
            state.records.recovery.as_ref()
        } else {
            self.open_recovery(&state)
        };
        let Some(Recovery { cause, kept, .. }) =
            recovery.filter(|_| last != Some(generation)).cloned()
        else {
            lock(&self.recovery).generation = Some(generation);
            return Ok(());
        };
        let in_trail = trail::revocations_since(&self.config.authority.audit, kept.wall).unwrap_or_else(|why| {
            error!("cannot read the audit trail ({why}); repeat the revocations that it shows since the backup");
            Vec::new()
        });
        let time = humantime::format_rfc3339_seconds(kept.wall);
        let news = format!("{cause}, and holds the changes up to {time}");
        warn!("{news}");
        self.audit_best_effort(self.record(Event::Restore).detailed(news));

        state.begin()?;
        if let Some(recovery) =
            state.records.recovery.clone().filter(|recovery| recovery.began.is_none())
        {
            let began = Some(self.clock.now());
            state.commit_revocation(vec![Change::Recovery(Recovery { began, ..recovery })])?;
        }
        let mut recent = state.records.recent_revocations.to_vec();
        recent.retain(|(before, _)| before.generation < generation);
        self.keep_revocations(&mut state, lost(&recent, kept.revision), "the replaced database")?;
        self.keep_revocations(&mut state, &in_trail, "the audit trail")?;
        *lock(&self.recovery) =
            Progress { generation: Some(generation), waiting_since: Some(Instant::now()) };
        Ok(())
    }

    /// Applies those of `revocations` that this recovery has not had yet.
    fn keep_revocations<'a>(
        &self,
        state: &mut State,
        revocations: impl IntoIterator<Item = &'a Revocation>,
        source: &str,
    ) -> Result<()> {
        let mut seen = Vec::new();
        for revocation in revocations {
            state.begin()?;
            if state.records.recovered_revocations.contains(&revocation.normalized()) {
                continue;
            }
            seen.push(revocation.normalized());
            let mut changes = state.records.revocation_changes(revocation, self.clock.now());
            if changes.is_empty() {
                continue;
            }
            // It must outlast the next restore too.
            let is_recent =
                state.records.recent_revocations.iter().any(|(_, known)| known == revocation);
            changes.extend(state.remember(
                (!is_recent && revocation.goes_in_receipts()).then(|| revocation.clone()),
            ));
            changes.push(Change::RecoveredRevocations(mem::take(&mut seen)));
            state.commit_revocation(changes)?;
            self.audit_best_effort(
                self.record(Event::Restore).detailed(format!("kept {revocation}, from {source}")),
            );
        }
        if !seen.is_empty() {
            state.commit_revocation(vec![Change::RecoveredRevocations(seen)])?;
        }
        Ok(())
    }

    /// Takes what a node hands back.
    pub(super) fn recover(
        &self,
        connection: &Connection,
        receipt: &Receipt,
        snapshot: Option<&NodeSnapshot>,
    ) -> Result<Response> {
        let name = connection.client.node_name().ok_or(DenyReason::NotPermitted)?;
        let mut state = self.state();
        let is_clients = |contents: &ReceiptContents| match &connection.client {
            Client::Node(enrolment, _) => *enrolment == contents.enrolment,
            Client::UnprovenNode(claim) => claim.is_certified_by(&contents.enrolment),
            Client::Anonymous | Client::Identity(_) => false,
        };
        let contents = ReceiptContents::verify(receipt, &state.keyring).filter(is_clients);
        let is_enrolled = |state: &State| matches!(&connection.client, Client::Node(node, _) if state.records.nodes.enrolment(name) == Some(node));
        ensure!(
            is_enrolled(&state)
                || (contents.is_some() && self.wants_receipt(&state, name, receipt.revision)),
            "the receipt of {name} no longer counts"
        );

        state.begin()?;
        if state.stamp.revision < receipt.revision {
            ensure!(
                contents.is_some(),
                "this node has a later policy than the authority, under another signing key; restore the \
                 authority's latest backup, or stop this agent and remove its file `memory`"
            );
            let kept = state.settled_stamp();
            state.begin_recovery(kept, receipt.revision, Vec::new())?;
            drop(state);
            self.recover_own_knowledge()?;
            state = self.state_for_change()?;
        }
        let kept = self.open_recovery(&state).map(|recovery| recovery.kept.revision);
        let Some(kept) = kept.filter(|_| self.wants_receipt(&state, name, receipt.revision)) else {
            return Ok(Response::Done);
        };
        if let Some(contents) = contents {
            if !is_enrolled(&state) {
                return self.recover_enrolment(&mut state, contents);
            }
            let source = format!("node {name}");
            self.keep_revocations(&mut state, lost(&contents.revocations, kept), &source)?;
            if let Some(snapshot) = snapshot.filter(|snapshot| contents.came_with(snapshot)) {
                let revoked_jobs = snapshot::job_revocations(&state, snapshot);
                self.keep_revocations(&mut state, &revoked_jobs, &source)?;
                state.begin()?;
                let changes = self.changes_from_snapshot(&state, name, snapshot);
                state.commit_revocation(changes)?;
            }
        }
        state.commit_revocation(vec![Change::Recovered(name.clone())])?;
        Ok(Response::Done)
    }

    /// Enrols again a node that had enrolled since the backup. That also spends its token.
    fn recover_enrolment(
        &self,
        state: &mut State,
        ReceiptContents { enrolment, addresses, .. }: ReceiptContents,
    ) -> Result<Response> {
        let (name, ek) = (enrolment.name().clone(), enrolment.ek());
        let mut node = state.records.nodes.get_or_default(&name);
        let mut seen = state.records.recovered_revocations.iter();
        if node.bars(Some(ek)) || seen.any(|revocation| revocation.bars(&name, ek)) {
            return Err(DenyReason::NodeRevoked.into());
        }
        node.admit(ek);
        (node.enrolment, node.addresses) = (Some(enrolment), addresses);
        // Another receipt must not keep the authority waiting, or take this one's place.
        ensure!(
            state.recovered_enrolments.insert(name.clone()),
            "{name} has handed back an enrolment already"
        );
        let nodes = [(name.clone(), node)].into();
        state.records.nodes.check(&nodes, |name| state.records.enforcers.contains(name))?;
        let record = Record { peer_node: Some(name.to_string()), ..self.record(Event::Restore) };
        self.audit_or_refuse(
            record.detailed(format!("kept the enrolment of TPM {ek}, from node {name}")),
        )?;
        let changes = state.records.node_changes(nodes);
        state.commit(changes)?;
        state.last_recovered = Some(Instant::now());
        Ok(Response::Done)
    }
}

/// Those of `recent` that were made after the revision that the database has `kept`.
fn lost(recent: &RecentRevocations, kept: Revision) -> impl Iterator<Item = &Revocation> {
    recent.iter().filter(move |(before, _)| kept <= *before).map(|(_, revocation)| revocation)
}

impl NodeHandler<'_> {
    pub fn wants_receipt(&self, known: Revision) -> bool {
        self.api.wants_receipt(&self.state, self.node.name(), known)
    }
}

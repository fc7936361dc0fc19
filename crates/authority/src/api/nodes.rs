//! How an administrator admits, revokes, reinstates and forgets nodes.

use std::collections::BTreeMap;

use authkey_audit::Event;
use authkey_cluster::NodeList;
use authkey_cluster::wire::{Admission, Bindings, Response};
use authkey_proto::{Clock, NodeName};

use super::Api;
use super::access::AdminHandler;
use crate::error::{Result, ensure};
use crate::model::{Change, Node, Revocation};
use crate::state::State;
use crate::state::nodes::{NodeChanges, reachable};
use crate::trail;

impl AdminHandler<'_> {
    /// A list may be applied again and again, so it never lifts a revocation.
    pub fn admit_nodes(&self, admissions: Vec<Admission>) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let mut changes = NodeChanges::new();
        let mut left_revoked = Vec::new();
        for admission in admissions {
            let name = admission.name.clone();
            let node = state.records.nodes.get_or_default(&name);
            // A revoked node's address can still be changed, to free it for another node.
            if admission.ek.is_some() && node.bars(admission.ek) {
                left_revoked.push(name);
                continue;
            }
            ensure!(
                changes.insert(name.clone(), admitted(node, admission)).is_none(),
                "{name} is listed twice"
            );
        }
        let changed = self.audit_and_set_nodes(&mut state, changes, Event::Admin, "admitted")?;
        Ok(Response::Admitted { changed, left_revoked })
    }

    pub fn reinstate_node(&self, mut admission: Admission) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let name = admission.name.clone();
        let mut node = state.records.nodes.get_or_default(&name);
        ensure!(
            admission.ek.is_some() || state.records.nodes.all.contains_key(&name),
            "there is no node {name}; see `authkey node list`"
        );
        let (event, action) = if node.bars(admission.ek) {
            (Event::Reinstate, "reinstated")
        } else {
            (Event::Admin, "admitted")
        };
        admission.ek = admission.ek.or(node.ek);
        // A node that never had a TPM needs no admission.
        node.revoked &= admission.ek.is_some();
        let changes = [(name, admitted(node, admission))].into();
        self.audit_and_set_nodes(&mut state, changes, event, action).map(done_unless_none)
    }

    /// Admits the one TPM that has asked for each name.
    pub fn approve_nodes(&self, nodes: &NodeList, pin: bool) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        state.read_reports()?;
        let mut pending_by_name = BTreeMap::<_, Vec<_>>::new();
        for pending in state.pending(self.api.clock.now()) {
            pending_by_name.entry(pending.name.clone()).or_default().push(pending);
        }
        let mut changes = NodeChanges::new();
        for name in nodes.names() {
            let mut node = unrevoked(&state, name)?;
            let Some(pending) = pending_by_name.get(name) else {
                ensure!(
                    node.is_admitted(),
                    "{name} has not applied, so nothing was approved; start its agent, and see \
                     `authkey node list`"
                );
                continue;
            };
            let admit = format!("`authkey node admit {name} --ek FINGERPRINT`");
            let show_and_admit = format!("run `authkey enroll --show` there, and {admit}");
            let count = pending.len();
            ensure!(count == 1, "{count} TPMs have applied as {name}; {show_and_admit}");
            ensure!(!node.is_admitted(), "{name} has another TPM; to replace that, run {admit}");
            ensure!(
                !pending[0].is_contested,
                "more TPMs have applied than are listed, perhaps as {name}; {show_and_admit}"
            );
            ensure!(
                pending[0].certified || pin,
                "no trusted manufacturer vouches for the TPM of {name}; add its certificates and \
                 restart the authority, or pass --pin"
            );
            node.admit(pending[0].ek);
            changes.insert(name.clone(), node);
        }
        self.audit_and_set_nodes(&mut state, changes, Event::Admin, "approved")
            .map(done_unless_none)
    }

    pub fn revoke_nodes(&self, nodes: &NodeList) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let mut revoked = NodeChanges::new();
        for name in nodes.names() {
            ensure!(
                state.records.nodes.all.contains_key(name),
                "there is no node {name}, so nothing was revoked; see `authkey node list`"
            );
            let mut node = state.records.nodes.get_or_default(name);
            if !node.revoked {
                node.revoke();
                revoked.insert(name.clone(), node);
            }
        }
        if revoked.is_empty() {
            return state.check_stored().map(|()| Response::NoChange);
        }
        let names = Vec::from_iter(revoked.keys().cloned());
        let mut changes = state.records.node_changes(revoked);
        changes.extend(state.remember(names.iter().cloned().map(Revocation::Node)));
        let record = |name| self.record_about(name, Event::NodeRevoke, "revoked");
        self.api.revoke(&mut state, changes, names.iter().map(record))?;
        Ok(Response::Done)
    }

    /// Forgetting an enforcer also removes its bindings.
    pub fn forget_nodes(&self, nodes: &NodeList) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let (mut names, records) = (nodes.names().clone(), &state.records);
        names.retain(|name| records.nodes.all.contains_key(name));
        if names.is_empty() {
            return Ok(Response::NoChange);
        }
        let names = &names;
        for name in names {
            ensure!(
                records.nodes.all[name].revoked,
                "{name} is not a revoked node, so nothing was forgotten; revoke it first"
            );
            for enforcer in records.enforcers.of_host(name) {
                ensure!(
                    names.contains(enforcer),
                    "a port of {enforcer} is bound to {name}, so nothing was forgotten; run \
                     `authkey enforcer unbind` first"
                );
            }
        }
        for name in names {
            self.api.audit_or_refuse(self.record_about(name, Event::Admin, "forgot the node"))?;
        }
        let enforcers = names.iter().filter(|name| records.enforcers.contains(name));
        let mut changes = vec![
            Change::Bindings(enforcers.map(|name| (name.clone(), Bindings::new())).collect()),
            Change::Nodes(names.iter().map(|name| (name.clone(), None)).collect()),
        ];
        changes.extend(self.api.void_receipts(&state, names));
        // A later node of that name must not bring this TPM back with a restore.
        let tpms = names
            .iter()
            .filter_map(|name| Some(Revocation::Tpm(name.clone(), records.nodes.all[name].ek?)));
        changes.extend(state.remember(tpms));
        state.commit(changes)?;
        Ok(Response::Done)
    }

    /// Gives how many of `nodes` were not so already.
    pub(super) fn audit_and_set_nodes(
        &self,
        state: &mut State,
        mut nodes: NodeChanges,
        event: Event,
        action: &str,
    ) -> Result<u64> {
        nodes.retain(|name, node| state.records.nodes.all.get(name) != Some(node));
        if nodes.is_empty() {
            return Ok(0);
        }
        let count = nodes.len() as u64;
        state.records.nodes.check(&nodes, |name| state.records.enforcers.contains(name))?;
        for (name, node) in &nodes {
            let tpm = node.ek.map_or("none yet".into(), |ek| ek.to_string());
            let action = format!("{action}; {}{tpm}; addresses {:?}", trail::TPM, node.addresses);
            self.api.audit_or_refuse(self.record_about(name, event, action))?;
        }
        let changes = self.api.admission_changes(state, nodes);
        state.commit(changes).map(|()| count)
    }
}

impl Api {
    /// The changes that store `nodes`, with what a later restore must know of their new TPMs.
    pub(super) fn admission_changes(&self, state: &State, nodes: NodeChanges) -> Vec<Change> {
        let old = |name: &NodeName| state.records.nodes.all.get(name);
        let mut changes = Vec::new();
        let renewed = nodes.iter().filter(|(name, node)| {
            let identity = |node: &Node| (node.ek, node.revoked, node.enrolment.clone());
            old(name).map(identity) != Some(identity(node))
        });
        changes.extend(self.void_receipts(state, renewed.clone().map(|(name, _)| name)));

        let is_lifted = |old: &Revocation| match old {
            // Until a node has enrolled again, a restore may as well leave it revoked.
            Revocation::Node(name) => nodes.get(name).is_some_and(|node| node.enrolment.is_some()),
            Revocation::Tpm(name, ek) => {
                nodes.get(name).is_some_and(|node| node.is_admitted() && node.ek == Some(*ek))
            }
            _ => false,
        };
        let replaced = renewed.filter_map(|(name, node)| {
            let old_ek = old(name)?.ek.filter(|ek| node.ek != Some(*ek))?;
            Some(Revocation::Tpm(name.clone(), old_ek))
        });
        changes.extend(state.edit_recent(replaced, is_lifted));
        changes.extend(state.records.node_changes(nodes));
        changes
    }
}

fn done_unless_none(changed: u64) -> Response {
    if changed == 0 { Response::NoChange } else { Response::Done }
}

fn admitted(mut node: Node, Admission { ek, addresses, .. }: Admission) -> Node {
    // A list that is applied again leaves a token that was made to replace the node's TPM.
    if let Some(ek) = ek.filter(|ek| !node.is_admitted() || node.ek != Some(*ek)) {
        node.admit(ek);
    }
    if !addresses.is_empty() {
        node.addresses = reachable(addresses);
    }
    node
}

pub(super) fn unrevoked(state: &State, name: &NodeName) -> Result<Node> {
    let node = state.records.nodes.get_or_default(name);
    ensure!(
        !node.revoked,
        "{name} is revoked, so nothing was changed; leave it out, or lift that with \
         `authkey node admit {name} --reinstate`"
    );
    Ok(node)
}

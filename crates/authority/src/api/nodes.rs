//! How an administrator admits, revokes and forgets nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use authkey_audit::Event;
use authkey_cluster::NodeList;
use authkey_cluster::wire::{Admission, JoinToken, Response};
use authkey_io::host;
use authkey_proto::Clock;

use super::access::AdminHandler;
use crate::error::{Result, ensure};
use crate::state::State;
use crate::state::nodes::{Node, NodeChanges, StoredToken, reachable};

const MIN_TOKEN_LIFETIME: Duration = Duration::from_secs(1);
const MAX_TOKEN_LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);

impl AdminHandler<'_> {
    pub fn admit_nodes(&self, admissions: Vec<Admission>) -> Result<Response> {
        let mut state = self.api.state();
        let mut changes = NodeChanges::new();
        for Admission { name, ek, addresses } in admissions {
            let mut node = state.nodes.get_or_default(&name);
            if let Some(ek) = ek {
                node.admit(ek);
            }
            if !addresses.is_empty() {
                node.addresses = reachable(addresses);
            }
            ensure!(changes.insert(name.clone(), node).is_none(), "{name} is listed twice");
        }
        self.audit_and_set_nodes(&mut state, changes, "admitted")?;
        Ok(Response::Done)
    }

    /// Admits the one TPM that has asked for each name.
    pub fn approve_nodes(&self, nodes: &NodeList, pin: bool) -> Result<Response> {
        let mut state = self.api.state();
        let now = self.api.clock.now();
        let mut pending_by_name = BTreeMap::<_, Vec<_>>::new();
        for pending in state.pending_nodes.recent(now) {
            pending_by_name.entry(&pending.name).or_default().push(pending);
        }
        let mut changes = NodeChanges::new();
        for name in nodes.names() {
            let mut node = state.nodes.get_or_default(name);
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
                !state.pending_nodes.is_contested(pending[0], now),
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
        self.audit_and_set_nodes(&mut state, changes, "approved")?;
        Ok(Response::Done)
    }

    pub fn make_tokens(&self, nodes: &NodeList, pin: bool, lifetime: Duration) -> Result<Response> {
        ensure!(
            (MIN_TOKEN_LIFETIME..=MAX_TOKEN_LIFETIME).contains(&lifetime),
            "a token lasts from a second to 30 days; name such a time"
        );
        let mut state = self.api.state();
        let mut changes = NodeChanges::new();
        let mut tokens = Vec::new();
        for name in nodes.names() {
            let secret = JoinToken(host::random()?.into());
            let token = Some(StoredToken::new(&secret, pin, self.api.clock.now() + lifetime));
            changes.insert(name.clone(), Node { token, ..state.nodes.get_or_default(name) });
            tokens.push((name.clone(), secret));
        }
        self.audit_and_set_nodes(&mut state, changes, "made a token")?;
        Ok(Response::Tokens(tokens))
    }

    pub fn revoke_nodes(&self, nodes: &NodeList) -> Result<Response> {
        let mut state = self.api.state();
        let mut changes = NodeChanges::new();
        for name in nodes.names() {
            ensure!(
                state.nodes.all.contains_key(name),
                "there is no node {name}, so nothing was revoked; see `authkey node list`"
            );
            let old = state.nodes.get_or_default(name);
            changes
                .insert(name.clone(), Node { revoked: true, token: None, enrolment: None, ..old });
        }
        state.set_nodes(changes)?;
        for name in nodes.names() {
            self.api.audit_best_effort(self.record_about(name, Event::NodeRevoke, "revoked"));
        }
        Ok(Response::Done)
    }

    pub fn forget_nodes(&self, nodes: &NodeList) -> Result<Response> {
        let mut state = self.api.state();
        for name in nodes.names() {
            ensure!(
                state.nodes.all.get(name).is_some_and(|node| node.revoked),
                "{name} is not a revoked node, so nothing was forgotten; revoke it first"
            );
            for enforcer in state.enforcers.of_host(name) {
                ensure!(
                    nodes.names().contains(enforcer),
                    "a port of {enforcer} is bound to {name}, so nothing was forgotten; run \
                     `authkey enforcer unbind` first"
                );
            }
        }
        for name in nodes.names() {
            self.api.audit_or_refuse(self.record_about(name, Event::Admin, "forgot the node"))?;
        }
        state.forget_nodes(nodes.names())?;
        Ok(Response::Done)
    }

    fn audit_and_set_nodes(
        &self,
        state: &mut State,
        changes: NodeChanges,
        action: &str,
    ) -> Result<()> {
        state.nodes.check(&changes, |name| state.enforcers.contains(name))?;
        for (name, node) in &changes {
            let tpm = node.ek.map_or("none yet".into(), |ek| ek.to_string());
            let action = format!("{action}; TPM {tpm}; addresses {:?}", node.addresses);
            self.api.audit_or_refuse(self.record_about(name, Event::Admin, action))?;
        }
        state.set_nodes(changes)
    }
}

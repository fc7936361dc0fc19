//! The tokens with which nodes enrol.

use std::time::Duration;

use authkey_audit::Event;
use authkey_cluster::NodeList;
use authkey_cluster::wire::{JoinToken, Response, TokenInfo};
use authkey_io::host;
use authkey_proto::Clock;

use super::Api;
use super::access::AdminHandler;
use super::nodes::unrevoked;
use crate::error::{Result, ensure};
use crate::model::{Node, StoredToken};
use crate::state::nodes::NodeChanges;
use crate::trail;

const MIN_LIFETIME: Duration = Duration::from_secs(1);
const MAX_LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);

impl AdminHandler<'_> {
    /// Without `replace`, nodes that have a TPM are left out.
    pub fn make_tokens(
        &self,
        nodes: &NodeList,
        pin: bool,
        replace: bool,
        lifetime: Duration,
    ) -> Result<Response> {
        ensure!(
            (MIN_LIFETIME..=MAX_LIFETIME).contains(&lifetime),
            "a token lasts from a second to 30 days; name such a time"
        );
        let mut state = self.api.state_for_change()?;
        let mut changes = NodeChanges::new();
        let mut tokens = Vec::new();
        for name in nodes.names() {
            let node = unrevoked(&state, name)?;
            if replace || !node.is_admitted() {
                let secret = JoinToken(host::random()?.into());
                let token =
                    StoredToken::new(&secret, pin, replace, self.api.clock.now() + lifetime);
                changes.insert(name.clone(), Node { token: Some(token), ..node });
                tokens.push((name.clone(), secret));
            }
        }
        self.audit_and_set_nodes(&mut state, changes, Event::Admin, trail::MADE_TOKEN)?;
        Ok(Response::Tokens(tokens))
    }

    pub fn cancel_tokens(&self, nodes: &NodeList) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let (mut cancelled, mut records) = (NodeChanges::new(), Vec::new());
        for name in nodes.names() {
            let mut node = state.records.nodes.get_or_default(name);
            if node.token.take().is_some() {
                cancelled.insert(name.clone(), node);
                records.push(self.record_about(name, Event::Admin, trail::CANCELLED_TOKEN));
            }
        }
        if cancelled.is_empty() {
            return state.check_stored().map(|()| Response::NoChange);
        }
        let changes = state.records.node_changes(cancelled);
        self.api.revoke(&mut state, changes, records)?;
        Ok(Response::Done)
    }
}

impl Api {
    pub(super) fn list_tokens(&self) -> Vec<TokenInfo> {
        let state = self.state();
        let tokens = state.records.nodes.all.iter().filter_map(|(name, node)| {
            let StoredToken { pin, replace, expires, .. } = *node.token.as_ref()?;
            let info = TokenInfo {
                node: name.clone(),
                expires: self.clock.to_wall(expires),
                pin,
                replace,
            };
            (self.clock.now() < expires).then_some(info)
        });
        tokens.collect()
    }
}

//! The states of measured boot that an administrator allows. Each is recorded from a node's quote.

use authkey_audit::Event;
use authkey_cluster::wire::{BootState, QuoteChallenge, Refusal, Response};
use authkey_io::host;
use authkey_proto::{DenyReason, Label, NodeName};
use authkey_trust::boot::{PcrSelection, PcrValues, Quote};
use tokio::sync::oneshot;

use super::access::{AdminHandler, NodeHandler};
use crate::error::{Error, Result, ensure};
use crate::store::Batch;

const MAX_BOOT_STATES: usize = 256;

impl AdminHandler<'_> {
    /// Puts a challenge in the next snapshot of `node`.
    pub fn request_quote(
        &self,
        node: &NodeName,
        selection: PcrSelection,
    ) -> Result<oneshot::Receiver<PcrValues>> {
        let mut state = self.api.state();
        ensure!(
            state.nodes.enrolment(node).is_some(),
            "{node} is not an enrolled node; see `authkey node list`"
        );
        let (sender, receiver) = oneshot::channel();
        let challenge = QuoteChallenge { nonce: host::random()?, selection };
        state.watchers.awaited_quotes.insert(node.clone(), (challenge, sender));
        state.watchers.notify(node);
        Ok(receiver)
    }

    pub fn add_boot_state(
        &self,
        name: Label,
        node: NodeName,
        values: Option<PcrValues>,
    ) -> Result<Response> {
        let values = values.ok_or_else(|| {
            Error::Invalid(format!("{node} gave no good quote; run `authkey status` there"))
        })?;
        let state = &mut *self.api.state();
        let known = &mut state.boot_states;
        ensure!(!known.contains_key(&name), "there is a state {name}; remove it, or name another");
        ensure!(known.len() < MAX_BOOT_STATES, "{MAX_BOOT_STATES} states are allowed; remove some");
        let action = format!("allowed boot state {name}, PCRs {} of {node}", values.selection());
        self.api.audit_or_refuse(self.record(Event::Admin, action))?;
        let added = BootState { name: name.clone(), node, state: values };
        state.store.commit(Batch::default().put(&name, &added))?;
        known.insert(name, added.clone());
        Ok(Response::Boot(vec![added]))
    }

    pub fn remove_boot_state(&self, name: &Label) -> Result<Response> {
        let state = &mut *self.api.state();
        let known = &mut state.boot_states;
        ensure!(known.contains_key(name), "there is no state {name}; see `authkey boot list`");
        // Removing the last state ends the boot policy, so a removal can give a right too.
        self.api
            .audit_or_refuse(self.record(Event::Admin, format!("removed boot state {name}")))?;
        state.store.commit(Batch::default().remove::<BootState>(name))?;
        known.remove(name);
        Ok(Response::Boot(known.values().cloned().collect()))
    }
}

impl NodeHandler<'_> {
    /// Passes the node's PCR values to the administrator who waits for them.
    pub fn deliver_quote(mut self, quote: &Quote) -> Result<Response> {
        let awaited = self.state.watchers.awaited_quotes.remove(self.node.name());
        let (challenge, administrator) = awaited.ok_or(DenyReason::Malformed)?;
        self.state.watchers.notify(self.node.name());
        drop(self.state);
        let values = quote.verify(&self.node, &challenge.nonce, challenge.selection);
        // The administrator may have given up waiting.
        let _ =
            administrator.send(values.map_err(|why| Refusal::new(DenyReason::PcrMismatch, why))?);
        Ok(Response::Done)
    }
}

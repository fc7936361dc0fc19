//! The states of measured boot that an administrator allows. Each is recorded from a node's quote.

use authkey_audit::Event;
use authkey_cluster::wire::{BootState, QuoteChallenge, Refusal, Response};
use authkey_io::host;
use authkey_proto::{DenyReason, Label, NodeName};
use authkey_trust::boot::{PcrSelection, PcrValues, Quote};
use tokio::sync::oneshot;

use super::access::{AdminHandler, NodeHandler};
use crate::error::{Error, Result, ensure};
use crate::model::{Change, QuoteRequest, Revocation};
use crate::trail;

const MAX_BOOT_STATES: usize = 256;

impl AdminHandler<'_> {
    /// Puts a challenge in the next snapshot of `node`.
    pub fn request_quote(
        &self,
        node: &NodeName,
        selection: PcrSelection,
    ) -> Result<oneshot::Receiver<PcrValues>> {
        let mut state = self.api.state_for_change()?;
        ensure!(
            state.records.nodes.enrolment(node).is_some(),
            "{node} is not an enrolled node; see `authkey node list`"
        );
        let (sender, receiver) = oneshot::channel();
        let challenge = QuoteChallenge { nonce: host::random()?, selection };
        state.commit(vec![Change::Quote(
            node.clone(),
            Some(QuoteRequest { challenge, answer: None }),
        )])?;
        state.watchers.awaited_quotes.insert(node.clone(), (challenge, sender));
        Ok(receiver)
    }

    pub fn add_boot_state(
        &self,
        name: Label,
        node: NodeName,
        values: Option<PcrValues>,
    ) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        state.commit(vec![Change::Quote(node.clone(), None)])?;
        let values = values.ok_or_else(|| {
            Error::Invalid(format!("{node} gave no good quote; run `authkey status` there"))
        })?;
        drop(state);
        let added = BootState { name, node, state: values };
        Ok(match self.import_boot_states(vec![added.clone()])? {
            Response::Done => Response::Boot(vec![added]),
            other => other,
        })
    }

    pub fn import_boot_states(&self, states: Vec<BootState>) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let mut all = state.records.boot_states.clone();
        let mut added = Vec::new();
        for new in states {
            let name = &new.name;
            if let Some(known) = all.get(name) {
                ensure!(
                    known.state == new.state,
                    "there is another state {name}; remove it, or choose another name"
                );
                continue;
            }
            ensure!(
                all.len() < MAX_BOOT_STATES,
                "{MAX_BOOT_STATES} states are allowed; remove some"
            );
            all.insert(name.clone(), new.clone());
            added.push(new);
        }
        if added.is_empty() {
            return Ok(Response::NoChange);
        }
        for BootState { name, node, state } in &added {
            let action = format!("allowed boot state {name}, PCRs {} of {node}", state.selection());
            self.api.audit_or_refuse(self.record(Event::Admin, action))?;
        }
        state.commit(
            added.into_iter().map(|new| Change::BootState(new.name.clone(), Some(new))).collect(),
        )?;
        Ok(Response::Done)
    }

    pub fn remove_boot_state(&self, name: &Label) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let known = &state.records.boot_states;
        if !known.contains_key(name) {
            return state.check_stored().map(|()| Response::NoChange);
        }
        let record = self.record(Event::Admin, format!("{}{name}", trail::REMOVED_BOOT_STATE));
        if known.len() == 1 {
            // Removing the last state ends the boot policy, which gives a right.
            self.api.audit_or_refuse(record)?;
            state.commit(vec![Change::BootState(name.clone(), None)])?;
        } else {
            self.api.revoke_and_remember(
                &mut state,
                Revocation::BootState(name.clone()),
                record,
            )?;
        }
        Ok(Response::Boot(state.records.boot_states.values().cloned().collect()))
    }
}

impl NodeHandler<'_> {
    /// Stores the node's PCR values for the administrator who waits for them.
    pub fn deliver_quote(mut self, quote: &Quote) -> Result<Response> {
        let name = self.node.name().clone();
        let request =
            self.state.records.quotes.get(&name).filter(|request| request.answer.is_none());
        let challenge = request.ok_or(DenyReason::Malformed)?.challenge;
        let values = quote.verify(&self.node, &challenge.nonce, challenge.selection);
        let answer = Some(values.map_err(|why| Refusal::new(DenyReason::PcrMismatch, why))?);
        self.state.commit(vec![Change::Quote(name, Some(QuoteRequest { challenge, answer }))])?;
        Ok(Response::Done)
    }
}

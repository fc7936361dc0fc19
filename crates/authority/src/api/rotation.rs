//! Begins and advances the rotation of the signing key.

use std::sync::Arc;
use std::time::Duration;

use authkey_audit::Event;
use authkey_cluster::wire::Response;
use authkey_proto::Clock;

use super::Api;
use super::access::AdminHandler;
use crate::error::{Result, ensure};
use crate::model::Change;

/// After an outage, nodes get this long to learn of a new key before it signs.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);

impl AdminHandler<'_> {
    pub fn rotate_key(&self, at_once: bool) -> Result<Response> {
        let api = self.api;
        let keyring = api.state().keyring.clone();
        if keyring.rotation().is_some() && !at_once {
            return Ok(Response::NoChange);
        }
        let lease = if at_once { None } else { Some(api.lease()) };
        // A TPM may take seconds over this, so no lock is held.
        let keys = keyring.rotate(api.config.authority.tpm.as_deref(), lease, api.clock.now())?;
        let mut state = api.state_for_change()?;
        ensure!(
            Arc::ptr_eq(&keyring, &state.keyring),
            "the key has changed meanwhile; see `authkey status`"
        );
        state.commit(vec![Change::SigningKeys(keys.into())])?;
        drop(state);
        let action = if at_once { "replaced the key at once" } else { "began to rotate the key" };
        api.audit_best_effort(self.record(Event::Admin, action));
        api.provide_local_admin()?;
        Ok(Response::Overview(api.overview()))
    }
}

impl Api {
    pub(super) fn advance_rotation(&self) -> Result<()> {
        let mut state = self.state();
        let now = self.clock.now();
        let is_early = now < state.writable_since + RECONNECT_TIMEOUT.min(self.lease());
        if is_early || state.keyring.next_stage(self.lease(), now).is_none() {
            return Ok(());
        }
        state.begin()?;
        let Some(next) = state.keyring.next_stage(self.lease(), now) else { return Ok(()) };
        state.commit(vec![Change::SigningKeys(next.into())])?;
        let stage = match state.keyring.rotation() {
            Some(_) => "the new key signs",
            None => "the old key is no longer trusted",
        };
        self.audit_best_effort(self.record(Event::Admin).detailed(stage));
        Ok(())
    }
}

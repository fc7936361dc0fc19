//! Begins and advances the rotation of the signing key.

use authkey_audit::Event;
use authkey_cluster::wire::Response;
use authkey_io::lock;
use authkey_proto::Clock;

use super::Api;
use super::access::AdminHandler;
use crate::error::Result;
use crate::keyring::Keyring;

impl AdminHandler<'_> {
    pub fn rotate_key(&self, at_once: bool) -> Result<Response> {
        let api = self.api;
        let _rotating = lock(&api.rotation_lock);
        let keyring = api.state().keyring.clone();
        let tpm = api.config.authority.tpm.as_deref();
        let lease = if at_once { None } else { Some(api.lease()) };
        api.set_keyring(keyring.rotate(tpm, lease, api.clock.now())?)?;
        let action = if at_once { "replaced the key at once" } else { "began to rotate the key" };
        api.audit_best_effort(self.record(Event::Admin, action));
        Ok(Response::Overview(api.overview()))
    }
}

impl Api {
    pub(super) fn advance_rotation(&self) -> Result<()> {
        let _rotating = lock(&self.rotation_lock);
        let keyring = self.state().keyring.clone();
        let Some(next) = keyring.next_stage(self.clock.now()).transpose()? else { return Ok(()) };
        let stage = match next.rotation() {
            Some(_) => "the new key signs",
            None => "the old key is no longer trusted",
        };
        self.set_keyring(next)?;
        self.audit_best_effort(self.record(Event::Admin).detailed(stage));
        Ok(())
    }

    fn set_keyring(&self, keyring: Keyring) -> Result<()> {
        let tls_config = keyring.tls_config.clone();
        self.state().set_keyring(keyring)?;
        *lock(&self.tls_config) = tls_config;
        self.provide_local_admin()
    }
}

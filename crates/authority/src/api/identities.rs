//! The identities of administrators and of the scheduler.

use authkey_audit::Event;
use authkey_cluster::pem;
use authkey_cluster::wire::{ClientRole, IdentityInfo, Response};
use authkey_io::file;
use authkey_proto::Label;
use authkey_trust::mtls::ClientIdentity;

use super::Api;
use super::access::AdminHandler;
use crate::error::{Result, ensure};
use crate::model::{Change, Revocation};
use crate::state::State;
use crate::trail;

const MAX_IDENTITIES: usize = 256;
/// With `admin-` in front, this much of a host's name fits in a label.
const MAX_HOST_CHARS: usize = 42;

impl Api {
    /// Keeps an administrator's identity in the state folder, so that whoever can read that folder
    /// can administer the authority.
    pub(super) fn provide_local_admin(&self) -> Result<ClientIdentity> {
        let path = self.config.authority.admin_identity();
        let mut state = self.state();
        let roots = state.keyring.roots.clone();
        let existing = pem::read_identity(&path).ok();
        let identity = match existing
            .filter(|old| state.records.identities.contains_key(&old.fingerprint()))
        {
            Some(old) if *old.roots() == roots => return Ok(old),
            Some(old) => old.with_roots(roots),
            None => {
                let new = ClientIdentity::generate(roots)?;
                let name = local_admin_name(&state);
                let info = IdentityInfo {
                    name: name.clone(),
                    role: ClientRole::Admin,
                    key: new.fingerprint(),
                    prefix: None,
                };
                state.commit(vec![Change::Identity(name, Some(info))])?;
                self.audit_best_effort(
                    self.record(Event::Admin).detailed(format!("made {path:?}")),
                );
                new
            }
        };
        file::replace(&path, identity.to_pem()?.as_bytes())?;
        Ok(identity)
    }
}

/// Instances that share a database each have their own.
fn local_admin_name(state: &State) -> Label {
    let host: String = state.instances.name.as_str().chars().take(MAX_HOST_CHARS).collect();
    let name = if state.store.is_shared() { format!("admin-{host}") } else { "admin".into() };
    name.parse().expect("a node's name has a label's characters")
}

impl AdminHandler<'_> {
    pub fn add_identity(&self, new: IdentityInfo) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        let (name, identities) = (&new.name, &state.records.identities);
        if identities.get(&new.key) == Some(&new) {
            return Ok(Response::NoChange);
        }
        ensure!(
            identities.values().all(|old| old.name != *name && old.key != new.key),
            "there is an identity {name}; remove it, or name another"
        );
        ensure!(identities.len() < MAX_IDENTITIES, "there are too many identities; remove some");
        let prefix = new
            .prefix
            .as_ref()
            .map(|prefix| format!(" with the prefix {prefix}"))
            .unwrap_or_default();
        let action = format!("added identity {name} as {:?}{prefix}, key {}", new.role, new.key);
        self.api.audit_or_refuse(self.record(Event::Admin, action))?;
        state.commit(vec![Change::Identity(name.clone(), Some(new))])?;
        Ok(Response::Done)
    }

    pub fn remove_identity(&self, name: &Label) -> Result<Response> {
        let mut state = self.api.state_for_change()?;
        if !state.records.identities.values().any(|identity| identity.name == *name) {
            return state.check_stored().map(|()| Response::NoChange);
        }
        let record = self.record(Event::Admin, format!("{}{name}", trail::REMOVED_IDENTITY));
        self.api.revoke_and_remember(&mut state, Revocation::Identity(name.clone()), record)?;
        drop(state);
        self.api.provide_local_admin()?;
        Ok(Response::Done)
    }
}

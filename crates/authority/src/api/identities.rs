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

const MAX_IDENTITIES: usize = 256;

impl Api {
    /// Keeps the identity `admin` in the state folder, so that whoever can read that folder can
    /// administer the authority.
    pub(super) fn provide_local_admin(&self) -> Result<()> {
        let mut state = self.state();
        let path = self.config.authority.admin_identity();
        let roots = state.keyring.roots.clone();
        let existing = pem::read_identity(&path).ok();
        let identity = match existing
            .filter(|old| state.identities.contains_key(&old.fingerprint()))
        {
            Some(old) if *old.roots() == roots => return Ok(()),
            Some(old) => old.with_roots(roots),
            None => {
                let new = ClientIdentity::generate(roots)?;
                let name = "admin".parse().expect("a plain word is a label");
                let info = IdentityInfo { name, role: ClientRole::Admin, key: new.fingerprint() };
                state.set_identity(&info.name.clone(), Some(info))?;
                self.audit_best_effort(
                    self.record(Event::Admin).detailed(format!("made {path:?}")),
                );
                new
            }
        };
        Ok(file::replace(&path, identity.to_pem()?.as_bytes())?)
    }
}

impl AdminHandler<'_> {
    pub fn add_identity(&self, new: IdentityInfo) -> Result<Response> {
        let mut state = self.api.state();
        let name = new.name.clone();
        ensure!(
            state.identities.values().all(|old| old.name != name && old.key != new.key),
            "there is an identity {name}; remove it, or name another"
        );
        ensure!(
            state.identities.len() < MAX_IDENTITIES,
            "there are too many identities; remove some"
        );
        let action = format!("added identity {name} as {:?}, key {}", new.role, new.key);
        self.api.audit_or_refuse(self.record(Event::Admin, action))?;
        state.set_identity(&name, Some(new))?;
        Ok(Response::Done)
    }

    pub fn remove_identity(&self, name: &Label) -> Result<Response> {
        let mut state = self.api.state();
        ensure!(
            state.identities.values().any(|identity| identity.name == *name),
            "there is no identity {name}; see `authkey authority identity list`"
        );
        state.set_identity(name, None)?;
        drop(state);
        self.api.audit_best_effort(self.record(Event::Admin, format!("removed identity {name}")));
        self.api.provide_local_admin()?;
        Ok(Response::Done)
    }
}

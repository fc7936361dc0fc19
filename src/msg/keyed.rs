//! What the core's endpoints and shared receive contexts need because they have a key.

use std::sync::Arc;

use libfabric::ep::{Ep, EpHandle};
use libfabric::{AppFid, Result};

use crate::cq_hook;
use crate::domain::Domain;
use crate::ep_hook::EpHook;
use crate::key_domain::KeyDomain;

pub struct Keyed {
    pub hook: Arc<EpHook>,
    key_domain: Arc<KeyDomain>,
}

impl Keyed {
    /// Puts a hook on `lower`, which must later close through the domain's `ep_hooks`.
    pub fn new(domain: &Domain, key_domain: Arc<KeyDomain>, lower: &Arc<EpHandle>) -> Self {
        let hook = EpHook::new(key_domain.key);
        domain.ep_hooks.attach(&hook, lower.clone());
        Self { hook, key_domain }
    }

    /// Binds `other`. If that is a completion queue or a counter, it binds this key's in its place.
    pub fn bind(&self, lower: &Ep, other: AppFid<'_>, flags: u64) -> Result<()> {
        if let Some(hook) = cq_hook::find(other)
            && let Some(per_key) = hook.for_key(&self.key_domain)?
        {
            return lower.bind(per_key, flags);
        }
        other.bind_to(lower, flags)
    }
}

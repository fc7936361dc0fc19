//! Shared receive contexts. Like a region that names no key, one has its domain's.

use std::sync::Arc;

use authkey_proto::Key;
use libfabric::ep::{self, Ep, EpHandle, SrxRequest};
use libfabric::{AppFid, Errno, Exported, FidOps, Result, sys};

use super::keyed::Keyed;
use crate::domain::Domain;
use crate::log;

struct SharedReceive {
    keyed: Keyed,
    domain: Arc<Domain>,
}

/// `fi_srx_context`.
pub fn open(domain: &Arc<Domain>, request: SrxRequest<'_>) -> Result<Exported<sys::fid_ep>> {
    let key_domain = domain.key_domain(domain.default_keys.memory)?;
    let lower = Arc::new(EpHandle::from(request.open_in(&key_domain.lower)?));
    let keyed = Keyed::new(domain, key_domain, &lower);
    keyed.hook.enabled();
    ep::export(lower, Arc::new(SharedReceive { keyed, domain: domain.clone() }))
}

/// Refuses to let an endpoint of `key` fill the buffers of another key's context.
pub(super) fn check_key(other: AppFid<'_>, key: Key) -> Result<()> {
    if other.state::<SharedReceive>().is_some_and(|context| context.keyed.hook.key != key) {
        return Err(log::error(
            Errno::KEYREJECTED,
            "a shared receive context has its domain's auth_key, and this endpoint has another; \
             post receives on the endpoint itself",
        ));
    }
    Ok(())
}

impl FidOps for SharedReceive {
    type Class = sys::fid_ep;

    fn close(self: &Arc<Self>, close_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        self.domain.ep_hooks.close(&self.keyed.hook, close_lower)
    }

    fn bind(&self, lower: &Ep, other: AppFid<'_>, flags: u64) -> Result<()> {
        self.keyed.bind(lower, other, flags)
    }
}

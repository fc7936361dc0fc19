//! The core's domain, made to hand out gated endpoints.

use std::ffi::c_void;
use std::sync::Arc;

use authkey_proto::Key;

use super::{core, endpoint, queue};
use crate::abi::object::{Below, Object, Patch};
use crate::abi::{Errno, Info, InfoRef, Result, sys};
use crate::credentials::Credentials;
use crate::endpoints::{self, OpenBelow, Opener};
use crate::fabric::Fabric;
use crate::keys::DomainKey;
use crate::regions::{self, Registrar};
use crate::{facade, keys};

/// What a domain's endpoints need of it.
pub struct Domain {
    pub fabric: Arc<Fabric>,
    /// What it was opened with: the pattern for its endpoints' knocks.
    pub info: Arc<Info>,
    key: Arc<DomainKey>,
}

impl Domain {
    /// The key of a new endpoint. One that answers a request has the key that its caller proved.
    pub fn endpoint_key(&self, info: InfoRef<'_>, proved: Option<Key>) -> Result<Key> {
        let asked = match self.fabric.beneath_rxm {
            // rxm passes no keys down; the facade settled this one when it opened rxm's endpoint.
            true => Some(self.key.current().ok_or(Errno::NOKEY)?),
            false => keys::of_endpoint(info)?,
        };
        let key = self.key.claim(asked.or(proved))?;
        proved.map_or(Ok(key), |proved| self.key.claim(Some(proved)))
    }
}

struct Handle {
    domain: Arc<Domain>,
    ops: sys::fi_ops_domain,
    mr: Option<sys::fi_ops_mr>,
    queues: queue::Bindings,
}

impl Object for Handle {
    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queues.bind(queue::Layer::Core, below, other, flags) }
    }
}

impl Opener for Handle {
    fn lower_ops(&self) -> &sys::fi_ops_domain {
        &self.ops
    }

    unsafe fn open_endpoint(
        &self,
        info: InfoRef<'_>,
        below: OpenBelow<'_>,
    ) -> Result<*mut sys::fid_ep> {
        // SAFETY: the caller's promise.
        unsafe { endpoint::open(&self.domain, info, below) }
    }
}

impl Registrar for Handle {
    fn registrar(&self) -> Option<(&DomainKey, &sys::fi_ops_mr)> {
        Some((&self.domain.key, self.mr.as_ref()?))
    }
}

/// # Safety
/// `context` is what `flags` call for.
pub unsafe fn open(
    fabric: &Arc<Fabric>,
    info: InfoRef<'_>,
    flags: u64,
    context: *mut c_void,
) -> Result<*mut sys::fid_domain> {
    let key = match fabric.beneath_rxm {
        true => facade::beneath().and_then(|context| context.key).ok_or(Errno::NOKEY)?,
        false => Arc::new(DomainKey::new(info)?),
    };
    Credentials::get()?;
    let info = Arc::new(core::info_for(info)?);
    let mut patch = Patch::default();
    // SAFETY: the caller's promise; the new domain is ours alone until we return it.
    unsafe {
        let object =
            fabric.core.fabric.open_domain(&info, flags, context)?.ok_or(Errno::OTHER)?.as_ptr();
        let ops = patch.table(&raw mut (*object).ops, endpoints::route::<Handle>);
        // Beneath rxm the facade has checked already, and rxm registers memory while it sends.
        let mr = (!fabric.beneath_rxm).then(|| regions::check_keys::<Handle>(&mut patch, object));
        let domain = Arc::new(Domain { fabric: fabric.clone(), info, key });
        patch.apply(object, Handle { domain, ops, mr, queues: Default::default() });
        Ok(object)
    }
}

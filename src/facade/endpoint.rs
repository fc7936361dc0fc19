//! rxm's endpoint. Only `fid.ops` is replaced, until a peer is denied.

use std::sync::Arc;

use super::alarm::Alarmed;
use super::{Context, Refusals, call_rxm, info_for_rxm};
use crate::abi::object::{self, Below, Id, Object, Patch};
use crate::abi::{Errno, Info, InfoRef, Result, sys};
use crate::gate::queue::{Bindings, Layer};
use crate::keys::{self, DomainKey};

pub struct Endpoint {
    pub refusals: Arc<Refusals>,
    queues: Bindings,
}

impl Object for Endpoint {
    fn close(&self, close_below: &dyn Fn() -> Result<()>) -> Result<()> {
        self.refusals.detach();
        close_below()
    }

    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise. rxm keeps what it binds open until the endpoint closes.
        unsafe {
            self.queues.bind(Layer::Rxm, below, other, flags)?;
            if let Ok(queue) = object::state::<Alarmed>(other) {
                self.refusals.report_to(queue.0.clone());
            } else if (*other).fclass == sys::FI_CLASS_AV as usize {
                self.refusals.look_up_in(Id::of(other));
            }
        }
        Ok(())
    }
}

/// # Safety
/// `open_below` gives a new endpoint of rxm's.
pub unsafe fn open(
    key: &Arc<DomainKey>,
    info: InfoRef<'_>,
    open_below: impl FnOnce(&Info) -> Result<*mut sys::fid_ep>,
) -> Result<*mut sys::fid_ep> {
    if info.endpoint_type() != sys::FI_EP_RDM {
        return Err(Errno::INVAL);
    }
    key.claim(keys::of_endpoint(info)?)?;
    let (info, refusals) = (info_for_rxm(info)?, Arc::<Refusals>::default());
    let context = Context { key: Some(key.clone()), refusals: Some(refusals.clone()) };
    let object = call_rxm(context, || open_below(&info))?;
    // SAFETY: the new endpoint is ours alone until we return it, and `close` detaches it.
    unsafe {
        refusals.attach(Id::of(object));
        Patch::default().apply(object, Endpoint { refusals, queues: Bindings::default() });
    }
    Ok(object)
}

//! Domains. The application holds a lower provider's own, rxm's or the core's, with the calls that
//! open objects and register memory routed through here.

mod compartments;
mod endpoints;
mod ledger;
mod objects;
mod regions;

use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex};

use authkey_proto::Key;

pub use self::compartments::Compartment;
use self::compartments::Compartments;
pub use self::endpoints::OpenBelow;
use self::ledger::Ledger;
use crate::abi::object::{self, Below, Id, Object, Patch};
use crate::abi::{Errno, Info, InfoRef, Result, lock, sys};
use crate::credentials::Credentials;
use crate::fabric::Fabric;
use crate::gate::queue::{self, Layer, Queue};
use crate::keys::Defaults;
use crate::sentry::Sentries;
use crate::{extension, facade, gate};

/// A lower provider's domain, with its own tables.
#[derive(Clone, Copy)]
pub struct Lower {
    pub id: Id,
    pub ops: sys::fi_ops_domain,
    mr: sys::fi_ops_mr,
}

pub struct Domain {
    pub layer: Layer,
    /// What the lower domain was opened with: the pattern for its kin, and for knocks.
    pub info: Arc<Info>,
    /// The one that the application holds.
    pub home: Lower,
    pub defaults: Defaults,
    pub compartments: Compartments,
    pub ledger: Ledger,
    pub sentries: Sentries,
    /// The event queues bound to it, and the flags that each was bound with.
    queues: Mutex<Vec<(Arc<Queue>, u64)>>,
    pub fabric: Arc<Fabric>,
}

impl Domain {
    /// The compartment of `key`, which is opened if need be.
    pub fn compartment(self: &Arc<Self>, key: Key) -> Result<Arc<Compartment>> {
        self.compartments.claim(self, key)
    }
}

struct Handle(Arc<Domain>);

impl Object for Handle {
    fn close(&self, close_below: &dyn Fn() -> Result<()>) -> Result<()> {
        if self.0.compartments.are_mixed() { Err(Errno::BUSY) } else { close_below() }
    }

    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise. The domain holds the queue until it closes.
        unsafe {
            let Ok(queue) = queue::of(other) else { return below.bind(other, flags) };
            let lower = queue.lower(self.0.layer)?;
            below.bind(lower, flags)?;
            lock(&self.0.queues).push((queue.clone(), flags));
            self.0.compartments.others().iter().try_for_each(|other| other.bind(lower, flags))
        }
    }

    fn extension(&self, name: &CStr) -> Option<*const c_void> {
        extension::named(name)
    }
}

/// The domain behind `object`, if it is one of ours.
///
/// # Safety
/// `object` is null or open.
pub unsafe fn of<'a>(object: *const impl Sized) -> Result<&'a Arc<Domain>> {
    // SAFETY: the caller's promise.
    unsafe { object::state::<Handle>(object) }.map(|handle| &handle.0)
}

/// # Safety
/// `context` is what `flags` call for.
pub unsafe fn open(
    fabric: &Arc<Fabric>,
    info: InfoRef<'_>,
    flags: u64,
    context: *mut c_void,
) -> Result<*mut sys::fid_domain> {
    let defaults = Defaults::new(info, Credentials::get()?)?;
    let (layer, info) = match info.endpoint_type() {
        sys::FI_EP_MSG => (Layer::Core, gate::core::info_for(info)?),
        sys::FI_EP_RDM if !fabric.beneath_rxm => (Layer::Rxm, facade::info_for_rxm(info)?),
        _ => return Err(Errno::INVAL),
    };
    let mut patch = Patch::default();
    // SAFETY: the caller's promise; the new domain is ours alone until we return it.
    unsafe {
        let object = match layer {
            Layer::Core => {
                fabric.core.fabric.open_domain(&info, flags, context)?.ok_or(Errno::OTHER)
            }
            Layer::Rxm => facade::open_domain(fabric, &info, flags, context),
        }?
        .as_ptr();
        let ops = patch.table(&raw mut (*object).ops, |ops| {
            endpoints::route(ops);
            objects::route(ops, layer, fabric.beneath_rxm);
        });
        // Beneath rxm the region has been placed already, and rxm registers memory while it sends.
        let mr = match fabric.beneath_rxm {
            true => Default::default(),
            false => patch.table(&raw mut (*object).mr, regions::route),
        };
        let domain = Domain {
            layer,
            info: Arc::new(info),
            home: Lower { id: Id::of(object), ops, mr },
            defaults,
            // With flags it is tied to another provider's domain, in a way that can't be repeated.
            compartments: Compartments::new(flags == 0),
            ledger: Ledger::default(),
            sentries: Sentries::default(),
            queues: Mutex::default(),
            fabric: fabric.clone(),
        };
        patch.apply(object, Handle(Arc::new(domain)));
        Ok(object)
    }
}

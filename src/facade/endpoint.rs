//! rxm's endpoint. Only `fid.ops` is replaced, until its sentry has something to check.
//!
//! Whatever its key, it binds the application's own queues and counters: rxm keeps those in software,
//! tied to no protection domain.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use authkey_io::rank;

use super::addresses::{self, Mirror};
use super::{Context, call_rxm, info_for_rxm, injected_writes};
use crate::abi::object::{Below, Id, Object, Patch};
use crate::abi::{InfoRef, Result, sys};
use crate::credentials::Credentials;
use crate::domain::{Compartment, Domain, OpenBelow};
use crate::gate::core;
use crate::gate::flush::flush;
use crate::gate::queue::{Bindings, Layer, Queue};
use crate::sentry::{Guarded, Loss, Sentry};
use crate::warden::{Right, Watch};
use crate::{keys, report};

struct Endpoint {
    sentry: Arc<Sentry>,
    /// On this job's own right to the key, under `tpm`.
    _watch: Option<Watch>,
    mirror: OnceLock<Arc<Mirror>>,
    compartment: Arc<Compartment>,
    queues: Bindings,
    /// The event queue of the core's endpoints below it, which closes with it.
    connections: Weak<Queue>,
    /// Whether enabling it is to change its [`injected_writes`].
    changes_injected_writes: AtomicBool,
}

impl Guarded for Endpoint {
    fn sentry(&self) -> Option<&Arc<Sentry>> {
        Some(&self.sentry)
    }
}

impl Object for Endpoint {
    fn close(&self, close_below: &dyn Fn() -> Result<()>) -> Result<()> {
        if rank::own().is_some()
            && let Some(connections) = self.connections.upgrade()
        {
            // SAFETY: the application is closing the endpoint, so its queues are still open.
            flush(&connections, &|| unsafe { self.sentry.progress() });
        }
        self.sentry.close(close_below)
    }

    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise. rxm keeps what it binds open until the endpoint closes.
        unsafe {
            match addresses::of(other)
                .map_or(Ok(None), |vector| vector.mirror(&self.compartment))?
            {
                Some(mirror) => {
                    below.bind(mirror.fid(), flags)?;
                    self.mirror.get_or_init(|| mirror);
                }
                None => self.queues.bind(Layer::Rxm, below, other, flags)?,
            }
            self.sentry.bound(other);
            // There `fi_writemsg` would leave an entry, which an injected write must not.
            if (*other).fclass == sys::FI_CLASS_CQ as usize
                && flags & u64::from(sys::FI_TRANSMIT) != 0
                && flags & sys::FI_SELECTIVE_COMPLETION == 0
            {
                self.changes_injected_writes.store(false, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    unsafe fn control(
        &self,
        below: &Below,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        let status = unsafe { below.control(command, argument) }?;
        if command == sys::FI_ENABLE as c_int {
            if self.changes_injected_writes.swap(false, Ordering::Relaxed) {
                // SAFETY: it is only now ready for use, and `bind` has checked its queue.
                unsafe { injected_writes::complete_on_delivery(below.fid().cast()) };
            }
            self.sentry.arm();
        }
        Ok(status)
    }
}

/// # Safety
/// `open_below` gives a new endpoint of rxm's.
pub unsafe fn open(
    domain: &Arc<Domain>,
    info: InfoRef<'_>,
    open_below: OpenBelow<'_>,
) -> Result<*mut sys::fid_ep> {
    let key = domain.defaults.endpoint(keys::of_endpoint(info)?, None)?;
    let sentry = Sentry::for_rdm(key);
    let watch = Credentials::get()?.lease(key)?.map(|lease| {
        let sentry = sentry.clone();
        domain.fabric.core.warden.watch(Right { key, peer: None }, lease, None, move |reason| {
            let Some(reason) = reason else { return };
            report::once(format_args!("an endpoint was cut off: {reason}; {}", reason.remedy()));
            sentry.cut(Loss::Endpoint, reason);
        })
    });
    let (_watch, info) = (watch.transpose()?, info_for_rxm(info)?);
    let compartment = domain.compartment(key)?;
    let context = Context { sentry: Some(sentry.clone()), queue: Arc::default() };
    let object = call_rxm(context.clone(), || open_below(&compartment.lower, &info))?;
    // SAFETY: the new endpoint is ours alone until we return it, and closes through its sentry.
    unsafe {
        sentry.attach::<Endpoint>(domain, Id::of(object));
        let (queues, mirror) = (Bindings::default(), OnceLock::new());
        let connections = context.queue.get().cloned().unwrap_or_default();
        // An RDMA adapter completes a write only when its peer has acknowledged it.
        let changes_injected_writes =
            (info.view().completes_on_delivery() && core::name() != Ok(c"verbs")).into();
        Patch::default().apply(
            object,
            Endpoint {
                sentry,
                _watch,
                mirror,
                compartment,
                queues,
                connections,
                changes_injected_writes,
            },
        );
    }
    Ok(object)
}

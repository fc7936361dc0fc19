//! Calls into rxm, which opens this provider again as its core. A thread-local tells that inner call
//! from one of the application's.

use std::cell::RefCell;
use std::ffi::CStr;
use std::sync::{Arc, OnceLock, Weak};

use libfabric::domain::DomainRequest;
use libfabric::{Domain, Errno, Fabric, Info, Result};

use super::collectives;
use crate::core_provider::RXM_STACK;
use crate::ep_hook::EpHook;
use crate::msg::EventQueue;

/// An RDM endpoint that rxm is opening.
pub struct Opening {
    pub hook: Arc<EpHook>,
    /// The event queue that rxm opens for the endpoint's connections is left here.
    pub queue: OnceLock<Weak<EventQueue>>,
}

enum Caller {
    Application,
    Rxm(Option<Arc<Opening>>),
}

thread_local! {
    static CALLER: RefCell<Caller> = const { RefCell::new(Caller::Application) };
}

/// Makes a call into rxm, which will call this provider on the same thread.
pub fn call<T>(opening: Option<Arc<Opening>>, call: impl FnOnce() -> T) -> T {
    struct Restore(Option<Caller>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CALLER.set(self.0.take().unwrap_or(Caller::Application));
        }
    }
    let _restore = Restore(Some(CALLER.replace(Caller::Rxm(opening))));
    call()
}

/// Whether the current call comes from an rxm that we called.
pub fn is_caller() -> bool {
    CALLER.try_with(|caller| matches!(*caller.borrow(), Caller::Rxm(_))).unwrap_or(false)
}

/// The endpoint for which rxm makes the current call, if there is one.
pub fn opening() -> Option<Arc<Opening>> {
    let opening = CALLER.try_with(|caller| match &*caller.borrow() {
        Caller::Rxm(opening) => opening.clone(),
        Caller::Application => None,
    });
    opening.ok().flatten()
}

pub fn open_fabric(name: &CStr, api_version: u32) -> Result<Arc<Fabric>> {
    call(None, || libfabric::fabric::open(RXM_STACK, name, api_version))
}

pub fn open_domain(
    request: DomainRequest<'_>,
    fabric: &Arc<Fabric>,
    info: &Info,
) -> Result<Arc<Domain>> {
    let result = call(None, || request.open_in(fabric, info));
    match result {
        Err(Errno::NO_OBJECT) => return Err(collectives::missing_helper()),
        Ok(_) if info.view().has_collectives() => collectives::report_hidden_offload(),
        _ => {}
    }
    result
}

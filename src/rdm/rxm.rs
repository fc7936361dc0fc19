//! Calls into rxm, which opens this provider again as its core. A thread-local tells that inner call
//! from one of the application's.

use std::cell::RefCell;
use std::ffi::CStr;
use std::sync::{Arc, OnceLock, Weak};

use authkey_proto::Key;
use libfabric::domain::DomainRequest;
use libfabric::{Domain, Errno, Fabric, Info, Result};

use super::collectives;
use crate::core_provider::{Quirks, RXM_STACK};
use crate::cq_hook::CqHook;
use crate::msg::EventQueue;
use crate::tracker::Tracker;

/// How many receives rxm posts for a connection by default (`RXM_MSG_RXTX_SIZE`).
const DEFAULT_RECEIVES: usize = 128;
/// This is less than any request of rxm's that awaits a reply.
const MAX_TRACKED_INJECT_SIZE: usize = 128;

/// An RDM endpoint that rxm is opening or enabling.
pub struct Opening {
    pub tracker: Arc<Tracker>,
    /// The event queue that rxm opens for the endpoint's connections is left here.
    pub queue: OnceLock<Weak<EventQueue>>,
    /// So is their completion queue.
    pub completions: OnceLock<Weak<CqHook>>,
}

impl Opening {
    /// Changes what the core offers rxm for the endpoint's connections.
    pub fn adjust(&self, offer: &mut Info, quirks: &Quirks) {
        // With a shared receive context, rxm believes what each packet says of its own sender.
        let limit = if offer.shares_receives() { DEFAULT_RECEIVES } else { usize::MAX };
        offer.limit_receives(quirks.receives_per_connection.unwrap_or(limit));
        // An injected request has no completion, in whose place the tracker could fail it.
        if matches!(self.tracker.hook.key, Key::Shared(_)) {
            offer.limit_inject_size(MAX_TRACKED_INJECT_SIZE);
        }
    }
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
    let fabric = call(None, || libfabric::fabric::open(RXM_STACK, name, api_version))?;
    fabric.intercept_wait_sets();
    Ok(fabric)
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

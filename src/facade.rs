//! The facade: `FI_EP_RDM`, from libfabric's own ofi_rxm running on the gate.
//!
//! The application holds rxm's objects. The facade gives the gate their keys, which rxm doesn't
//! pass down, and gives the application the gate's denials, which rxm would retry for ever.

mod alarm;
pub mod domain;
mod endpoint;
mod refusals;
mod transmit;

use std::cell::RefCell;
use std::ffi::CStr;
use std::sync::Arc;

pub use self::domain::owns;
pub use self::refusals::Refusals;
use crate::abi::{Info, InfoRef, Result, lower};
use crate::gate::core;
use crate::keys::DomainKey;

/// What the facade tells the gate while rxm stands between them.
#[derive(Clone, Default)]
pub struct Context {
    /// While rxm opens a domain or an endpoint.
    pub key: Option<Arc<DomainKey>>,
    /// While rxm opens an endpoint.
    pub refusals: Option<Arc<Refusals>>,
}

thread_local! {
    static CONTEXT: RefCell<Option<Context>> = const { RefCell::new(None) };
}

/// Calls into rxm, which will call the gate on this thread.
pub fn call_rxm<T>(context: Context, call: impl FnOnce() -> T) -> T {
    struct Restore(Option<Context>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CONTEXT.set(self.0.take());
        }
    }
    let _restore = Restore(CONTEXT.replace(Some(context)));
    call()
}

/// The facade's context, if our caller is an rxm that the facade called.
pub fn beneath() -> Option<Context> {
    CONTEXT.try_with(|context| context.borrow().clone()).ok().flatten()
}

/// The provider name that makes rxm layer on the gate.
///
/// rxm tunes itself by looking for "tcp" or "verbs" anywhere in this name. Naming the core as an
/// excluded provider gets the same tuning as the bare stack, and keeps rxm from using it directly.
pub fn stack() -> Result<&'static CStr> {
    Ok(match core::name()?.to_bytes() {
        b"tcp" => c"authkey;ofi_rxm;^tcp",
        b"verbs" => c"authkey;ofi_rxm;^verbs",
        _ => PLAIN_STACK,
    })
}

const PLAIN_STACK: &CStr = c"authkey;ofi_rxm";

pub fn open_rxm(fabric_name: &CStr, api_version: u32) -> Result<Arc<lower::Fabric>> {
    call_rxm(Context::default(), || lower::Fabric::new(PLAIN_STACK, fabric_name, api_version))
}

/// A copy of `info` that rxm will take: addressed to it, and without keys, which it refuses.
fn info_for_rxm(info: InfoRef<'_>) -> Result<Info> {
    let mut info = info.duplicate()?;
    info.set_provider(Some(stack()?))?;
    info.set_keys(None)?;
    Ok(info)
}

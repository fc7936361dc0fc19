//! The facade: `FI_EP_RDM`, from libfabric's own ofi_rxm running on the gate.
//!
//! The application holds rxm's objects. Each endpoint's [`Sentry`] reaches past rxm: it gives the
//! gate the key, which rxm doesn't pass down, and gives the application the gate's denials and cuts,
//! after which rxm would redial for ever.

pub mod addresses;
mod collectives;
pub mod endpoint;
mod injected_writes;

use std::cell::RefCell;
use std::env;
use std::ffi::{CStr, c_void};
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock, Weak};

use crate::abi::{Info, InfoRef, Result, lower, sys};
use crate::fabric::Fabric;
use crate::gate::core;
use crate::gate::queue::Queue;
use crate::sentry::Sentry;

/// What the facade tells the gate while rxm stands between them.
#[derive(Clone, Default)]
pub struct Context {
    /// While rxm opens an endpoint.
    pub sentry: Option<Arc<Sentry>>,
    /// Where the gate leaves the event queue that rxm opens for that endpoint's connections.
    pub queue: Arc<OnceLock<Weak<Queue>>>,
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

/// Whether endpoints do without the 64 MiB of shared receive buffers that rxm fills on tcp as soon as
/// they open. They get a few for each connection instead, unless the user has chosen a number.
pub fn is_lean() -> bool {
    core::name() == Ok(c"tcp") && env::var_os("FI_OFI_RXM_MSG_RX_SIZE").is_none()
}

pub fn open_rxm(fabric_name: &CStr, api_version: u32) -> Result<Arc<lower::Fabric>> {
    call_rxm(Default::default(), || lower::Fabric::new(PLAIN_STACK, fabric_name, api_version))
}

/// # Safety
/// `context` is what `flags` call for.
pub unsafe fn open_domain(
    fabric: &Fabric,
    info: &Info,
    flags: u64,
    context: *mut c_void,
) -> Result<NonNull<sys::fid_domain>> {
    let rxm = fabric.rxm()?;
    // SAFETY: the caller's promise.
    let domain = call_rxm(Default::default(), || unsafe { rxm.open_domain(info, flags, context) })?
        .ok_or_else(collectives::missing_helper)?;
    if info.view().has_collectives() {
        collectives::report_hidden_offload();
    }
    Ok(domain)
}

/// A copy of `info` that rxm will take: addressed to it, and without keys, which it refuses.
pub fn info_for_rxm(info: InfoRef<'_>) -> Result<Info> {
    let name = if is_lean() { PLAIN_STACK } else { stack()? };
    let mut info = info.duplicate()?;
    info.set_provider(Some(name))?;
    info.set_keys(None)?;
    Ok(info)
}

/// The address by which rxm knows a caller: its IP, and the port that its connect data names.
pub fn address_of_caller(caller: SocketAddr, connect_data: &[u8]) -> SocketAddr {
    match connect_data {
        &[_, _, _, _, first, second, ..] => {
            (caller.ip(), u16::from_ne_bytes([first, second])).into()
        }
        _ => caller,
    }
}

//! Hooks into the calls on a completion queue or counter.
//!
//! The application holds the lower provider's own object. Its calls come here only while there is an
//! error to report, work to do on the application's thread, or more than one key's object to read.

mod counter;
mod cq;
mod hook;
mod mux;

use std::sync::Arc;

use libfabric::{AppFid, sys};
use smallvec::SmallVec;

pub use self::hook::{CompletionHook, CompletionSource, Hook};

pub type CqHook = Hook<sys::fid_cq>;
pub type CounterHook = Hook<sys::fid_cntr>;

/// The hooks of what one endpoint is bound to, which is seldom more than its two queues.
pub type Hooks = SmallVec<[Arc<dyn CompletionHook>; 2]>;

/// The hook of `object`, if that is a completion queue or counter of ours.
pub fn find(object: AppFid<'_>) -> Option<Arc<dyn CompletionHook>> {
    if let Some(hook) = object.state::<CqHook>() {
        return Some(hook.clone());
    }
    Some(object.state::<CounterHook>()?.clone())
}

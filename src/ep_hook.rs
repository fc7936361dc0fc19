//! Hooks into an endpoint's data calls, and reports its denials and cuts to the application.
//!
//! The calls are checked only while a peer is denied, the endpoint is cut, or its domain has several
//! keys. At all other times the endpoint has the lower provider's own tables.

mod cut_events;
mod deny_list;
mod hook;
mod peers;
mod registry;

pub use self::cut_events::CutSink;
pub use self::hook::{CutScope, EpHook};
pub use self::peers::{Peer, Process};
pub use self::registry::EpHooks;

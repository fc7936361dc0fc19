//! Proves each peer before any of the application's endpoints connects to it.
//!
//! A thread makes and answers knocks, so that neither waits for the application to poll. It touches
//! only listeners and the quarantine, never the application's endpoints or memory. The [`initiator`]
//! is the caller's side, and the [`responder`] is the listener's, where a request is allowed or denied.

mod event_loop;
mod initiator;
mod listener;
mod quarantine;
mod relay;
mod reserve;
mod responder;
mod silent;
mod single_flight;
mod thread;
mod watchdog;

pub use self::initiator::{KnockId, Outcome};
pub use self::listener::{Authorization, ListenerEntry};
pub use self::thread::{HandshakeThread, KnockHandle};

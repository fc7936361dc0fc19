//! Measured boot: which software a node started, as its TPM tells it.
//!
//! The authority sends a nonce and a [`Selection`]. The node's TPM answers with a [`Quote`], which
//! [`Quote::verify`] turns into a [`State`]. A [`Policy`] lists the states that may join jobs.

mod policy;
mod quote;
mod selection;
mod state;

pub use self::policy::{Mismatch, Policy};
pub use self::quote::{BadQuote, Quote};
pub use self::selection::{BadSelection, Selection};
pub use self::state::State;

//! Measured boot: which software a node started, as its TPM tells it.
//!
//! The authority sends a nonce and a [`PcrSelection`]. The node's TPM answers with a [`Quote`], which
//! [`Quote::verify`] turns into a [`PcrValues`]. A [`BootPolicy`] lists the states that may join jobs.

mod policy;
mod quote;
mod selection;
mod values;

pub use self::policy::{BootPolicy, Mismatch};
pub use self::quote::{BadQuote, Quote};
pub use self::selection::{BadPcrSelection, PcrSelection};
pub use self::values::PcrValues;

//! The privileged part of IPsec, as `docs/ipsec.md` describes it.
//!
//! The `guard` lets nothing pass in the clear between protected addresses. The agent says which
//! `associations` there should be, and the `service` has its own `charon`, strongSwan's daemon, make them.
//! The `peer_policies` tie each to its peer's address.

mod adapter;
mod associations;
mod charon;
mod error;
mod firewall;
mod guard;
mod kernel;
mod peer_policies;
mod service;
mod vici;
mod xfrm;

pub use crate::error::Error;
pub use crate::guard::{remove, restore};
pub use crate::service::start;

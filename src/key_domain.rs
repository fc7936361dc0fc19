//! Keeps the memory of different keys apart.
//!
//! A lower domain is one protection domain, in which any peer can reach any region. So each key gets
//! a lower domain of its own, and that holds in hardware too.

mod domains;
mod mr_registry;

pub use self::domains::{KeyDomain, KeyDomains};
pub use self::mr_registry::MrRegistry;

//! The `authkey` provider for libfabric: no connection without proof, and nothing per message.
//!
//! ```text
//! application ── FI_EP_RDM ── facade ── ofi_rxm ──┐
//!             └─ FI_EP_MSG ───────────────────────┴─ gate ── core (verbs, tcp, ...)
//!                                                      ├─ door: knocks, in quarantine
//!                                                      └─ warden: leases and cuts
//! ```
//!
//! One provider plays both parts: see [`facade::beneath`]. `docs/architecture.md` has the rest.

// stdout is the application's, and `eprintln!` panics if stderr is closed.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod abi;
mod credentials;
mod domain;
mod door;
mod extension;
mod fabric;
mod facade;
mod gate;
mod getinfo;
mod interfaces;
mod keys;
mod provider;
mod report;
mod sentry;
mod settings;
mod tap;
mod warden;
mod worker;

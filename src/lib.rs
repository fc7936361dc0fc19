//! The `authkey` provider for libfabric. It makes no connection without proof, and adds nothing to
//! the path of a message.
//!
//! ```text
//! application ── FI_EP_RDM ── rdm ── ofi_rxm ──┐
//!             └─ FI_EP_MSG ────────────────────┴─ msg ── core (verbs, tcp, ...)
//!                                                   ├─ handshake: proves each peer
//!                                                   └─ lease_monitor: cuts when a right ends
//! ```
//!
//! The groups of modules below run from the bottom layer to the top. `scripts/check_imports.py` has
//! the exact order. Under them all is the C boundary, which is the crate `libfabric`.

// stdout is the application's, and `eprintln!` panics if stderr is closed.
#![deny(clippy::print_stdout, clippy::print_stderr)]

// Services of the process.
mod core_provider;
mod log;
mod settings;
mod sockets;
mod thread;

// Proofs and rights.
mod auth_key;
mod credentials;
mod handshake;
mod lease_monitor;

// Keeping keys apart, and reporting denials and cuts.
mod cq_hook;
mod ep_hook;
mod key_domain;

// Keeping the end of a connection from harming rxm.
mod tracker;

// libfabric's objects.
mod domain;
mod fabric;
mod msg;
mod rdm;

// Entry points.
mod extension;
mod provider;

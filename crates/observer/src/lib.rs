//! What the kernel shows of a job's traffic, at no cost for each message.
//!
//! A [`Scanner`] finds the transports that a job uses besides the provider. [`sockets`] also gives
//! each TCP connection's bytes.

mod process;
pub mod procfs;
mod scanner;
pub mod sockets;

pub use crate::process::Transport;
pub use crate::scanner::{Evidence, Observation, Processes, Scanner};

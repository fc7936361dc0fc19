//! Callers of a real authority, for its tests and for `bench/cluster`. None of this is installed.
//!
//! A [`Node`] asks what an agent asks, over the same link, but its [`Chip`] is a few keys in memory.

mod chip;
mod node;
mod office;

pub use crate::chip::Chip;
pub use crate::node::{Node, Stream};
pub use crate::office::Office;

/// How long any step of a call may take.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);

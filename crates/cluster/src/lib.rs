//! What a cluster's authority, its nodes' agents and the `authkey` program share.
//!
//! ```text
//! program --control--> agent --wire--> authority <--wire-- administrator, scheduler, enforcer
//! ```

mod clock;
pub mod config;
pub mod control;
pub mod files;
pub mod frame;
mod hosts;
mod link;
pub mod memo;
pub mod wire;

use std::fmt::Display;
use std::io::{self, Write};

pub use crate::clock::SteadyClock;
pub use crate::hosts::{BadHosts, Hosts};
pub use crate::link::{CallError, Dialler, Link};

/// Prints a line on stderr. Whatever a peer or a user put in `message` stays on that line.
pub fn log(message: impl Display) {
    // If stderr is closed there is nobody to tell.
    let _ = io::stderr().write_all(format!("authkey: {}\n", plain(message)).as_bytes());
}

/// `text` with nothing that a terminal or a log would act on.
pub fn plain(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

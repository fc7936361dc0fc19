//! What a cluster's authority, its nodes' agents and the `authkey` program share.
//!
//! ```text
//! program --control--> agent --wire--> authority <--wire-- administrator, scheduler, enforcer
//! ```

mod clock;
pub mod config;
pub mod control;
pub mod ipsec;
mod node_list;
pub mod pem;
pub mod wire;

pub use crate::clock::SteadyClock;
pub use crate::node_list::{BadNodeList, NodeList};

//! `FI_EP_MSG` over the core, with every connection authorized. rxm runs on this too.
//!
//! Event queues and passive endpoints are wrappers. Endpoints are the core's own, with their
//! connection calls replaced.

mod connection;
mod connector;
pub mod ep;
mod eq;
mod keyed;
mod mailbox;
pub mod pep;
mod rxm_data;
mod rxm_events;
mod rxm_requests;
pub mod srx;

pub use self::connection::Connection;
pub use self::eq::EventQueue;
pub use self::mailbox::{Mailbox, Message};

//! The provider's C boundary.
//!
//! Each class of libfabric object has a module, which holds both directions:
//!
//! - Down: safe methods on a lower provider's [`Object`] of that class.
//! - Up: the functions that C calls, and the safe trait to which they pass each call, such as
//!   [`cq::CqOps`]. The module's `export` gives the application an object that uses them.
//!
//! The application is trusted to keep the rules of libfabric's manual. Its pointers are null or valid,
//! and it does not close an object during a call on it. Control calls refuse the other mistakes on
//! which a lower provider would crash. Data calls check nothing.

// stdout is the application's, and `eprintln!` panics if stderr is closed.
#![deny(clippy::print_stdout, clippy::print_stderr)]

pub mod address;
pub mod argument;
pub mod av;
mod cm_data;
pub mod counter;
pub mod cq;
mod deadline;
pub mod domain;
mod entry;
pub mod ep;
pub mod eq;
mod error;
mod event;
pub mod fabric;
mod fid;
mod info;
pub mod library;
pub mod message_queue;
pub mod mr;
mod object;
pub mod pep;
pub mod provider;
pub mod rxm;
mod table;
mod wait;
pub mod wait_set;

pub use libfabric_sys as sys;

pub use self::deadline::Deadline;
pub use self::entry::guard;
pub use self::error::{Errno, Result};
pub use self::event::{Event, Failure};
pub use self::fid::{AppFid, Context, Exported, FidOps};
pub use self::info::{AuthKeyField, BadAuthKey, Info, InfoRef};
pub use self::object::{AsFid, Class, Domain, Fabric, Fid, Handle, Id, LateClose, Object};
pub use self::wait::Waitable;

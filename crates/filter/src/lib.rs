//! The enforcer's data plane, as `docs/filtering.md` describes it.
//!
//! A policy is a [`Layout`], which seldom changes, and [`Paths`], which come and go with jobs.
//! A [`Filter`] keeps the kernel in step with it, through a [`Backend`].

mod backend;
mod drops;
mod error;
mod filter;
mod flower;
mod layout;
mod links;
mod nftables;
mod placement;
mod rules;
mod tool;

pub use backend::{Backend, Path, PathChange, Paths};
pub use drops::{Direction, DropCount, DropReason, DroppedPeer, Drops};
pub use error::Error;
pub use filter::{Filter, MAX_PATHS};
pub use flower::{Flower, Offload};
pub use layout::Layout;
pub use nftables::Nftables;

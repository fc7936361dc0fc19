//! The enforcer's data plane, as `docs/filtering.md` describes it.
//!
//! A policy is a [`Layout`], which seldom changes, and [`Paths`], which come and go with jobs.
//! A [`Filter`] keeps the kernel in step with it, through a [`Backend`].

mod backend;
mod drops;
mod error;
mod filter;
mod flower;
mod links;
mod nftables;
mod placement;
mod policy;
mod rules;
mod tool;

pub use backend::Backend;
pub use drops::{Direction, DropKind, DropReason, Drops};
pub use error::Error;
pub use filter::{Filter, MAX_PATHS};
pub use flower::{Flower, Offload, remove_expired_rules};
pub use nftables::Nftables;
pub use policy::{Layout, Path, PathChange, Paths};

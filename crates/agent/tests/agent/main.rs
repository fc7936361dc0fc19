//! Agents with real software TPMs, driven through their sockets.

mod common;
mod embedded;
mod refusals;
mod service;

//! Agents with real software TPMs, driven through their sockets.

mod common;
mod delegations;
mod embedded;
mod guessing;
mod leases;
mod node_agent;
mod refresh;
mod refusals;
mod service;
mod sharing;
mod store;

//! A cluster's authority. It enrols nodes, issues and renews grants, and publishes revocations.
//!
//! Everything is decided in memory, under one lock, after the change is in SQLite. Each node's
//! agent waits on a link for its own news. `docs/authority.md` gives the rules and the limits.

mod backup;
mod books;
mod desk;
mod error;
mod keyring;
mod lobby;
mod server;
mod sqlite;
mod store;

use std::net::SocketAddr;
use std::sync::Arc;

use authkey_cluster::config::Config;
use authkey_proto::Clock;
use authkey_telemetry::Exporter;

pub use crate::backup::{backup, restore};
use crate::desk::Desk;
pub use crate::error::Error;
use crate::server::Server;

/// The steady clock's file in the state folder.
const CLOCK_FILE: &str = "clock";

/// A running authority. It stops when dropped.
pub struct AuthorityService {
    server: Server,
    exporter: Option<Exporter>,
}

impl AuthorityService {
    /// Opens the state that `config` names, creating it if there is none, and starts to serve.
    /// `clock` is the host's.
    pub fn start(config: Config, clock: Arc<dyn Clock>) -> Result<Self, Error> {
        let (listen, metrics) = (config.authority.listen, config.authority.metrics);
        let desk = Arc::new(Desk::open(config, clock)?);
        let export = |address| {
            let desk = desk.clone();
            Exporter::start(address, move || desk.metrics())
                .map_err(|it| Error::Listen(address, it))
        };
        Ok(Self {
            exporter: metrics.map(export).transpose()?,
            server: Server::start(listen, desk)?,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    /// Where it serves metrics, if anywhere.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.exporter.as_ref().map(Exporter::address)
    }
}

//! What the handshake thread knows of one passive endpoint.

use std::sync::Arc;

use authkey_proto::listener::{Admitted, Listener};
use libfabric::Result;
use libfabric::pep::{Incoming, Pep};

use crate::sockets::EpollSet;

/// A connection request whose proof has passed.
pub struct Authorization {
    pub admitted: Admitted,
    /// Its data is the calling application's own.
    pub incoming: Incoming,
}

pub struct ListenerEntry {
    pub pep: Arc<Pep>,
    pub protocol: Listener,
    /// Passes a request on to the application. It runs on the handshake thread.
    pub deliver: Box<dyn Fn(Authorization) -> Result<()> + Send>,
}

pub struct Listening {
    pub entry: ListenerEntry,
    /// Where the core keeps the sockets on which no request has come yet, if it has such.
    pub sockets: Option<EpollSet>,
}

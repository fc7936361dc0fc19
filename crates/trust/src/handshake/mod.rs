//! The handshake between two agents: mutual TLS 1.3, then grants, in four flights.
//!
//! ```text
//! caller                                       listener
//!   | -- ClientHello --------------------------> |  TlsEndpoint::call, TlsEndpoint::answer
//!   | <------- ServerHello, chain, Finished ---- |  Calling::reply
//!   | -- chain, Finished, grant ---------------> |  Answering::finish
//!   | <-------------------------------- grant -- |  Called::finish
//! ```
//!
//! Each state is a type that its flight consumes. Any error ends the handshake, and no TLS alert
//! is sent: the knock protocol carries the reason.

mod flight;
mod session;
#[cfg(test)]
mod tests;
mod verify;

use std::net::IpAddr;
use std::sync::Arc;

use authkey_proto::{Clock, DenyReason, since_epoch};
use rustls::pki_types::{ServerName, UnixTime};
use rustls::time_provider::TimeProvider;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

pub use self::session::Session;
pub use self::verify::PeerCheck;
use self::verify::{Admitted, JobChain};
use crate::{Error, Grace, Grant, JobCredential, Roots, tls};

#[derive(Debug)]
struct TlsClock(Arc<dyn Clock>);

impl TimeProvider for TlsClock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(since_epoch(self.0.now())))
    }
}

/// One agent's end of any number of handshakes.
#[derive(Debug)]
pub struct TlsEndpoint {
    credential: JobCredential,
    roots: Roots,
    grace: Grace,
    clock: Arc<dyn Clock>,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl TlsEndpoint {
    /// An end that shows `credential` and trusts `roots`. Only peers check the credential.
    pub fn new(
        credential: JobCredential,
        roots: impl Into<Roots>,
        grace: Grace,
        clock: Arc<dyn Clock>,
    ) -> Result<Self, Error> {
        let roots = roots.into();
        let ours = &credential.certified;
        let time = Arc::new(TlsClock(clock.clone()));
        let check = || JobChain { roots: roots.clone(), grace: grace.length };
        let client = tls::client(flight::PROTOCOL, Some(ours.clone()), check(), time.clone())?;
        let server = tls::server(flight::PROTOCOL, ours.clone(), check(), time)?;
        Ok(Self { credential, roots, grace, clock, client: client.into(), server: server.into() })
    }

    pub fn credential(&self) -> &JobCredential {
        &self.credential
    }

    /// Starts a handshake with the listener at `peer`, and gives the first flight.
    pub fn call(&self, peer: IpAddr) -> Result<(Calling, Vec<u8>), DenyReason> {
        // rustls sends no SNI for an address.
        let name = ServerName::IpAddress(peer.into());
        let mut tls =
            ClientConnection::new(self.client.clone(), name).map_err(flight::reason)?.into();
        let first = flight::write(&mut tls, None)?;
        Ok((Calling { tls, peer }, first))
    }

    /// Takes the first flight from the caller at `peer`, and gives the second.
    pub fn answer(&self, peer: IpAddr, first: &[u8]) -> Result<(Answering, Vec<u8>), DenyReason> {
        let mut tls = ServerConnection::new(self.server.clone()).map_err(flight::reason)?.into();
        flight::read(&mut tls, first)?;
        let second = flight::write(&mut tls, None)?;
        Ok((Answering { tls, peer }, second))
    }

    fn admit(
        &self,
        tls: &Connection,
        grant: &[u8],
        ip: IpAddr,
        check_peer: impl PeerCheck,
    ) -> Result<Admitted, DenyReason> {
        let us = (self.credential.identity(), self.grace);
        verify::admit(&self.roots, us, self.clock.now(), tls, grant, ip, check_peer)
    }
}

/// A caller that waits for the second flight.
#[derive(Debug)]
pub struct Calling {
    tls: Connection,
    peer: IpAddr,
}

impl Calling {
    /// Takes the second flight, and gives the third, which carries our `grant`.
    pub fn reply(mut self, second: &[u8], grant: Grant) -> Result<(Called, Vec<u8>), DenyReason> {
        if !flight::read_finished(&mut self.tls, second)?.is_empty() {
            return Err(DenyReason::HandshakeFailed);
        }
        let third = flight::write(&mut self.tls, Some(&grant))?;
        Ok((Called { tls: self.tls, peer: self.peer, grant }, third))
    }
}

/// A listener that waits for the third flight.
#[derive(Debug)]
pub struct Answering {
    tls: Connection,
    peer: IpAddr,
}

impl Answering {
    /// Takes the third flight and, if it admits the caller, gives the fourth: our `grant`.
    pub fn finish(
        mut self,
        endpoint: &TlsEndpoint,
        third: &[u8],
        grant: Grant,
        check_peer: impl PeerCheck,
    ) -> Result<(Session, Vec<u8>), DenyReason> {
        let theirs = flight::read_finished(&mut self.tls, third)?;
        let peer = endpoint.admit(&self.tls, &theirs, self.peer, check_peer)?;
        let fourth = flight::write(&mut self.tls, Some(&grant))?;
        Ok((Session::export(&self.tls, endpoint.credential.identity(), grant, peer)?, fourth))
    }
}

/// A caller that waits for the fourth flight.
#[derive(Debug)]
pub struct Called {
    tls: Connection,
    peer: IpAddr,
    grant: Grant,
}

impl Called {
    /// Takes the fourth flight, and checks the listener.
    pub fn finish(
        mut self,
        endpoint: &TlsEndpoint,
        fourth: &[u8],
        check_peer: impl PeerCheck,
    ) -> Result<Session, DenyReason> {
        let theirs = flight::read_finished(&mut self.tls, fourth)?;
        let peer = endpoint.admit(&self.tls, &theirs, self.peer, check_peer)?;
        Session::export(&self.tls, endpoint.credential.identity(), self.grant, peer)
    }
}

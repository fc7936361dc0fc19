//! A TLS connection to the authority.

use std::io;
use std::net::{Ipv4Addr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use authkey_cluster::config::AuthorityAddress;
use authkey_cluster::wire::{Refusal, Request, Response};
use authkey_io::frame;
use authkey_proto::DenyReason;
use authkey_trust::Roots;
use authkey_trust::mtls::{self, ClientCredential};
use rustls::{CertificateError, ClientConfig, ClientConnection, StreamOwned};

/// How long a service gives the authority for each step of a request.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(
        "no authority answers at {0} ({1}); check `systemctl status authkey-authority` there, \
         and `authority` under [cluster] here"
    )]
    Unreachable(AuthorityAddress, io::Error),
    #[error(
        "what answers at {0} is not the authority that this host trusts; \
         compare the root certificate here with `authkey authority root` there"
    )]
    Untrusted(AuthorityAddress),
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The authority could not do it. The text has cause and remedy.
    #[error("{0}")]
    Failed(String),
    #[error("the authority's answer makes no sense; run the same authkey release on every host")]
    UnexpectedResponse,
}

/// This is how a failure is passed on to a job or a user.
impl From<CallError> for Refusal {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(refusal) => refusal,
            CallError::Failed(why) => Self::new(DenyReason::NotPermitted, why),
            other => Self::new(DenyReason::NoAuthority, other),
        }
    }
}

/// Opens connections to one authority, always with the same credential.
#[derive(Clone, Debug)]
pub struct Connector {
    address: AuthorityAddress,
    tls: Arc<ClientConfig>,
}

impl Connector {
    /// Without a `credential`, the connections are anonymous.
    pub fn new(
        address: AuthorityAddress,
        roots: &Roots,
        credential: Option<&ClientCredential>,
    ) -> Result<Self, CallError> {
        let tls = mtls::client(roots, credential)
            .map_err(|error| CallError::Failed(error.to_string()))?;
        Ok(Self { address, tls: tls.into() })
    }

    /// Connecting, and each later read or write, may take as long as `timeout`.
    pub fn connect(&self, timeout: Duration) -> Result<Connection, CallError> {
        let open = || {
            let mut outcome = Err(io::ErrorKind::HostUnreachable.into());
            for address in (self.address.0.as_str(), self.address.1).to_socket_addrs()? {
                outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, timeout));
            }
            let socket = outcome?;
            socket.set_nodelay(true)?;
            socket.set_read_timeout(Some(timeout))?;
            socket.set_write_timeout(Some(timeout))?;
            // The authority is known by its key alone, and rustls sends no SNI for an address.
            let tls = ClientConnection::new(self.tls.clone(), Ipv4Addr::LOCALHOST.into());
            Ok(StreamOwned::new(tls.map_err(io::Error::other)?, socket))
        };
        let stream = open().map_err(|error| failure(&self.address, error))?;
        Ok(Connection { address: self.address.clone(), stream })
    }
}

/// A connection to the authority, which carries one request at a time.
#[derive(Debug)]
pub struct Connection {
    address: AuthorityAddress,
    stream: StreamOwned<ClientConnection, TcpStream>,
}

impl Connection {
    pub fn call(&mut self, request: impl Into<Request>) -> Result<Response, CallError> {
        let response = frame::write(&mut self.stream, &request.into())
            .and_then(|()| frame::read(&mut self.stream, frame::MAX_LEN));
        match response.map_err(|error| failure(&self.address, error))? {
            Response::Refused(refusal) => Err(refusal.into()),
            Response::Failed(why) => Err(CallError::Failed(why)),
            response => Ok(response),
        }
    }

    /// Sets how long later responses may take.
    pub fn set_timeout(&self, timeout: Duration) -> Result<(), CallError> {
        self.stream
            .sock
            .set_read_timeout(Some(timeout))
            .map_err(|error| failure(&self.address, error))
    }
}

fn failure(address: &AuthorityAddress, error: io::Error) -> CallError {
    let tls_error = error.get_ref().and_then(|inner| inner.downcast_ref());
    if let Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) = tls_error {
        return CallError::Untrusted(address.clone());
    }
    let cause = match error.kind() {
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        io::ErrorKind::UnexpectedEof => io::Error::other("it hung up"),
        _ => error,
    };
    CallError::Unreachable(address.clone(), cause)
}

/// Sends a request on a [`Connection`], and fails unless the response matches the pattern.
#[macro_export]
macro_rules! ask {
    ($connection:expr, $request:expr, $response:pat => $value:expr) => {
        $connection.call($request).and_then(|response| match response {
            $response => Ok($value),
            _ => Err($crate::CallError::UnexpectedResponse),
        })
    };
}

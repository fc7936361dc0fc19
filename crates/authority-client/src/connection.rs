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

/// Why a request came to nothing.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// No answer came.
    #[error(
        "no authority answers at {0} ({1}); check `systemctl status authkey-authority` there, \
         and `authority` under [cluster] here"
    )]
    Unreachable(AuthorityAddress, io::Error),
    /// Something else answered.
    #[error(
        "what answers at {0} is not the authority that this host trusts; \
         compare the root certificate here with `authkey authority root` there"
    )]
    Untrusted(AuthorityAddress),
    /// The authority said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The authority could not do it. The text has cause and remedy.
    #[error("{0}")]
    Failed(String),
    /// The answer was to another question.
    #[error("the authority's answer makes no sense; run the same authkey release on every host")]
    UnexpectedResponse,
}

/// For a caller that passes the failure on to a job or a user.
impl From<CallError> for Refusal {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Refused(refusal) => refusal,
            CallError::Failed(why) => Self::new(DenyReason::NotPermitted, why),
            other => Self::new(DenyReason::NoAuthority, other),
        }
    }
}

/// Opens links to one authority, as one caller.
#[derive(Clone, Debug)]
pub struct Connector {
    address: AuthorityAddress,
    tls: Arc<ClientConfig>,
}

impl Connector {
    /// A caller that trusts `roots`, and is nobody without a `credential`.
    pub fn new(
        address: AuthorityAddress,
        roots: &Roots,
        credential: Option<&ClientCredential>,
    ) -> Result<Self, CallError> {
        let tls =
            mtls::client(roots, credential).map_err(|it| CallError::Failed(it.to_string()))?;
        Ok(Self { address, tls: tls.into() })
    }

    /// Connects. That, and each later step, may take as long as `patience`.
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
    /// Sends `request` and waits for its response.
    pub fn call(&mut self, request: impl Into<Request>) -> Result<Response, CallError> {
        let response = frame::write(&mut self.stream, &request.into())
            .and_then(|()| frame::read(&mut self.stream, frame::MAX_LEN));
        match response.map_err(|error| failure(&self.address, error))? {
            Response::Refused(refusal) => Err(refusal.into()),
            Response::Failed(why) => Err(CallError::Failed(why)),
            response => Ok(response),
        }
    }

    /// Waits this long for later responses.
    pub fn set_timeout(&self, timeout: Duration) -> Result<(), CallError> {
        self.stream.sock.set_read_timeout(Some(timeout)).map_err(|it| failure(&self.address, it))
    }
}

fn failure(address: &AuthorityAddress, error: io::Error) -> CallError {
    use rustls::Error::InvalidCertificate;
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(InvalidCertificate(CertificateError::UnknownIssuer)) => {
            CallError::Untrusted(address.clone())
        }
        _ => CallError::Unreachable(
            address.clone(),
            match error.kind() {
                io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
                io::ErrorKind::UnexpectedEof => io::Error::other("it hung up"),
                _ => error,
            },
        ),
    }
}

/// Sends a request on a [`Connection`], and takes its response apart.
#[macro_export]
macro_rules! ask {
    ($link:expr, $request:expr, $response:pat => $value:expr) => {
        $link.call($request).and_then(|response| match response {
            $response => Ok($value),
            _ => Err($crate::CallError::UnexpectedResponse),
        })
    };
}

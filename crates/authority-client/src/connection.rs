//! A TLS connection to one of the authority's instances.

use std::io;
use std::net::{Ipv4Addr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use authkey_cluster::config::{AuthorityAddress, AuthorityList};
use authkey_cluster::wire::{KEEPALIVE_INTERVAL, Refusal, Request, Response};
use authkey_io::frame;
use authkey_proto::DenyReason;
use authkey_trust::Roots;
use authkey_trust::mtls::{self, ClientCredential};
use rustls::{AlertDescription, CertificateError, ClientConfig, ClientConnection, StreamOwned};

/// How long a service gives the authority for each step of a request.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Of several instances, each gets this long at first, so that a dead one holds nobody up.
const FIRST_TRY_TIMEOUT: Duration = Duration::from_millis(750);
/// An instance is given up when its keepalive is this late.
const KEEPALIVE_TIMEOUT: Duration = Duration::from_millis(1500);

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
    /// The instance answers, but can't serve. The text has cause and remedy.
    #[error("the authority at {0} can't serve: {1}")]
    Unavailable(AuthorityAddress, String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The authority could not do it. The text has cause and remedy.
    #[error("{0}")]
    Failed(String),
    #[error("the authority's answer makes no sense; run the same authkey release on every host")]
    UnexpectedResponse,
}

impl CallError {
    /// Whether the same request could succeed at another instance, or later.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable(..) | Self::Unavailable(..))
    }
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

/// The authority's instances, and which of them to try first. Clones share that choice.
#[derive(Clone, Debug)]
pub struct Instances {
    list: AuthorityList,
    preferred: Arc<AtomicUsize>,
}

impl Instances {
    /// The instance with the index `first`, counted round the list, is tried first.
    pub fn new(list: AuthorityList, first: usize) -> Self {
        let preferred = AtomicUsize::new(first % list.addresses().len()).into();
        Self { list, preferred }
    }

    pub fn preferred(&self) -> &AuthorityAddress {
        &self.list.addresses()[self.preferred.load(Ordering::Relaxed)]
    }

    /// Prefers the next instance, unless another than the one at `index` is preferred already.
    fn pass_over(&self, index: usize) {
        let next = (index + 1) % self.list.addresses().len();
        let _ = self.preferred.compare_exchange(index, next, Ordering::Relaxed, Ordering::Relaxed);
    }
}

impl<T: Into<AuthorityList>> From<T> for Instances {
    fn from(list: T) -> Self {
        Self::new(list.into(), 0)
    }
}

/// Opens connections to an authority, always with the same credential.
#[derive(Clone, Debug)]
pub struct Connector {
    instances: Instances,
    tls: Arc<ClientConfig>,
}

impl Connector {
    /// Without a `credential`, the connections are anonymous.
    pub fn new(
        instances: Instances,
        roots: &Roots,
        credential: Option<&ClientCredential>,
    ) -> Result<Self, CallError> {
        let tls = mtls::client(roots, credential)
            .map_err(|error| CallError::Failed(error.to_string()))?;
        Ok(Self { instances, tls: tls.into() })
    }

    /// Connects to the first instance that is ready. Each step of that, and each later request, may
    /// take as long as `timeout`.
    pub fn connect(&self, timeout: Duration) -> Result<Connection, CallError> {
        let count = self.instances.list.addresses().len();
        let first = self.instances.preferred.load(Ordering::Relaxed);
        let order = (first..first + count).map(|index| index % count);
        let quick = order.clone().filter(|_| count > 1 && FIRST_TRY_TIMEOUT < timeout);
        let tries = quick.map(|index| (index, FIRST_TRY_TIMEOUT));
        let mut failure = None;
        for (index, limit) in tries.chain(order.map(|index| (index, timeout))) {
            match self.connect_to(index, limit) {
                Ok(mut connection) => {
                    self.instances.preferred.store(index, Ordering::Relaxed);
                    connection.set_timeout(timeout);
                    return Ok(connection);
                }
                // An instance that has answered knows more of the cause than one that has not.
                Err(CallError::Unreachable(..)) if failure.is_some() => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.expect("a list has an address"))
    }

    fn connect_to(&self, index: usize, timeout: Duration) -> Result<Connection, CallError> {
        let address = &self.instances.list.addresses()[index];
        let open = || {
            let mut outcome = Err(io::ErrorKind::HostUnreachable.into());
            for address in (address.0.as_str(), address.1).to_socket_addrs()? {
                outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, timeout));
            }
            let socket = outcome?;
            socket.set_nodelay(true)?;
            socket.set_write_timeout(Some(timeout.max(REQUEST_TIMEOUT)))?;
            // The authority is known by its key alone, and rustls sends no SNI for an address.
            let tls = ClientConnection::new(self.tls.clone(), Ipv4Addr::LOCALHOST.into());
            Ok(StreamOwned::new(tls.map_err(io::Error::other)?, socket))
        };
        let stream = open().map_err(|error| failure(address, error))?;
        let instances = self.instances.clone();
        let mut connection = Connection { instances, index, stream, timeout, max_silence: None };
        let Response::Ready { sends_keepalives } = connection.exchange(None)? else {
            return Err(CallError::UnexpectedResponse);
        };
        connection.max_silence = sends_keepalives.then_some(KEEPALIVE_INTERVAL + KEEPALIVE_TIMEOUT);
        Ok(connection)
    }
}

/// A connection to one instance, which carries one request at a time.
#[derive(Debug)]
pub struct Connection {
    instances: Instances,
    index: usize,
    stream: StreamOwned<ClientConnection, TcpStream>,
    timeout: Duration,
    max_silence: Option<Duration>,
}

impl Connection {
    pub fn call(&mut self, request: impl Into<Request>) -> Result<Response, CallError> {
        self.exchange(Some(request.into()))
    }

    /// Sets how long later responses may take.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    fn exchange(&mut self, request: Option<Request>) -> Result<Response, CallError> {
        let response = self.send_and_receive(request);
        let address = &self.instances.list.addresses()[self.index];
        let outage = match response {
            Ok(Response::Refused(refusal)) => return Err(refusal.into()),
            Ok(Response::Failed(why)) => return Err(CallError::Failed(why)),
            Ok(Response::Unavailable(why)) => CallError::Unavailable(address.clone(), why),
            Ok(response) => return Ok(response),
            Err(error) => failure(address, error),
        };
        self.instances.pass_over(self.index);
        Err(outage)
    }

    fn send_and_receive(&mut self, request: Option<Request>) -> io::Result<Response> {
        if let Some(request) = request {
            frame::write(&mut self.stream, &request)?;
        }
        let deadline = Instant::now() + self.timeout;
        loop {
            let left =
                deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
            let left = left.ok_or(io::ErrorKind::TimedOut)?;
            self.stream.sock.set_read_timeout(Some(left.min(self.max_silence.unwrap_or(left))))?;
            match frame::read(&mut self.stream, frame::MAX_LEN)? {
                Response::Keepalive => {}
                response => return Ok(response),
            }
        }
    }
}

fn failure(address: &AuthorityAddress, error: io::Error) -> CallError {
    let cause = match (error.get_ref().and_then(|inner| inner.downcast_ref()), error.kind()) {
        (Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)), _) => {
            return CallError::Untrusted(address.clone());
        }
        (Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)), _) => {
            return CallError::UnexpectedResponse;
        }
        (_, io::ErrorKind::WouldBlock) => io::ErrorKind::TimedOut.into(),
        (_, io::ErrorKind::UnexpectedEof) => io::Error::other("it hung up"),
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

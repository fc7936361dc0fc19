//! Accepts connections, and carries their requests to the [`Api`].

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use authkey_cluster::config::{Config, PORT};
use authkey_cluster::wire::{NodeRequest, Request, Response};
use authkey_io::frame;
use authkey_proto::{Clock, RateLimiter};
use authkey_telemetry::Exporter;
use authkey_trust::mtls::Claim;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::error;

use crate::api::{Api, Connection, Reply};
use crate::connection_limiter::{ConnectionLimiter, Permit, Principal};
use crate::error::{Error, Result};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// This is long because the client's TPM may be at work between two messages.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(120);
const QUOTE_TIMEOUT: Duration = Duration::from_secs(15);
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
/// Accepting fails when the system is out of descriptors or memory.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
/// A connection may make this many requests at once, and then one each `REQUEST_INTERVAL`.
const MAX_REQUEST_BURST: u32 = 1024;
const REQUEST_INTERVAL: Duration = Duration::from_millis(1);
/// An enrolment takes two requests.
const MAX_ANONYMOUS_REQUESTS: u32 = 2;
/// Signing may wait for a TPM, so it gets only half of the blocking threads. The other half stays
/// free for other requests, such as revocations.
const MAX_SIGNERS: usize = 4;

/// A running authority. It stops when dropped.
pub struct AuthorityService {
    address: SocketAddr,
    _runtime: Runtime,
    _exporter: Option<Exporter>,
}

impl AuthorityService {
    /// Opens the state that `config` names, creating it if there is none, and starts to serve.
    pub fn start(config: Config, host_clock: Arc<dyn Clock>) -> Result<Self> {
        let api = Arc::new(Api::open(config, host_clock)?);
        let mut exporter = None;
        if let Some(address) = api.config.authority.metrics {
            let api = api.clone();
            let started = Exporter::start(address, move || api.metrics());
            exporter = Some(started.map_err(|error| Error::Listen(address, error))?);
        }
        let runtime = Builder::new_multi_thread()
            .max_blocking_threads(2 * MAX_SIGNERS)
            .enable_all()
            .build()?;
        let _context = runtime.enter();
        let listener = match api.config.authority.listen {
            Some(address) => listen(address)?,
            None => listen((Ipv6Addr::UNSPECIFIED, PORT).into())
                .or_else(|_| listen((Ipv4Addr::UNSPECIFIED, PORT).into()))?,
        };
        let address = listener.local_addr()?;
        runtime.spawn(sweep_regularly(api.clone()));
        let server =
            Server { api, limiter: Mutex::default(), signers: Semaphore::new(MAX_SIGNERS) };
        runtime.spawn(Arc::new(server).accept(listener));
        Ok(Self { address, _runtime: runtime, _exporter: exporter })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    let open = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(u16::MAX.into())
    };
    open().map_err(|error| Error::Listen(address, error))
}

/// Runs `work` on a thread that may wait for the state's lock, the disk or a TPM.
async fn blocking<T: Send + 'static>(
    api: &Arc<Api>,
    work: impl FnOnce(&Api) -> T + Send + 'static,
) -> io::Result<T> {
    let api = api.clone();
    Ok(spawn_blocking(move || work(&api)).await?)
}

async fn sweep_regularly(api: Arc<Api>) {
    let mut last_failure = String::new();
    loop {
        sleep(SWEEP_INTERVAL).await;
        match blocking(&api, Api::sweep).await {
            Ok(Err(error)) if error.to_string() == last_failure => {}
            Ok(Err(error)) => {
                error!("{error}");
                last_failure = error.to_string();
            }
            _ => last_failure.clear(),
        }
    }
}

struct Server {
    api: Arc<Api>,
    limiter: Mutex<ConnectionLimiter>,
    signers: Semaphore,
}

impl Server {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            if let Ok((socket, from)) = listener.accept().await {
                tokio::spawn(self.clone().serve_connection(socket, from));
            } else {
                sleep(ACCEPT_BACKOFF).await;
            }
        }
    }

    /// Errors are not reported here, because the client sees its connection end and may retry.
    async fn serve_connection(self: Arc<Self>, socket: TcpStream, from: SocketAddr) -> Option<()> {
        let from = SocketAddr::new(from.ip().to_canonical(), from.port());
        socket.set_nodelay(true).ok()?;
        let acquire = |principal| Permit::acquire(&self.limiter, principal, Instant::now().into());
        let permit = acquire(Principal::Anonymous(from.ip()));
        let handshake = TlsAcceptor::from(self.api.tls_config()).accept(socket);
        let stream =
            permit.run_until_evicted(timeout(HANDSHAKE_TIMEOUT, handshake)).await?.ok()?.ok()?;
        let claim = Claim::read(stream.get_ref().1.peer_certificates());
        let connection =
            blocking(&self.api, move |api| api.authenticate(claim, from)).await.ok()?;
        drop(permit);
        let permit = acquire(connection.principal());
        permit.run_until_evicted(self.serve_requests(stream, connection)).await?.ok()
    }

    /// A client sends nothing while it waits for a response, so a read that ends during a wait
    /// means that the client has hung up.
    async fn serve_requests(
        &self,
        mut stream: TlsStream<TcpStream>,
        mut connection: Connection,
    ) -> io::Result<()> {
        let (max_requests, max_len) = match connection.principal() {
            Principal::Anonymous(_) => (MAX_ANONYMOUS_REQUESTS, 16 << 10),
            Principal::Node(_) => (u32::MAX, 1 << 20),
            Principal::Identity(_) => (u32::MAX, frame::MAX_LEN),
        };
        let mut rate = RateLimiter::new(MAX_REQUEST_BURST, REQUEST_INTERVAL);
        for _ in 0..max_requests {
            let mut request = timeout(MESSAGE_TIMEOUT, receive(&mut stream, max_len)).await??;
            let delay = rate.reserve(Instant::now().into());
            if !delay.is_zero() {
                sleep(delay).await;
            }
            let signer = match request {
                Request::Node(NodeRequest::Grant(..) | NodeRequest::Certify) => tokio::select! {
                    signer = self.signers.acquire() => signer.ok(),
                    // A backlog would never clear if clients that have given up were served.
                    _ = stream.read_u8() => return Ok(()),
                },
                _ => None,
            };
            let asked = Instant::now();
            let response = loop {
                let handle = move |api: &Api| (api.handle(&mut connection, request), connection);
                let reply;
                (reply, connection) = blocking(&self.api, handle).await?;
                match reply {
                    Reply::Now(response) => break response,
                    Reply::AwaitChange { mut changed, max_wait, retry } => tokio::select! {
                        waited = timeout_at(asked + max_wait, changed.changed()) => match waited {
                            Ok(_) => request = retry,
                            Err(_) => break Response::NodeSnapshot(None, self.api.clock.now()),
                        },
                        _ = stream.read_u8() => return Ok(()),
                    },
                    Reply::AwaitQuote { quoted, finish } => {
                        let values = timeout(QUOTE_TIMEOUT, quoted).await.ok().and_then(Result::ok);
                        break blocking(&self.api, move |api| finish(api, values)).await?;
                    }
                }
            };
            drop(signer);
            timeout(MESSAGE_TIMEOUT, send(&mut stream, &response)).await??;
        }
        Ok(())
    }
}

async fn receive(stream: &mut TlsStream<TcpStream>, max_len: usize) -> io::Result<Request> {
    let mut body = vec![0; frame::length(stream.read_u32().await?, max_len)?];
    stream.read_exact(&mut body).await?;
    frame::decode(&body)
}

async fn send(stream: &mut TlsStream<TcpStream>, response: &Response) -> io::Result<()> {
    stream.write_all(&frame::encode(response)?).await?;
    stream.flush().await
}

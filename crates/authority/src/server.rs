//! Accepts connections, and carries their requests to the [`Api`].

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use authkey_cluster::config::{Config, PORT};
use authkey_cluster::wire::{
    AdminRequest, KEEPALIVE_INTERVAL, MAX_NODE_REQUEST_LEN, NodeRequest, Request, Response,
};
use authkey_io::{Waker, Worker, frame};
use authkey_proto::{Clock, RateLimiter};
use authkey_telemetry::Exporter;
use authkey_trust::mtls::Claim;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::api::{Api, Connection, Reply, Sweeper};
use crate::connection_limiter::{ConnectionLimiter, Permit, Principal};
use crate::error::{Error, Result};
use crate::user_socket;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// This is long because the client's TPM may be at work between two messages.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(120);
const QUOTE_TIMEOUT: Duration = Duration::from_secs(15);
/// How often it is checked that this instance may still serve.
const AVAILABILITY_INTERVAL: Duration = Duration::from_millis(100);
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
/// The cluster's audit has one thread for writing, one for clients' queries, and one for this host's users.
const AUDIT_THREADS: usize = 3;

/// A running authority. It stops when dropped.
pub struct AuthorityService {
    address: SocketAddr,
    _runtime: Runtime,
    _exporter: Option<Exporter>,
    _sweeper: Worker,
    _auditor: Worker,
}

impl AuthorityService {
    /// Opens the state that `config` names, or creates it on a host that has had none, and starts to serve.
    pub fn start(config: Config, host_clock: Arc<dyn Clock>) -> Result<Self> {
        let waker = Waker::new()?;
        let api = Arc::new(Api::open(config, host_clock, waker.clone())?);
        let mut exporter = None;
        if let Some(address) = api.config.authority.metrics {
            let api = api.clone();
            let started = Exporter::start(address, move || api.metrics());
            exporter = Some(started.map_err(|error| Error::Listen(address, error))?);
        }
        let runtime = Builder::new_multi_thread()
            .max_blocking_threads(2 * MAX_SIGNERS + AUDIT_THREADS)
            .enable_all()
            .build()?;
        let _context = runtime.enter();
        let listener = match api.config.authority.listen {
            Some(address) => listen(address)?,
            None => listen((Ipv6Addr::UNSPECIFIED, PORT).into())
                .or_else(|_| listen((Ipv4Addr::UNSPECIFIED, PORT).into()))?,
        };
        let address = listener.local_addr()?;
        let swept = api.clone();
        let _sweeper = Worker::spawn_with("authkey-sweep", waker, move |context| {
            Sweeper::run(swept, context)
        })?;
        let audited = api.clone();
        let _auditor =
            Worker::spawn("authkey-audit", move |context| audited.keep_cluster_audit(context))?;
        user_socket::start(&api);
        let server = Arc::new(Server {
            sends_keepalives: api.config.authority.database.is_some(),
            api,
            limiter: Mutex::default(),
            signers: Semaphore::new(MAX_SIGNERS).into(),
            audit_writer: Semaphore::new(1).into(),
            audit_reader: Semaphore::new(1).into(),
            outage: watch::Sender::new(None),
        });
        runtime.spawn(server.clone().announce_outages());
        runtime.spawn(server.accept(listener));
        Ok(Self { address, _runtime: runtime, _exporter: exporter, _sweeper, _auditor })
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

struct Server {
    api: Arc<Api>,
    limiter: Mutex<ConnectionLimiter>,
    signers: Arc<Semaphore>,
    audit_writer: Arc<Semaphore>,
    audit_reader: Arc<Semaphore>,
    /// Where there are other instances, a client must soon notice that this one has gone silent.
    sends_keepalives: bool,
    /// Why this instance can't serve, if it can't.
    outage: watch::Sender<Option<String>>,
}

impl Server {
    async fn announce_outages(self: Arc<Self>) {
        loop {
            sleep(AVAILABILITY_INTERVAL).await;
            let outage = self.api.availability.check().err();
            if *self.outage.borrow() != outage {
                self.outage.send_replace(outage);
            }
        }
    }

    /// Waits until this instance can't serve, and gives the response that sends a client elsewhere.
    async fn next_outage(&self) -> Response {
        let mut outages = self.outage.subscribe();
        let why = outages.wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
        Response::Unavailable(why.unwrap_or_default())
    }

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
        let mut stream =
            permit.run_until_evicted(timeout(HANDSHAKE_TIMEOUT, handshake)).await?.ok()?.ok()?;
        let claim = Claim::read(stream.get_ref().1.peer_certificates());
        let arrived = Instant::now().into();
        let authenticated = tokio::select! {
            biased;
            outage = self.next_outage() => Err(outage),
            outcome = blocking(&self.api, move |api| api.authenticate(claim, from, arrived)) => {
                outcome.ok()?.map_err(Error::into_response)
            }
        };
        let connection = match authenticated {
            Ok(connection) => connection,
            Err(outage) => return permit.run_until_evicted(send(&mut stream, &outage)).await?.ok(),
        };
        drop(permit);
        let permit = acquire(connection.principal());
        permit.run_until_evicted(self.serve_requests(stream, connection)).await?.ok()
    }

    async fn serve_requests(
        &self,
        mut stream: TlsStream<TcpStream>,
        mut connection: Connection,
    ) -> io::Result<()> {
        let (max_requests, max_len) = match connection.principal() {
            Principal::Anonymous(_) => (MAX_ANONYMOUS_REQUESTS, 16 << 10),
            Principal::Node(_) => (u32::MAX, MAX_NODE_REQUEST_LEN),
            Principal::Identity(_) => (u32::MAX, frame::MAX_LEN),
        };
        send(&mut stream, &Response::Ready { sends_keepalives: self.sends_keepalives }).await?;
        let mut rate = RateLimiter::new(MAX_REQUEST_BURST, REQUEST_INTERVAL);
        for _ in 0..max_requests {
            let request = timeout(MESSAGE_TIMEOUT, receive(&mut stream, max_len)).await??;
            let delay = rate.reserve(Instant::now().into());
            if !delay.is_zero() {
                sleep(delay).await;
            }
            let mut answer = pin!(self.answer(connection, request));
            let response;
            (response, connection) = loop {
                tokio::select! {
                    answered = &mut answer => break answered?,
                    () = sleep(KEEPALIVE_INTERVAL), if self.sends_keepalives => {
                        send(&mut stream, &Response::Keepalive).await?;
                    }
                    // A client sends nothing while it waits, so it has hung up. A backlog would never
                    // clear if such clients were served.
                    _ = stream.read_u8() => return Ok(()),
                }
            };
            send(&mut stream, &response).await?;
        }
        Ok(())
    }

    async fn answer(
        &self,
        mut connection: Connection,
        mut request: Request,
    ) -> io::Result<(Response, Connection)> {
        let turns = match request {
            Request::Node(NodeRequest::Grant(..) | NodeRequest::Certify) => Some(&self.signers),
            Request::Node(NodeRequest::Upload(_) | NodeRequest::ReportHealth(_)) => {
                Some(&self.audit_writer)
            }
            Request::Node(NodeRequest::Audit(..)) | Request::Admin(AdminRequest::Audit(_)) => {
                Some(&self.audit_reader)
            }
            _ => None,
        };
        let turn = Arc::new(match turns {
            Some(turns) => turns.clone().acquire_owned().await.ok(),
            None => None,
        });
        let asked = Instant::now();
        loop {
            // The work goes on if the client hangs up, so it must keep the turn.
            let turn = turn.clone();
            let handle = move |api: &Api| {
                let _turn = turn;
                (api.handle(&mut connection, request), connection)
            };
            let reply;
            (reply, connection) = blocking(&self.api, handle).await?;
            request = match reply {
                Reply::Now(response) => return Ok((response, connection)),
                Reply::Later(pause, retry) => {
                    sleep(pause).await;
                    retry
                }
                Reply::AwaitChange { mut changed, max_wait, retry } => tokio::select! {
                    waited = timeout_at(asked + max_wait, changed.changed()) => match waited {
                        Ok(_) => retry,
                        Err(_) => return Ok((Response::Unchanged(self.api.clock.now()), connection)),
                    },
                    outage = self.next_outage() => return Ok((outage, connection)),
                },
                Reply::AwaitQuote { quoted, finish } => {
                    let values = timeout(QUOTE_TIMEOUT, quoted).await.ok().and_then(Result::ok);
                    return Ok((
                        blocking(&self.api, move |api| finish(api, values)).await?,
                        connection,
                    ));
                }
            };
        }
    }
}

async fn receive(stream: &mut TlsStream<TcpStream>, max_len: usize) -> io::Result<Request> {
    let mut body = vec![0; frame::length(stream.read_u32().await?, max_len)?];
    stream.read_exact(&mut body).await?;
    frame::decode(&body)
}

async fn send(stream: &mut TlsStream<TcpStream>, response: &Response) -> io::Result<()> {
    let write = async {
        stream.write_all(&frame::encode(response)?).await?;
        stream.flush().await
    };
    timeout(MESSAGE_TIMEOUT, write).await?
}

//! The port, and the conversation on each link.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use authkey_cluster::config::PORT;
use authkey_cluster::wire::{NodeRequest, Request, Response};
use authkey_io::frame;
use authkey_proto::RateLimiter;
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

use crate::Error;
use crate::desk::{Desk, Reply, Visit, Wait};
use crate::lobby::{Lobby, Party};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// For a request to arrive, or a response to be taken. A TPM may be at work meanwhile.
const TURN_TIME: Duration = Duration::from_secs(120);
/// How long a node has to make a quote for an administrator.
const QUOTE_TIME: Duration = Duration::from_secs(15);
const SWEEP: Duration = Duration::from_millis(500);
/// The pause when the system is out of descriptors or memory.
const BACK_OFF: Duration = Duration::from_millis(50);
/// A node's link carries this many requests at once, and then one each `PACE`.
const BURST: u32 = 1024;
const PACE: Duration = Duration::from_millis(1);
/// An enrolment takes two.
const STRANGER_REQUESTS: u32 = 2;
/// How many requests are signed at once. That may be a TPM's work, so as many threads again are
/// kept for the rest, revocations among them.
const SIGNERS: usize = 4;

type Stream = TlsStream<TcpStream>;

pub(crate) struct Server {
    address: SocketAddr,
    _runtime: Runtime,
}

impl Server {
    pub(crate) fn start(address: Option<SocketAddr>, desk: Arc<Desk>) -> Result<Self, Error> {
        let runtime =
            Builder::new_multi_thread().max_blocking_threads(2 * SIGNERS).enable_all().build()?;
        let _context = runtime.enter();
        let listener = match address {
            Some(address) => listen(address),
            None => listen((Ipv6Addr::UNSPECIFIED, PORT).into())
                .or_else(|_| listen((Ipv4Addr::UNSPECIFIED, PORT).into())),
        }?;
        let address = listener.local_addr()?;
        runtime.spawn(sweep(desk.clone()));
        runtime.spawn(accept(listener, desk));
        Ok(Self { address, _runtime: runtime })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }
}

fn listen(address: SocketAddr) -> Result<TcpListener, Error> {
    let open = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(u16::MAX.into())
    };
    open().map_err(|error| Error::Listen(address, error))
}

async fn sweep(desk: Arc<Desk>) {
    let mut last_failure = None;
    loop {
        sleep(SWEEP).await;
        let desk = desk.clone();
        let failure = spawn_blocking(move || desk.sweep().err().map(|it| it.to_string())).await;
        let failure = failure.ok().flatten();
        if let Some(why) = &failure
            && failure != last_failure
        {
            error!("{why}");
        }
        last_failure = failure;
    }
}

async fn accept(listener: TcpListener, desk: Arc<Desk>) {
    let (lobby, signers) = (Arc::new(Lobby::default()), Arc::new(Semaphore::new(SIGNERS)));
    loop {
        match listener.accept().await {
            Ok((socket, from)) => drop(tokio::spawn(serve(
                socket,
                from,
                desk.clone(),
                lobby.clone(),
                signers.clone(),
            ))),
            Err(_) => sleep(BACK_OFF).await,
        }
    }
}

/// However a link ends, its caller sees that and may call again.
async fn serve(
    socket: TcpStream,
    from: SocketAddr,
    desk: Arc<Desk>,
    lobby: Arc<Lobby>,
    signers: Arc<Semaphore>,
) -> Option<()> {
    let from = SocketAddr::new(from.ip().to_canonical(), from.port());
    socket.set_nodelay(true).ok()?;
    let ticket = lobby.enter(Party::Stranger(from.ip()), Instant::now().into());
    let acceptor = TlsAcceptor::from(desk.tls());
    let stream =
        ticket.during(timeout(HANDSHAKE_TIME, acceptor.accept(socket))).await?.ok()?.ok()?;
    let (claim, theirs) = (Claim::read(stream.get_ref().1.peer_certificates()), desk.clone());
    let visit = spawn_blocking(move || theirs.receive(claim, from)).await.ok()?;
    drop(ticket);
    let ticket = lobby.enter(visit.party(), Instant::now().into());
    ticket.during(converse(stream, visit, desk, &signers)).await?.ok()
}

async fn converse(
    mut stream: Stream,
    mut visit: Visit,
    desk: Arc<Desk>,
    signers: &Semaphore,
) -> io::Result<()> {
    let (requests, limit) = match visit.party() {
        Party::Stranger(_) => (STRANGER_REQUESTS, 16 << 10),
        Party::Node(_) => (u32::MAX, 1 << 20),
        Party::Identity(_) => (u32::MAX, frame::MAX_LEN),
    };
    let mut limiter = RateLimiter::new(BURST, PACE);
    for _ in 0..requests {
        let mut request = timeout(TURN_TIME, receive(&mut stream, limit)).await??;
        let delay = limiter.reserve(Instant::now().into());
        if !delay.is_zero() {
            sleep(delay).await;
        }
        let turn = match request {
            Request::Node(NodeRequest::Grant(..) | NodeRequest::Certify) => tokio::select! {
                turn = signers.acquire() => turn.ok(),
                // Were those who have given up still served, a backlog would never clear.
                _ = stream.read_u8() => return Ok(()),
            },
            _ => None,
        };
        let asked = Instant::now();
        let response = loop {
            let (theirs, reply) =
                (desk.clone(), move |desk: &Desk| (desk.answer(&mut visit, request), visit));
            let reply = spawn_blocking(move || reply(&theirs)).await?;
            visit = reply.1;
            match reply.0 {
                Reply::Now(response) => break response,
                Reply::NoNews(Wait { mut bell, at_most, again }) => tokio::select! {
                    rung = timeout_at(asked + at_most, bell.changed()) => match rung {
                        Ok(_) => request = again,
                        Err(_) => break desk.no_news(),
                    },
                    // A caller that waits says nothing, so it has hung up.
                    _ = stream.read_u8() => return Ok(()),
                },
                Reply::AfterQuote(quoted, finish) => {
                    let (state, desk) = (timeout(QUOTE_TIME, quoted).await, desk.clone());
                    break spawn_blocking(move || finish(&desk, state.ok().and_then(Result::ok)))
                        .await?;
                }
            }
        };
        drop(turn);
        timeout(TURN_TIME, send(&mut stream, &response)).await??;
    }
    Ok(())
}

async fn receive(stream: &mut Stream, limit: usize) -> io::Result<Request> {
    let mut body = vec![0; frame::length(stream.read_u32().await?, limit)?];
    stream.read_exact(&mut body).await?;
    frame::decode(&body)
}

async fn send(stream: &mut Stream, response: &Response) -> io::Result<()> {
    stream.write_all(&frame::encode(response)?).await?;
    stream.flush().await
}

//! Serves `GET /metrics`.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle, ScopedJoinHandle};
use std::time::{Duration, Instant};

/// The longest request, and the most headers in it.
const MAX_REQUEST: usize = 8 * 1024;
const MAX_HEADERS: usize = 64;
/// One more client takes the place of the oldest, so that stalled ones keep nobody out.
const MAX_CLIENTS: usize = 16;
/// How long a client has to send its request, and then to take the answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// The wait after a failure to accept, as when descriptors run out.
const PAUSE: Duration = Duration::from_millis(100);

type Render = dyn Fn() -> String + Send + Sync;

/// An HTTP server for Prometheus. It stops when dropped.
#[derive(Debug)]
pub struct Exporter {
    address: SocketAddr,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Debug)]
struct Shared {
    listener: TcpListener,
    stopped: AtomicBool,
}

impl Exporter {
    /// Listens on `address`, and answers each request with what `render` gives then.
    pub fn start(
        address: SocketAddr,
        render: impl Fn() -> String + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared { listener, stopped: AtomicBool::new(false) });
        let theirs = Arc::clone(&shared);
        let thread =
            thread::Builder::new().name("metrics".into()).spawn(move || serve(&theirs, &render))?;
        Ok(Self { address, shared, thread: Some(thread) })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        // This ends a blocked `accept`.
        let _ = rustix::net::shutdown(&self.shared.listener, rustix::net::Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve(shared: &Shared, render: &Render) {
    let dismiss = |(stream, thread): (Arc<TcpStream>, ScopedJoinHandle<'_, ()>)| {
        let _ = stream.shutdown(Shutdown::Both);
        let _ = thread.join();
    };
    thread::scope(|scope| {
        let mut clients = VecDeque::<(_, ScopedJoinHandle<'_, ()>)>::new();
        loop {
            let accepted = shared.listener.accept();
            if shared.stopped.load(Ordering::SeqCst) {
                break;
            }
            clients.retain(|(_, thread)| !thread.is_finished());
            let Ok((stream, _)) = accepted else {
                thread::sleep(PAUSE);
                continue;
            };
            if clients.len() == MAX_CLIENTS {
                clients.drain(..1).for_each(dismiss);
            }
            let stream = Arc::new(stream);
            let theirs = Arc::clone(&stream);
            let thread = thread::Builder::new().spawn_scoped(scope, move || {
                // A client that fails harms only itself.
                let _ = answer(&theirs, render);
                let _ = theirs.shutdown(Shutdown::Both);
            });
            clients.extend(thread.map(|thread| (stream, thread)));
        }
        clients.into_iter().for_each(dismiss);
    });
}

fn answer(mut stream: &TcpStream, render: &Render) -> io::Result<()> {
    let (status, body) = match read_request(stream)? {
        Ok(()) => ("200 OK", render()),
        Err(status) => (status, "only GET /metrics is served here\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    let (mut rest, deadline) = (response.as_bytes(), Instant::now() + PATIENCE);
    while !rest.is_empty() {
        stream.set_write_timeout(Some(time_left(deadline)?))?;
        rest = &rest[uninterrupted(stream.write(rest))?..];
    }
    Ok(())
}

/// Gives the status with which to refuse the request, if any.
fn read_request(mut stream: &TcpStream) -> io::Result<Result<(), &'static str>> {
    let (mut bytes, mut len, deadline) = ([0; MAX_REQUEST], 0, Instant::now() + PATIENCE);
    while len < MAX_REQUEST {
        stream.set_read_timeout(Some(time_left(deadline)?))?;
        len += match stream.read(&mut bytes[len..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => uninterrupted(read)?,
        };
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&bytes[..len]);
        let path = request.path.and_then(|target| target.split('?').next());
        return Ok(match parsed {
            Ok(httparse::Status::Partial) => continue,
            Err(_) => Err("400 Bad Request"),
            Ok(_) if request.method != Some("GET") => Err("405 Method Not Allowed"),
            Ok(_) if path != Some("/metrics") => Err("404 Not Found"),
            Ok(_) => Ok(()),
        });
    }
    Ok(Err("431 Request Header Fields Too Large"))
}

/// A signal interrupts a socket that has a timeout, whatever its handler asked for.
fn uninterrupted(moved: io::Result<usize>) -> io::Result<usize> {
    match moved {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
        moved => moved,
    }
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut.into())
}

//! Serves `GET /metrics`.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use authkey_io::{Worker, WorkerContext};
use authkey_proto::{PeerTable, PendingPeer};
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;

/// The longest request, and the most headers in it.
const MAX_REQUEST: usize = 8 * 1024;
const MAX_HEADERS: usize = 64;
/// One more client evicts an older one, so that stalled ones keep nobody out.
const MAX_CLIENTS: usize = 16;
/// How long a client has to send its request and take the answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// The wait after a failure to accept, as when descriptors run out.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

type Render = dyn Fn() -> String + Send + Sync;

/// An HTTP server for Prometheus. It stops when dropped.
#[derive(Debug)]
pub struct Exporter {
    address: SocketAddr,
    _worker: Worker,
}

impl Exporter {
    /// Listens on `address`, and answers each request with what `render` gives then.
    pub fn start(
        address: SocketAddr,
        render: impl Fn() -> String + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let _worker = Worker::spawn("metrics", move |context| serve(&listener, &render, context))?;
        Ok(Self { address, _worker })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

/// A client's socket, and the thread that answers it. Dropping it ends both.
struct Client<'scope> {
    stream: Arc<TcpStream>,
    thread: Option<thread::ScopedJoinHandle<'scope, ()>>,
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn serve(listener: &TcpListener, render: &Render, context: &WorkerContext) {
    thread::scope(|scope| {
        let mut clients = PeerTable::<SocketAddr, Client<'_>>::new(MAX_CLIENTS);
        while !context.is_stopping() {
            context.wait_until(&[listener.as_fd()], clients.next_deadline());
            clients.remove_expired(Instant::now());
            clients.retain(|client| {
                client.value.thread.as_ref().is_some_and(|thread| !thread.is_finished())
            });
            let (stream, from) = match listener.accept() {
                Ok((stream, from)) => (Arc::new(stream), from),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Err(_) => {
                    context.sleep(ACCEPT_BACKOFF);
                    continue;
                }
            };
            let shared = Arc::clone(&stream);
            let thread = thread::Builder::new().spawn_scoped(scope, move || {
                // A client that fails harms only itself.
                let _ = answer(&shared, render);
                let _ = shared.shutdown(Shutdown::Both);
            });
            let value = Client { stream, thread: thread.ok() };
            clients.insert(PendingPeer {
                key: from,
                source: from.ip(),
                expires: Instant::now() + CLIENT_TIMEOUT,
                value,
            });
        }
    });
}

fn answer(mut stream: &TcpStream, render: &Render) -> io::Result<()> {
    let (status, body) = match read_request(stream)? {
        Ok(()) => ("200 OK", render()),
        Err(status) => (status, "only GET /metrics is served here\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {CONTENT_TYPE}\r\nContent-Length: {}\r\n\
         Allow: GET\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes())
}

/// Gives the status with which to refuse the request, if any.
fn read_request(mut stream: &TcpStream) -> io::Result<Result<(), &'static str>> {
    let mut bytes = [0; MAX_REQUEST];
    let mut len = 0;
    while len < MAX_REQUEST {
        len += match stream.read(&mut bytes[len..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => read?,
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

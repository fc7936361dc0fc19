//! A network, a policy for it, and a way to see which frames get through.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use authkey_filter::{Backend, Filter, Layout, Path, Paths};
use authkey_net::Port;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrAny};

use crate::frame::Frame;
use crate::network::{Network, Place, TIMEOUT};

pub type NewBackend = fn() -> Box<dyn Backend>;

pub fn layout_of(ports: Vec<Port>) -> Layout {
    let allow = r#"[
        {"network": "10.0.0.0/16", "protocol": "tcp", "port": 22},
        {"network": "10.1.0.0/24", "protocol": "tcp", "port": 2049, "opened-by": "host"},
        {"network": "10.1.0.0/24", "protocol": "udp", "port": 53},
        {"network": "10.1.0.0/24", "protocol": "tcp", "port": "60001-63000", "opened-by": "network"},
        {"network": "10.2.0.0/24"},
        {"network": "10.3.0.1/32", "protocol": "roce"},
        {"network": "10.0.0.8/32", "protocol": "roce"},
        {"network": "fd02::/64"},
        {"network": "fe80::99/128", "protocol": "icmp"}
    ]"#;
    let fabric = ["10.0.0.0/16", "fd00::/64"].map(|network| network.parse().unwrap());
    Layout::new(ports, fabric.into(), serde_json::from_str(allow).unwrap()).unwrap()
}

pub fn layout() -> Layout {
    layout_of(vec![Place::A.bound(), Place::B.bound()])
}

pub fn lasting(paths: impl IntoIterator<Item = Path>, seconds: u64) -> Paths {
    let end = SystemTime::now() + Duration::from_secs(seconds);
    paths.into_iter().map(|path| (path, end)).collect()
}

pub fn guard(backend: Box<dyn Backend>, paths: Paths) -> Filter {
    let mut filter = Filter::start(backend, layout()).unwrap();
    filter.replace(layout(), paths).unwrap();
    filter
}

struct PacketSocket {
    socket: OwnedFd,
    interface: SocketAddrAny,
}

impl PacketSocket {
    fn new(network: &Network, at: Place) -> Self {
        let (socket, interface) = network.packet_socket(at);
        set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT)).unwrap();
        Self { socket, interface }
    }

    /// Sends the frame with a new mark as its padding.
    fn send(&self, frame: &Frame) -> [u8; 8] {
        static NEXT: AtomicU64 = AtomicU64::new(0xa5a5 << 48);
        let mark = NEXT.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        self.send_bytes(&[&frame.bytes()[..], &mark].concat());
        mark
    }

    fn send_bytes(&self, bytes: &[u8]) {
        net::sendto(&self.socket, bytes, SendFlags::empty(), &self.interface).unwrap();
    }

    fn next_mark(&self) -> Option<[u8; 8]> {
        let mut bytes = [0; 2048];
        loop {
            match net::recv(&self.socket, &mut bytes, RecvFlags::empty()) {
                Err(rustix::io::Errno::INTR) => {}
                other => return bytes[..other.ok()?.0].last_chunk().copied(),
            }
        }
    }
}

pub struct Testbed {
    sockets: [PacketSocket; 3],
    network: Network,
}

impl Testbed {
    /// Moves this thread, and what it starts from now on, to the bridge's namespace.
    pub fn new() -> Self {
        let network = Network::new();
        Self { sockets: Place::ALL.map(|at| PacketSocket::new(&network, at)), network }
    }

    /// Runs `work` in a host's namespace.
    pub fn run<T: Send>(&self, at: Place, work: impl FnOnce() -> T + Send) -> T {
        self.network.run(at, work)
    }

    fn at(&self, at: Place) -> &PacketSocket {
        &self.sockets[at as usize - 1]
    }

    /// Sends `frame` and then `control`, which must arrive, and says whether `frame` did. Both go
    /// through the same queues, so nothing waits for a frame that isn't coming.
    pub fn arrives_before(&self, frame: &Frame, control: &Frame) -> bool {
        assert_eq!(frame.to, control.to);
        let (first, second) =
            (self.at(frame.from).send(frame), self.at(control.from).send(control));
        let mut arrived = false;
        loop {
            match self.at(frame.to).next_mark() {
                None => panic!("the control was lost: {control:02x?}"),
                Some(mark) if mark == second => return arrived,
                Some(mark) => arrived |= mark == first,
            }
        }
    }

    /// The same, with ARP as the control.
    pub fn arrives(&self, frame: &Frame) -> bool {
        self.arrives_before(frame, &Frame::between(frame.from, frame.to).arp())
    }

    /// Sends `frame` without pause while `work` runs, from another processor if there is one, and
    /// says whether any copy arrived.
    pub fn leaks_during(&self, frame: &Frame, work: impl FnOnce()) -> bool {
        const MARK: [u8; 8] = *b"a stream";
        let (bytes, socket) = ([&frame.bytes()[..], &MARK].concat(), self.at(frame.from));
        let (done, started) = (AtomicBool::new(false), Instant::now());
        thread::scope(|scope| {
            scope.spawn(|| {
                self.network.leave_processor();
                while !done.load(Ordering::Relaxed) && started.elapsed() < 2 * TIMEOUT {
                    socket.send_bytes(&bytes);
                }
            });
            work();
            done.store(true, Ordering::Relaxed);
        });
        let control = socket.send(&Frame::between(frame.from, frame.to).arp());
        let mut marks = std::iter::from_fn(|| self.at(frame.to).next_mark());
        marks.find(|mark| [MARK, control].contains(mark)).expect("the control was lost") == MARK
    }

    /// For when nothing at all may get through: waits half a second for the frame.
    pub fn is_lost(&self, frame: &Frame) -> bool {
        let (mark, socket) = (self.at(frame.from).send(frame), self.at(frame.to));
        set_socket_timeout(&socket.socket, Timeout::Recv, Some(TIMEOUT / 20)).unwrap();
        let arrived = std::iter::from_fn(|| socket.next_mark()).any(|seen| seen == mark);
        set_socket_timeout(&socket.socket, Timeout::Recv, Some(TIMEOUT)).unwrap();
        !arrived
    }
}

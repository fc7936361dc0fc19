//! A bridge with two hosts and a wire, each in a namespace that ends with the test.

use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use authkey_filter::Path;
use authkey_net::Port;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrAny, SocketType};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::namespace::{Namespace, feed, ip};

pub const TIMEOUT: Duration = Duration::from_secs(10);

/// A host or the wire, and the last part of its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    A = 1,
    B = 2,
    Wire = 3,
}

impl Place {
    pub const ALL: [Self; 3] = [Self::A, Self::B, Self::Wire];

    pub fn port(self) -> &'static str {
        ["a", "b", "wire"][self as usize - 1]
    }

    pub fn mac(self) -> [u8; 6] {
        [2, 0, 0, 0, 0, self as u8]
    }

    pub fn bound(self) -> Port {
        let n = self as u8;
        Port {
            interface: self.port().parse().unwrap(),
            macs: [format!("02:00:00:00:00:0{n}").parse().unwrap()].into(),
            addresses: [[10, 0, 0, n].into(), format!("fd00::{n}").parse().unwrap()].into(),
            vlans: [5.try_into().unwrap()].into(),
        }
    }

    pub fn path(self, peer: &str) -> Path {
        Path { port: self.port().parse().unwrap(), peer: peer.parse().unwrap() }
    }
}

pub struct Network {
    namespaces: [Namespace; 3],
    _bridge: Namespace,
    /// The processors that this thread could use, and no longer does.
    elsewhere: CpuSet,
}

impl Network {
    /// Moves this thread, and what it starts from now on, to the bridge's namespace.
    pub fn new() -> Self {
        let bridge = Namespace::new();
        bridge.enter();
        // On one processor, frames stay in order.
        let (mut here, mut elsewhere) = (CpuSet::new(), sched_getaffinity(None).unwrap());
        let processor = sched_getcpu();
        here.set(processor);
        elsewhere.unset(processor);
        sched_setaffinity(None, &here).unwrap();
        // Where it is built in, it would cut the marks off.
        for table in ["iptables", "ip6tables", "arptables"] {
            let _ = fs::write(format!("/proc/sys/net/bridge/bridge-nf-call-{table}"), "0");
        }
        let mut links = String::from(
            "link add BRIDGE address 02:00:00:00:00:09 type bridge mcast_snooping 0\n\
             link set BRIDGE addrgenmode none\nlink set BRIDGE up\n",
        );
        let mut table = String::new();
        let namespaces = Place::ALL.map(|at| {
            let namespace = Namespace::new();
            let (port, mac, pid) =
                (at.port(), format!("02:00:00:00:00:0{}", at as u8), namespace.pid());
            links += &format!(
                "link add name {port} type veth peer name eth0 address {mac} netns {pid}\n\
                 link set dev {port} addrgenmode none master BRIDGE\nlink set dev {port} up\n"
            );
            table += &format!(
                "link set dev {port} learning off\nfdb add {mac} dev {port} master static\n"
            );
            namespace
        });
        ip(&links);
        feed("bridge", &["-batch", "-"], &table);
        let network = Self { namespaces, _bridge: bridge, elsewhere };
        for at in Place::ALL {
            network.run(at, || ip("link set eth0 addrgenmode none\nlink set eth0 up"));
        }
        for at in Place::ALL {
            await_forwarding(at);
        }
        network
    }

    /// Moves this thread to the other processors, if there are any.
    pub fn leave_processor(&self) {
        if self.elsewhere.count() > 0 {
            sched_setaffinity(None, &self.elsewhere).unwrap();
        }
    }

    /// Runs `work` in a host's namespace.
    pub fn run<T: Send>(&self, at: Place, work: impl FnOnce() -> T + Send) -> T {
        self.namespaces[at as usize - 1].run(work)
    }

    /// A socket that receives all of a host's frames, and the address through which to send some.
    pub fn packet_socket(&self, at: Place) -> (OwnedFd, SocketAddrAny) {
        self.run(at, || {
            ip("address add 192.0.2.1/24 dev eth0");
            let socket = net::socket(AddressFamily::PACKET, SocketType::RAW, Some(net::eth::ALL));
            let socket = socket.unwrap();
            // Safe Rust can't make a packet socket's address, but can learn it from any frame.
            let udp = UdpSocket::bind("192.0.2.1:0").unwrap();
            udp.set_broadcast(true).unwrap();
            udp.send_to(b"", "192.0.2.255:9").unwrap();
            let (.., interface) = net::recvfrom(&socket, &mut [0; 64], RecvFlags::empty()).unwrap();
            (socket, interface.unwrap())
        })
    }
}

/// The kernel may take a second to notice that a link is up.
pub fn await_forwarding(at: Place) {
    let forwarding = || {
        let shown = Command::new("bridge").args(["link", "show", "dev", at.port()]).output();
        String::from_utf8_lossy(&shown.unwrap().stdout).contains("state forwarding")
    };
    let started = Instant::now();
    while !forwarding() {
        assert!(started.elapsed() < TIMEOUT, "{} is not forwarding", at.port());
        thread::sleep(Duration::from_millis(50));
    }
}

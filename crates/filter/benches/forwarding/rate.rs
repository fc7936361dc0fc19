//! Frames a second through a bridge, under each policy.
//!
//! A frame crosses both veths and the bridge inside the call that sends it. So the sender's
//! processor time is the whole cost, and other work on the machine adds little to it.

use std::fs;
use std::io::IoSlice;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, MMsgHdr, SendAncillaryBuffer, SendFlags, SocketType};
use rustix::time::{ClockId, clock_gettime};

use crate::frame::Frame;
use crate::network::Network;
use crate::network::Place::{self, A, Wire};
use crate::policy::{self, HOSTS, JOBS};
use crate::spread::Spread;

const TARGET: f64 = 0.95;
const ROUNDS: usize = 40;
/// Frames in one system call.
const BATCH: usize = 250;
/// Has no factor in common with `HOSTS`, so that it visits them all, in no helpful order.
const STRIDE: usize = 3889;

/// A bridge of its own, so that the policies can take turns every few milliseconds.
struct Bridge(Network);

impl Bridge {
    /// With paths to so many hosts, or with no rules.
    fn new(hosts: Option<usize>) -> Self {
        let network = Network::new();
        if let Some(hosts) = hosts {
            policy::guard(hosts);
        }
        Self(network)
    }

    fn socket(&self, at: Place) -> OwnedFd {
        let (_, interface) = self.0.packet_socket(at);
        let new = || net::socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
        let socket = self.0.run(at, new);
        net::bind(&socket, &interface).unwrap();
        socket
    }

    /// How many frames the host's interface has received.
    fn received(&self, at: Place) -> usize {
        let table = self.0.run(at, || fs::read_to_string("/proc/thread-self/net/dev").unwrap());
        let (_, counts) = table.split_once("eth0:").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

/// One frame for each of `HOSTS`, spread over the first `peers` of them.
fn frames(from: Place, to: Place, family: usize, peers: usize) -> Vec<Vec<u8>> {
    let own = if family == 0 { Frame::between(from, to) } else { Frame::between(from, to).v6() };
    let frame = |index: usize| {
        let peer = policy::addresses(index * STRIDE % peers)[family].to_string();
        if from == A { own.dst(&peer) } else { own.src(&peer) }.bytes()
    };
    (0..HOSTS).map(frame).collect()
}

/// Sends the frames, and returns millions a second.
fn send(socket: &OwnedFd, frames: &[Vec<u8>]) -> f64 {
    let slices: Vec<_> = frames.iter().map(|frame| [IoSlice::new(frame)]).collect();
    let mut controls: Vec<_> = frames.iter().map(|_| SendAncillaryBuffer::default()).collect();
    let messages = slices.iter().zip(&mut controls);
    let mut messages: Vec<_> = messages.map(|(slice, none)| MMsgHdr::new(slice, none)).collect();
    let started = clock_gettime(ClockId::ThreadCPUTime);
    for batch in messages.chunks_mut(BATCH) {
        assert_eq!(net::sendmmsg(socket, batch, SendFlags::empty()), Ok(batch.len()));
    }
    let spent = clock_gettime(ClockId::ThreadCPUTime) - started;
    frames.len() as f64 / (spent.tv_sec as f64 * 1e6 + spent.tv_nsec as f64 / 1e3)
}

pub fn report() {
    let bridges = [None, Some(1), Some(1), Some(HOSTS)].map(Bridge::new);
    // Each column's bridge, and over how many peers its frames are spread.
    let columns = [(0, 1), (1, 1), (2, 1), (3, 1), (3, HOSTS)];
    println!(
        "## Forwarding\n\n\
         Millions of minimal RoCEv2 frames through a bridge, for each second of one processor's time; sending and\n\
         receiving are included. The empty policy has the rules and one peer. The full one has {JOBS} jobs and {HOSTS}\n\
         hosts, each with two addresses, and all on the measured port. The policies take {ROUNDS} turns, each of\n\
         {HOSTS} frames to warm up and as many measured.\n\
         Ratios are to the empty policy in the same turn; each cell is a median with its quartiles. A second\n\
         bridge with the empty policy shows the noise. The target is {TARGET}x.\n\n\
         | Frames | Empty policy | No rules | Empty again | Full, one peer | Full, every peer in turn |\n\
         |---|--:|--:|--:|---|---|"
    );
    for (way, from, to) in [("from", A, Wire), ("to", Wire, A)] {
        let sockets = bridges.each_ref().map(|bridge| bridge.socket(from));
        for (family, name) in ["IPv4", "IPv6"].into_iter().enumerate() {
            let frames = columns.map(|(_, peers)| frames(from, to, family, peers));
            let before = bridges.each_ref().map(|bridge| bridge.received(to));
            let mut rounds = vec![columns.map(|_| 0.0); ROUNDS];
            for (round, rates) in rounds.iter_mut().enumerate() {
                for column in (0..columns.len()).map(|turn| (round + turn) % columns.len()) {
                    let pass = || send(&sockets[columns[column].0], &frames[column]);
                    // The first pass fills the caches, as a steady stream would.
                    [_, rates[column]] = [pass(), pass()];
                }
            }
            for (index, bridge) in bridges.iter().enumerate() {
                let turns = columns.iter().filter(|(of, _)| *of == index).count() * ROUNDS;
                assert!(
                    bridge.received(to) - before[index] >= 2 * turns * HOSTS,
                    "frames were lost"
                );
            }

            let ratio =
                |column: usize| Spread::of(rounds.iter().map(|rates| rates[column] / rates[1]));
            let judged = |ratio: Spread| {
                let verdict = if ratio.median >= TARGET { "met" } else { "**missed**" };
                format!("{} {verdict}", ratio.cell(3))
            };
            println!(
                "| {name} {way} the host | {} | {} | {} | {} | {} |",
                Spread::of(rounds.iter().map(|rates| rates[1])).cell(2),
                ratio(0).cell(3),
                ratio(2).cell(3),
                judged(ratio(3)),
                judged(ratio(4))
            );
        }
    }
}

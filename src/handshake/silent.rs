//! Bounds the sockets that a listener has accepted, but on which no request has come.
//!
//! See `Quirks::keeps_silent_sockets`. The core watches them in the epoll set of the listener's queue,
//! which the kernel lists for us. It opens and closes them only while that queue is read, which the
//! event loop alone does. So none of their numbers can be reused during a sweep.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use authkey_proto::{PeerTable, PendingPeer};
use rustix::process::{Resource, getrlimit};

use super::listener::Listening;
use super::quarantine::STRANGER_TIMEOUT;
use crate::sockets::{EpollSet, Socket};

/// The most silent sockets that strangers can have, if descriptors are plentiful. An honest knock is
/// silent for a moment too, and a large job's start brings thousands.
const MAX_SILENT: u64 = 4096;
/// Otherwise they can have one in this many descriptors.
const DESCRIPTORS_PER_SILENT: u64 = 8;
/// How soon a sweep follows a read of a listener's queue.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
/// How soon a sweep follows one that has left silent sockets, if nothing else happens.
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Sweeper {
    /// The reads since the last sweep. Each may have accepted one socket.
    reads: usize,
    deadline: Option<Instant>,
}

impl Sweeper {
    pub fn count_read(&mut self) {
        if self.reads == 0 {
            self.deadline = Some(Instant::now() + SWEEP_INTERVAL);
        }
        self.reads += 1;
    }

    /// When to call [`sweep_if_due`](Self::sweep_if_due).
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// A sweep looks at every silent socket, so even in a flood many reads must share its cost.
    pub fn sweep_if_due(&mut self, listeners: &mut [Listening]) {
        let Some(deadline) = self.deadline else { return };
        if deadline <= Instant::now() || self.reads > capacity() / 4 {
            self.sweep(listeners, STRANGER_TIMEOUT);
        }
    }

    /// Hangs up on the strangers that are too many, or have been silent for `timeout`. Tells whether
    /// there were any. The core closes their sockets at its next read.
    pub fn sweep(&mut self, listeners: &mut [Listening], timeout: Duration) -> bool {
        let now = Instant::now();
        *self = Self::default();
        let mut strangers = PeerTable::new(capacity());
        let mut unwanted = Vec::new();
        for Listening { entry, sockets } in listeners {
            let mut counts = HashMap::new();
            for (socket, silence) in sockets.iter().flat_map(longest_silent_first) {
                self.deadline = Some(now + IDLE_SWEEP_INTERVAL);
                let source = socket.peer.ip();
                // A caller that has proved itself sends its request only when its application polls.
                let count = counts.entry(source).or_insert(0);
                *count += 1;
                if *count <= entry.protocol.unused_tickets(source, now) {
                    continue;
                }
                if silence >= timeout {
                    unwanted.push(socket);
                    continue;
                }
                let stranger = PendingPeer { key: socket.fd, source, expires: (), value: socket };
                unwanted.extend(strangers.insert(stranger).map(|evicted| evicted.value));
            }
        }
        for socket in &unwanted {
            socket.shut_down();
        }
        !unwanted.is_empty()
    }
}

fn longest_silent_first(set: &EpollSet) -> Vec<(Socket, Duration)> {
    let mut silent: Vec<_> =
        set.sockets().into_iter().filter_map(|socket| Some((socket, socket.silence()?))).collect();
    silent.sort_by_key(|&(_, silence)| Reverse(silence));
    silent
}

/// How many silent sockets strangers can have now.
fn capacity() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / DESCRIPTORS_PER_SILENT).min(MAX_SILENT) as usize
}

//! Delivers what an MPI rank has sent, before its RDM endpoint closes.
//!
//! A small send is complete for MPI once rxm has copied it, and closing a connection discards what
//! the core still holds. MPICH guards against that with a barrier in `MPI_Finalize`, but only for the
//! provider name `verbs;ofi_rxm` (`MPIDI_OFI_mpi_finalize_hook` in ofi_init.c). This waits instead
//! until the peer's kernel or adapter has everything, which takes no call of the peer's unless its
//! buffers are full.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use libfabric::Errno;

use crate::core_provider::Flush;
use crate::msg::Connection;
use crate::sockets::Socket;

/// How long another job's peer can hold up the close. The job's own ranks are waited for as in a
/// barrier: until they receive, exit or are cut.
const OTHER_JOB_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Flushes `connections`. `progress` lets rxm do its work once.
pub fn flush(method: Flush, connections: Vec<Arc<Connection>>, progress: &dyn Fn()) {
    if connections.is_empty() {
        return;
    }
    let flusher = Flusher { connections, progress, began: Instant::now() };
    match method {
        Flush::Socket => flusher.flush_sockets(),
        Flush::EmptyWrite => flusher.flush_with_empty_writes(),
        Flush::Impossible => {}
    }
}

struct Flusher<'a> {
    connections: Vec<Arc<Connection>>,
    progress: &'a dyn Fn(),
    began: Instant,
}

impl Flusher<'_> {
    fn is_awaited(&self, connection: &Connection) -> bool {
        let Some(peer) = connection.peer().filter(|peer| !peer.has_left()) else { return false };
        peer.is_of_own_job() || self.began.elapsed() < OTHER_JOB_TIMEOUT
    }

    fn wait_while(&self, is_pending: impl Fn() -> bool) {
        while is_pending() {
            thread::sleep(POLL_INTERVAL);
            (self.progress)();
        }
    }

    fn flush_sockets(&self) {
        let by_addresses: HashMap<_, _> =
            Socket::all().map(|socket| ((socket.local, socket.peer), socket)).collect();
        let mut sockets = Vec::new();
        for connection in &self.connections {
            if let Ok(addresses) =
                connection.with_endpoint(|endpoint| Ok((endpoint.name()?, endpoint.peer_name()?)))
                && let Some(socket) = by_addresses.get(&addresses)
            {
                sockets.push((connection, *socket));
            }
        }
        let bytes_delivered = || -> Option<u64> {
            let awaited = sockets.iter().filter(|(connection, socket)| {
                self.is_awaited(connection) && socket.is_connected()
            });
            awaited.map(|(_, socket)| socket.bytes_delivered()).sum()
        };
        // The core moves what it holds into a socket whenever there is room. So it holds nothing if
        // the sockets are empty and its turn adds no byte. Being empty afterwards is not enough,
        // because the peer may take a whole buffer between the turn and the look.
        self.wait_while(|| {
            let Some(before) = bytes_delivered() else { return true };
            (self.progress)();
            bytes_delivered() != Some(before)
        });
    }

    fn flush_with_empty_writes(&self) {
        let awaited = || self.connections.iter().filter(|connection| self.is_awaited(connection));
        for connection in awaited() {
            connection.hide_empty_write();
        }
        // This takes rxm's lock, and so waits for any read by rxm's progress thread to return.
        (self.progress)();
        for connection in awaited() {
            self.wait_while(|| {
                self.is_awaited(connection) && connection.post_empty_write() == Err(Errno::AGAIN)
            });
        }
        (self.progress)();
        self.wait_while(|| awaited().any(|connection| connection.awaits_empty_write()));
    }
}

//! Delivers what an MPI rank has sent, before its RDM endpoint closes.
//!
//! A small send is complete for MPI once rxm has copied it, and closing a connection discards what
//! the core still holds. MPICH guards against that with a barrier in `MPI_Finalize`, but only for the
//! provider name `verbs;ofi_rxm` (`MPIDI_OFI_mpi_finalize_hook` in ofi_init.c). This waits instead
//! until the peer's kernel or adapter has everything, which takes no call of the peer's unless its
//! buffers are full.

use std::collections::HashSet;
use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::thread;
use std::time::{Duration, Instant};

use super::core;
use super::line::Line;
use super::queue::Queue;
use crate::abi::{Errno, address};
use crate::settings;

/// How long another job's peer can hold up the close. The job's own ranks are waited for as in a
/// barrier: until they receive, exit or are cut off. With a key file, every holder counts as one.
const OTHER_JOB_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Flushes the connections of `queue`, which is rxm's. `progress` lets rxm do its work once.
pub fn flush(queue: &Queue, progress: &dyn Fn()) {
    let (began, job) = (Instant::now(), settings::JOB.get());
    let is_awaited = |line: &Line| {
        line.live_peer().is_some_and(|peer| {
            let theirs = peer.identity.as_ref().map(|identity| identity.job.as_str());
            let is_own = theirs.is_none_or(|theirs| job.as_ref().is_some_and(|job| job == theirs));
            is_own || began.elapsed() < OTHER_JOB_TIMEOUT
        })
    };
    let awaited = || queue.open_lines().into_iter().filter(|line| is_awaited(line));
    let wait_while = |is_pending: &mut dyn FnMut() -> bool| {
        while is_pending() {
            thread::sleep(POLL_INTERVAL);
            progress();
        }
    };
    match core::name().map(|name| name.to_bytes()) {
        _ if core::uses_sockets() => wait_while(&mut || {
            // The core moves what it holds into a socket whenever there is room. So it holds nothing
            // if the sockets are empty both before and after it has had its turn.
            let has_unsent =
                || has_unsent(&awaited().filter_map(|line| line.addresses()).collect());
            has_unsent() || {
                progress();
                has_unsent()
            }
        }),
        Ok(b"verbs") => {
            let lines: Vec<_> = awaited().collect();
            lines.iter().for_each(|line| line.expect_marker());
            // This takes rxm's lock, and so waits for a read by its progress thread to return.
            progress();
            for line in lines {
                wait_while(&mut || is_awaited(&line) && line.post_marker() == Err(Errno::AGAIN));
            }
            progress();
            wait_while(&mut || awaited().any(|line| line.awaits_marker()));
        }
        // A vendor's core tells neither which sockets it has nor what an empty write means to it.
        _ => {}
    }
}

/// Whether the kernel still holds bytes for any of these connections: pairs of our address and the
/// peer's. A connection that was reset has no peer any more, and so doesn't count.
fn has_unsent(connections: &HashSet<(SocketAddr, SocketAddr)>) -> bool {
    let is_unsent = |socket: RawFd| {
        let mut bytes: c_int = 0;
        // SAFETY: the request stores one `int`, and disturbs no descriptor.
        unsafe { libc::ioctl(socket, libc::TIOCOUTQ, &raw mut bytes) == 0 && bytes > 0 }
    };
    !connections.is_empty()
        && address::connected_sockets()
            .any(|(socket, local, peer)| connections.contains(&(local, peer)) && is_unsent(socket))
}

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
            // if the sockets are empty and its turn adds no byte. Being empty afterwards is not
            // enough, since the peer may take a whole buffer between the turn and the look.
            let sent = || bytes_sent(&awaited().filter_map(|line| line.addresses()).collect());
            let Some(before) = sent() else { return true };
            progress();
            sent() != Some(before)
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

/// How many bytes the peers have acknowledged on these connections, which are pairs of our address and
/// the peer's. It is `None` while the kernel holds more. A connection that was reset doesn't count.
fn bytes_sent(connections: &HashSet<(SocketAddr, SocketAddr)>) -> Option<u64> {
    // The place of `tcpi_bytes_acked` in the kernel's `struct tcp_info`, which libc's copy lacks.
    const BYTES_ACKED: usize = 15;
    let acknowledged = |socket: RawFd| {
        let (mut unsent, mut info): (c_int, _) = (0, [0u64; BYTES_ACKED + 1]);
        let mut len = size_of_val(&info) as libc::socklen_t;
        // SAFETY: the requests store one `int` and at most `len` bytes, and disturb no descriptor.
        unsafe {
            libc::ioctl(socket, libc::TIOCOUTQ, &raw mut unsent);
            libc::getsockopt(
                socket,
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            );
        }
        (unsent == 0).then_some(info[BYTES_ACKED])
    };
    if connections.is_empty() {
        return Some(0);
    }
    address::connected_sockets()
        .filter(|(_, local, peer)| connections.contains(&(*local, *peer)))
        .map(|(socket, ..)| acknowledged(socket))
        .sum()
}

//! Messages for the person who runs the job. They go to stderr, since stdout is the application's.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Mutex;

use authkey_io::lock;
use libfabric::Errno;
pub use libfabric::library::log as debug;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// How many different lines one process prints.
const MAX_LINES: usize = 64;

/// How long a thread that [never blocks](never_block) waits for room on stderr.
const WRITE_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

thread_local! {
    static MAY_BLOCK: Cell<bool> = const { Cell::new(true) };
}

/// From now on this thread drops a line rather than wait for a stalled reader. A cut can't wait.
pub fn never_block() {
    MAY_BLOCK.set(false);
}

/// Prints one line, unless this process has printed it before.
pub fn once(message: impl Display) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut line = format!("authkey: {message}\n");
    let mut printed = lock(&PRINTED);
    if printed.len() > MAX_LINES || !printed.insert(line.clone()) {
        return;
    }
    if printed.len() > MAX_LINES {
        line = "authkey: no more messages will be printed; see the audit trail\n".to_owned();
    }
    drop(printed);

    let stderr = std::io::stderr();
    let has_room =
        || poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&WRITE_TIMEOUT)) == Ok(1);
    if MAY_BLOCK.get() || has_room() {
        // One write keeps the line whole among ranks. If stderr is closed there is nobody to tell.
        let _ = retry_on_intr(|| rustix::io::write(&stderr, line.as_bytes()));
    }
}

/// Prints the explanation of `errno`, and gives that back.
pub fn error(errno: Errno, message: impl Display) -> Errno {
    once(message);
    errno
}

//! What we say to people. Nothing goes to stdout, which is the application's.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::fmt::Display;
use std::sync::Mutex;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use crate::abi::{Errno, lock, sys};
use crate::provider;

/// How many different lines one process prints.
const MAX_LINES: usize = 64;

/// How long a thread in a hurry waits for room on stderr.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

thread_local! {
    static IN_A_HURRY: Cell<bool> = const { Cell::new(false) };
}

/// From now on this thread drops a line rather than wait for a stalled reader. A cut can't wait.
pub fn never_block() {
    IN_A_HURRY.set(true);
}

/// Prints one line on stderr, unless this process has printed it before.
pub fn once(message: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut line = format!("authkey: {message}\n");
    let mut said = lock(&SAID);
    if said.len() > MAX_LINES || !said.insert(line.clone()) {
        return;
    }
    if said.len() > MAX_LINES {
        line = "authkey: no more messages will be printed; see the audit trail\n".to_owned();
    }
    drop(said);
    let stderr = std::io::stderr();
    let has_room = || poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&PATIENCE)) == Ok(1);
    if !IN_A_HURRY.get() || has_room() {
        // One write keeps the line whole among ranks. If stderr is closed there is nobody to tell.
        let _ = retry_on_intr(|| rustix::io::write(&stderr, line.as_bytes()));
    }
}

/// Explains `errno` on stderr, and gives it back.
pub fn error(errno: Errno, message: impl Display) -> Errno {
    once(message);
    errno
}

/// Writes to libfabric's log, which `FI_LOG_LEVEL=info` shows.
pub fn trace(message: impl Display) {
    let (provider, level, subsystem) =
        (provider::descriptor(), sys::FI_LOG_INFO, sys::FI_LOG_EP_CTRL);
    // SAFETY: the strings are terminated, and the format takes one of them.
    unsafe {
        if sys::fi_log_enabled(provider, level, subsystem) != 0
            && let Ok(text) = CString::new(message.to_string())
        {
            sys::fi_log(
                provider,
                level,
                subsystem,
                c"authkey".as_ptr(),
                0,
                c"%s\n".as_ptr(),
                text.as_ptr(),
            );
        }
    }
}

//! What we say to people. Nothing goes to stdout, which is the application's.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;

use crate::abi::{Errno, lock, sys};
use crate::provider;

/// How many different lines one process prints.
const MAX_LINES: usize = 64;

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
    // One write keeps the line whole among ranks. If stderr is closed there is nobody to tell.
    let _ = std::io::stderr().write_all(line.as_bytes());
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

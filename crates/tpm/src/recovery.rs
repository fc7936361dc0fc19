//! Clearing up after a killed process, on a TPM that has no resource manager to do so.
//!
//! These commands bypass libtss2, which would take a stale response for its own, has no timeout,
//! and reads an object before it will flush it.

use std::fs::File;
use std::io::{self, Read, Write};

use aws_lc_rs::digest::{SHA256, digest};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::termios::{QueueSelector, tcflush};
use tss_esapi::constants::tss::{
    TPM2_ALG_SHA256, TPM2_CAP_HANDLES, TPM2_CC_FlushContext, TPM2_CC_GetCapability, TPM2_CC_Hash,
    TPM2_LOADED_SESSION_FIRST, TPM2_RH_NULL, TPM2_ST_NO_SESSIONS, TPM2_TRANSIENT_FIRST,
};

/// A tag, a length and a code.
const HEADER_LEN: usize = 10;
const MAX_RESPONSE_LEN: usize = 4096;
/// No TPM keeps this many loaded.
const MAX_HANDLES: u32 = 64;
const MAX_MARKERS: usize = 4;
const RESPONSE_TIMEOUT: Timespec = Timespec { tv_sec: 25, tv_nsec: 0 };

/// Discards what a terminal holds, or will yet get, in answer to earlier commands.
///
/// The TPM is asked for the digest of a random marker, and whatever precedes that is stale.
pub(crate) fn skip_stale_responses(terminal: &File) -> io::Result<()> {
    tcflush(terminal, QueueSelector::IFlush)?;
    let mut code = 0;
    for _ in 0..MAX_MARKERS {
        let mut marker = [0; 16];
        aws_lc_rs::rand::fill(&mut marker).map_err(|_| io::Error::other("no random numbers"))?;
        let (hash, hierarchy) = (TPM2_ALG_SHA256.to_be_bytes(), TPM2_RH_NULL.to_be_bytes());
        send(terminal, TPM2_CC_Hash, &[&[0, 16], &marker[..], &hash, &hierarchy].concat())?;
        let expected = digest(&SHA256, &marker);
        // A failure may be ours: swtpm refuses a command that it reads together with another.
        let mut received = Vec::new();
        for _ in 0..=MAX_MARKERS {
            let body;
            (code, body) = receive(terminal, &mut received)?;
            if body.get(2..34) == Some(expected.as_ref()) {
                return Ok(());
            }
            if code != 0 && received.is_empty() {
                break;
            }
        }
    }
    Err(response_error(code))
}

/// Flushes every loaded object and session: two commands, and one for each that there is.
///
/// Saved sessions take no room, and may be those of the kernel's resource manager.
pub(crate) fn flush_leftovers(device: &File) -> io::Result<()> {
    for first in [TPM2_TRANSIENT_FIRST, TPM2_LOADED_SESSION_FIRST] {
        let query = [TPM2_CAP_HANDLES, first, MAX_HANDLES].map(u32::to_be_bytes);
        let listed = execute(device, TPM2_CC_GetCapability, query.as_flattened())?;
        // The handles follow a flag, the capability and their count.
        for handle in listed.get(9..).ok_or_else(garbled)?.chunks_exact(4) {
            execute(device, TPM2_CC_FlushContext, handle)?;
        }
    }
    Ok(())
}

fn execute(device: &File, command: u32, parameters: &[u8]) -> io::Result<Vec<u8>> {
    send(device, command, parameters)?;
    match receive(device, &mut Vec::new())? {
        (0, body) => Ok(body),
        (code, _) => Err(response_error(code)),
    }
}

fn send(mut device: &File, command: u32, parameters: &[u8]) -> io::Result<()> {
    let (tag, len) = (TPM2_ST_NO_SESSIONS.to_be_bytes(), (HEADER_LEN + parameters.len()) as u32);
    device.write_all(&[&tag[..], &len.to_be_bytes(), &command.to_be_bytes(), parameters].concat())
}

/// The next response's code and body. What was read beyond it stays in `received`.
fn receive(mut device: &File, received: &mut Vec<u8>) -> io::Result<(u32, Vec<u8>)> {
    loop {
        if let [_, _, a, b, c, d, e, f, g, h, ..] = received[..] {
            let len = u32::from_be_bytes([a, b, c, d]) as usize;
            if !(HEADER_LEN..=MAX_RESPONSE_LEN).contains(&len) {
                return Err(garbled());
            }
            if received.len() >= len {
                let body = received.drain(..len).skip(HEADER_LEN).collect();
                return Ok((u32::from_be_bytes([e, f, g, h]), body));
            }
        }
        let mut readable = [PollFd::new(device, PollFlags::IN)];
        if retry_on_intr(|| poll(&mut readable, Some(&RESPONSE_TIMEOUT)))? == 0 {
            return Err(io::ErrorKind::TimedOut.into());
        }
        // Older kernels drop whatever part of a response the first read leaves.
        let mut buffer = [0; MAX_RESPONSE_LEN];
        match device.read(&mut buffer)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => received.extend(&buffer[..len]),
        }
    }
}

fn response_error(code: u32) -> io::Error {
    io::Error::other(format!("response code {code:#x}"))
}

fn garbled() -> io::Error {
    io::Error::other("garbled response")
}

//! One process's conversation with its job's service.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use authkey_io::{Wakeup, frame};
use authkey_proto::Epoch;
use authkey_proto::rpc::{Request, Response};

use crate::PolicyCache;
use crate::service::Service;

/// Never reused within one agent.
pub(crate) type ClientId = u64;

/// The process at the other end of a connection.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) id: ClientId,
    pub(crate) uid: u32,
    pub(crate) pid: u32,
    /// Its step of a scheduler's job.
    pub(crate) step: Option<String>,
}

/// Answers `opening` and all that follows it, and calls `answered` after each.
pub(crate) fn converse(
    service: &Service,
    caller: &Caller,
    stream: &UnixStream,
    opening: &Request,
    answered: impl Fn(),
) -> io::Result<()> {
    let greeting = service.greet(caller, opening);
    frame::send(stream, &greeting)?;
    match greeting {
        Response::Welcome(_) => stream.set_read_timeout(None)?,
        Response::Epoch(epoch) => return push_epochs(service.policy_cache(), stream, epoch),
        _ => return Ok(()),
    }
    loop {
        let request = frame::receive(stream)?;
        let response = match opening {
            Request::Manage { .. } => service.answer_manager(caller, request),
            Request::Renewals { .. } => service.answer_renewal(caller, request),
            _ => service.answer(caller, request),
        };
        answered();
        frame::send(stream, &response)?;
    }
}

/// Sends each epoch after `sent`, until the process hangs up or speaks. One that doesn't read holds
/// up only this thread, and later gets the newest.
fn push_epochs(policy_cache: &PolicyCache, stream: &UnixStream, mut sent: Epoch) -> io::Result<()> {
    let waker = policy_cache.watch()?;
    loop {
        let (epoch, _) = policy_cache.read();
        if epoch != sent {
            frame::send(stream, &Response::Epoch(epoch))?;
            sent = epoch;
        }
        if waker.wait(&[stream.as_fd()], None) == Wakeup::Ready {
            return Ok(());
        }
    }
}

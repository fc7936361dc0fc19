//! Finds out from the kernel which of the scheduler's jobs a client is in.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use authkey_io::{frame, host};
use authkey_proto::DenyReason::Malformed;
use authkey_proto::JobId;
use authkey_proto::rpc::{Request, Response};
use authkey_scheduler::{Host, JobStep, job_of_process};
use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg, setsockopt, sockopt,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::server::ClientProcess;

/// Gives the job step that the client is in, and the job that it claims to be in.
///
/// The client's pid may have passed to another process since it connected. So the agent opens a
/// pidfd for whatever process has the pid, and then has the client repeat a nonce. If the kernel
/// names that pid as the sender, and the process outlives the reading of its cgroup, it is the
/// client.
pub(super) fn attest(
    host: &Host,
    client: &ClientProcess,
) -> io::Result<(Option<JobStep>, Option<JobId>)> {
    let stream = &*client.stream;
    let pid = i32::try_from(client.pid).ok().and_then(Pid::from_raw);
    let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let nonce = host::random()?;
    setsockopt(stream, sockopt::PassCred, &true)?;
    frame::send(stream, &Response::Challenge(nonce))?;
    let (sender, echo) = receive_with_sender(stream)?;
    setsockopt(stream, sockopt::PassCred, &false)?;
    let claim = match echo {
        Request::Echo(echoed, claim) if echoed == nonce => claim,
        _ => return Err(io::Error::other(Malformed)),
    };
    let is_sender = sender.uid() == client.uid && sender.pid().unsigned_abs() == client.pid;
    let step = job_of_process(host, client.pid);
    Ok((step.filter(|_| is_sender && process.is_some_and(is_alive)), claim))
}

/// Receives one short message in one call, since the kernel never joins the bytes of two senders.
fn receive_with_sender(stream: &UnixStream) -> io::Result<(UnixCredentials, Request)> {
    let mut bytes = [0; 128];
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    // There is no room for descriptors, so the kernel closes any that are sent.
    let mut control = nix::cmsg_space!(UnixCredentials);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(stream.as_raw_fd(), &mut buffers, Some(&mut control), flags)?;
    let sender = message.cmsgs()?.next();
    let len = message.bytes;
    let mut unread = &bytes[..len];
    let request = frame::read(&mut unread, len).ok().filter(|_| unread.is_empty());
    match (sender, request) {
        (Some(ControlMessageOwned::ScmCredentials(sender)), Some(request)) => Ok((sender, request)),
        _ => Err(io::Error::other(Malformed)),
    }
}

fn is_alive(process: OwnedFd) -> bool {
    poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
}

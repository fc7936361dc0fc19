//! One process's connection, served by a thread of its own.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use authkey_io::frame;
use authkey_proto::Epoch;
use authkey_proto::rpc::{Request, Response};
use rustix::event::{PollFd, PollFlags, poll};

use crate::Bulletin;
use crate::server::Shared;

/// How long another user's process gets to say hello, so that it can be told why it is refused.
const STRANGER_PATIENCE: Duration = Duration::from_secs(1);

/// Never reused within one agent.
pub(crate) type ClientId = u64;

/// Dropping it hangs up and joins its thread.
#[derive(Debug)]
pub(crate) struct Client {
    pub(crate) stranger: bool,
    stream: Arc<UnixStream>,
    thread: Option<JoinHandle<()>>,
}

impl Client {
    pub(crate) fn spawn(
        shared: Arc<Shared>,
        id: ClientId,
        stream: UnixStream,
        uid: u32,
        stranger: bool,
    ) -> io::Result<Self> {
        stream.set_read_timeout(stranger.then_some(STRANGER_PATIENCE))?;
        let stream = Arc::new(stream);
        let theirs = stream.clone();
        let thread = thread::Builder::new().name("authkey-client".into()).spawn(move || {
            // However the conversation ends, the client sees it end and may connect again.
            let _ = converse(&shared, id, &theirs, uid);
            shared.depart(id);
        })?;
        Ok(Self { stranger, stream, thread: Some(thread) })
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn converse(shared: &Shared, id: ClientId, stream: &UnixStream, uid: u32) -> io::Result<()> {
    let opening = frame::receive(stream)?;
    let greeting = shared.service.greet(uid, &opening);
    frame::send(stream, &greeting)?;
    match greeting {
        Response::Welcome(_) => {}
        Response::Epoch(epoch) => return push_epochs(shared.service.bulletin(), stream, epoch),
        _ => return Ok(()),
    }
    loop {
        let request = frame::receive(stream)?;
        let response = match opening {
            Request::Manage { .. } => shared.service.answer_manager(request),
            _ => shared.service.answer(id, request),
        };
        if shared.service.audit_log().deadline().is_some() {
            shared.wake();
        }
        frame::send(stream, &response)?;
    }
}

/// Sends each epoch after `sent`, until the process hangs up or speaks. One that doesn't read holds
/// up only this thread, and later gets the newest.
fn push_epochs(bulletin: &Bulletin, stream: &UnixStream, mut sent: Epoch) -> io::Result<()> {
    let bell = bulletin.watch()?;
    loop {
        let (epoch, _) = bulletin.read();
        if epoch != sent {
            frame::send(stream, &Response::Epoch(epoch))?;
            sent = epoch;
        }
        let mut sources = [PollFd::new(stream, PollFlags::IN), PollFd::new(&bell, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
        if !sources[0].revents().is_empty() {
            return Ok(());
        }
        rustix::io::read(&bell, &mut [0; 8])?;
    }
}

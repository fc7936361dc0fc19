//! One process's connection, served by a thread of its own.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use authkey_io::frame;
use authkey_proto::rpc::Response;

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
    let greeting = shared.service.greet(uid, &frame::receive(stream)?);
    frame::send(stream, &greeting)?;
    if !matches!(greeting, Response::Welcome(_)) {
        return Ok(());
    }
    loop {
        let response = shared.service.answer(id, frame::receive(stream)?);
        if shared.service.audit_log().deadline().is_some() {
            shared.wake();
        }
        frame::send(stream, &response)?;
    }
}

//! The socket on which users of the authority's host ask for their own audit records.
//!
//! A client sends one `AuditQuery`, and gets one `Response`. The kernel says who it is.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use authkey_cluster::control::MAX_REQUEST;
use authkey_io::frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::api::Api;
use crate::error::Error;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
const MAX_CLIENTS_PER_USER: usize = 8;

/// Serves from the present runtime, if the socket's folder exists. systemd makes it.
pub fn start(api: &Arc<Api>) {
    let path = &api.config.authority.socket;
    if !path.parent().is_some_and(|folder| folder.is_dir()) {
        return;
    }
    // Another authority on this host keeps its socket.
    if std::os::unix::net::UnixStream::connect(path).is_err() {
        let _ = fs::remove_file(path);
    }
    let bind = || {
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666)).map(|()| listener)
    };
    match bind() {
        Ok(listener) => drop(tokio::spawn(accept(api.clone(), listener))),
        Err(why) => warn!(
            "users can't see their audit records on this host, since {path:?} can't be made: {why}"
        ),
    }
}

async fn accept(api: Arc<Api>, listener: UnixListener) {
    let turn = Arc::new(Semaphore::new(1));
    // Each client holds a clone of its user's entry, so that they can be counted.
    let mut users = HashMap::<u32, Arc<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let Ok(uid) = stream.peer_cred().map(|peer| peer.uid()) else { continue };
        users.retain(|_, clients| Arc::strong_count(clients) > 1);
        let client = users.entry(uid).or_default().clone();
        if Arc::strong_count(&client) <= MAX_CLIENTS_PER_USER + 1 {
            let (api, turn) = (api.clone(), turn.clone());
            tokio::spawn(async move {
                // A client that sees its connection end says so.
                let _ = timeout(CLIENT_TIMEOUT, serve(api, turn, stream, uid)).await;
                drop(client);
            });
        }
    }
}

async fn serve(
    api: Arc<Api>,
    turn: Arc<Semaphore>,
    mut stream: UnixStream,
    uid: u32,
) -> io::Result<()> {
    let mut body = vec![0; frame::length(stream.read_u32().await?, MAX_REQUEST)?];
    stream.read_exact(&mut body).await?;
    let query = frame::decode(&body)?;
    let turn = turn.acquire_owned().await;
    let answer = move || {
        let _turn = turn;
        api.query_audit(&query, Some(uid)).unwrap_or_else(Error::into_response)
    };
    stream.write_all(&frame::encode(&spawn_blocking(answer).await?)?).await
}

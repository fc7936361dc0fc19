//! The life of a service in the foreground.

use std::env;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;

use anyhow::Result;
use authkey_agent::site::NodeAgent;
use authkey_authority::AuthorityService;
use authkey_io::host::SystemClock;
use rustix::process::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{error, info};

use crate::admin::Site;

/// `EX_CONFIG`, after which systemd doesn't try again.
const MISCONFIGURED: u8 = 78;

pub fn agent(site: &Site) -> u8 {
    serve(|| Ok(NodeAgent::start(site.load()?)?))
}

pub fn authority(site: &Site) -> u8 {
    serve(|| {
        let service = AuthorityService::start(site.load()?, Arc::new(SystemClock))?;
        info!("the authority listens on {}", service.address());
        Ok(service)
    })
}

/// Keeps what `start` gives until a signal says to stop.
pub fn serve<T>(start: impl FnOnce() -> Result<T>) -> u8 {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // With fewer descriptors it serves fewer callers.
    let _ = setrlimit(Resource::Nofile, limit);
    let run = || {
        let (mut signals, _service) = (Signals::new([SIGINT, SIGTERM])?, start()?);
        notify_ready()?;
        signals.forever().next();
        anyhow::Ok(0)
    };
    run().unwrap_or_else(|error| {
        error!("{error}");
        if may_pass(&error) { 1 } else { MISCONFIGURED }
    })
}

/// Whether the same start could succeed a little later.
fn may_pass(error: &anyhow::Error) -> bool {
    use authkey_authority::Error as Authority;
    use authkey_authority_client::Error as Agent;
    use authkey_enforcer::Error as Enforcer;
    let agent = match error.downcast_ref() {
        // Its ports may not be there yet.
        Some(Enforcer::Filter(_)) => return true,
        Some(Enforcer::Client(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    matches!(agent, Some(Agent::System(_) | Agent::Running(_) | Agent::Metrics(..)))
        || matches!(
            error.downcast_ref(),
            Some(
                Authority::System(_)
                    | Authority::Running(_)
                    | Authority::Listen(..)
                    | Authority::Tpm(_)
                    | Authority::Database(_)
            )
        )
}

/// See sd_notify(3).
fn notify_ready() -> std::io::Result<()> {
    let Some(socket) = env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&socket),
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address?).map(drop)
}

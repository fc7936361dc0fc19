//! Runs a service in the foreground, as systemd expects.

use std::env;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyhow::Result;
use authkey_authority::Error as AuthorityError;
use authkey_authority_client::Error as ClientError;
use authkey_enforcer::Error as EnforcerError;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// After this exit status systemd doesn't try again.
const EX_CONFIG: u8 = 78;

/// Keeps the service that `start` gives until a signal says to stop. Gives the exit status.
pub fn run<T>(start: impl FnOnce() -> Result<T>) -> u8 {
    raise_descriptor_limit();
    let Err(error) = run_until_signal(start) else { return 0 };
    tracing::error!("{error}");
    if is_transient(&error) { 1 } else { EX_CONFIG }
}

fn run_until_signal<T>(start: impl FnOnce() -> Result<T>) -> Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let _service = start()?;
    notify_ready()?;
    signals.forever().next();
    Ok(())
}

/// A failure is ignored, since a lower limit only means that fewer clients can be served.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Whether the same start could succeed a little later.
fn is_transient(error: &anyhow::Error) -> bool {
    use AuthorityError::{Listen, Postgres, Running, Sqlite, System, Tpm, Unavailable};
    if let Some(authkey_ipsec::Error::Tool(..) | authkey_ipsec::Error::System(_)) =
        error.downcast_ref()
    {
        return true;
    }
    let client = match error.downcast_ref() {
        // The enforcer's ports may not be there yet.
        Some(EnforcerError::Filter(_)) => return true,
        Some(EnforcerError::Client(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    let authority = error.downcast_ref();
    matches!(
        client,
        Some(ClientError::System(_) | ClientError::Running(_) | ClientError::Metrics(..))
    ) || matches!(
        authority,
        Some(
            System(_) | Running(_) | Listen(..) | Tpm(_) | Sqlite(_) | Postgres(_) | Unavailable(_)
        )
    )
}

/// See sd_notify(3).
pub fn notify_ready() -> std::io::Result<()> {
    let Some(socket) = env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&socket),
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address?).map(drop)
}

//! What this process can tell about where it runs.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};
use std::{env, io};

use authkey_proto::Clock;
use nix::time::ClockId;

/// The effective user.
pub fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The host's name, reduced to characters that are safe in a file name and a certificate.
pub fn node_name() -> String {
    let plain = |(at, byte): (usize, &u8)| match byte {
        b'.' | b'-' if at > 0 => char::from(*byte),
        _ if byte.is_ascii_alphanumeric() => char::from(*byte),
        _ => '_',
    };
    let system = rustix::system::uname();
    match system.nodename().to_bytes() {
        [] => "localhost".to_owned(),
        name => name.iter().enumerate().map(plain).collect(),
    }
}

/// The folder of embedded mode's state: `AUTHKEY_HOME`, else the XDG state folder.
pub fn state_folder() -> io::Result<PathBuf> {
    let var = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    var("AUTHKEY_HOME")
        .or_else(|| Some(var("XDG_STATE_HOME").filter(|path| path.is_absolute())?.join("authkey")))
        .or_else(|| Some(var("HOME")?.join(".local/state/authkey")))
        .ok_or_else(|| io::Error::other("there is no state folder; set AUTHKEY_HOME or HOME"))
}

/// The uid and the pid at the other end of `stream`, as they were when it connected. The pid is 0
/// if it has none in this pid namespace, as the node's agent hasn't in a container's.
pub fn peer(stream: &UnixStream) -> io::Result<(u32, u32)> {
    // rustix's `UCred` can't represent a pid of 0, so this uses nix.
    let peer = nix::sys::socket::getsockopt(stream, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok((peer.uid(), peer.pid().unsigned_abs()))
}

/// The time since this host booted. It runs on while the host is suspended, and can't be set.
pub fn uptime() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().expect("Linux has had CLOCK_BOOTTIME since 2.6.39").into()
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

#[derive(Clone, Copy, Debug)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    fn uptime(&self) -> Duration {
        uptime()
    }
}

/// At most `limit` of this host's addresses. Link-local ones are the first to be left out.
pub fn addresses(limit: usize) -> io::Result<Vec<IpAddr>> {
    let mut ranked = BTreeSet::new();
    for interface in if_addrs::get_if_addrs()? {
        ranked.insert((!interface.is_loopback(), interface.is_link_local(), interface.ip()));
    }
    Ok(ranked.into_iter().map(|(.., ip)| ip).take(limit).collect())
}

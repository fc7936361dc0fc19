//! Runs the tools that change the kernel's network settings, and hears of others' changes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;
use std::time::Duration;

use authkey_process::{Limits, Outcome};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with,
};

use crate::Error;

const LIMITS: Limits = Limits { total: Duration::from_secs(60), idle: None, output: 256 << 20 };

/// Gives the program's output.
pub(crate) fn run(program: &'static str, arguments: &[&str], input: &str) -> Result<String, Error> {
    let mut command = Command::new(program);
    let output = authkey_process::run(command.args(arguments), input.as_bytes(), LIMITS, || false);
    let output = output.map_err(|why| Error::Tool(program, why.to_string()))?;
    match output.outcome {
        Outcome::Exited(status) if status.success() => Ok(output.stdout),
        outcome => {
            let why = output.stderr.lines().next().map_or(format!("{outcome:?}"), Into::into);
            Err(Error::Tool(program, why))
        }
    }
}

/// A socket that becomes readable when something changes.
pub(crate) struct Watch(OwnedFd);

impl Watch {
    /// XFRMGRP_EXPIRE, XFRMGRP_SA and XFRMGRP_POLICY.
    pub(crate) fn ipsec() -> io::Result<Self> {
        Self::open(Some(netlink::XFRM), 2 | 4 | 8)
    }

    /// RTMGRP_IPV4_IFADDR.
    pub(crate) fn addresses() -> io::Result<Self> {
        Self::open(None, 0x10)
    }

    /// NFNLGRP_NFTABLES.
    pub(crate) fn firewall() -> io::Result<Self> {
        Self::open(Some(netlink::NETFILTER), 1 << 6)
    }

    fn open(protocol: Option<Protocol>, groups: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    /// Discards the notices unread, since some hold keys. Gives whether there were any.
    pub(crate) fn drain(&self) -> bool {
        let mut has_changed = false;
        while let Ok(_) | Err(rustix::io::Errno::NOBUFS) =
            recv(&self.0, &mut [0], RecvFlags::empty())
        {
            has_changed = true;
        }
        has_changed
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

use std::io;

use authkey_net::Interface;

/// Why a policy was refused, or could not be put in force. Each message has a remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no interface {0}; create it, or correct the name of the guarded port")]
    Missing(Interface),
    #[error("cannot run {0}: {1}; install nftables and iproute2, and put them on the PATH")]
    Run(&'static str, #[source] io::Error),
    #[error(
        "{0} failed: {1}; check that the ports exist, that the enforcer has CAP_NET_ADMIN, and \
         that the kernel has the modules that docs/filtering.md lists"
    )]
    Refused(&'static str, String),
    #[error("{0} hung, and was killed; look in the kernel's log for a stuck driver or task")]
    Hung(&'static str),
    #[error(
        "the hardware refused a rule: {0}; name representors in switchdev mode with \
         hw-tc-offload on, or don't require offload"
    )]
    Offload(String),
    #[error(
        "cannot read what {0} listed: {1}; use nftables 1.0.6 and iproute2 6.1, which are known to work"
    )]
    Listing(&'static str, String),
}

impl From<authkey_net::Error> for Error {
    fn from(error: authkey_net::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

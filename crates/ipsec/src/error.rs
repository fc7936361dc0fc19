//! Why IPsec can't be had. Each text has the cause and a remedy.

use std::io;

use authkey_io::file::FileError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "`{0}` failed: {1}; install iproute2 and nftables, and check that the kernel has xfrm_user and nf_tables"
    )]
    Tool(&'static str, String),
    #[error(
        "the RDMA adapter of {0} would send in the clear, since it has no IPsec packet offload ({1}); that needs \
         ConnectX-6 Dx or later on Ethernet, Linux 6.6, iproute2 6.3 and strongSwan 5.9.10"
    )]
    NoOffload(String, String),
    #[error(
        "cannot start strongSwan: {0}; install charon-systemd and libstrongswan-standard-plugins, and see `journalctl -u authkey-ipsec`"
    )]
    Start(io::Error),
    #[error("strongSwan does not answer: {0}; see `journalctl -u authkey-ipsec`")]
    Vici(io::Error),
    #[error("strongSwan refused {0}: {1}; see `journalctl -u authkey-ipsec`")]
    Refused(&'static str, String),
    #[error("under [ipsec], {0} is a single address; name the network that it is in")]
    SingleAddress(ipnet::Ipv4Net),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Trust(#[from] authkey_trust::Error),
    #[error("the system refused a socket or a thread: {0}")]
    System(#[from] io::Error),
}

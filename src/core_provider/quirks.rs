//! Everything that the provider does differently for some cores or libfabric releases.
//!
//! Workarounds that do no harm elsewhere are always applied, and are explained where they are used.

use std::ffi::CStr;

use libfabric::{Errno, Result, library};

use crate::log;

/// The release in which the `net` provider replaced the old `tcp`, and took its name.
const NEW_TCP: u32 = library::api(1, 18);

/// libfabric's internal flag for a region outside its cache (ofi_util.h).
const OFI_MR_NOCACHE: u64 = 1 << 60;

/// The provider name that makes rxm run on this provider.
pub const RXM_STACK: &CStr = c"authkey;ofi_rxm";

/// How a listener replies to a caller that has proved nothing yet.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplyVia {
    /// In accept data, on a connection in quarantine that can then carry the agents' handshake.
    /// verbs 1.17 leaks a connection id at every reject (`vrb_msg_ep_reject`), and its 55 bytes of
    /// reject data would be too slow for TLS.
    Accept,
    /// In reject data, which also carries the agents' handshake. tcp's data path trusts its peer: on
    /// an accepted connection, 16 bytes from a stranger crash the process, whatever the domain.
    Reject,
}

/// How to learn that a peer has everything that was sent on a connection.
#[derive(Clone, Copy)]
pub enum Flush {
    /// Ask the connection's socket.
    Socket,
    /// Wait for an empty write, which the adapter completes after all that was sent before it.
    EmptyWrite,
    /// A vendor's core tells neither which sockets it has nor what an empty write means to it.
    Impossible,
}

pub struct Quirks {
    pub reply_via: ReplyVia,
    pub flush: Flush,
    /// Whether the core can block on a request that arrives in part. tcp reads the header and then
    /// the data from a blocking socket (`rx_cm_data` in tcpx_conn_mgr.c).
    pub blocks_on_partial_request: bool,
    /// Whether the core accepts any socket and keeps it until a request comes, which may be never,
    /// even after its listener has closed (`tcpx_accept` and `xnet_accept_sock`).
    pub keeps_silent_sockets: bool,
    /// Whether a second endpoint can bind an endpoint's port, as `SO_REUSEADDR` allows on tcp.
    pub shares_ports: bool,
    /// Whether a node's ranks must all use one interface. Two IP networks seldom reach each other,
    /// whereas a node's RDMA adapters usually do.
    pub needs_one_interface: bool,
    /// Whether `fi_shutdown` is unsafe while the core takes the connection to be up. The old tcp frees
    /// a read twice if part of its data has arrived (`tcpx_ep_flush_all_queues`). It also flushes into
    /// its completion queues, which it locks only in an `FI_THREAD_SAFE` domain. So its socket is reset,
    /// and the core finds that out in one of the application's calls.
    pub has_unsafe_shutdown: bool,
    /// Whether a read is lost if it is posted after the core has found its connection down. The old
    /// tcp fails such a read only when the endpoint closes (`tcpx_rma_readmsg`).
    pub loses_late_reads: bool,
    /// Whether a write is complete only when its peer has acknowledged it, as on an RDMA adapter.
    pub acknowledges_writes: bool,
    /// Whether peers may reach a process's memory while it is stopped, as through an RDMA adapter.
    pub serves_while_stopped: bool,
    /// The flags that make a region cover its own bytes only, and only while it is open. verbs' cache
    /// would answer with any region that holds those bytes, and keeps it open to peers afterwards.
    pub exact_region_flags: u64,
    /// The provider name with which rxm is asked for its offers.
    ///
    /// rxm tunes itself by looking for "tcp" or "verbs" anywhere in the name (rxm_init.c). Naming the
    /// core as an excluded provider gets that tuning, and keeps rxm from using the core directly.
    pub rxm_query_stack: &'static CStr,
    /// The provider name with which rxm's domains and endpoints are opened.
    pub rxm_stack: &'static CStr,
    /// How many receives rxm may post for each connection.
    ///
    /// On tcp rxm would fill 64 MiB of shared receive buffers as soon as an endpoint opens. A few for
    /// each connection do as well, since tcp holds further messages back until one is free.
    pub receives_per_connection: Option<usize>,
}

impl Quirks {
    /// The quirks of `core` in the libfabric release `version`.
    pub fn of(core: &CStr, version: u32) -> Self {
        let vendor = Self {
            reply_via: ReplyVia::Accept,
            flush: Flush::Impossible,
            blocks_on_partial_request: false,
            keeps_silent_sockets: false,
            shares_ports: false,
            needs_one_interface: false,
            has_unsafe_shutdown: false,
            loses_late_reads: false,
            acknowledges_writes: false,
            serves_while_stopped: true,
            exact_region_flags: 0,
            rxm_query_stack: RXM_STACK,
            rxm_stack: RXM_STACK,
            receives_per_connection: None,
        };
        let net = Self {
            reply_via: ReplyVia::Reject,
            flush: Flush::Socket,
            blocks_on_partial_request: true,
            keeps_silent_sockets: true,
            shares_ports: true,
            needs_one_interface: true,
            serves_while_stopped: false,
            ..vendor
        };
        match core.to_bytes() {
            b"verbs" => Self {
                flush: Flush::EmptyWrite,
                acknowledges_writes: true,
                exact_region_flags: OFI_MR_NOCACHE,
                rxm_query_stack: c"authkey;ofi_rxm;^verbs",
                rxm_stack: c"authkey;ofi_rxm;^verbs",
                ..vendor
            },
            b"tcp" => Self {
                has_unsafe_shutdown: version < NEW_TCP,
                loses_late_reads: version < NEW_TCP,
                rxm_query_stack: c"authkey;ofi_rxm;^tcp",
                receives_per_connection: Some(4),
                ..net
            },
            b"net" => net,
            _ => vendor,
        }
    }
}

/// The core to use in place of the one that the user named, if that one can't be used.
pub fn substitute(core: &CStr, version: u32) -> Result<Option<&'static CStr>> {
    match core.to_bytes() {
        b"sockets" => Err(log::error(
            Errno::NODATA,
            "FI_AUTHKEY_CORE is sockets, whose endpoints listen on ports that can't be protected; use tcp",
        )),
        // libfabric 1.17's net lists a domain before it has set it up, and a read of any event queue
        // then drives all that are listed. So it crashes beside the handshake thread.
        b"net" if version < NEW_TCP => {
            log::once("FI_AUTHKEY_CORE is net, which is not thread-safe before 1.18; using tcp");
            Ok(Some(c"tcp"))
        }
        _ => Ok(None),
    }
}

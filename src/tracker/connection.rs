//! What is known about one tracked connection.

use std::collections::HashMap;
use std::env;
use std::sync::{Arc, LazyLock};

use libfabric::rxm::{Completion, Header, Kind, Packet, Region, RxBuffer};
use libfabric::{Id, LateClose, sys};

use crate::ep_hook::Peer;

/// Whether the user has told rxm to write large messages instead of reading them.
static WRITES_LARGE_MESSAGES: LazyLock<bool> = LazyLock::new(|| {
    let setting = env::var("FI_OFI_RXM_USE_RNDV_WRITE").unwrap_or_default().to_ascii_lowercase();
    matches!(&*setting, "1" | "yes" | "true" | "on")
});

pub struct Tracked {
    /// rxm's own connection, which is the context of the endpoint. When a peer comes back, rxm keeps
    /// that and gives it a new endpoint.
    pub rxm_connection: usize,
    pub stage: Stage,
    /// By context, what rxm has under way on the connection.
    pub operations: HashMap<Id, Operation>,
    /// By number, the requests that the peer may reply to. An injected one has no context.
    pub requests: HashMap<u64, (Kind, Option<Id>)>,
    pub peer: Option<Arc<Peer>>,
    /// Whether the peer has sent a packet that rxm must not see, and so no later one counts either.
    pub is_refused: bool,
    /// Whether the application has tried to send to the peer since the end.
    pub is_wanted: bool,
    /// The endpoint, once rxm has closed it.
    pub closed: Option<LateClose<sys::fid_ep>>,
}

pub enum Stage {
    /// The peer has yet to prove itself, so what it has sent waits here.
    Connecting(Vec<Completion>),
    Up,
    /// It has ended, but the core may still have completions for it.
    Ending,
    Ended,
    /// The event that tells rxm of the end is on its way.
    Released,
    /// The core's endpoint has closed, and its last completions are being read.
    Closed,
}

pub enum Operation {
    /// The core has the buffer. With `is_header_only` it puts a message straight into the
    /// application's receive, as tcp 1.17 does (`rxm_get_dyn_rbuf`).
    Posted { buffer: RxBuffer, is_header_only: bool },
    /// rxm has the message in the buffer. It frees that without a call when the message is a small
    /// one, so this lasts until the buffer is next used.
    Delivered,
    /// rxm is reading so many parts of the large message that the buffer offers.
    Reading { buffer: RxBuffer, parts: u8 },
    /// rxm is telling the sender that it has read the message.
    Acknowledging,
    /// A request awaits the peer's reply. The completion of its send is kept from rxm until then,
    /// because rxm takes an error for the request only in that completion's place.
    Request { number: u64, regions: Vec<Region>, is_sent: bool },
}

impl Tracked {
    pub fn new(rxm_connection: usize) -> Self {
        Self {
            rxm_connection,
            stage: Stage::Connecting(Vec::new()),
            operations: HashMap::new(),
            requests: HashMap::new(),
            peer: None,
            is_refused: false,
            is_wanted: false,
            closed: None,
        }
    }

    pub fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Connecting(_) | Stage::Up)
    }

    pub fn takes_packets(&self) -> bool {
        matches!(self.stage, Stage::Up | Stage::Ending) && self.peer.is_some() && !self.is_refused
    }

    /// Whether rxm has anything that points to the connection or to its endpoint.
    pub fn is_in_use(&self) -> bool {
        self.operations.values().any(|operation| !matches!(operation, Operation::Posted { .. }))
    }

    /// Gives the kind of a packet that rxm can be given, or else says what is wrong with it. rxm
    /// uses these fields unchecked. `len` is how much of the packet is in the buffer.
    pub fn check(&self, packet: &Packet<'_>, len: Option<usize>) -> Result<Kind, &'static str> {
        let header = packet.header();
        let kind = header.kind().ok_or("a packet of an unknown kind")?;
        let payload = len.map(|len| len.checked_sub(Header::LEN));
        let request = self.requests.get(&header.request).map(|(kind, _)| *kind);
        let is_valid = match kind {
            _ if payload == Some(None) => false,
            // rxm would also take the sender of a segment from the packet itself.
            Kind::Segment => {
                return Err("a message in segments, as earlier releases of authkey did");
            }
            Kind::Small => {
                header.is_message() && payload.flatten().is_none_or(|len| header.size <= len as u64)
            }
            Kind::Large => header.is_message() && packet.has_valid_parts(),
            Kind::LargeRead => request == Some(Kind::Large) && !*WRITES_LARGE_MESSAGES,
            Kind::LargeWanted => request == Some(Kind::Large) && *WRITES_LARGE_MESSAGES,
            Kind::LargeWritten => *WRITES_LARGE_MESSAGES,
            Kind::AtomicReply => request == Some(Kind::Atomic),
            Kind::Atomic | Kind::Credit => true,
        };
        if is_valid { Ok(kind) } else { Err("a malformed packet") }
    }
}

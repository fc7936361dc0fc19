//! The packets that rxm exchanges on a connection (`struct rxm_pkt` in rxm.h, control version 4).

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering};

use libfabric_sys as sys;

use crate::cq::Read;
use crate::error::Errno;
use crate::object::Id;

/// How many parts a large message may have (`RXM_IOV_LIMIT`).
pub(super) const MAX_PARTS: usize = 4;

/// A size that no message has. With an error number added, it marks a receive that has failed.
const FAILED_SIZE: u64 = 1 << 62;

/// What a header ends with until all of it has arrived. Few tags end this way.
const NOT_ARRIVED: u8 = 0xa7;

/// How far a receive buffer's packet lies behind its context. It is one of rxm's constants.
static PACKET_OFFSET: AtomicUsize = AtomicUsize::new(0);

/// `struct ofi_ctrl_hdr` and `struct ofi_op_hdr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Header {
    _version: u8,
    kind: u8,
    _segment: [u8; 6],
    _connection: u64,
    /// The number by which the sender of a request knows it. The reply repeats it.
    pub request: u64,
    _control: u64,
    _operation_version: [u8; 2],
    operation: u8,
    _flags: [u8; 5],
    /// The size of the application's message.
    pub size: u64,
    _data_and_tag: [u8; 15],
    last_byte: u8,
}

/// A header, and the `struct rxm_rndv_hdr` that follows it if it offers a large message.
#[repr(C)]
struct Offer {
    header: Header,
    parts: [sys::fi_rma_iov; MAX_PARTS],
    count: u8,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A whole message.
    Small,
    Segment,
    /// The offer of a large message, which the receiver reads once a receive claims it.
    Large,
    /// The receiver has read a large message.
    LargeRead,
    Atomic,
    AtomicReply,
    Credit,
    /// With `FI_OFI_RXM_USE_RNDV_WRITE`, the receiver asks for a large message to be written.
    LargeWanted,
    LargeWritten,
}

impl Header {
    pub const LEN: usize = size_of::<Self>();

    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        [Small, Segment, Large, LargeRead, Atomic, AtomicReply, Credit, LargeWanted, LargeWritten]
            .get(usize::from(self.kind))
            .copied()
    }

    /// Whether its operation is `ofi_op_msg` or `ofi_op_tagged`.
    pub fn is_message(&self) -> bool {
        self.operation <= 1
    }
}

/// One of rxm's receive buffers.
#[derive(Clone, Copy)]
pub struct RxBuffer(Id);

impl RxBuffer {
    /// # Safety
    /// These are the arguments of rxm's `fi_recv`.
    pub(super) unsafe fn posted(packet: *mut c_void, context: *mut c_void) -> Self {
        PACKET_OFFSET.store(packet.addr() - context.addr(), Ordering::Relaxed);
        Self(Id::of(context))
    }

    /// # Safety
    /// rxm has passed `context` to `fi_recv` before.
    pub(super) unsafe fn with_context(context: *mut c_void) -> Self {
        Self(Id::of(context))
    }

    /// The context of every operation that rxm posts for it.
    pub fn context(self) -> Id {
        self.0
    }

    /// Its packet, while rxm reads the queue of the endpoint that owns it. rxm frees no buffer
    /// before that endpoint closes.
    pub fn packet<'a>(self, _: &'a Read<'_>) -> Packet<'a> {
        // SAFETY: rxm is in a call for the endpoint.
        unsafe { self.packet_in_call() }
    }

    /// # Safety
    /// rxm is in a call for the buffer's endpoint for `'a`.
    pub(super) unsafe fn packet_in_call<'a>(self) -> Packet<'a> {
        let packet = self.0.as_ptr().wrapping_byte_add(PACKET_OFFSET.load(Ordering::Relaxed));
        Packet(packet.cast(), PhantomData)
    }
}

/// The packet in a receive buffer, which always has room for an offer.
pub struct Packet<'a>(*mut Offer, PhantomData<&'a Offer>);

impl Packet<'_> {
    pub fn header(&self) -> Header {
        // SAFETY: the buffer is valid, and any bytes make a header.
        unsafe { (*self.0).header }
    }

    /// Whether the parts of an offer make up its message.
    pub fn has_valid_parts(&self) -> bool {
        let (parts, count) = self.parts();
        let sum = |parts: &[sys::fi_rma_iov]| {
            parts.iter().try_fold(0u64, |sum, part| sum.checked_add(part.len as u64))
        };
        let size = self.header().size;
        size > 0 && parts.get(..count).and_then(sum) == Some(size)
    }

    /// Whether the part of an offer with this index is at `address` and has `rkey`.
    pub(super) fn is_part(&self, index: u8, address: u64, rkey: u64) -> bool {
        let (parts, count) = self.parts();
        let part = parts.iter().take(count).nth(index.into());
        part.is_some_and(|part| part.addr == address && part.key == rkey)
    }

    /// Drops the later parts of an offer. rxm reads only as many as its receive has room for, but
    /// waits for all (`rxm_rndv_xfer`).
    pub fn keep_parts(&self, count: u8) {
        // SAFETY: the buffer is valid.
        unsafe { (*self.0).count = count.min((*self.0).count) };
    }

    fn parts(&self) -> ([sys::fi_rma_iov; MAX_PARTS], usize) {
        // SAFETY: the buffer is valid.
        unsafe { ((*self.0).parts, (*self.0).count.into()) }
    }

    /// Prepares for [`has_header`](Self::has_header).
    pub fn clear(&self) {
        // SAFETY: the buffer is valid.
        unsafe { (*self.0).header.last_byte = NOT_ARRIVED };
    }

    /// Whether a whole header is known to have arrived.
    pub fn has_header(&self) -> bool {
        self.header().last_byte != NOT_ARRIVED
    }

    /// Turns a message that arrived in part into an offer, which rxm will try to read.
    pub fn turn_into_offer(&self) {
        // SAFETY: the buffer is valid.
        unsafe {
            (*self.0).header.kind = Kind::Large as u8;
            (*self.0).parts[0] = sys::fi_rma_iov { addr: 0, len: usize::MAX, key: 0 };
            (*self.0).count = 1;
        }
    }

    /// Makes the receive that has claimed this offer end with `errno`, unless it has failed already.
    ///
    /// When rxm fails a receive itself, it leaks the buffer, the receive and its memory regions
    /// (`rxm_handle_comp_error`). It frees them all after a truncation. So the message is given a
    /// size that no buffer has, and the application's `fi_cq_readerr` turns that back into `errno`.
    pub fn fail(&self, errno: Errno) {
        if Errno::of_failed_receive(self.header().size as usize).is_none() {
            // SAFETY: the buffer is valid.
            unsafe { (*self.0).header.size = FAILED_SIZE + u64::from(errno.0.unsigned_abs()) };
        }
    }
}

impl Errno {
    /// The error of a receive that rxm reports as a truncated message of `size` bytes, if it was
    /// one that [`Packet::fail`] marked.
    pub(crate) fn of_failed_receive(size: usize) -> Option<Self> {
        Some(Self((size as u64).checked_sub(FAILED_SIZE)?.try_into().ok()?))
    }
}

/// The header of a packet that rxm sends, and the rkeys of its parts if it is an offer.
///
/// # Safety
/// `packet` is the buffer of rxm's call.
pub(super) unsafe fn outgoing(packet: *const c_void) -> (Header, Vec<u64>) {
    let packet = packet.cast::<Offer>();
    // SAFETY: every packet has a header, and an offer has the rest.
    unsafe {
        let header = (*packet).header;
        if header.kind() != Some(Kind::Large) {
            return (header, Vec::new());
        }
        let parts = (*packet).parts.iter().take((*packet).count.into());
        (header, parts.map(|part| part.key).collect())
    }
}

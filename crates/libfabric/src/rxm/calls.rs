//! Data tables that send rxm's calls on one of the core's endpoints to an [`RxmOps`].

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::Arc;

use libfabric_sys::{self as sys, fi_addr_t, iovec};

use super::packet::{self, Header, Packet, RxBuffer};
use super::regions::Region;
use crate::entry_points;
use crate::error::Result;
use crate::object::{Id, Object};
use crate::table::{self, call};

/// Makes rxm's call on the core.
pub type Post<'a> = &'a dyn Fn() -> Result<usize>;

/// rxm's data calls. They keep coming after rxm has closed the endpoint.
pub trait RxmOps: Send + Sync {
    /// Whether the regions of a large send are rxm's own, and not the application's.
    fn rxm_registers_buffers(&self) -> bool;

    /// Posts a buffer of `len` bytes.
    fn receive(
        &self,
        endpoint: Id,
        buffer: (RxBuffer, Packet<'_>),
        len: usize,
        post: Post<'_>,
    ) -> Result<()>;

    /// Sends a packet. An injected one has no context. With an offer come the regions that rxm has
    /// just registered for it, if [they are watched](crate::Domain::intercept_registrations).
    fn send(
        &self,
        endpoint: Id,
        packet: (Header, Vec<Region>),
        context: Option<Id>,
        post: Post<'_>,
    ) -> Result<()>;

    /// Reads one part of the large message that `buffer` offers. `is_part` tells whether it is the
    /// one with a given index.
    fn read(
        &self,
        endpoint: Id,
        buffer: (RxBuffer, Packet<'_>),
        is_part: &dyn Fn(u8) -> bool,
        post: Post<'_>,
    ) -> Result<()>;

    /// Precedes each read, whether of a large message or the application's.
    fn before_read(&self);

    /// Decides whether any other operation may go to the core.
    fn transmit(&self, endpoint: Id) -> Result<()>;
}

/// The tables of one endpoint. A call finds them through the endpoint's `msg`, and not through its
/// `fid`, which is gone once rxm has closed it. verbs edits that table, so it can't be shared.
#[repr(C)]
pub struct RxmTables {
    msg: UnsafeCell<sys::fi_ops_msg>,
    tagged: *mut sys::fi_ops_tagged,
    rma: *mut sys::fi_ops_rma,
    lower: (*mut sys::fi_ops_msg, *mut sys::fi_ops_tagged, *mut sys::fi_ops_rma),
    ops: Arc<dyn RxmOps>,
}

// SAFETY: we change no table after it has been made.
unsafe impl Send for RxmTables {}
// SAFETY: the same reason holds.
unsafe impl Sync for RxmTables {}

impl Object<sys::fid_ep> {
    /// Sends rxm's data calls to `ops`, which must be the same each time. The endpoint must be
    /// enabled. Like the opposite call, this is made inside one of rxm's calls, under its lock.
    pub fn intercept_rxm(&self, ops: &Arc<impl RxmOps + 'static>) {
        let endpoint = self.as_ptr();
        // SAFETY: the endpoint is open, has its own tables when ours are made, and owns ours.
        unsafe {
            let tables = self.extra.rxm.get_or_init(|| {
                let lower = ((*endpoint).msg, (*endpoint).tagged, (*endpoint).rma);
                let mut msg = msg::with_checks(table::copy(lower.0));
                msg.recv = Some(recv);
                msg.send = Some(send);
                msg.sendmsg = Some(sendmsg);
                msg.inject = Some(inject);
                let rma = rma::with_checks(table::copy(lower.2));
                Box::new(RxmTables {
                    msg: UnsafeCell::new(msg),
                    tagged: table::intern(tagged::with_checks(table::copy(lower.1))),
                    rma: table::intern(sys::fi_ops_rma {
                        readv: Some(readv),
                        readmsg: Some(readmsg),
                        ..rma
                    }),
                    lower,
                    ops: ops.clone(),
                })
            });
            let msg = (&raw const **tables).cast_mut().cast();
            ((*endpoint).msg, (*endpoint).tagged, (*endpoint).rma) =
                (msg, tables.tagged, tables.rma);
        }
    }

    /// Gives the endpoint the core's own data tables back.
    pub fn stop_intercepting_rxm(&self) {
        if let Some(tables) = self.extra.rxm.get() {
            let endpoint = self.as_ptr();
            // SAFETY: the endpoint is open, and these are its own tables.
            unsafe { ((*endpoint).msg, (*endpoint).tagged, (*endpoint).rma) = tables.lower };
        }
    }
}

/// # Safety
/// The caller is an entry of the endpoint's tables.
unsafe fn tables<'a>(endpoint: *mut sys::fid_ep) -> &'a RxmTables {
    // SAFETY: the message table is the first field, and rxm's lock keeps it installed.
    unsafe { &*(*endpoint).msg.cast() }
}

/// # Safety
/// The arguments are those of a call of rxm's that sends `packet`.
unsafe fn send_packet(
    endpoint: *mut sys::fid_ep,
    packet: In,
    context: Option<Any>,
    post: Post<'_>,
) -> Result<()> {
    // SAFETY: the caller guarantees the arguments.
    unsafe {
        let (header, rkeys) = packet::outgoing(packet);
        let ops = &tables(endpoint).ops;
        let regions =
            Region::just_registered(if ops.rxm_registers_buffers() { &rkeys } else { &[] });
        ops.send(Id::of(endpoint), (header, regions), context.map(|context| Id::of(context)), post)
    }
}

type In = *const c_void;
type Any = *mut c_void;
type List = *mut *mut c_void;

entry_points! {
    fn recv(
        endpoint: *mut sys::fid_ep, packet: Any, len: usize, desc: Any, from: fi_addr_t, context: Any,
    ) -> isize {
        let RxmTables { lower, ops, .. } = tables(endpoint);
        let buffer = RxBuffer::posted(packet, context);
        let post = || call!(lower.0, recv(endpoint, packet, len, desc, from, context));
        ops.receive(Id::of(endpoint), (buffer, buffer.packet_in_call()), len, &post)
    }

    fn send(
        endpoint: *mut sys::fid_ep, packet: In, len: usize, desc: Any, to: fi_addr_t, context: Any,
    ) -> isize {
        let post = || call!(tables(endpoint).lower.0, send(endpoint, packet, len, desc, to, context));
        send_packet(endpoint, packet, Some(context), &post)
    }

    fn sendmsg(endpoint: *mut sys::fid_ep, msg: *const sys::fi_msg, flags: u64) -> isize {
        let post = || call!(tables(endpoint).lower.0, sendmsg(endpoint, msg, flags));
        send_packet(endpoint, (*(*msg).msg_iov).iov_base, Some((*msg).context), &post)
    }

    fn inject(endpoint: *mut sys::fid_ep, packet: In, len: usize, to: fi_addr_t) -> isize {
        let post = || call!(tables(endpoint).lower.0, inject(endpoint, packet, len, to));
        send_packet(endpoint, packet, None, &post)
    }

    fn readmsg(endpoint: *mut sys::fid_ep, msg: *const sys::fi_msg_rma, flags: u64) -> isize {
        let RxmTables { lower, ops, .. } = tables(endpoint);
        ops.before_read();
        ops.transmit(Id::of(endpoint))?;
        call!(lower.2, readmsg(endpoint, msg, flags))
    }

    /// rxm makes this call only for a large message. The application's reads are `fi_readmsg`.
    fn readv(
        endpoint: *mut sys::fid_ep, iov: *const iovec, desc: List, count: usize, to: fi_addr_t,
        at: u64, key: u64, context: Any,
    ) -> isize {
        let RxmTables { lower, ops, .. } = tables(endpoint);
        ops.before_read();
        let buffer = RxBuffer::with_context(context);
        let post = || call!(lower.2, readv(endpoint, iov, desc, count, to, at, key, context));
        let is_part = |index| buffer.packet_in_call().is_part(index, at, key);
        ops.read(Id::of(endpoint), (buffer, buffer.packet_in_call()), &is_part, &post)
    }
}

/// Defines the other calls that rxm makes, by table and by that table's place in `lower`.
macro_rules! other_calls {
    ($($table:ident: $table_type:ident = $place:tt { $($name:ident($($argument:ident: $type:ty),*);)* })*) => {$(
        mod $table {
            use crate::rxm::calls::*;

            pub fn with_checks(lower: sys::$table_type) -> sys::$table_type {
                sys::$table_type { $($name: Some($name),)* ..lower }
            }

            entry_points! {$(
                fn $name(endpoint: *mut sys::fid_ep, $($argument: $type),*) -> isize {
                    let RxmTables { lower, ops, .. } = tables(endpoint);
                    ops.transmit(Id::of(endpoint))?;
                    call!(lower.$place, $name(endpoint, $($argument),*))
                }
            )*}
        }
    )*};
}

#[rustfmt::skip]
other_calls! {
    msg: fi_ops_msg = 0 {
        sendv(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, context: Any);
    }
    tagged: fi_ops_tagged = 1 {
        send(buf: In, len: usize, desc: Any, to: fi_addr_t, tag: u64, context: Any);
        sendv(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, tag: u64, context: Any);
        sendmsg(msg: *const sys::fi_msg_tagged, flags: u64);
        inject(buf: In, len: usize, to: fi_addr_t, tag: u64);
        senddata(buf: In, len: usize, desc: Any, data: u64, to: fi_addr_t, tag: u64, context: Any);
        injectdata(buf: In, len: usize, data: u64, to: fi_addr_t, tag: u64);
    }
    rma: fi_ops_rma = 2 {
        writev(iov: *const iovec, desc: List, count: usize, to: fi_addr_t, at: u64, key: u64,
            context: Any);
        writemsg(msg: *const sys::fi_msg_rma, flags: u64);
        inject(buf: In, len: usize, to: fi_addr_t, at: u64, key: u64);
        injectdata(buf: In, len: usize, data: u64, to: fi_addr_t, at: u64, key: u64);
    }
}

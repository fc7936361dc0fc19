//! Converts the entries of an event queue between C's form and Rust's.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;

use libfabric_sys as sys;

use crate::argument;
use crate::error::{Errno, Result};
use crate::info::Info;
use crate::object::Id;

/// What an event queue reports.
pub enum Event {
    /// `FI_CONNREQ`, on a passive endpoint.
    Request { listener: Id, info: Info, data: Vec<u8> },
    /// `FI_CONNECTED`.
    Connected { endpoint: Id, data: Vec<u8> },
    /// `FI_SHUTDOWN`.
    Shutdown { endpoint: Id },
    /// An error entry.
    Failed(Failure),
    /// Anything else, as it came. One with a subject is withdrawn when that closes.
    Other { kind: u32, subject: Option<Id>, bytes: Vec<u8> },
}

/// An error entry.
pub struct Failure {
    pub object: Id,
    /// The address of the application's context for the object.
    pub context: usize,
    pub value: u64,
    pub errno: Errno,
    pub provider_errno: c_int,
    /// Reject data, if a peer sent any.
    pub data: Vec<u8>,
}

const CM_HEADER: usize = size_of::<sys::fi_eq_cm_entry>();

impl Event {
    /// # Safety
    /// `bytes` is what a provider's `fi_eq_read` just gave for `kind`. We take over its info.
    pub(crate) unsafe fn parse(kind: u32, bytes: &[u8]) -> Result<Self> {
        let is_cm = matches!(kind, sys::FI_CONNREQ | sys::FI_CONNECTED | sys::FI_SHUTDOWN);
        let Some((header, data)) = bytes.split_at_checked(CM_HEADER).filter(|_| is_cm) else {
            return Ok(Self::Other { kind, subject: None, bytes: bytes.to_vec() });
        };
        // SAFETY: connection events begin with this header.
        let header = unsafe { header.as_ptr().cast::<sys::fi_eq_cm_entry>().read_unaligned() };
        let object = Id::of(header.fid);
        let data = data.to_vec();
        Ok(match kind {
            sys::FI_CONNREQ => {
                // SAFETY: whoever reads a request owns its info.
                let info = unsafe { Info::adopt(header.info) }?;
                Self::Request { listener: object, info, data }
            }
            sys::FI_CONNECTED => Self::Connected { endpoint: object, data },
            _ => Self::Shutdown { endpoint: object },
        })
    }

    /// The endpoint or passive endpoint that it concerns.
    pub fn subject(&self) -> Option<Id> {
        match self {
            Self::Request { listener: object, .. }
            | Self::Connected { endpoint: object, .. }
            | Self::Shutdown { endpoint: object }
            | Self::Failed(Failure { object, .. }) => Some(*object),
            Self::Other { subject, .. } => *subject,
        }
    }

    /// Answers `fi_eq_read`, cutting what doesn't fit as the core providers do.
    ///
    /// # Safety
    /// `kind` is null or writable, and `buffer` is null or has room for `len` bytes.
    pub(crate) unsafe fn copy_out(
        &self,
        kind: *mut u32,
        buffer: *mut c_void,
        len: usize,
    ) -> Result<usize> {
        let header = |object: &Id, info: *mut sys::fi_info| {
            [object.as_ptr().addr(), info.expose_provenance()].map(usize::to_ne_bytes).concat()
        };
        let (code, header, data): (_, _, &[u8]) = match self {
            Self::Request { listener, info, data } => {
                (sys::FI_CONNREQ, header(listener, info.as_ptr()), data)
            }
            Self::Connected { endpoint, data } => {
                (sys::FI_CONNECTED, header(endpoint, ptr::null_mut()), data)
            }
            Self::Shutdown { endpoint } => {
                (sys::FI_SHUTDOWN, header(endpoint, ptr::null_mut()), &[])
            }
            Self::Other { kind, bytes, .. } => (*kind, Vec::new(), bytes),
            Self::Failed(_) => return Err(Errno::AVAIL),
        };
        let room = if buffer.is_null() { 0 } else { len };
        if room < header.len() && !buffer.is_null() {
            return Err(Errno::TOOSMALL);
        }
        let bytes = [&header, data].concat();
        let len = bytes.len().min(room);
        // SAFETY: neither pointer is used if it is null, and `len` is within the buffer.
        unsafe {
            if !kind.is_null() {
                kind.write(code);
            }
            if len > 0 {
                ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.cast(), len);
            }
        }
        Ok(len)
    }

    /// Drops an event that the application has read, and leaves a request's info to it.
    pub(crate) fn hand_over(self) {
        if let Self::Request { info, .. } = self {
            let _ = ManuallyDrop::new(info);
        }
    }
}

impl Failure {
    /// An error of `object` that we made ourselves.
    pub fn new(object: Id, context: usize, errno: Errno) -> Self {
        Self { object, context, value: 0, errno, provider_errno: 0, data: Vec::new() }
    }

    /// # Safety
    /// `entry` is what a provider's `fi_eq_readerr` just gave.
    pub(crate) unsafe fn parse(entry: &sys::fi_eq_err_entry) -> Self {
        Self {
            object: Id::of(entry.fid),
            context: entry.context.expose_provenance(),
            value: entry.data,
            // tcp 1.17 negates one of its errors twice (`tcpx_cm_recv_resp` in tcpx_conn_mgr.c).
            errno: Errno(entry.err.saturating_abs()),
            provider_errno: entry.prov_errno,
            // SAFETY: the provider keeps the data until the next read.
            data: unsafe { argument::bytes(entry.err_data, entry.err_data_size) }
                .unwrap_or_default()
                .to_vec(),
        }
    }

    /// Answers `fi_eq_readerr`. As fi_eq(3) says, the data goes into the reader's own buffer if
    /// `entry` names one and `may_name_buffer`; otherwise the reader borrows it from `loan`.
    ///
    /// # Safety
    /// If `may_name_buffer`, `entry.err_data` is null or has room for `entry.err_data_size` bytes.
    pub(crate) unsafe fn copy_out(
        &self,
        entry: &mut sys::fi_eq_err_entry,
        may_name_buffer: bool,
        loan: &mut Vec<u8>,
    ) {
        if may_name_buffer && !entry.err_data.is_null() && entry.err_data_size > 0 {
            entry.err_data_size = entry.err_data_size.min(self.data.len());
            // SAFETY: the size is within both buffers.
            unsafe {
                ptr::copy_nonoverlapping(
                    self.data.as_ptr(),
                    entry.err_data.cast(),
                    entry.err_data_size,
                )
            };
        } else {
            loan.clone_from(&self.data);
            entry.err_data =
                if loan.is_empty() { ptr::null_mut() } else { loan.as_mut_ptr().cast() };
            entry.err_data_size = loan.len();
        }
        entry.fid = self.object.as_ptr();
        entry.context = ptr::with_exposed_provenance_mut(self.context);
        entry.data = self.value;
        entry.err = self.errno.0;
        entry.prov_errno = self.provider_errno;
    }
}

//! Endpoints and memory regions of the core provider.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags};

use super::{Domain, Fabric, Owned};
use crate::abi::address::{self, Raw};
use crate::abi::object::Id;
use crate::abi::table::{self, call};
use crate::abi::{Errno, Info, Result, sys};

pub type Passive = Owned<sys::fid_pep>;
pub type Endpoint = Owned<sys::fid_ep>;

impl Passive {
    pub fn new(fabric: &Arc<Fabric>, info: &Info) -> Result<Self> {
        // SAFETY: the fabric is open and the info valid.
        Self::open(Some(fabric.clone()), |out| unsafe {
            call!(fabric.ops().passive_ep, fabric.as_ptr(), info.as_ptr(), out, ptr::null_mut())
        })
    }

    pub fn ops(&self) -> sys::fi_ops_ep {
        // SAFETY: the endpoint is open.
        unsafe { table::copy((*self.as_ptr()).ops) }
    }

    pub fn cm(&self) -> sys::fi_ops_cm {
        // SAFETY: the endpoint is open.
        unsafe { table::copy((*self.as_ptr()).cm) }
    }

    pub fn name(&self) -> Result<SocketAddr> {
        // SAFETY: the endpoint is open, and `fetch` gives a buffer with its length.
        address::fetch(|out, len| unsafe { call!(self.cm().getname, self.fid(), out, len) })
    }

    pub fn listen(&self) -> Result<()> {
        // SAFETY: the endpoint is open.
        unsafe { call!(self.cm().listen, self.as_ptr()) }.map(drop)
    }

    /// # Safety
    /// `request` is this endpoint's, and was neither accepted nor rejected.
    pub unsafe fn reject(&self, request: Id, data: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(
                self.cm().reject,
                self.as_ptr(),
                request.as_fid(),
                data.as_ptr().cast(),
                data.len()
            )
        }
        .map(drop)
    }
}

impl Endpoint {
    /// # Safety
    /// The info's handle is null, or a request that no endpoint has taken.
    pub unsafe fn new(domain: &Arc<Domain>, info: &Info) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::open(Some(domain.clone()), |out| unsafe {
            call!(domain.ops().endpoint, domain.as_ptr(), info.as_ptr(), out, ptr::null_mut())
        })
    }

    fn cm(&self) -> sys::fi_ops_cm {
        // SAFETY: the endpoint is open.
        unsafe { table::copy((*self.as_ptr()).cm) }
    }

    pub fn enable(&self) -> Result<()> {
        // SAFETY: the endpoint is open, and the command takes no argument.
        unsafe {
            call!(self.fid_ops().control, self.fid(), sys::FI_ENABLE as c_int, ptr::null_mut())
        }
        .map(drop)
    }

    pub fn name(&self) -> Result<SocketAddr> {
        // SAFETY: the endpoint is open, and `fetch` gives a buffer with its length.
        address::fetch(|out, len| unsafe { call!(self.cm().getname, self.fid(), out, len) })
    }

    pub fn connect(&self, to: SocketAddr, data: &[u8]) -> Result<()> {
        let to = Raw::from(to);
        // SAFETY: the endpoint is open, and copies both arguments.
        unsafe {
            call!(
                self.cm().connect,
                self.as_ptr(),
                to.as_bytes().as_ptr().cast(),
                data.as_ptr().cast(),
                data.len()
            )
        }
        .map(drop)
    }

    pub fn accept(&self, data: &[u8]) -> Result<()> {
        // SAFETY: the endpoint is open, and copies the data.
        unsafe { call!(self.cm().accept, self.as_ptr(), data.as_ptr().cast(), data.len()) }
            .map(drop)
    }

    /// Sends the first `len` bytes of `region`, or with no `len` receives into it.
    ///
    /// # Safety
    /// `region` is of this endpoint's domain. It and `context`, an `fi_context2`, are left alone
    /// until the operation completes or the endpoint closes.
    pub unsafe fn post(
        &self,
        region: &Region,
        len: Option<usize>,
        context: *mut c_void,
    ) -> Result<()> {
        let (endpoint, start) = (self.as_ptr(), region.pages.start.as_ptr());
        // SAFETY: the caller's promise.
        unsafe {
            let (ops, descriptor) =
                (table::copy((*endpoint).msg), (*region.registration.as_ptr()).mem_desc);
            match len {
                Some(len) => call!(
                    ops.send,
                    endpoint,
                    start,
                    len.min(region.pages.len),
                    descriptor,
                    0,
                    context
                ),
                None => call!(
                    ops.recv,
                    endpoint,
                    start,
                    region.pages.len,
                    descriptor,
                    u64::MAX,
                    context
                ),
            }
        }
        .map(drop)
    }
}

/// Registered memory with whole pages to itself. verbs opens whatever it caches to remote access,
/// so nothing else may ever live in these pages.
pub struct Region {
    registration: Owned<sys::fid_mr>,
    pages: Pages,
}

struct Pages {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Pages {}

impl Region {
    /// `key` must be unique in `domain`.
    pub fn new(domain: &Arc<Domain>, len: usize, key: u64) -> Result<Self> {
        let (protection, access) =
            (ProtFlags::READ | ProtFlags::WRITE, (sys::FI_SEND | sys::FI_RECV).into());
        // SAFETY: it is a new mapping.
        let start = unsafe {
            rustix::mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE)
        }?;
        let pages = Pages { start: NonNull::new(start).ok_or(Errno::NOMEM)?, len };
        // SAFETY: the domain is open, and the pages outlive the registration.
        let registration = Owned::open(Some(domain.clone()), |out| unsafe {
            let ops = domain.mr_ops();
            call!(ops.reg, domain.fid(), start, len, access, 0, key, 0, out, ptr::null_mut())
        })?;
        Ok(Self { registration, pages })
    }

    /// Copies `bytes` to the start.
    pub fn fill(&mut self, bytes: &[u8]) -> Result<()> {
        if bytes.len() > self.pages.len {
            return Err(Errno::TOOSMALL);
        }
        // SAFETY: it fits.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.pages.start.as_ptr().cast(), bytes.len())
        };
        Ok(())
    }

    /// Copies out the first `len` bytes, so that a peer can't change them while they are parsed.
    pub fn contents(&self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.min(self.pages.len)];
        // SAFETY: the length is held to the mapping's.
        unsafe {
            ptr::copy_nonoverlapping(
                self.pages.start.as_ptr().cast(),
                bytes.as_mut_ptr(),
                bytes.len(),
            )
        };
        bytes
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: we mapped them, and the registration is closed.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr(), self.len) };
    }
}

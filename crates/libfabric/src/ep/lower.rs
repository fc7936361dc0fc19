//! Opens a lower provider's endpoints, and makes their connection calls.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::ptr;
use std::sync::{Arc, OnceLock};

use libfabric_sys as sys;

use super::checked::CheckedTables;
use crate::address::{self, RawAddress};
use crate::error::{Errno, Result};
use crate::info::Info;
use crate::object::{Domain, Id, Object, class};
use crate::pep::{ConnRequest, Pep, RequestState};
use crate::rxm::RxmTables;
use crate::table::call;

pub type Ep = Object<sys::fid_ep>;

class!(fid_ep, DataTables, EpTables { ops: fi_ops_ep, cm: fi_ops_cm }, Ep::restore_data_tables);

/// The data tables that we have made for an endpoint. It has at most one kind.
#[derive(Default)]
pub struct DataTables {
    pub(crate) checked: OnceLock<Box<CheckedTables>>,
    pub(crate) rxm: OnceLock<Box<RxmTables>>,
}

/// What a new endpoint takes over.
pub enum EpOrigin<'a> {
    Nothing,
    Request(&'a ConnRequest),
    /// The address of a passive endpoint that is not listening.
    Address(&'a Pep),
}

/// The flags and the context of `fi_endpoint2`. By default there are none.
#[derive(Default)]
pub struct EpRequest<'a> {
    pub(crate) flags: u64,
    pub(crate) context: *mut c_void,
    pub(crate) _call: PhantomData<&'a ()>,
}

impl EpRequest<'_> {
    pub fn open_in(self, domain: &Arc<Domain>, info: Info, origin: EpOrigin<'_>) -> Result<Ep> {
        match origin {
            EpOrigin::Nothing => self.open_with(domain, info, None),
            EpOrigin::Request(request) => {
                let mut state = request.state();
                let RequestState::New(handle) = *state else { return Err(Errno::BADSTATE) };
                let endpoint = self.open_with(domain, info, Some(handle))?;
                *state = RequestState::Taken(handle, endpoint.id());
                Ok(endpoint)
            }
            EpOrigin::Address(pep) if pep.is_listening() => Err(Errno::BADSTATE),
            EpOrigin::Address(pep) => self.open_with(domain, info, Some(pep.handle.get()?.id())),
        }
    }

    /// The caller keeps `handle` valid during the call.
    fn open_with(self, domain: &Arc<Domain>, mut info: Info, handle: Option<Id>) -> Result<Ep> {
        info.set_handle(handle);
        let parent = domain.get()?;
        let (ops, lower) = (parent.tables.ops, parent.as_ptr());
        // SAFETY: the domain is open, the info is valid, and the context is what the flags call for.
        unsafe {
            Ep::open(Some(domain.clone()), DataTables::default(), |out| match self.flags {
                0 => call!(ops, endpoint(lower, info.as_ptr(), out, self.context)),
                flags => call!(ops, endpoint2(lower, info.as_ptr(), out, flags, self.context)),
            })
        }
    }
}

/// The arguments of `fi_srx_context`.
pub struct SrxRequest<'a> {
    pub(crate) attr: *mut sys::fi_rx_attr,
    pub(crate) context: *mut c_void,
    pub(crate) _call: PhantomData<&'a ()>,
}

impl SrxRequest<'_> {
    pub fn open_in(self, domain: &Arc<Domain>) -> Result<Ep> {
        let parent = domain.get()?;
        // SAFETY: the domain is open, and takes the application's arguments unchanged.
        unsafe {
            Ep::open(Some(domain.clone()), DataTables::default(), |out| {
                call!(parent.tables.ops, srx_ctx(parent.as_ptr(), self.attr, out, self.context))
            })
        }
    }
}

impl Ep {
    fn restore_data_tables(&self) {
        self.stop_checking_data_calls();
        self.stop_intercepting_rxm();
    }

    pub fn enable(&self) -> Result<()> {
        // SAFETY: the command takes no argument.
        unsafe { self.control(sys::FI_ENABLE, ptr::null_mut()) }.map(drop)
    }

    pub fn name(&self) -> Result<SocketAddr> {
        // SAFETY: the endpoint is open, and `fetch` gives a buffer with its length.
        address::fetch(|out, len| unsafe { call!(self.tables.cm, getname(self.fid(), out, len)) })
    }

    pub fn peer_name(&self) -> Result<SocketAddr> {
        // SAFETY: the endpoint is open, and `fetch` gives a buffer with its length.
        address::fetch(|out, len| unsafe {
            call!(self.tables.cm, getpeer(self.as_ptr(), out, len))
        })
    }

    /// The core's `fi_connect`, which checks nothing.
    pub fn connect(&self, to: SocketAddr, data: &[u8]) -> Result<()> {
        let to = RawAddress::from(to);
        let to = to.as_bytes().as_ptr().cast();
        // SAFETY: the endpoint is open, and copies both arguments.
        unsafe {
            call!(self.tables.cm, connect(self.as_ptr(), to, data.as_ptr().cast(), data.len()))
        }
        .map(drop)
    }

    /// The core's `fi_accept`, which checks nothing. After a failure `request` can still be rejected.
    pub fn accept(&self, request: &ConnRequest, data: &[u8]) -> Result<()> {
        let mut state = request.state();
        if !matches!(*state, RequestState::Taken(_, endpoint) if endpoint == self.id()) {
            return Err(Errno::BADSTATE);
        }
        // SAFETY: the endpoint is open, its request has not been answered, and it copies the data.
        unsafe { call!(self.tables.cm, accept(self.as_ptr(), data.as_ptr().cast(), data.len())) }?;
        *state = RequestState::Answered;
        Ok(())
    }

    pub fn shut_down(&self, flags: u64) -> Result<()> {
        // SAFETY: the endpoint is open.
        unsafe { call!(self.tables.cm, shutdown(self.as_ptr(), flags)) }.map(drop)
    }

    /// Writes no bytes, for which InfiniBand needs no key or address at the peer. The completion's
    /// context is this endpoint's [`Id`], and must be kept from the application.
    pub fn write_nothing(&self) -> Result<()> {
        let target = sys::fi_rma_iov { addr: 0, len: 0, key: 0 };
        let context = self.as_ptr().cast();
        let message =
            sys::fi_msg_rma { rma_iov: &target, rma_iov_count: 1, context, ..Default::default() };
        let flags = u64::from(sys::FI_COMPLETION);
        // SAFETY: the endpoint is open, and copies the message.
        unsafe { call!((*self.as_ptr()).rma, writemsg(self.as_ptr(), &message, flags)) }.map(drop)
    }
}

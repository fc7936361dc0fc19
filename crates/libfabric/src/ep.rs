//! Active endpoints. They stay the lower provider's own.

mod checked;
mod control;
mod disabled;
mod inject;
mod lower;

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::Arc;

use libfabric_sys as sys;

pub use self::checked::DataCheck;
use self::disabled::UntilEnabled;
pub use self::lower::{Ep, EpOrigin, EpRequest, SrxRequest};
use crate::address;
use crate::cm_data::CmEndpoint;
use crate::entry_points;
use crate::error::{Errno, Result};
use crate::fid::{self, Exported, FidOps};
use crate::info::InfoRef;
use crate::object::Handle;
use crate::table;

pub type EpHandle = Handle<sys::fid_ep>;

/// The connection calls of an `FI_EP_MSG` endpoint.
pub trait MsgEpOps: FidOps<Class = sys::fid_ep> {
    /// How many bytes of the core's connection data the provider takes.
    const RESERVED_CM_DATA: usize;

    /// `fi_connect`.
    fn connect(&self, lower: &Ep, to: Option<SocketAddr>, data: &[u8]) -> Result<()>;

    /// `fi_accept`.
    fn accept(&self, lower: &Ep, data: &[u8]) -> Result<()>;

    /// `fi_shutdown`.
    fn shut_down(&self, lower: &Ep, flags: u64) -> Result<()>;
}

/// Gives the application a shared receive context.
pub fn export(
    lower: Arc<EpHandle>,
    state: Arc<impl FidOps<Class = sys::fid_ep>>,
) -> Result<Exported<sys::fid_ep>> {
    fid::patch(lower, state, |_| {})
}

/// Gives the application an endpoint of rxm's, which was opened with `info`.
pub fn export_rdm(
    lower: Arc<EpHandle>,
    info: InfoRef<'_>,
    state: Arc<impl FidOps<Class = sys::fid_ep>>,
) -> Result<Exported<sys::fid_ep>> {
    let state = Arc::new(UntilEnabled::new(lower.clone(), state));
    let exported = fid::patch(lower, state.clone(), |tables| {
        // SAFETY: the tables are the open endpoint's own.
        let (ops, cm) = unsafe { control::checked(tables) };
        (tables.ops, tables.cm) = (table::intern(ops), table::intern(cm));
    })?;
    state.disable(info.needed_queues())?;
    Ok(exported)
}

/// Gives the application an `FI_EP_MSG` endpoint, whose connection calls go to `state`.
pub fn export_msg<S: MsgEpOps>(
    lower: Arc<EpHandle>,
    state: Arc<S>,
) -> Result<Exported<sys::fid_ep>> {
    fid::patch(lower, state, |tables| {
        // SAFETY: the tables are the open endpoint's own.
        let (ops, cm) = unsafe { control::checked(tables) };
        tables.ops = table::intern(sys::fi_ops_ep { getopt: Some(getopt::<S>), ..ops });
        tables.cm = table::intern(sys::fi_ops_cm {
            connect: Some(connect::<S>),
            accept: Some(accept::<S>),
            shutdown: Some(shutdown::<S>),
            ..cm
        });
    })
}

fn cm_endpoint<S: MsgEpOps>(lower: &Ep) -> CmEndpoint {
    CmEndpoint { ops: lower.tables.ops, fid: lower.fid(), reserved: S::RESERVED_CM_DATA }
}

entry_points! {
    fn getopt<S: MsgEpOps>(
        fid: *mut sys::fid, level: c_int, option: c_int, value: *mut c_void, len: *mut usize,
    ) -> c_int {
        let (_, lower) = fid::resolve::<EpHandle, S>(fid)?;
        cm_endpoint::<S>(lower).get_option((level, option), value, len)
    }

    fn connect<S: MsgEpOps>(
        endpoint: *mut sys::fid_ep, to: *const c_void, data: *const c_void, len: usize,
    ) -> c_int {
        let (state, lower) = fid::resolve::<EpHandle, S>(endpoint)?;
        // `fi_connect` takes no length, since its address is a whole one.
        let address = address::read(to, usize::MAX);
        if address.is_none() && !to.is_null() {
            return Err(Errno::INVAL);
        }
        state.connect(lower, address, cm_endpoint::<S>(lower).checked(data, len)?)
    }

    fn accept<S: MsgEpOps>(endpoint: *mut sys::fid_ep, data: *const c_void, len: usize) -> c_int {
        let (state, lower) = fid::resolve::<EpHandle, S>(endpoint)?;
        state.accept(lower, cm_endpoint::<S>(lower).checked(data, len)?)
    }

    fn shutdown<S: MsgEpOps>(endpoint: *mut sys::fid_ep, flags: u64) -> c_int {
        let (state, lower) = fid::resolve::<EpHandle, S>(endpoint)?;
        state.shut_down(lower, flags)
    }
}

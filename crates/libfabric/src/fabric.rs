//! Fabrics. The application's is a wrapper around the core's.

use std::ffi::{CStr, c_int, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use libfabric_sys as sys;

use crate::argument::output;
use crate::domain::DomainRequest;
use crate::entry_points;
use crate::eq::EqRequest;
use crate::error::{Errno, Result, Status};
use crate::fid::{self, AppFid, Context, Exported, FidOps};
use crate::info::{Info, InfoRef};
use crate::object::Fabric;
use crate::{library, table, wait_set};

/// Opens the fabric `name` of `provider`, for a user of the API `version`.
pub fn open(provider: &CStr, name: &CStr, version: u32) -> Result<Arc<Fabric>> {
    let mut info = Info::empty()?;
    info.set_provider(Some(provider))?;
    info.set_fabric_name(name)?;
    info.fabric_attr().api_version = version;
    let fi_fabric = library::functions()?.fabric;
    // SAFETY: the attribute is libfabric's own allocation, and is complete.
    let fabric = unsafe {
        Fabric::open(None, (), |out| {
            fi_fabric(info.fabric_attr(), out, ptr::null_mut()).into_result()
        })
    }?;
    Ok(Arc::new(fabric))
}

/// The calls on a fabric.
pub trait FabricOps: FidOps<Class = sys::fid_fabric> {
    fn open_domain(
        self: &Arc<Self>,
        info: InfoRef<'_>,
        request: DomainRequest<'_>,
    ) -> Result<Exported<sys::fid_domain>>;

    fn open_pep(
        self: &Arc<Self>,
        info: InfoRef<'_>,
        context: Context,
    ) -> Result<Exported<sys::fid_pep>>;

    fn open_eq(self: &Arc<Self>, request: EqRequest) -> Result<Exported<sys::fid_eq>>;

    /// The lower fabric that takes `fi_wait_open`, and whose wait sets are intercepted.
    fn wait_set_fabric(&self) -> Result<Arc<Fabric>>;

    /// `fi_trywait`, for one object.
    fn try_wait(&self, object: AppFid<'_>) -> Result<()>;
}

/// Gives the application a fabric in front of `lower`.
pub fn export<S: FabricOps>(
    lower: Arc<Fabric>,
    state: Arc<S>,
    api_version: u32,
    context: Context,
) -> Exported<sys::fid_fabric> {
    let ops = table::intern(sys::fi_ops_fabric {
        size: size_of::<sys::fi_ops_fabric>(),
        domain: Some(domain::<S>),
        passive_ep: Some(passive_ep::<S>),
        eq_open: Some(eq_open::<S>),
        wait_open: Some(wait_open::<S>),
        trywait: Some(trywait::<S>),
        domain2: Some(domain2::<S>),
    });
    let fid = fid::new_fid(sys::FI_CLASS_FABRIC, context.0);
    fid::wrap(sys::fid_fabric { fid, ops, api_version }, lower, |_| state)
}

entry_points! {
    fn domain<S: FabricOps>(
        fabric: *mut sys::fid_fabric, info: *mut sys::fi_info, out: *mut *mut sys::fid_domain,
        context: *mut c_void,
    ) -> c_int {
        domain2::<S>(fabric, info, out, 0, context).into_result()
    }

    fn domain2<S: FabricOps>(
        fabric: *mut sys::fid_fabric, info: *mut sys::fi_info, out: *mut *mut sys::fid_domain,
        flags: u64, context: *mut c_void,
    ) -> c_int {
        let (state, _) = fid::resolve::<Fabric, S>(fabric)?;
        let info = InfoRef::new(info).ok_or(Errno::INVAL)?;
        if info.domain_name().is_empty() {
            return Err(Errno::INVAL);
        }
        let request = DomainRequest { flags, context, _call: PhantomData };
        output(out, || Ok(state.open_domain(info, request)?.0))
    }

    fn passive_ep<S: FabricOps>(
        fabric: *mut sys::fid_fabric, info: *mut sys::fi_info, out: *mut *mut sys::fid_pep,
        context: *mut c_void,
    ) -> c_int {
        let (state, _) = fid::resolve::<Fabric, S>(fabric)?;
        let info = InfoRef::new(info).ok_or(Errno::INVAL)?;
        output(out, || Ok(state.open_pep(info, Context(context))?.0))
    }

    fn eq_open<S: FabricOps>(
        fabric: *mut sys::fid_fabric, attr: *mut sys::fi_eq_attr, out: *mut *mut sys::fid_eq,
        context: *mut c_void,
    ) -> c_int {
        let (state, _) = fid::resolve::<Fabric, S>(fabric)?;
        let request = EqRequest::new(*attr.as_ref().ok_or(Errno::INVAL)?, context);
        output(out, || Ok(state.open_eq(request)?.0))
    }

    fn wait_open<S: FabricOps>(
        fabric: *mut sys::fid_fabric, attr: *mut sys::fi_wait_attr, out: *mut *mut sys::fid_wait,
    ) -> c_int {
        let lower = fid::resolve::<Fabric, S>(fabric)?.0.wait_set_fabric()?;
        wait_set::wait_open(lower.as_ptr(), attr, out).into_result()
    }

    fn trywait<S: FabricOps>(
        fabric: *mut sys::fid_fabric, objects: *mut *mut sys::fid, count: c_int,
    ) -> c_int {
        let (state, _) = fid::resolve::<Fabric, S>(fabric)?;
        if objects.is_null() && count > 0 {
            return Err(Errno::INVAL);
        }
        for index in 0..count as isize {
            let object = AppFid::new(*objects.offset(index))?;
            if !object.can_be_awaited() {
                return Err(Errno::INVAL);
            }
            state.try_wait(object)?;
        }
        Ok(())
    }
}

//! The calls that libfabric makes on a plugin.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use libfabric_sys as sys;

use crate::argument::{self, output};
use crate::entry::guard;
use crate::entry_points;
use crate::error::{Errno, Result};
use crate::fid::{Context, Exported};
use crate::info::{Info, InfoRef};
use crate::library;

/// The newest API that we pass through, which is any 2.x.
const NEWEST_API: u32 = library::api(2, 0xffff);

/// The arguments of `fi_getinfo`.
pub struct Query<'a> {
    pub version: u32,
    pub node: Option<&'a CStr>,
    pub service: Option<&'a CStr>,
    pub flags: u64,
    pub hints: Option<InfoRef<'a>>,
}

/// A plugin.
pub trait ProviderOps {
    const NAME: &CStr;

    /// Runs when libfabric loads the plugin, and gives its version.
    fn init() -> Result<u32>;

    /// `fi_getinfo`.
    fn get_info(query: &Query<'_>) -> Result<Vec<Info>>;

    /// `fi_fabric`.
    fn open_fabric(
        name: &CStr,
        api_version: u32,
        context: Context,
    ) -> Result<Exported<sys::fid_fabric>>;
}

/// Gives what `fi_prov_ini` must return.
///
/// # Safety
/// libfabric is loading its providers, and so holds its lock.
pub unsafe fn register<P: ProviderOps>() -> *mut sys::fi_provider {
    let descriptor = library::descriptor();
    // SAFETY: no other thread uses the descriptor while libfabric holds that lock.
    let status = guard(|| unsafe {
        (*descriptor).name = P::NAME.as_ptr();
        (*descriptor).fi_version = library::version().min(NEWEST_API);
        (*descriptor).getinfo = Some(getinfo::<P>);
        (*descriptor).fabric = Some(fabric::<P>);
        (*descriptor).version = P::init()?;
        Ok(())
    });
    if status == 0 { descriptor } else { ptr::null_mut() }
}

entry_points! {
    fn getinfo<P: ProviderOps>(
        version: u32, node: *const c_char, service: *const c_char, flags: u64,
        hints: *const sys::fi_info, out: *mut *mut sys::fi_info,
    ) -> c_int {
        let (node, service) = (argument::string(node), argument::string(service));
        let query = Query { version, node, service, flags, hints: InfoRef::new(hints) };
        output(out, || P::get_info(&query).map(Info::into_list))
    }

    fn fabric<P: ProviderOps>(
        attr: *mut sys::fi_fabric_attr, out: *mut *mut sys::fid_fabric, context: *mut c_void,
    ) -> c_int {
        let attr = attr.as_ref().ok_or(Errno::INVAL)?;
        let name = argument::string(attr.name).ok_or(Errno::INVAL)?;
        output(out, || Ok(P::open_fabric(name, attr.api_version, Context(context))?.0))
    }
}

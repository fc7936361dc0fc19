//! The plugin's entry points.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use crate::abi::{Errno, Info, InfoRef, guard, output, sys};
use crate::getinfo::Query;
use crate::{fabric, settings, worker};

pub const NAME: &CStr = c"authkey";

/// The newest API that we pass through: any 2.x.
const NEWEST_API: u32 = 2 << 16 | 0xffff;

struct Provider(UnsafeCell<sys::fi_provider>);

// SAFETY: it is written only while libfabric loads its providers, under libfabric's lock.
unsafe impl Sync for Provider {}

static PROVIDER: Provider = Provider(UnsafeCell::new(sys::fi_provider {
    version: number(env!("CARGO_PKG_VERSION_MAJOR")) << 16
        | number(env!("CARGO_PKG_VERSION_MINOR")),
    fi_version: 0,
    context: sys::fi_context { internal: [ptr::null_mut(); 4] },
    name: NAME.as_ptr(),
    getinfo: Some(getinfo),
    fabric: Some(open_fabric),
    cleanup: None,
}));

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is a number"),
    }
}

/// What libfabric knows us by.
pub fn descriptor() -> *mut sys::fi_provider {
    PROVIDER.0.get()
}

/// The function that libfabric looks for in a plugin.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut sys::fi_provider {
    let status = guard(|| {
        // SAFETY: see `Provider`.
        unsafe { (*descriptor()).fi_version = sys::fi_version().min(NEWEST_API) };
        settings::define();
        Ok(())
    });
    if status == 0 { descriptor() } else { ptr::null_mut() }
}

/// Runs at exit, after the application's own handlers and before libfabric's destructor. The
/// provider's `cleanup` would be too late: libfabric has torn down the cores by then.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        guard(|| {
            worker::stop_all();
            Ok(())
        });
    }
    at_exit
};

unsafe extern "C" fn getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const sys::fi_info,
    out: *mut *mut sys::fi_info,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_getinfo`.
    guard(|| unsafe {
        let query = Query {
            version,
            node: text(node),
            service: text(service),
            flags,
            hints: InfoRef::new(hints),
        };
        output(out, || query.answer().map(Info::into_list))
    })
}

unsafe extern "C" fn open_fabric(
    attr: *mut sys::fi_fabric_attr,
    out: *mut *mut sys::fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_fabric`.
    guard(|| unsafe {
        let attr = attr.as_ref().ok_or(Errno::INVAL)?;
        output(out, || {
            fabric::open(text(attr.name).ok_or(Errno::INVAL)?, attr.api_version, context)
        })
    })
}

/// # Safety
/// `text` is null or terminated.
unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

//! The functions of the running libfabric that have several symbol versions.
//!
//! `fi_info` grows from release to release. Looking these up at run time gives their newest
//! versions, which allocate the sizes that the library's own providers expect.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{MaybeUninit, transmute_copy};
use std::sync::OnceLock;

use super::{Errno, Result, sys};

/// libfabric's internal `fi_getinfo` flag with which a utility provider asks for a core.
pub const CORE_ONLY: u64 = 1 << 59;
/// Its internal flag to include providers that `FI_PROVIDER` hides.
pub const INCLUDE_HIDDEN: u64 = 1 << 60;

type Info = *mut sys::fi_info;

pub struct Library {
    pub getinfo:
        unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, Info, *mut Info) -> c_int,
    pub dupinfo: unsafe extern "C" fn(Info) -> Info,
    pub freeinfo: unsafe extern "C" fn(Info),
    pub fabric: unsafe extern "C" fn(
        *mut sys::fi_fabric_attr,
        *mut *mut sys::fid_fabric,
        *mut c_void,
    ) -> c_int,
}

pub fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    LIBRARY.get_or_init(load).as_ref().ok_or(Errno::NOSYS)
}

fn load() -> Option<Library> {
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `found` when it succeeds, `RTLD_NOLOAD` only names the library that
    // is loaded already, and each symbol has the type of its field.
    unsafe {
        if libc::dladdr(sys::fi_version as *const c_void, found.as_mut_ptr()) == 0 {
            return None;
        }
        let handle =
            libc::dlopen(found.assume_init().dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        Some(Library {
            getinfo: symbol(handle, c"fi_getinfo")?,
            dupinfo: symbol(handle, c"fi_dupinfo")?,
            freeinfo: symbol(handle, c"fi_freeinfo")?,
            fabric: symbol(handle, c"fi_fabric")?,
        })
    }
}

/// # Safety
/// `F` is the function pointer type of `name` in the library `handle`.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr());
        (!address.is_null()).then(|| transmute_copy(&address))
    }
}

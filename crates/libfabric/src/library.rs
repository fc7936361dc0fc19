//! The running libfabric: its version, its log, its settings and its versioned functions.

use std::cell::UnsafeCell;
use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_void};
use std::fmt::Display;
use std::mem::{MaybeUninit, transmute_copy};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::OnceLock;

use libfabric_sys as sys;

use crate::argument;
use crate::error::{Errno, Result};

/// libfabric's internal `fi_getinfo` flag with which a utility provider asks for a core
/// (`OFI_CORE_PROV_ONLY` in ofi.h).
pub const CORE_ONLY: u64 = 1 << 59;
/// Its internal flag to include the providers that `FI_PROVIDER` hides (`OFI_GETINFO_HIDDEN`).
pub const INCLUDE_HIDDEN: u64 = 1 << 60;

/// The first API with `auth_key`, with bits for memory registration, and with buffers for error data.
pub const API_1_5: u32 = api(1, 5);

/// `FI_VERSION`.
pub const fn api(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The version of the running libfabric.
pub fn version() -> u32 {
    // SAFETY: the function takes no argument.
    unsafe { sys::fi_version() }
}

/// The `fi_provider` by which libfabric knows this plugin.
pub(crate) fn descriptor() -> *mut sys::fi_provider {
    struct Descriptor(UnsafeCell<sys::fi_provider>);
    // SAFETY: it is written only while libfabric loads its providers, under libfabric's lock.
    unsafe impl Sync for Descriptor {}
    // SAFETY: its fields are numbers, pointers and optional functions.
    static DESCRIPTOR: Descriptor = Descriptor(UnsafeCell::new(unsafe { std::mem::zeroed() }));
    DESCRIPTOR.0.get()
}

/// Writes to libfabric's log, which `FI_LOG_LEVEL=info` shows.
pub fn log(message: impl Display) {
    let (level, subsystem) = (sys::FI_LOG_INFO, sys::FI_LOG_EP_CTRL);
    // SAFETY: the strings are terminated, and the format takes one of them.
    unsafe {
        if sys::fi_log_enabled(descriptor(), level, subsystem) != 0
            && let Ok(text) = CString::new(message.to_string())
        {
            let function = (*descriptor()).name;
            sys::fi_log(
                descriptor(),
                level,
                subsystem,
                function,
                0,
                c"%s\n".as_ptr(),
                text.as_ptr(),
            );
        }
    }
}

/// Registers one of this plugin's settings, so that `fi_info -e` shows it.
pub fn define_setting(name: &CStr, help: &CStr) {
    let (kind, format) = (sys::FI_PARAM_STRING, c"%s".as_ptr());
    // SAFETY: the strings are terminated, and the format takes one of them.
    unsafe { sys::fi_param_define(descriptor(), name.as_ptr(), kind, format, help.as_ptr()) };
}

/// The value of one of this plugin's settings. An empty one counts as none.
pub fn setting(name: &CStr) -> Option<OsString> {
    string_setting(descriptor(), name)
}

/// libfabric's own `FI_OFFLOAD_COLL_PROVIDER`, in the releases that have it.
pub fn offload_provider() -> Option<OsString> {
    string_setting(ptr::null_mut(), c"offload_coll_provider")
}

fn string_setting(owner: *mut sys::fi_provider, name: &CStr) -> Option<OsString> {
    let mut value: *const c_char = ptr::null();
    // SAFETY: a string setting stores a pointer to a terminated string, which is copied at once.
    let value = unsafe {
        if sys::fi_param_get(owner, name.as_ptr(), (&raw mut value).cast()) != 0 {
            return None;
        }
        argument::string(value)?
    };
    (!value.is_empty()).then(|| OsStr::from_bytes(value.to_bytes()).to_owned())
}

type RawInfo = *mut sys::fi_info;

/// The functions that have several symbol versions.
///
/// `fi_info` grows from release to release. Looking these up at run time gives their newest
/// versions, which allocate the sizes that the library's own providers expect.
pub(crate) struct Functions {
    pub getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        RawInfo,
        *mut RawInfo,
    ) -> c_int,
    pub dupinfo: unsafe extern "C" fn(RawInfo) -> RawInfo,
    pub freeinfo: unsafe extern "C" fn(RawInfo),
    pub fabric: unsafe extern "C" fn(
        *mut sys::fi_fabric_attr,
        *mut *mut sys::fid_fabric,
        *mut c_void,
    ) -> c_int,
}

pub(crate) fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
    FUNCTIONS.get_or_init(load).as_ref().ok_or(Errno::NOSYS)
}

fn load() -> Option<Functions> {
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
        Some(Functions {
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
    // SAFETY: the caller guarantees the type, and a null address is not converted.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr());
        (!address.is_null()).then(|| transmute_copy(&address))
    }
}

//! Loads a libfabric and the plugin at run time, and asks what they offer; or an MPI library, to
//! try it.
//!
//! This runs the libraries' code, which may crash or hang, so it belongs in a process of its own.
//! Nothing is unloaded or freed. Only types come from the bindings: no libfabric is linked.

mod mpi;

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{iter, ptr};

use libfabric_sys as sys;

pub use crate::mpi::run_rank;

/// `FI_PROV_ATTR_ONLY`: list the providers, whatever they offer.
const PROV_ATTR_ONLY: u64 = 1 << 54;
/// The oldest interface that the provider serves.
pub const OLDEST: Version = (1, 17);

/// Major and minor.
pub type Version = (u32, u32);

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const sys::fi_info,
    *mut *mut sys::fi_info,
) -> c_int;

/// A loaded libfabric.
pub struct Libfabric {
    /// The file that the loader chose.
    pub path: PathBuf,
    /// The version of its interface.
    pub version: Version,
    getinfo: GetInfo,
}

/// An endpoint that a provider offers.
pub struct Offer {
    /// The device or interface.
    pub domain: String,
    /// Whether it is `FI_EP_RDM`, which MPI needs.
    pub is_rdm: bool,
    /// Whether its protocol is one of an RDMA adapter's.
    pub is_rdma: bool,
}

impl Libfabric {
    /// Loads a path or a name. The error is the loader's.
    pub fn load(library: &Path) -> Result<Self, String> {
        let handle = open(library, libc::RTLD_LOCAL)?;
        let (version, getinfo) = (symbol(handle, c"fi_version")?, symbol(handle, c"fi_getinfo")?);
        let mut found = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: these are the types of libfabric's functions, and `dladdr` fills `found` when it
        // succeeds.
        unsafe {
            let path = match libc::dladdr(version, found.as_mut_ptr()) {
                0 => library.into(),
                _ => OsStr::from_bytes(bytes(found.assume_init().dli_fname)).into(),
            };
            let version = split(transmute::<*mut c_void, unsafe extern "C" fn() -> u32>(version)());
            Ok(Self { path, version, getinfo: transmute::<*mut c_void, GetInfo>(getinfo) })
        }
    }

    /// Loads a plugin as libfabric would, but gives the error that libfabric keeps to itself.
    pub fn try_plugin(&self, plugin: &Path) -> Result<(), String> {
        symbol(open(plugin, libc::RTLD_LOCAL)?, c"fi_prov_ini").map(drop)
    }

    /// The version of the provider `name`, if libfabric has registered it.
    pub fn provider(&self, name: &str) -> Option<Version> {
        // SAFETY: an entry's attributes are null or valid, and their strings null or terminated.
        unsafe {
            self.entries(PROV_ATTR_ONLY)
                .filter_map(|info| info.fabric_attr.as_ref())
                .find(|fabric| bytes(fabric.prov_name) == name.as_bytes())
                .map(|fabric| split(fabric.prov_version))
        }
    }

    /// What the provider `name` offers. It opens no domain, so nothing is audited.
    pub fn offers(&self, name: &str) -> Vec<Offer> {
        // SAFETY: as in `provider`.
        let offer = |info: &sys::fi_info| unsafe {
            let (domain, endpoint) = (info.domain_attr.as_ref()?, info.ep_attr.as_ref()?);
            (bytes(info.fabric_attr.as_ref()?.prov_name) == name.as_bytes()).then(|| Offer {
                domain: String::from_utf8_lossy(bytes(domain.name)).into_owned(),
                is_rdm: endpoint.type_ == sys::FI_EP_RDM,
                is_rdma: [sys::FI_PROTO_RDMA_CM_IB_RC, sys::FI_PROTO_IWARP]
                    .contains(&endpoint.protocol),
            })
        };
        self.entries(0).filter_map(offer).collect()
    }

    fn entries(&self, flags: u64) -> impl Iterator<Item = &sys::fi_info> {
        let (version, mut list) = (self.version.0 << 16 | self.version.1, ptr::null_mut());
        // SAFETY: the arguments may be null, and the list is never freed. Later versions of
        // libfabric only add fields at the ends of its structures.
        let first = unsafe {
            let status =
                (self.getinfo)(version, ptr::null(), ptr::null(), flags, ptr::null(), &mut list);
            if status == 0 { list.as_ref() } else { None }
        };
        // SAFETY: as above.
        iter::successors(first, |info| unsafe { info.next.as_ref() })
    }
}

fn split(version: u32) -> Version {
    (version >> 16, version & 0xffff)
}

fn open(library: &Path, scope: c_int) -> Result<*mut c_void, String> {
    let name = CString::new(library.as_os_str().as_bytes()).map_err(|why| why.to_string())?;
    // SAFETY: the name is terminated. The library's constructors are what is being tried.
    loaded(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | scope) })
}

fn symbol(handle: *mut c_void, name: &CStr) -> Result<*mut c_void, String> {
    // SAFETY: the handle is from `open`, and the name is terminated.
    loaded(unsafe { libc::dlsym(handle, name.as_ptr()) })
}

fn loaded(address: *mut c_void) -> Result<*mut c_void, String> {
    if !address.is_null() {
        return Ok(address);
    }
    // SAFETY: the message is null or terminated, and is copied before this thread's next call.
    Err(String::from_utf8_lossy(unsafe { bytes(libc::dlerror()) }).into_owned())
}

/// # Safety
/// `text` is null or terminated, and outlasts the result.
unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

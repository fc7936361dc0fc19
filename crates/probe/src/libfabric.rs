//! Asks a libfabric what its providers offer.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{iter, ptr};

use libfabric_sys as sys;

use crate::library::Library;

/// `FI_PROV_ATTR_ONLY`: list the providers, whatever they offer.
const PROV_ATTR_ONLY: u64 = 1 << 54;
/// The oldest interface that the provider serves.
pub const MIN_VERSION: Version = (1, 17);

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
    pub fn load(name: &Path) -> Result<Self, String> {
        let library = Library::open(name, libc::RTLD_LOCAL)?;
        let mut found = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: these are the types of libfabric's functions, and `dladdr` fills `found` when it
        // succeeds.
        unsafe {
            let version: unsafe extern "C" fn() -> u32 = library.symbol("fi_version")?;
            let getinfo = library.symbol("fi_getinfo")?;
            let path = match libc::dladdr(version as *const c_void, found.as_mut_ptr()) {
                0 => name.into(),
                _ => OsStr::from_bytes(bytes(found.assume_init().dli_fname)).into(),
            };
            Ok(Self { path, version: split_version(version()), getinfo })
        }
    }

    /// The version of the provider `name`, if libfabric has registered it.
    pub fn provider(&self, name: &str) -> Option<Version> {
        // SAFETY: an entry's attributes are null or valid, and their strings null or terminated.
        unsafe {
            self.entries(PROV_ATTR_ONLY)
                .filter_map(|info| info.fabric_attr.as_ref())
                .find(|fabric| bytes(fabric.prov_name) == name.as_bytes())
                .map(|fabric| split_version(fabric.prov_version))
        }
    }

    /// What the provider `name` offers. It opens no domain, so nothing is audited.
    pub fn offers(&self, name: &str) -> Vec<Offer> {
        // SAFETY: an entry's attributes are null or valid, and their strings null or terminated.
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
        let version = self.version.0 << 16 | self.version.1;
        let mut list = ptr::null_mut();
        // SAFETY: the arguments may be null, and the list is never freed. Later versions of
        // libfabric only add fields at the ends of its structures.
        let first = unsafe {
            let status =
                (self.getinfo)(version, ptr::null(), ptr::null(), flags, ptr::null(), &mut list);
            if status == 0 { list.as_ref() } else { None }
        };
        // SAFETY: `next` is null or points to another entry of the list.
        iter::successors(first, |info| unsafe { info.next.as_ref() })
    }
}

/// Loads a plugin as libfabric would, but gives the error that libfabric keeps to itself.
pub fn try_plugin(plugin: &Path) -> Result<(), String> {
    let plugin = Library::open(plugin, libc::RTLD_LOCAL)?;
    // SAFETY: the pointer is never used.
    unsafe { plugin.symbol::<*const c_void>("fi_prov_ini") }.map(drop)
}

fn split_version(version: u32) -> Version {
    (version >> 16, version & 0xffff)
}

/// # Safety
/// `text` is null or terminated, and outlasts the result.
unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: `text` is not null here, so the caller vouches that it is terminated.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

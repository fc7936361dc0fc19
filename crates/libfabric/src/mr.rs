//! Memory regions. They stay the lower provider's own, with only `close` replaced.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use libfabric_sys as sys;

use crate::entry_points;
use crate::error::{Errno, Result};
use crate::fid::Exported;
use crate::info::AuthKeyField;
use crate::object::{Domain, Id};
use crate::table::{self, call};

/// Registers the application's memory in a lower domain, with some flags beside its own.
pub(crate) type Register<'a> =
    &'a dyn Fn(*mut sys::fi_ops_mr, *mut sys::fid, u64, *mut *mut sys::fid_mr) -> Result<usize>;

/// The arguments of `fi_mr_reg` or of a call like it.
pub struct MrRequest<'a> {
    /// Only `fi_mr_regattr` has this field.
    pub auth_key: Option<AuthKeyField<'a>>,
    /// Whether it has libfabric 2's flag `FI_AUTH_KEY`, for a key that an address vector holds.
    pub has_av_key: bool,
    /// Flags to pass on beside the application's.
    pub more_flags: u64,
    pub(crate) register: Register<'a>,
}

impl<'a> MrRequest<'a> {
    pub(crate) fn keyless(register: Register<'a>) -> Self {
        Self { auth_key: None, has_av_key: false, more_flags: 0, register }
    }
}

/// A buffer's descriptor, as the application passes it to a data call.
pub type Descriptor = *mut c_void;

/// The two values by which operations refer to a region.
#[derive(Clone, Copy)]
pub struct MrNames {
    pub descriptor: usize,
    pub rkey: u64,
}

/// The state of an open region.
pub trait MrOps: Send + Sync + 'static {
    /// Follows the region's close, before another region of its [`Regions`] can get its names.
    fn closed(&self, names: MrNames);
}

/// The regions that were registered through one of the application's domains.
///
/// verbs' cache gives one object for many registrations, so one thread may be handed the object that
/// another is closing. The lock is therefore held across the lower provider's calls.
#[derive(Default)]
pub struct Regions(Mutex<HashMap<Id, Registered>>);

struct Registered {
    header: Box<Header>,
    registrations: usize,
}

/// What a region's `fid.ops` points to.
#[repr(C)]
struct Header {
    ops: sys::fi_ops,
    lower_ops: *mut sys::fi_ops,
    state: Arc<dyn MrOps>,
    regions: Arc<Regions>,
}

// SAFETY: the lower table is constant, and lives as long as its provider.
unsafe impl Send for Header {}

impl Regions {
    /// Carries out `request` in `domain`. If that gives a new region, `accept` sees its names first.
    /// Where it says `false` or fails, the region is closed, and after `false` another is tried.
    pub fn register(
        self: &Arc<Self>,
        request: &MrRequest<'_>,
        domain: &Domain,
        state: Arc<dyn MrOps>,
        mut accept: impl FnMut(MrNames) -> Result<bool>,
    ) -> Result<Exported<sys::fid_mr>> {
        let domain = domain.get()?;
        let mut all = lock(&self.0);
        loop {
            let mut region = ptr::null_mut();
            (request.register)(domain.tables.mr, domain.fid(), request.more_flags, &mut region)?;
            if let Some(known) = all.get_mut(&Id::of(region)) {
                known.registrations += 1;
                return Ok(Exported(region));
            }
            // SAFETY: the region is new, so nobody else has it. The header stays in the map until
            // the region has its own table back.
            unsafe {
                let lower_ops = region.as_ref().ok_or(Errno::OTHER)?.fid.ops;
                let verdict = accept(names(region));
                if verdict != Ok(true) {
                    call!(lower_ops, close(region.cast()))?;
                    verdict?;
                    continue;
                }
                let ops = sys::fi_ops { close: Some(close), ..table::copy(lower_ops) };
                let header = Box::new(Header { ops, lower_ops, state, regions: self.clone() });
                let entry =
                    all.entry(Id::of(region)).or_insert(Registered { header, registrations: 1 });
                (*region).fid.ops = (&raw mut *entry.header).cast();
            }
            return Ok(Exported(region));
        }
    }
}

/// # Safety
/// `region` is open.
unsafe fn names(region: *const sys::fid_mr) -> MrNames {
    // SAFETY: the caller guarantees the region.
    unsafe { MrNames { descriptor: (*region).mem_desc.addr(), rkey: (*region).key } }
}

entry_points! {
    fn close(fid: *mut sys::fid) -> c_int {
        // Only a header has this function, and the caller's registration keeps the header alive.
        let ours = (*fid).ops;
        let header = &*ours.cast::<Header>();
        let lower_ops = header.lower_ops;
        // The state may close a domain when it is dropped, so this reference outlives the lock.
        let state = header.state.clone();
        let regions = header.regions.clone();

        let mut all = lock(&regions.0);
        let Entry::Occupied(mut entry) = all.entry(Id::of(fid)) else { return Err(Errno::INVAL) };
        if entry.get().registrations > 1 {
            call!(lower_ops, close(fid))?;
            entry.get_mut().registrations -= 1;
            return Ok(());
        }
        let names = names(fid.cast());
        // The object may live on in a cache, which must not keep our table.
        (*fid).ops = lower_ops;
        call!(lower_ops, close(fid)).inspect_err(|_| (*fid).ops = ours)?;
        entry.remove();
        state.closed(names);
        Ok(())
    }
}

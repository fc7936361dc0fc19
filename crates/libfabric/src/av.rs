//! Address vectors.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use libfabric_sys as sys;

use crate::address::{self, RawAddress};
use crate::entry::guard;
use crate::error::{Errno, Result, Status};
use crate::fid::{self, Exported, FidOps};
use crate::object::{Domain, Handle, Object, class};
use crate::table::{self, call};
use crate::{argument, entry_points};

pub type Av = Object<sys::fid_av>;

/// `FI_ADDR_UNSPEC` and `FI_ADDR_NOTAVAIL`.
pub const NO_ADDRESS: sys::fi_addr_t = sys::fi_addr_t::MAX;

class!(fid_av, AvDetails, AvTables { ops: fi_ops_av });

/// How a vector was opened, and how far it has grown.
pub struct AvDetails {
    kind: sys::fi_av_type,
    count: usize,
    flags: u64,
    /// The application has inserted no address with this number or a higher one.
    end: AtomicU64,
}

/// The arguments of `fi_av_open`.
pub struct AvRequest<'a> {
    pub(crate) attr: &'a mut sys::fi_av_attr,
    pub(crate) context: *mut c_void,
}

impl AvRequest<'_> {
    pub fn open_in(self, domain: &Arc<Domain>) -> Result<Av> {
        let parent = domain.get()?;
        let sys::fi_av_attr { type_: kind, count, flags, .. } = *self.attr;
        let details = AvDetails { kind, count, flags, end: AtomicU64::new(0) };
        // SAFETY: the domain is open, and the context is what the attributes call for.
        let mut vector = unsafe {
            Av::open(Some(domain.clone()), details, |out| {
                call!(parent.tables.ops, av_open(parent.as_ptr(), self.attr, out, self.context))
            })
        }?;
        // The provider chooses the type if the application doesn't.
        vector.extra.kind = self.attr.type_;
        Ok(vector)
    }
}

/// An address, and how it was inserted.
#[derive(Clone, Copy)]
pub struct AvEntry {
    address: RawAddress,
    flags: u64,
    /// What `fi_addr` held before the call, which matters with `FI_AV_USER_ID`.
    user_id: sys::fi_addr_t,
}

impl AvEntry {
    pub fn new(address: SocketAddr) -> Self {
        Self { address: address.into(), flags: 0, user_id: 0 }
    }

    pub fn is_ipv4(&self) -> bool {
        self.address.is_ipv4()
    }
}

impl Av {
    /// Opens an empty vector like this one in `domain`.
    pub fn open_like(&self, domain: &Arc<Domain>) -> Result<Self> {
        let AvDetails { kind, count, flags, .. } = self.extra;
        let flags = flags & !u64::from(sys::FI_EVENT);
        let mut attr = sys::fi_av_attr { type_: kind, count, flags, ..Default::default() };
        AvRequest { attr: &mut attr, context: ptr::null_mut() }.open_in(domain)
    }

    /// Inserts one address, and gives its number.
    pub fn insert(&self, entry: &AvEntry) -> Result<sys::fi_addr_t> {
        let address = entry.address.as_bytes().as_ptr().cast();
        let mut number = entry.user_id;
        // SAFETY: the vector is open, and takes one whole address.
        let count = unsafe {
            let context = ptr::null_mut();
            call!(
                self.tables.ops,
                insert(self.as_ptr(), address, 1, &mut number, entry.flags, context)
            )
        }?;
        if count == 1 { Ok(number) } else { Err(Errno::OTHER) }
    }

    pub fn remove(&self, mut number: sys::fi_addr_t) -> Result<()> {
        // SAFETY: the vector is open, and gets one number.
        unsafe { call!(self.tables.ops, remove(self.as_ptr(), &mut number, 1, 0)) }.map(drop)
    }

    /// The address behind a number that the application has passed.
    pub fn look_up(&self, number: sys::fi_addr_t) -> Result<SocketAddr> {
        // libfabric 1.17 uses any number as an index (`ofi_av_get_addr`).
        if number >= self.extra.end.load(Ordering::Acquire) {
            return Err(Errno::INVAL);
        }
        // SAFETY: the vector is open, and `fetch` gives a buffer with its length.
        address::fetch(|out, len| unsafe {
            call!(self.tables.ops, lookup(self.as_ptr(), number, out, len))
        })
    }
}

/// The calls on a vector.
pub trait AvOps: FidOps<Class = sys::fid_av> {
    /// `fi_av_insert` and the like. `insert` makes the call, and tells what it added.
    fn insert(&self, insert: impl FnOnce() -> Result<Vec<(sys::fi_addr_t, AvEntry)>>)
    -> Result<()>;

    /// `fi_av_remove`, for one number.
    fn remove(&self, lower: &Av, number: sys::fi_addr_t) -> Result<()>;

    /// Whether an address has this number now.
    fn contains(&self, number: sys::fi_addr_t) -> bool;
}

/// Gives the application the lower provider's own vector.
pub fn export<S: AvOps>(
    lower: Arc<Handle<sys::fid_av>>,
    state: Arc<S>,
) -> Result<Exported<sys::fid_av>> {
    fid::patch(lower, state, |tables| {
        tables.ops = table::intern(sys::fi_ops_av {
            insert: Some(insert::<S>),
            insertsvc: Some(insertsvc::<S>),
            insertsym: Some(insertsym::<S>),
            remove: Some(remove::<S>),
            lookup: Some(lookup::<S>),
            straddr: Some(straddr),
            // SAFETY: the table is the open vector's own.
            ..unsafe { table::copy(tables.ops) }
        });
    })
}

/// Inserts up to `count` addresses with `insert`, which stores their numbers where it is told.
///
/// # Safety
/// The application is in a call on `vector`, and `out` is null or has `count` entries.
unsafe fn insert_with<S: AvOps>(
    vector: *mut sys::fid_av,
    count: usize,
    out: *mut sys::fi_addr_t,
    flags: u64,
    insert: impl FnOnce(*mut sys::fi_ops_av, *mut sys::fi_addr_t) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the caller guarantees the call.
    let (state, lower) = unsafe { fid::resolve::<Handle<sys::fid_av>, S>(vector) }?;
    let mut numbers = Vec::new();
    numbers.try_reserve_exact(count).map_err(|_| Errno::NOMEM)?;
    if !out.is_null() && flags & sys::FI_AV_USER_ID != 0 {
        // SAFETY: with this flag the application has filled in its `count` entries.
        numbers.extend_from_slice(unsafe { slice::from_raw_parts(out, count) });
    } else {
        numbers.resize(count, NO_ADDRESS);
    }
    let user_ids = numbers.clone();
    let flags = flags & !(sys::FI_SYNC_ERR | u64::from(sys::FI_MORE));

    let mut status = 0;
    state.insert(|| {
        status = insert(lower.tables.ops, numbers.as_mut_ptr())?;
        if !out.is_null() {
            // SAFETY: the caller guarantees the room.
            unsafe { out.copy_from_nonoverlapping(numbers.as_ptr(), count) };
        }
        let mut added = Vec::new();
        for (number, user_id) in numbers.into_iter().zip(user_ids) {
            if number != NO_ADDRESS {
                // SAFETY: the vector has this entry, and `fetch` gives a buffer with its length.
                let address = RawAddress::fetch(|out, len| unsafe {
                    call!(lower.tables.ops, lookup(vector, number, out, len))
                })?;
                lower.extra.end.fetch_max(number + 1, Ordering::AcqRel);
                added.push((number, AvEntry { address, flags, user_id }));
            }
        }
        Ok(added)
    })?;
    Ok(status)
}

/// Inserts `count` addresses, one at a time with `insert`, and tells how many of them succeeded.
///
/// rxm takes those that succeeded to be the first ones, and never sets up the others (`rxm_av_insert`).
/// An address of another family than the vector's would also change the size of its entries.
///
/// # Safety
/// `addresses`, `out` and any `errors` have `count` entries. The first address tells their size.
unsafe fn insert_each(
    addresses: *const c_void,
    count: usize,
    out: *mut sys::fi_addr_t,
    errors: Option<*mut c_int>,
    insert: impl Fn(*const c_void, *mut sys::fi_addr_t, Option<*mut c_int>) -> Result<usize>,
) -> Result<usize> {
    let mut inserted = 0;
    // SAFETY: the caller guarantees the entries.
    unsafe {
        for index in 0..count {
            let size = address::size_of_ip(addresses);
            let address = addresses.byte_add(index * size.unwrap_or(0));
            let error = errors.map(|errors| errors.add(index));
            let mut result = Err(Errno::ADDRNOTAVAIL);
            if size.is_some() && address::size_of_ip(address) == size {
                result = insert(address, out.add(index), error);
            }
            match result {
                Ok(count) => inserted += count,
                Err(errno) if inserted == 0 && errno != Errno::ADDRNOTAVAIL => return Err(errno),
                Err(errno) => {
                    *out.add(index) = NO_ADDRESS;
                    if let Some(error) = error {
                        *error = errno.0;
                    }
                }
            }
        }
    }
    Ok(inserted)
}

/// Whether a range of `fi_av_insertsym` includes port 0 or the wildcard address, as it also does if it
/// wraps around. rxm would never set up the valid addresses behind that one (`rxm_av_insertsym`).
fn has_invalid_address(node: &CStr, nodes: usize, port: u16, ports: usize) -> bool {
    let (first, last) = match node.to_string_lossy().parse() {
        Ok(IpAddr::V4(ip)) => (ip.to_bits().into(), u32::MAX.into()),
        Ok(IpAddr::V6(ip)) => (ip.to_bits(), u128::MAX),
        // libfabric gives all of a range of names the first one's address (`ip_av_nodesym_getaddr`).
        Err(_) => return false,
    };
    first == 0
        || port == 0
        || nodes as u128 > last - first + 1
        || ports > usize::from(u16::MAX - port + 1)
}

unsafe extern "C" fn straddr(
    vector: *mut sys::fid_av,
    address: *const c_void,
    buffer: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    let mut value = ptr::null();
    // SAFETY: these are the arguments of `fi_av_straddr`, which the lower vector takes unchanged.
    guard(|| unsafe {
        argument::check_buffer(buffer, len)?;
        let ops = fid::patched(vector)?.tables.ops;
        let straddr = table::entry(ops, |ops| &ops.straddr).ok_or(Errno::NOSYS)?;
        value = straddr(vector, address, buffer, len);
        Ok(())
    });
    value
}

entry_points! {
    fn insert<S: AvOps>(
        vector: *mut sys::fid_av, addresses: *const c_void, count: usize, out: *mut sys::fi_addr_t,
        flags: u64, context: *mut c_void,
    ) -> c_int {
        let errors = (flags & sys::FI_SYNC_ERR != 0).then_some(context.cast::<c_int>());
        if count == 0 && addresses.is_null() {
            return Ok(0);
        }
        if addresses.is_null() || errors.is_some_and(|errors| errors.is_null()) {
            return Err(Errno::INVAL);
        }
        let has_events = fid::patched(vector)?.extra.flags & u64::from(sys::FI_EVENT) != 0;
        insert_with::<S>(vector, count, out, flags, |ops, out| {
            // The application expects one event for the whole call.
            if has_events {
                return call!(ops, insert(vector, addresses, count, out, flags, context));
            }
            insert_each(addresses, count, out, errors, |address, out, error| {
                let context = error.map_or(context, |error| error.cast());
                call!(ops, insert(vector, address, 1, out, flags, context))
            })
        })
    }

    fn insertsvc<S: AvOps>(
        vector: *mut sys::fid_av, node: *const c_char, service: *const c_char,
        out: *mut sys::fi_addr_t, flags: u64, context: *mut c_void,
    ) -> c_int {
        // rxm defines that call by `fi_av_insertsym` too (`rxm_av_insertsvc`).
        insertsym::<S>(vector, node, 1, service, 1, out, flags, context).into_result()
    }

    fn insertsym<S: AvOps>(
        vector: *mut sys::fid_av, node: *const c_char, nodes: usize, service: *const c_char,
        services: usize, out: *mut sys::fi_addr_t, flags: u64, context: *mut c_void,
    ) -> c_int {
        if node.is_null() || service.is_null() {
            return Err(Errno::INVAL);
        }
        let count = nodes.checked_mul(services).ok_or(Errno::INVAL)?;
        let port = libc::strtol(service, ptr::null_mut(), 0) as u16;
        if count > 1 && has_invalid_address(CStr::from_ptr(node), nodes, port, services) {
            return Err(Errno::INVAL);
        }
        insert_with::<S>(vector, count, out, flags, |ops, out| {
            call!(ops, insertsym(vector, node, nodes, service, services, out, flags, context))
        })
    }

    fn remove<S: AvOps>(
        vector: *mut sys::fid_av, numbers: *mut sys::fi_addr_t, count: usize, flags: u64,
    ) -> c_int {
        let (state, lower) = fid::resolve::<Handle<sys::fid_av>, S>(vector)?;
        if flags != 0 || (numbers.is_null() && count > 0) {
            return Err(Errno::INVAL);
        }
        // rxm does this faster from the end, and goes on after a number that it doesn't know.
        let mut result = Ok(());
        for index in (0..count).rev() {
            result = result.and(state.remove(lower, *numbers.add(index)));
        }
        result
    }

    fn lookup<S: AvOps>(
        vector: *mut sys::fid_av, number: sys::fi_addr_t, address: *mut c_void, len: *mut usize,
    ) -> c_int {
        let (state, lower) = fid::resolve::<Handle<sys::fid_av>, S>(vector)?;
        argument::check_buffer(address, len)?;
        if !state.contains(number) {
            return Err(Errno::INVAL);
        }
        call!(lower.tables.ops, lookup(vector, number, address, len))
    }
}

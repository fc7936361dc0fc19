//! The calls that change the application's address vector. Looking an address up stays rxm's own.

use std::ffi::{c_char, c_int, c_void};
use std::slice;
use std::sync::Mutex;

use super::{AddressVector, Attr, Entry};
use crate::abi::address::Raw;
use crate::abi::object::{self, Below, Object, Patch};
use crate::abi::table::call;
use crate::abi::{Errno, Result, guard, guard_count, lock, sys};
use crate::gate::queue::{Bindings, Layer};

/// `FI_ADDR_NOTAVAIL`.
const NOT_INSERTED: sys::fi_addr_t = sys::fi_addr_t::MAX;

struct Handle {
    vector: AddressVector,
    ops: sys::fi_ops_av,
    queues: Bindings,
}

impl Object for Handle {
    fn close(&self, close_below: &dyn Fn() -> Result<()>) -> Result<()> {
        let is_mirrored = lock(&self.vector.contents).mirrors().next().is_some();
        if is_mirrored { Err(Errno::BUSY) } else { close_below() }
    }

    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queues.bind(Layer::Rxm, below, other, flags) }
    }
}

/// # Safety
/// `object` is a new vector of rxm's with these attributes, and ours alone for now.
pub unsafe fn attach(object: *mut sys::fid_av, attr: &sys::fi_av_attr) {
    let flags = attr.flags & !u64::from(sys::FI_EVENT);
    let (attr, mut patch) = (Attr { kind: attr.type_, count: attr.count, flags }, Patch::default());
    // SAFETY: the caller's promise.
    unsafe {
        let ops = patch.table(&raw mut (*object).ops, |ops| {
            ops.insert = Some(insert);
            ops.insertsvc = Some(insertsvc);
            ops.insertsym = Some(insertsym);
            ops.remove = Some(remove);
        });
        let vector = AddressVector { attr, contents: Mutex::default() };
        patch.apply(object, Handle { vector, ops, queues: Bindings::default() });
    }
}

/// The address vector behind `object`, if it is one of ours.
///
/// # Safety
/// `object` is null or open.
pub unsafe fn of<'a>(object: *const impl Sized) -> Result<&'a AddressVector> {
    // SAFETY: the caller's promise.
    unsafe { object::state::<Handle>(object) }.map(|handle| &handle.vector)
}

/// Inserts up to `count` addresses with `insert`, which stores their numbers where it is told.
///
/// # Safety
/// `vector` is open, and `numbers` is null or has `count` entries.
unsafe fn add(
    vector: *mut sys::fid_av,
    count: usize,
    numbers: *mut sys::fi_addr_t,
    flags: u64,
    insert: impl FnOnce(&sys::fi_ops_av, *mut sys::fi_addr_t) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the caller's promise.
    unsafe {
        let Handle { vector: AddressVector { contents, .. }, ops, .. } = object::state(vector)?;
        let (mut contents, mut given) = (lock(contents), Vec::new());
        given.try_reserve_exact(count).map_err(|_| Errno::NOMEM)?;
        match !numbers.is_null() && flags & sys::FI_AV_USER_ID != 0 {
            true => given.extend_from_slice(slice::from_raw_parts(numbers, count)),
            false => given.resize(count, NOT_INSERTED),
        }
        let user_ids = given.clone();
        let status = insert(ops, given.as_mut_ptr())?;
        if !numbers.is_null() {
            numbers.copy_from_nonoverlapping(given.as_ptr(), count);
        }

        let flags = flags & !(sys::FI_SYNC_ERR | u64::from(sys::FI_MORE));
        for (number, user_id) in given.into_iter().zip(user_ids) {
            if number != NOT_INSERTED {
                let address = Raw::fetch(|out, len| call!(ops.lookup, vector, number, out, len))?;
                contents
                    .inserted(number as usize, Entry { address, flags, user_id, insertions: 1 })?;
            }
        }
        Ok(status)
    }
}

unsafe extern "C" fn insert(
    vector: *mut sys::fid_av,
    addresses: *const c_void,
    count: usize,
    numbers: *mut sys::fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_av_insert`.
    guard_count(|| unsafe {
        add(vector, count, numbers, flags, |ops, numbers| {
            call!(ops.insert, vector, addresses, count, numbers, flags, context)
        })
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    vector: *mut sys::fid_av,
    node: *const c_char,
    service: *const c_char,
    number: *mut sys::fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: rxm defines the one call by the other.
    unsafe { insertsym(vector, node, 1, service, 1, number, flags, context) }
}

unsafe extern "C" fn insertsym(
    vector: *mut sys::fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    numbers: *mut sys::fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_av_insertsym`.
    guard_count(|| unsafe {
        let count = nodes.checked_mul(services).ok_or(Errno::INVAL)?;
        add(vector, count, numbers, flags, |ops, numbers| {
            call!(ops.insertsym, vector, node, nodes, service, services, numbers, flags, context)
        })
    }) as c_int
}

unsafe extern "C" fn remove(
    vector: *mut sys::fid_av,
    numbers: *mut sys::fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_av_remove`.
    guard(|| unsafe {
        let handle = object::state::<Handle>(vector)?;
        let mut contents = lock(&handle.vector.contents);
        call!(handle.ops.remove, vector, numbers, count, flags)?;
        (0..count).try_for_each(|index| contents.removed(*numbers.add(index) as usize))
    })
}

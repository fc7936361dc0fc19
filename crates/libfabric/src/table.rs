//! libfabric's tables of functions.

use std::any::Any;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use authkey_io::lock;
use libfabric_sys as sys;

use crate::entry::guard;
use crate::error::Errno;

/// A table of functions.
///
/// # Safety
/// The type is a `size_t` that holds the table's size, followed only by optional function pointers.
pub unsafe trait Table: Copy + Default + Send + Sync + 'static {}

macro_rules! tables {
    ($($name:ident)*) => {$(
        // SAFETY: libfabric's headers lay out every table this way.
        unsafe impl Table for sys::$name {}
    )*};
}
tables!(fi_ops fi_ops_fabric fi_ops_domain fi_ops_mr fi_ops_av fi_ops_eq fi_ops_cq fi_ops_ep);
tables!(fi_ops_cntr fi_ops_cm fi_ops_msg fi_ops_tagged fi_ops_rma fi_ops_atomic fi_ops_wait);

/// `call!(table, name(arguments))` calls an entry of a provider's table, and gives a `Result`.
/// A missing entry is `FI_ENOSYS`.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),*)) => {
        match $crate::table::entry($table, |table| &table.$name) {
            Some(function) => $crate::error::Status::into_result(function($($argument),*)),
            None => Err($crate::error::Errno::NOSYS),
        }
    };
}
pub(crate) use call;

/// The entry of `table` that `pick` names, unless the provider is too old to have it.
///
/// # Safety
/// `table` is null or as long as its `size` says. `pick` gives one of its argument's fields.
#[inline(always)]
pub unsafe fn entry<T: Table, F: Copy>(
    table: *const T,
    pick: impl FnOnce(&T) -> &Option<F>,
) -> Option<F> {
    let sample = T::default();
    let offset = ptr::from_ref(pick(&sample)).addr() - ptr::from_ref(&sample).addr();
    // SAFETY: the entry is read only if the table is long enough to have it.
    unsafe {
        if table.is_null() || offset >= table.cast::<usize>().read() {
            return None;
        }
        table.byte_add(offset).cast::<Option<F>>().read()
    }
}

/// Copies a provider's table. Entries that the provider is too old to have are `None`. Entries that
/// we are too old to know are dropped, since they might open a connection unchecked.
///
/// # Safety
/// `table` is null or as long as its `size` says.
pub unsafe fn copy<T: Table>(table: *const T) -> T {
    let mut copy = T::default();
    let target = &raw mut copy;
    // SAFETY: neither table is overrun, and any prefix of a table leaves a valid one.
    unsafe {
        if !table.is_null() {
            let size = table.cast::<usize>().read().min(size_of::<T>());
            ptr::copy_nonoverlapping(table.cast::<u8>(), target.cast(), size);
        }
        target.cast::<usize>().write(size_of::<T>());
    }
    copy
}

/// A table in which each entry fails with `FI_EOPBADSTATE`. Only those that return a status may be used.
pub fn refusing<T: Table>() -> T {
    extern "C" fn refuse() -> isize {
        guard(|| Err::<(), _>(Errno::BADSTATE))
    }
    let mut table = T::default();
    let words = (&raw mut table).cast::<usize>();
    // SAFETY: a table is its size and then functions, whose C caller cleans up the arguments.
    unsafe {
        words.write(size_of::<T>());
        for index in 1..size_of::<T>() / size_of::<usize>() {
            words.add(index).cast::<extern "C" fn() -> isize>().write(refuse);
        }
    }
    table
}

/// The process's one copy of a table with these entries. A provider has few kinds of table, but an
/// object for each connection. Nobody may write through the result.
pub fn intern<T: Table>(table: T) -> *mut T {
    fn bytes<T: Table>(table: &T) -> &[u8] {
        // SAFETY: a table has no padding.
        unsafe { slice::from_raw_parts(ptr::from_ref(table).cast(), size_of::<T>()) }
    }
    static ALL: Mutex<Vec<&'static (dyn Any + Send + Sync)>> = Mutex::new(Vec::new());

    let mut all = lock(&ALL);
    for known in all.iter().filter_map(|known| known.downcast_ref::<T>()) {
        if bytes(known) == bytes(&table) {
            return ptr::from_ref(known).cast_mut();
        }
    }
    let new = &*Box::leak(Box::new(table));
    all.push(new);
    ptr::from_ref(new).cast_mut()
}

/// Gives an object another table. Calls that have already chosen the old one may still be running.
///
/// # Safety
/// `slot` is a table pointer of an open object, and `table` outlives its use there.
pub unsafe fn install<T: Table>(slot: *mut *mut T, table: *mut T) {
    // SAFETY: the slot is valid. The store is atomic because other threads may be loading it.
    unsafe { AtomicPtr::from_ptr(slot) }.store(table, Ordering::Release);
}

//! Ties Rust state to the objects that we hand to C.
//!
//! A [wrapper](wrap) is an object of our own. A [patched](Patch) object is a lower provider's,
//! with some control tables replaced and its data path left alone. Either way `fid.ops` points
//! at the start of a [`Header`], which is how [`state`] finds the state from any `fid`.

use std::any::Any;
use std::ffi::{CStr, c_char, c_int, c_void};

use smallvec::SmallVec;

use super::table::{self, Swap, Table, call};
use super::{Errno, Result, guard, sys};

/// The identity of an object, as events name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(usize);

impl Id {
    pub fn of<T>(object: *const T) -> Self {
        Self(object.expose_provenance())
    }

    pub fn as_fid(self) -> *mut sys::fid {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// The calls that every object has. By default each goes to the object below.
pub trait Object: Any + Send + Sync {
    /// `fi_close`. On success the state is dropped. A patched object must call `close_below`.
    fn close(&self, close_below: &dyn Fn() -> Result<()>) -> Result<()> {
        close_below()
    }

    /// `fi_ep_bind` and its kin.
    ///
    /// # Safety
    /// `other` is an open object.
    unsafe fn bind(&self, below: &Below, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { below.bind(other, flags) }
    }

    /// `fi_control`.
    ///
    /// # Safety
    /// `argument` is what `command` takes.
    unsafe fn control(
        &self,
        below: &Below,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { below.control(command, argument) }
    }

    /// Our own table for `fi_open_ops`, if `name` is one of ours.
    fn extension(&self, _name: &CStr) -> Option<*const c_void> {
        None
    }
}

/// The lower provider's object, with its own `fi_ops`.
#[derive(Clone, Copy)]
pub struct Below {
    fid: *mut sys::fid,
    ops: &'static sys::fi_ops,
}

impl Below {
    pub fn fid(&self) -> *mut sys::fid {
        self.fid
    }

    /// # Safety
    /// As [`Object::bind`].
    pub unsafe fn bind(&self, other: *mut sys::fid, flags: u64) -> Result<()> {
        // SAFETY: the object below is open for as long as ours is.
        unsafe { call!(self.ops.bind, self.fid, other, flags) }.map(drop)
    }

    /// # Safety
    /// As [`Object::control`].
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result<usize> {
        // SAFETY: the object below is open for as long as ours is.
        unsafe { call!(self.ops.control, self.fid, command, argument) }
    }
}

#[repr(C)]
struct Header {
    ops: sys::fi_ops,
    below: Below,
    kind: Kind,
    state: Box<dyn Object>,
}

enum Kind {
    /// Frees the wrapper.
    Wrapper(unsafe fn(*mut sys::fid)),
    /// The tables to put back, besides `fid.ops`, and the lower `fid.ops`.
    Patched(Swaps, *mut sys::fi_ops),
}

/// Those of a connection's endpoint fit in its header.
type Swaps = SmallVec<[Swap; 2]>;

/// Makes an object of our own in front of `below`. `state` is told the new object's identity.
///
/// # Safety
/// `T` begins with a `fid`, and `below` stays open until the state is closed.
pub unsafe fn wrap<T, S: Object>(
    object: T,
    below: *mut sys::fid,
    state: impl FnOnce(Id) -> S,
) -> *mut T {
    unsafe fn free<T>(fid: *mut sys::fid) {
        // SAFETY: `wrap` boxed it as a `T`.
        drop(unsafe { Box::from_raw(fid.cast::<T>()) });
    }
    let object = Box::into_raw(Box::new(object));
    // SAFETY: the caller's promise.
    unsafe {
        attach(object.cast(), below, Kind::Wrapper(free::<T>), Box::new(state(Id::of(object))))
    };
    object
}

/// Collects the changes to a lower provider's object, which nobody else has seen yet.
#[derive(Default)]
pub struct Patch(Swaps);

impl Patch {
    /// Replaces the table in `slot` with an edited copy, and gives a plain one.
    ///
    /// # Safety
    /// `slot` is in the object that [`apply`](Self::apply) will be given.
    pub unsafe fn table<T: Table>(&mut self, slot: *mut *mut T, edit: impl FnOnce(&mut T)) -> T {
        // SAFETY: the swap lives in the object's header, which is dropped when it closes.
        let (swap, plain) = unsafe { Swap::new(slot, edit) };
        self.0.push(swap);
        plain
    }

    /// # Safety
    /// `object` is open and begins with a `fid`.
    pub unsafe fn apply<T>(self, object: *mut T, state: impl Object) {
        let fid = object.cast::<sys::fid>();
        self.0.iter().for_each(Swap::engage);
        // SAFETY: the caller's promise.
        unsafe { attach(fid, fid, Kind::Patched(self.0, (*fid).ops), Box::new(state)) }
    }
}

/// The state of `object`, if it is ours and of this type.
///
/// # Safety
/// `object` is null, or begins with a `fid` and stays open for `'a`.
pub unsafe fn state<'a, S: Object>(object: *const impl Sized) -> Result<&'a S> {
    // SAFETY: the caller's promise.
    let state: &dyn Any = &*unsafe { header(object.cast()) }?.state;
    state.downcast_ref().ok_or(Errno::INVAL)
}

/// # Safety
/// As [`state`].
unsafe fn header<'a>(fid: *const sys::fid) -> Result<&'a Header> {
    // SAFETY: every table has a `close`, and only a header's is ours.
    unsafe {
        let ops = fid.as_ref().ok_or(Errno::INVAL)?.ops;
        match (!ops.is_null()).then(|| (*ops).close).flatten() {
            Some(found) if found as *const () == close as *const () => Ok(&*ops.cast()),
            _ => Err(Errno::INVAL),
        }
    }
}

/// # Safety
/// Both objects are open.
unsafe fn attach(fid: *mut sys::fid, below: *mut sys::fid, kind: Kind, state: Box<dyn Object>) {
    // SAFETY: the caller's promise.
    let below = Below { fid: below, ops: table::share(unsafe { table::copy((*below).ops) }) };
    let ops = sys::fi_ops {
        size: size_of::<sys::fi_ops>(),
        close: Some(close),
        bind: Some(bind),
        control: Some(control),
        ops_open: Some(ops_open),
        tostr: below.ops.tostr.filter(|_| below.fid == fid),
        ops_set: Some(ops_set),
    };
    // SAFETY: the caller's promise.
    unsafe { (*fid).ops = Box::into_raw(Box::new(Header { ops, below, kind, state })).cast() };
}

/// Its address marks an object as ours, so there must be one copy of it.
#[inline(never)]
unsafe extern "C" fn close(fid: *mut sys::fid) -> c_int {
    // SAFETY: libfabric passes the open object whose table this is, and `fi_close` is its last
    // use. A provider may free its own tables, so it gets them back first.
    guard(|| unsafe {
        let (ours, header) = ((*fid).ops, header(fid)?);
        match &header.kind {
            Kind::Wrapper(free) => {
                header.state.close(&|| Ok(()))?;
                free(fid);
            }
            Kind::Patched(swaps, lower) => header.state.close(&|| {
                swaps.iter().for_each(Swap::release);
                (*fid).ops = *lower;
                call!(header.below.ops.close, fid).map(drop).inspect_err(|_| {
                    swaps.iter().for_each(Swap::engage);
                    (*fid).ops = ours;
                })
            })?,
        }
        drop(Box::from_raw(ours.cast::<Header>()));
        Ok(())
    })
}

unsafe extern "C" fn bind(fid: *mut sys::fid, other: *mut sys::fid, flags: u64) -> c_int {
    // SAFETY: libfabric passes open objects.
    guard(|| unsafe {
        let header = header(fid)?;
        other.as_ref().ok_or(Errno::INVAL)?;
        header.state.bind(&header.below, other, flags)
    })
}

unsafe extern "C" fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: libfabric passes an open object, and the application vouches for the argument.
    super::guard_count(|| unsafe {
        let header = header(fid)?;
        // An alias would come with the lower provider's tables.
        if command == sys::FI_ALIAS as c_int {
            return Err(Errno::NOSYS);
        }
        header.state.control(&header.below, command, argument)
    }) as c_int
}

unsafe extern "C" fn ops_open(
    fid: *mut sys::fid,
    name: *const c_char,
    flags: u64,
    ops: *mut *mut c_void,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments pass unchanged to the same call on the object below.
    guard(|| unsafe {
        let Header { below, state, .. } = header(fid)?;
        name.as_ref().ok_or(Errno::INVAL)?;
        match state.extension(CStr::from_ptr(name)) {
            Some(table) => super::output(ops, || Ok(table.cast_mut())),
            None => call!(below.ops.ops_open, below.fid, name, flags, ops, context).map(drop),
        }
    })
}

unsafe extern "C" fn ops_set(
    fid: *mut sys::fid,
    name: *const c_char,
    flags: u64,
    ops: *mut c_void,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the arguments pass unchanged to the same call on the object below.
    guard(|| unsafe {
        let below = header(fid)?.below;
        call!(below.ops.ops_set, below.fid, name, flags, ops, context).map(drop)
    })
}

/// The `fid` of a wrapper. [`wrap`] fills in its table.
pub fn new_fid(class: u32, context: *mut c_void) -> sys::fid {
    sys::fid { fclass: class as usize, context, ops: std::ptr::null_mut() }
}

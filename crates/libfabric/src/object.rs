//! Objects of the lower providers, and what keeps them open.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::mem;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use authkey_io::lock;
use libfabric_sys as sys;
use smallvec::SmallVec;

use crate::error::{Errno, Result};
use crate::library;
use crate::table::call;

/// A lower provider's fabric.
pub type Fabric = Object<sys::fid_fabric>;
/// A lower provider's domain.
pub type Domain = Handle<sys::fid_domain>;

/// A class of object.
///
/// # Safety
/// The type begins with a `fid`.
pub unsafe trait Class: Sized + 'static {
    /// The pointers to its control tables.
    type Tables: Copy;
    /// What else this crate keeps for each object.
    type Extra: Send + Sync;

    /// # Safety
    /// `object` is open.
    unsafe fn tables(object: *mut Self) -> Self::Tables;

    /// # Safety
    /// `object` is open, and no other thread is using it.
    unsafe fn set_tables(object: *mut Self, tables: Self::Tables);

    /// Takes any other table of ours off an object that is about to close.
    fn before_close(_object: &Object<Self>) {}
}

/// Implements [`Class`], and defines the type of its tables.
macro_rules! class {
    ($class:ident, $extra:ty, $tables:ident { $($slot:ident: $table:ident),* } $(, $before_close:path)?) => {
        #[derive(Clone, Copy)]
        pub struct $tables {
            $(pub(crate) $slot: *mut libfabric_sys::$table,)*
        }

        // SAFETY: every class in libfabric's headers begins with a `fid`.
        unsafe impl $crate::object::Class for libfabric_sys::$class {
            type Tables = $tables;
            type Extra = $extra;

            unsafe fn tables(_object: *mut Self) -> $tables {
                $tables {$(
                    // SAFETY: the object is open.
                    $slot: unsafe { (*_object).$slot },
                )*}
            }

            unsafe fn set_tables(_object: *mut Self, _tables: $tables) {$(
                // SAFETY: the object is open, and no other thread is using it.
                unsafe { (*_object).$slot = _tables.$slot };
            )*}

            $(fn before_close(object: &$crate::object::Object<Self>) {
                $before_close(object);
            })?
        }
    };
}
pub(crate) use class;

class!(fid_fabric, (), FabricTables { ops: fi_ops_fabric });
class!(fid_domain, (), DomainTables { ops: fi_ops_domain, mr: fi_ops_mr });

/// The address by which events name an object. The object may be long gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(usize);

impl Id {
    pub const NULL: Self = Self(0);

    pub fn of<T>(object: *const T) -> Self {
        Self(object.expose_provenance())
    }

    pub fn as_ptr(self) -> *mut sys::fid {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// An open object of any class.
#[derive(Clone, Copy)]
pub struct Fid<'a>(pub(crate) *mut sys::fid, pub(crate) PhantomData<&'a sys::fid>);

/// A value that keeps an object open for as long as it lives.
pub trait AsFid: Any + Send + Sync {
    fn as_fid(&self) -> Result<Fid<'_>>;
}

/// An open object of a lower provider. It closes when dropped.
///
/// Its methods use the tables that it was opened with, and so bypass any of ours.
pub struct Object<T: Class> {
    pointer: NonNull<T>,
    pub(crate) fid_ops: *mut sys::fi_ops,
    pub(crate) tables: T::Tables,
    pub(crate) extra: T::Extra,
    /// Only a [`Handle`] closes an object before it is dropped.
    is_open: RwLock<bool>,
    /// Whether a [`LateClose`] will close it, in place of the application's `fi_close`.
    closes_late: AtomicBool,
    /// Its parent and whatever is bound to it, which must outlive it.
    dependencies: Mutex<SmallVec<[Arc<dyn Any + Send + Sync>; 2]>>,
}

// SAFETY: libfabric's control calls are thread-safe. Data calls are made either for the application,
// on its own threads, or in a domain that is `FI_THREAD_SAFE`.
unsafe impl<T: Class> Send for Object<T> {}
// SAFETY: the same reasons hold.
unsafe impl<T: Class> Sync for Object<T> {}

impl<T: Class> Object<T> {
    /// Takes the object that `open` stores.
    ///
    /// # Safety
    /// If `open` succeeds it has stored null or a new object.
    pub(crate) unsafe fn open(
        parent: Option<Arc<dyn Any + Send + Sync>>,
        extra: T::Extra,
        open: impl FnOnce(*mut *mut T) -> Result<usize>,
    ) -> Result<Self> {
        let mut object = ptr::null_mut();
        open(&mut object)?;
        let pointer = NonNull::new(object).ok_or(Errno::NO_OBJECT)?;
        // SAFETY: the object is open, and begins with a `fid`.
        let (fid_ops, tables) = unsafe { ((*object.cast::<sys::fid>()).ops, T::tables(object)) };
        let dependencies = Mutex::new(parent.into_iter().collect());
        Ok(Self {
            pointer,
            fid_ops,
            tables,
            extra,
            is_open: RwLock::new(true),
            closes_late: AtomicBool::new(false),
            dependencies,
        })
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.pointer.as_ptr()
    }

    pub(crate) fn fid(&self) -> *mut sys::fid {
        self.as_ptr().cast()
    }

    pub fn id(&self) -> Id {
        Id::of(self.as_ptr())
    }

    /// The address of the application's context for this object.
    pub fn context(&self) -> usize {
        // SAFETY: the object is open.
        unsafe { (*self.fid()).context.expose_provenance() }
    }

    /// The domain that it was opened in, if any.
    pub(crate) fn domain(&self) -> Option<Arc<Domain>> {
        lock(&self.dependencies).first()?.clone().downcast().ok()
    }

    /// Tells the provider of an object in a domain from any other, by the function that closes that.
    pub(crate) fn provider(&self) -> Option<usize> {
        let fid_ops = self.domain()?.0.fid_ops;
        // SAFETY: the domain outlives this object.
        unsafe { (*fid_ops).close }.map(|close| close as usize)
    }

    /// Binds `other`, and keeps it until this object has closed.
    pub fn bind(&self, other: Arc<dyn AsFid>, flags: u64) -> Result<()> {
        // SAFETY: both objects are open.
        unsafe { call!(self.fid_ops, bind(self.fid(), other.as_fid()?.0, flags)) }?;
        lock(&self.dependencies).push(other);
        Ok(())
    }

    /// # Safety
    /// `argument` is what `command` takes.
    pub(crate) unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result<usize> {
        // SAFETY: the object is open, and the caller guarantees the argument.
        unsafe { call!(self.fid_ops, control(self.fid(), command as c_int, argument)) }
    }

    /// # Safety
    /// The object is open. If this succeeds, it is never used again.
    unsafe fn close(&self) -> Result<()> {
        T::before_close(self);
        // SAFETY: the object is open. A provider may free its own tables, so it gets them back first.
        unsafe {
            let fid_ops = ptr::replace(&raw mut (*self.fid()).ops, self.fid_ops);
            let tables = T::tables(self.as_ptr());
            T::set_tables(self.as_ptr(), self.tables);
            if let Err(errno) = call!(self.fid_ops, close(self.fid())) {
                (*self.fid()).ops = fid_ops;
                T::set_tables(self.as_ptr(), tables);
                return Err(errno);
            }
        }
        Ok(())
    }
}

impl<T: Class> AsFid for Object<T> {
    fn as_fid(&self) -> Result<Fid<'_>> {
        Ok(Fid(self.fid(), PhantomData))
    }
}

impl<T: Class> Drop for Object<T> {
    fn drop(&mut self) {
        if *self.is_open.get_mut().unwrap_or_else(PoisonError::into_inner)
            // SAFETY: the object is open, and this is its last use.
            && let Err(errno) = unsafe { self.close() }
        {
            library::log(format_args!("closing a lower object failed: {errno:?}"));
        }
    }
}

/// An object that the application may close while we still refer to it.
pub struct Handle<T: Class>(Object<T>);

/// Keeps the application from closing an object.
pub struct Guard<'a, T: Class> {
    object: &'a Object<T>,
    _is_open: RwLockReadGuard<'a, bool>,
}

impl<T: Class> Deref for Guard<'_, T> {
    type Target = Object<T>;

    fn deref(&self) -> &Object<T> {
        self.object
    }
}

impl<T: Class> From<Object<T>> for Handle<T> {
    fn from(object: Object<T>) -> Self {
        Self(object)
    }
}

impl<T: Class> Handle<T> {
    /// The object, unless it has been closed.
    pub fn get(&self) -> Result<Guard<'_, T>> {
        let is_open = self.0.is_open.read().unwrap_or_else(PoisonError::into_inner);
        if *is_open {
            Ok(Guard { object: &self.0, _is_open: is_open })
        } else {
            Err(Errno::BADSTATE)
        }
    }

    pub fn id(&self) -> Id {
        self.0.id()
    }

    /// Keeps the object open beyond the application's `fi_close`, which must be under way.
    pub fn close_late(self: &Arc<Self>) -> LateClose<T> {
        self.0.closes_late.store(true, Ordering::SeqCst);
        LateClose(self.clone())
    }

    /// Whether a [`Guard`] exists.
    pub(crate) fn is_in_use(&self) -> bool {
        self.0.is_open.try_write().is_err()
    }
}

/// An object that the application has closed, but that is still open in its provider.
pub struct LateClose<T: Class>(Arc<Handle<T>>);

impl<T: Class> LateClose<T> {
    pub fn id(&self) -> Id {
        self.0.id()
    }

    /// Closes the object, unless that has been done. It lets go of what was bound to the object.
    pub fn finish(&self) {
        self.0.0.closes_late.store(false, Ordering::SeqCst);
        match Lower::close(&*self.0) {
            Ok(()) => self.0.release_dependencies(),
            Err(errno) => library::log(format_args!("closing a lower object failed: {errno:?}")),
        }
    }
}

/// The lower object behind one that the application holds.
pub(crate) trait Lower: Send + Sync + 'static {
    type Class: Class;

    /// # Safety
    /// The application is in a call on its object, which is therefore open.
    unsafe fn object(&self) -> &Object<Self::Class>;

    /// Closes the lower object, unless it is shared or has been closed.
    fn close(&self) -> Result<()> {
        Ok(())
    }

    /// Lets go of what a closed object depended on. That may close other objects, so the caller
    /// holds no lock.
    fn release_dependencies(&self) {}
}

impl<T: Class> Lower for Object<T> {
    type Class = T;

    unsafe fn object(&self) -> &Self {
        self
    }
}

impl<T: Class> Lower for Handle<T> {
    type Class = T;

    #[inline]
    unsafe fn object(&self) -> &Object<T> {
        &self.0
    }

    fn close(&self) -> Result<()> {
        let mut is_open = self.0.is_open.write().unwrap_or_else(PoisonError::into_inner);
        if *is_open && !self.0.closes_late.load(Ordering::SeqCst) {
            // SAFETY: no guard exists, and none will be given out again.
            unsafe { self.0.close() }?;
            *is_open = false;
        }
        Ok(())
    }

    fn release_dependencies(&self) {
        if self.get().is_err() {
            let dependencies = mem::take(&mut *lock(&self.0.dependencies));
            drop(dependencies);
        }
    }
}

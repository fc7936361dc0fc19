//! The objects that the application holds, and the calls that all of them have.
//!
//! Such an object is either a *wrapper*, which is our own, or a lower provider's object that is
//! *patched*: some of its control tables are replaced, and its data path is left alone. Either way
//! `fid.ops` points to the start of a [`Header`], through which a call finds the object's state.

use std::any::Any;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::{Arc, Weak};

use libfabric_sys as sys;

use crate::argument::{self, output};
use crate::entry_points;
use crate::error::{Errno, Result};
use crate::object::{Class, Fid, Handle, Id, Lower, Object};
use crate::table::{self, call};

/// The calls that every object has. By default each goes to the lower object.
pub trait FidOps: Send + Sync + 'static {
    type Class: Class;

    /// `fi_close`. The lower object closes when this calls `close_lower`, or else when it succeeds.
    fn close(self: &Arc<Self>, close_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        close_lower()
    }

    /// `fi_ep_bind` and the like.
    fn bind(&self, lower: &Object<Self::Class>, other: AppFid<'_>, flags: u64) -> Result<()> {
        other.bind_to(lower, flags)
    }

    /// `fi_enable`.
    fn enable(
        &self,
        _lower: &Object<Self::Class>,
        enable_lower: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        enable_lower()
    }

    /// Whether it is a queue or counter without a wait object. libfabric's common code follows that
    /// null pointer in `fi_trywait` and `fi_control` (`ofi_trywait`, `ofi_eq_control`).
    fn lacks_wait_object(&self, _lower: &Object<Self::Class>) -> bool {
        false
    }

    /// The descriptor that `FI_GETWAIT` gives in place of the lower object's.
    fn wait_fd(&self, _lower: &Object<Self::Class>) -> Result<Option<RawFd>> {
        Ok(None)
    }

    /// The one descriptor of a wait set that must appear as `FI_WAIT_POLLFD`.
    fn poll_list(&self) -> Option<RawFd> {
        None
    }

    /// The table that `fi_open_ops` gives for `name`, if that is one of ours.
    fn extension(&self, _name: &CStr) -> Option<*const c_void> {
        None
    }
}

/// An object that is ready to be returned to the application.
#[must_use]
pub struct Exported<T>(pub(crate) *mut T);

/// The application's context for a wrapper.
pub struct Context(pub(crate) *mut c_void);

/// An object that the application has passed as an argument. It may be any provider's.
#[derive(Clone, Copy)]
pub struct AppFid<'a>(Fid<'a>);

impl<'a> AppFid<'a> {
    /// # Safety
    /// `object` is null, or begins with a `fid` and stays open for `'a`.
    pub unsafe fn new<T>(object: *mut T) -> Result<Self> {
        if object.is_null() {
            return Err(Errno::INVAL);
        }
        Ok(Self(Fid(object.cast(), PhantomData)))
    }

    pub fn as_fid(self) -> Fid<'a> {
        self.0
    }

    /// Whether it is of a class such as `FI_CLASS_CQ`.
    pub fn is_of_class(self, class: u32) -> bool {
        self.class() == class
    }

    pub(crate) fn class(self) -> u32 {
        // SAFETY: the object is open.
        unsafe { (*self.0.0).fclass as u32 }
    }

    pub(crate) fn is_ours(self) -> bool {
        self.binding().is_ok()
    }

    /// Whether `fi_trywait` can pass it to a lower provider.
    pub(crate) fn can_be_awaited(self) -> bool {
        // SAFETY: the application has passed the object to the current call.
        self.is_of_class(sys::FI_CLASS_WAIT)
            || self.binding().is_ok_and(|binding| !unsafe { binding.lacks_wait_object() })
    }

    /// Refers to one of our objects beyond the current call.
    pub(crate) fn downgrade(self) -> Result<WeakFid> {
        Ok(WeakFid { id: Id::of(self.0.0), state: self.binding()?.weak_state() })
    }

    fn binding(self) -> Result<&'a dyn AnyBinding> {
        // SAFETY: the object is open for `'a`.
        Ok(&*unsafe { header(self.0.0) }?.binding)
    }

    /// Its state, if it is one of ours and has this type.
    pub fn state<S: FidOps>(self) -> Option<&'a Arc<S>> {
        self.binding().ok()?.state().downcast_ref()
    }

    /// Binds it to `lower`. It is for the application to keep it open.
    pub fn bind_to<T: Class>(self, lower: &Object<T>, flags: u64) -> Result<()> {
        // SAFETY: both objects are open.
        unsafe { call!(lower.fid_ops, bind(lower.fid(), self.0.0, flags)) }.map(drop)
    }
}

/// A completion queue or counter that the application may have closed. Neither outlives its state.
pub(crate) struct WeakFid {
    id: Id,
    state: Weak<dyn Any + Send + Sync>,
}

impl WeakFid {
    /// The object, for the length of one of the application's calls that uses it.
    pub fn upgrade(&self) -> Result<AppFid<'_>> {
        if self.state.strong_count() == 0 {
            return Err(Errno::BADSTATE);
        }
        Ok(AppFid(Fid(self.id.as_ptr(), PhantomData)))
    }
}

#[repr(C)]
struct Header {
    ops: sys::fi_ops,
    /// The lower [`Object`], for calls that know its class but not the type of the state.
    object: *const (),
    binding: Box<dyn AnyBinding>,
}

/// An object's state, together with the lower object.
pub(crate) struct Binding<L, S> {
    pub lower: Arc<L>,
    pub state: Arc<S>,
    /// Frees the object, if it is a wrapper.
    free: Option<unsafe fn(*mut sys::fid)>,
}

/// A [`Binding`] of any type. Each method is called during the application's call of that name.
trait AnyBinding: Any {
    fn state(&self) -> &dyn Any;
    fn weak_state(&self) -> Weak<dyn Any + Send + Sync>;
    unsafe fn provider(&self) -> Option<usize>;
    unsafe fn lacks_wait_object(&self) -> bool;
    unsafe fn close(&self, fid: *mut sys::fid) -> Result<()>;
    unsafe fn bind(&self, other: AppFid<'_>, flags: u64) -> Result<()>;
    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result<usize>;
    unsafe fn lower(&self) -> (*mut sys::fi_ops, *mut sys::fid);
    fn extension(&self, name: &CStr) -> Option<*const c_void>;
}

impl<L: Lower, S: FidOps<Class = L::Class>> AnyBinding for Binding<L, S> {
    fn state(&self) -> &dyn Any {
        &self.state
    }

    fn weak_state(&self) -> Weak<dyn Any + Send + Sync> {
        Arc::<S>::downgrade(&self.state)
    }

    unsafe fn provider(&self) -> Option<usize> {
        // SAFETY: the application is in a call with the object.
        unsafe { self.lower.object() }.provider()
    }

    unsafe fn lacks_wait_object(&self) -> bool {
        // SAFETY: the application is in a call with the object.
        self.state.lacks_wait_object(unsafe { self.lower.object() })
    }

    unsafe fn close(&self, fid: *mut sys::fid) -> Result<()> {
        self.state.close(&|| self.lower.close())?;
        self.lower.close()?;
        self.lower.release_dependencies();
        if let Some(free) = self.free {
            // SAFETY: `fi_close` is the wrapper's last use.
            unsafe { free(fid) };
        }
        Ok(())
    }

    unsafe fn bind(&self, other: AppFid<'_>, flags: u64) -> Result<()> {
        // SAFETY: the application is in a call on the object.
        self.state.bind(unsafe { self.lower.object() }, other, flags)
    }

    unsafe fn control(&self, command: u32, argument: *mut c_void) -> Result<usize> {
        // SAFETY: the application is in a call on the object, and passes what the command takes.
        // The state gives a descriptor only if the wait object is one.
        unsafe {
            let lower = self.lower.object();
            // An alias would come with the lower provider's tables.
            if command == sys::FI_ALIAS {
                return Err(Errno::NOSYS);
            }
            let is_about_waiting = matches!(command, sys::FI_GETWAIT | sys::FI_GETWAITOBJ);
            if self.state.lacks_wait_object(lower) {
                return Err(if is_about_waiting { Errno::NODATA } else { Errno::NOSYS });
            }
            if is_about_waiting && argument.is_null() {
                return Err(Errno::INVAL);
            }
            if is_about_waiting && let Some(fd) = self.state.poll_list() {
                return argument::describe_poll_list(command, argument, fd).map(|()| 0);
            }
            if command == sys::FI_GETWAIT
                && let Some(fd) = self.state.wait_fd(lower)?
            {
                return output(argument.cast(), || Ok(fd)).map(|()| 0);
            }
            if command == sys::FI_ENABLE {
                let enable_lower = || lower.control(command, argument).map(drop);
                return self.state.enable(lower, &enable_lower).map(|()| 0);
            }
            lower.control(command, argument)
        }
    }

    unsafe fn lower(&self) -> (*mut sys::fi_ops, *mut sys::fid) {
        // SAFETY: the application is in a call on the object.
        let lower = unsafe { self.lower.object() };
        (lower.fid_ops, lower.fid())
    }

    fn extension(&self, name: &CStr) -> Option<*const c_void> {
        self.state.extension(name)
    }
}

/// The `fid` of a wrapper. [`wrap`] fills in its table.
pub(crate) fn new_fid(class: u32, context: *mut c_void) -> sys::fid {
    sys::fid { fclass: class as usize, context, ops: ptr::null_mut() }
}

/// Exports `wrapper` in front of `lower`. `state` is told the new object's identity.
pub(crate) fn wrap<L: Lower, S: FidOps<Class = L::Class>>(
    wrapper: L::Class,
    lower: Arc<L>,
    state: impl FnOnce(Id) -> Arc<S>,
) -> Exported<L::Class> {
    unsafe fn free<T>(fid: *mut sys::fid) {
        // SAFETY: `wrap` boxed it as a `T`.
        drop(unsafe { Box::from_raw(fid.cast::<T>()) });
    }
    let wrapper = Box::into_raw(Box::new(wrapper));
    let binding = Binding { lower, state: state(Id::of(wrapper)), free: Some(free::<L::Class>) };
    // SAFETY: the wrapper is new, and every class begins with a `fid`.
    unsafe { attach(wrapper.cast(), ptr::null(), None, Box::new(binding)) };
    Exported(wrapper)
}

/// Exports a lower provider's own object, after `edit` has replaced some of its tables.
pub(crate) fn patch<S: FidOps>(
    lower: Arc<Handle<S::Class>>,
    state: Arc<S>,
    edit: impl FnOnce(&mut <S::Class as Class>::Tables),
) -> Result<Exported<S::Class>> {
    let object = lower.get()?;
    let binding = Box::new(Binding { lower: lower.clone(), state, free: None });
    // SAFETY: the object is open, and the application has not seen it yet.
    unsafe {
        let mut tables = S::Class::tables(object.as_ptr());
        edit(&mut tables);
        S::Class::set_tables(object.as_ptr(), tables);
        let tostr = table::entry(object.fid_ops, |ops| &ops.tostr);
        attach(object.fid(), ptr::from_ref(&*object).cast(), tostr, binding);
    }
    Ok(Exported(object.as_ptr()))
}

type ToString = unsafe extern "C" fn(*const sys::fid, *mut c_char, usize) -> c_int;

/// # Safety
/// `fid` is open, and no other thread is using it.
unsafe fn attach(
    fid: *mut sys::fid,
    object: *const (),
    tostr: Option<ToString>,
    binding: Box<dyn AnyBinding>,
) {
    let ops = sys::fi_ops {
        size: size_of::<sys::fi_ops>(),
        close: Some(close),
        bind: Some(bind),
        control: Some(control),
        ops_open: Some(ops_open),
        tostr,
        ops_set: Some(ops_set),
    };
    // SAFETY: the caller guarantees the object. `close` frees the header.
    unsafe { (*fid).ops = Box::into_raw(Box::new(Header { ops, object, binding })).cast() };
}

/// The binding of an object that was exported with these types.
///
/// # Safety
/// `object` is null or stays open for `'a`.
#[inline]
pub(crate) unsafe fn binding<'a, L: Lower, S: FidOps>(
    object: *mut impl Sized,
) -> Result<&'a Binding<L, S>> {
    // SAFETY: the caller guarantees the object.
    let binding: &dyn Any = &*unsafe { header(object.cast()) }?.binding;
    binding.downcast_ref().ok_or(Errno::INVAL)
}

/// The state and the lower object of an object that was exported with these types.
///
/// # Safety
/// `object` is null, or the application is in a call on it for `'a`.
#[inline]
pub(crate) unsafe fn resolve<'a, L: Lower, S: FidOps>(
    object: *mut impl Sized,
) -> Result<(&'a Arc<S>, &'a Object<L::Class>)> {
    // SAFETY: the application is in a call on the object.
    unsafe { binding::<L, S>(object).map(|binding| (&binding.state, binding.lower.object())) }
}

/// The [`Object`] that stands for a patched object.
///
/// # Safety
/// `object` is a lower provider's, and the application is in a call on it for `'a`.
#[inline]
pub(crate) unsafe fn patched<'a, T: Class>(object: *mut T) -> Result<&'a Object<T>> {
    // SAFETY: `patch` stored the address of this object's `Object`, which the header keeps alive.
    unsafe { header(object.cast())?.object.cast::<Object<T>>().as_ref().ok_or(Errno::INVAL) }
}

/// # Safety
/// `fid` is null or stays open for `'a`.
#[inline]
unsafe fn header<'a>(fid: *const sys::fid) -> Result<&'a Header> {
    // SAFETY: every table has a `close`, and only a header's is ours.
    unsafe {
        let ops = fid.as_ref().ok_or(Errno::INVAL)?.ops;
        if ops.is_null() || (*ops).close.is_none_or(|found| found as *const () != close as _) {
            return Err(Errno::INVAL);
        }
        Ok(&*ops.cast())
    }
}

entry_points! {
    /// The address of this function marks an object as ours, so there must be one copy of it.
    #[inline(never)]
    fn close(fid: *mut sys::fid) -> c_int {
        let header = header(fid)?;
        let allocation = (*fid).ops.cast::<Header>();
        header.binding.close(fid)?;
        drop(Box::from_raw(allocation));
        Ok(())
    }

    fn bind(fid: *mut sys::fid, other: *mut sys::fid, flags: u64) -> c_int {
        let (binding, other) = (&header(fid)?.binding, AppFid::new(other)?);
        // A provider takes any completion queue or counter for one of its own.
        if matches!(other.class(), sys::FI_CLASS_CQ | sys::FI_CLASS_CNTR)
            && other.binding()?.provider() != binding.provider()
        {
            return Err(Errno::INVAL);
        }
        binding.bind(other, flags)
    }

    fn control(fid: *mut sys::fid, command: c_int, argument: *mut c_void) -> c_int {
        header(fid)?.binding.control(command as u32, argument)
    }

    fn ops_open(
        fid: *mut sys::fid, name: *const c_char, flags: u64, out: *mut *mut c_void,
        context: *mut c_void,
    ) -> c_int {
        let binding = &header(fid)?.binding;
        if let Some(table) = binding.extension(argument::string(name).ok_or(Errno::INVAL)?) {
            return output(out, || Ok(table.cast_mut()));
        }
        let (ops, lower) = binding.lower();
        call!(ops, ops_open(lower, name, flags, out, context)).map(drop)
    }

    fn ops_set(
        fid: *mut sys::fid, name: *const c_char, flags: u64, table: *mut c_void,
        context: *mut c_void,
    ) -> c_int {
        argument::string(name).ok_or(Errno::INVAL)?;
        let (ops, lower) = header(fid)?.binding.lower();
        call!(ops, ops_set(lower, name, flags, table, context)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Plain;

    impl FidOps for Plain {
        type Class = sys::fid_domain;
    }

    entry_points! {
        fn close_nothing(_fid: *mut sys::fid) -> c_int {
            Ok(())
        }
    }

    #[test]
    fn a_patched_object_keeps_an_installed_table_and_closes_with_its_own() {
        let size = size_of::<sys::fi_ops>();
        let mut fid_ops = sys::fi_ops { size, close: Some(close_nothing), ..Default::default() };
        let [mut own, mut installed] = [sys::fi_ops_domain::default(); 2];
        let fid = sys::fid { ops: &raw mut fid_ops, ..Default::default() };
        let domain = &mut sys::fid_domain { fid, ops: &raw mut own, ..Default::default() };
        let domain = ptr::from_mut(domain);
        // SAFETY: the domain and its tables outlive this block, in which it is closed.
        unsafe {
            let lower = Object::open(None, (), |out| {
                *out = domain;
                Ok(0)
            });
            let lower = Arc::new(Handle::from(lower.unwrap()));
            table::install(&raw mut (*domain).ops, &raw mut installed);
            let _ = patch(lower.clone(), Arc::new(Plain), |_| {}).unwrap();
            assert_eq!((*domain).ops, &raw mut installed);

            assert_eq!(close(domain.cast()), 0);
            assert_eq!(((*domain).ops, (*domain).fid.ops), (&raw mut own, &raw mut fid_ops));
            assert!(lower.get().is_err());
        }
    }
}

//! The fabric object, which the facade and the gate share: it is opened before anyone knows which
//! kind of endpoint will follow.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::{Arc, Mutex};

use crate::abi::object::{self, Object};
use crate::abi::table::call;
use crate::abi::{Errno, InfoRef, Result, guard, lock, lower, output, sys};
use crate::gate::core::Core;
use crate::gate::queue::Layer;
use crate::{facade, gate, tap};

pub struct Fabric {
    pub core: Arc<Core>,
    pub api_version: u32,
    /// Whether rxm opened it, rather than the application.
    pub beneath_rxm: bool,
    name: CString,
    rxm: Mutex<Option<Arc<lower::Fabric>>>,
}

impl Fabric {
    /// rxm's fabric, opened on first use.
    pub fn rxm(&self) -> Result<Arc<lower::Fabric>> {
        let mut slot = lock(&self.rxm);
        match &*slot {
            Some(rxm) => Ok(rxm.clone()),
            None => Ok(slot.insert(facade::open_rxm(&self.name, self.api_version)?).clone()),
        }
    }

    /// # Safety
    /// `fid` is an open queue, counter or wait set of this fabric.
    unsafe fn try_wait(&self, fid: *mut sys::fid) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Ok(queue) = gate::queue::of(fid) {
                return queue.try_wait();
            }
            match tap::of(fid) {
                Ok(tap) if matches!(tap.layer, Layer::Rxm) => tap.try_wait(&*self.rxm()?),
                Ok(tap) => tap.try_wait(&self.core.fabric),
                Err(_)
                    if fid.as_ref().ok_or(Errno::INVAL)?.fclass == sys::FI_CLASS_WAIT as usize =>
                {
                    self.rxm()?.try_wait_on(fid)
                }
                Err(_) => self.core.fabric.try_wait_on(fid),
            }
        }
    }
}

struct Handle(Arc<Fabric>);

impl Object for Handle {
    fn close(&self, _: &dyn Fn() -> Result<()>) -> Result<()> {
        // Each of its domains, queues and listeners holds it.
        if Arc::strong_count(&self.0) > 1 { Err(Errno::BUSY) } else { Ok(()) }
    }
}

static OPS: sys::fi_ops_fabric = sys::fi_ops_fabric {
    size: size_of::<sys::fi_ops_fabric>(),
    domain: Some(domain),
    passive_ep: Some(passive_ep),
    eq_open: Some(eq_open),
    wait_open: Some(wait_open),
    trywait: Some(trywait),
    domain2: Some(domain2),
};

pub fn open(name: &CStr, api_version: u32, context: *mut c_void) -> Result<*mut sys::fid_fabric> {
    let core = Core::shared(name, api_version)?;
    let below = core.fabric.fid();
    let fabric = Fabric {
        core,
        api_version,
        beneath_rxm: facade::beneath().is_some(),
        name: name.to_owned(),
        rxm: Mutex::default(),
    };
    let object = sys::fid_fabric {
        fid: object::new_fid(sys::FI_CLASS_FABRIC, context),
        ops: (&raw const OPS).cast_mut(),
        api_version,
    };
    // SAFETY: the state holds the core's fabric.
    Ok(unsafe { object::wrap(object, below, |_| Handle(Arc::new(fabric))) })
}

/// # Safety
/// `fabric` is open.
unsafe fn of<'a>(fabric: *mut sys::fid_fabric) -> Result<&'a Arc<Fabric>> {
    // SAFETY: the caller's promise.
    unsafe { object::state::<Handle>(fabric) }.map(|handle| &handle.0)
}

unsafe extern "C" fn domain(
    fabric: *mut sys::fid_fabric,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: no flags is what `fi_domain` means.
    unsafe { domain2(fabric, info, out, 0, context) }
}

unsafe extern "C" fn domain2(
    fabric: *mut sys::fid_fabric,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_domain2`.
    guard(|| unsafe {
        let (fabric, info) = (of(fabric)?, InfoRef::new(info).ok_or(Errno::INVAL)?);
        output(out, || crate::domain::open(fabric, info, flags, context))
    })
}

unsafe extern "C" fn passive_ep(
    fabric: *mut sys::fid_fabric,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_pep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_passive_ep`.
    guard(|| unsafe {
        output(out, || {
            gate::passive::open(of(fabric)?, InfoRef::new(info).ok_or(Errno::INVAL)?, context)
        })
    })
}

unsafe extern "C" fn eq_open(
    fabric: *mut sys::fid_fabric,
    attr: *mut sys::fi_eq_attr,
    out: *mut *mut sys::fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_eq_open`.
    guard(|| unsafe {
        output(out, || gate::queue::open(of(fabric)?, *attr.as_ref().ok_or(Errno::INVAL)?, context))
    })
}

/// Wait sets are libfabric's common code, which rxm offers on every core and tcp also takes.
unsafe extern "C" fn wait_open(
    fabric: *mut sys::fid_fabric,
    attr: *mut sys::fi_wait_attr,
    out: *mut *mut sys::fid_wait,
) -> c_int {
    // SAFETY: the arguments pass unchanged to the same call on rxm's fabric.
    guard(|| unsafe {
        let rxm = of(fabric)?.rxm()?;
        call!(rxm.ops().wait_open, rxm.as_ptr(), attr, out).map(drop)
    })
}

unsafe extern "C" fn trywait(
    fabric: *mut sys::fid_fabric,
    fids: *mut *mut sys::fid,
    count: c_int,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_trywait`.
    guard(|| unsafe {
        let fabric = of(fabric)?;
        (0..count as isize).try_for_each(|index| fabric.try_wait(*fids.offset(index)))
    })
}

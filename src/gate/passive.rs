//! Passive endpoints. The door owns the core's listener, and passes on the requests it admits.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use authkey_proto::Key;
use authkey_proto::listener::Listener;

use super::core;
use super::mailbox::Post;
use super::queue::{self, Queue};
use super::requests::Request;
use crate::abi::object::{self, Below, Id, Object};
use crate::abi::table::call;
use crate::abi::{self, Errno, Event, Info, InfoRef, Result, guard, lock, lower, sys};
use crate::credentials::Credentials;
use crate::door::{Admission, Port};
use crate::fabric::Fabric;
use crate::sentry::{Peer, Sentry};
use crate::{facade, keys, provider, report};

struct Passive {
    id: Id,
    key: Key,
    /// Beneath rxm, that of rxm's endpoint.
    sentry: Option<Arc<Sentry>>,
    /// What it was opened with. Requests inherit its keys.
    info: Arc<Info>,
    /// The core's listener and its tables, valid until `port` is shut.
    core: Id,
    ops: sys::fi_ops_ep,
    cm: sys::fi_ops_cm,
    port: Arc<Port>,
    queue: Mutex<Option<Arc<Queue>>>,
    fabric: Arc<Fabric>,
}

impl Passive {
    fn listen(&self) -> Result<()> {
        let mailbox = lock(&self.queue).as_ref().ok_or(Errno::NOEQ)?.mailbox.clone();
        let (listener, ours, port, requests) =
            (self.id, self.info.clone(), self.port.clone(), self.fabric.core.requests.clone());
        let sentry = self.sentry.clone();
        let deliver = move |Admission { admitted, mut info, data }| {
            let caller = match admitted.proved().attempt.caller {
                caller if sentry.is_some() => facade::address_of_caller(caller, &data),
                caller => caller,
            };
            let core_handle = info.view().handle().ok_or(Errno::INVAL)?;
            let peer = Peer::new(admitted.proved(), caller);
            let request = Request { admitted, caller, core_handle, port: port.clone() };
            // rxm would drop the connection that it has, and send that peer's messages to this one.
            if sentry.as_ref().is_some_and(|sentry| sentry.is_impostor(&peer)) {
                report::once(format_args!(
                    "a caller was turned away: another job is connected as {caller}"
                ));
                return request.reject(&[]);
            }
            info.set_provider(Some(provider::NAME))?;
            info.set_keys(Some(ours.view()))?;
            info.set_handle(Some(requests.insert(request)));
            mailbox.post(Post::Event(Event::Request { listener, info, data }));
            Ok(())
        };
        let protocol = Listener::new(core::name()?.to_string_lossy().into_owned(), self.key);
        self.fabric.core.door.listen(&self.port, protocol, Box::new(deliver))
    }
}

impl Object for Passive {
    fn close(&self, _: &dyn Fn() -> Result<()>) -> Result<()> {
        self.fabric.core.door.stop_listening(&self.port);
        // Callers whose requests the application never read must not be left waiting.
        for event in lock(&self.queue).iter().flat_map(|queue| queue.withdraw(self.id)) {
            if let Event::Request { info, .. } = event
                && let Some(handle) = info.view().handle()
            {
                let _ =
                    self.fabric.core.requests.take(handle).and_then(|request| request.reject(&[]));
            }
        }
        self.port.shut();
        Ok(())
    }

    unsafe fn bind(&self, _: &Below, other: *mut sys::fid, _: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        let queue = unsafe { queue::of(other) }?;
        match &mut *lock(&self.queue) {
            Some(_) => Err(Errno::INVAL),
            slot => {
                *slot = Some(queue.clone());
                Ok(())
            }
        }
    }
}

pub fn open(
    fabric: &Arc<Fabric>,
    info: InfoRef<'_>,
    context: *mut c_void,
) -> Result<*mut sys::fid_pep> {
    let credentials = Credentials::get()?;
    let sentry = facade::beneath().and_then(|context| context.sentry);
    let key = match fabric.beneath_rxm {
        true => sentry.as_ref().ok_or(Errno::NOKEY)?.key,
        false => credentials.usable(keys::of_endpoint(info)?.unwrap_or(credentials.default_key))?,
    };
    let listener = lower::Passive::new(&fabric.core.fabric, &core::info_for(info)?)?;
    let (core, ops, cm) = (listener.id(), listener.ops(), listener.cm());
    let (port, info) = (Arc::new(Port::new(listener)), Arc::new(info.duplicate()?));
    let object = sys::fid_pep {
        fid: object::new_fid(sys::FI_CLASS_PEP, context),
        ops: (&raw const OPS).cast_mut(),
        cm: (&raw const CM).cast_mut(),
    };
    let state = |id| Passive {
        id,
        key,
        sentry,
        info,
        core,
        ops,
        cm,
        port,
        queue: Mutex::default(),
        fabric: fabric.clone(),
    };
    // SAFETY: the core's listener is open until `close` shuts the port.
    Ok(unsafe { object::wrap(object, core.as_fid(), state) })
}

/// The core's listener behind one of ours, for an endpoint that takes over its address.
///
/// # Safety
/// `passive` is an open object.
pub unsafe fn core_of(passive: Id) -> Result<Id> {
    // SAFETY: the caller's promise.
    let passive = unsafe { object::state::<Passive>(passive.as_fid()) }?;
    if passive.port.is_listening() { Err(Errno::BADSTATE) } else { Ok(passive.core) }
}

static OPS: sys::fi_ops_ep = sys::fi_ops_ep {
    size: size_of::<sys::fi_ops_ep>(),
    cancel: None,
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: None,
    rx_ctx: None,
    rx_size_left: None,
    tx_size_left: None,
};

/// The missing entries take an active endpoint.
static CM: sys::fi_ops_cm = sys::fi_ops_cm {
    size: size_of::<sys::fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: None,
    connect: None,
    listen: Some(listen),
    accept: None,
    reject: Some(reject),
    shutdown: None,
    join: None,
};

unsafe extern "C" fn getopt(
    fid: *mut sys::fid,
    level: c_int,
    option: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the arguments pass unchanged to the same call on the core's listener.
    guard(|| unsafe {
        let passive = object::state::<Passive>(fid)?;
        core::get_option(&passive.ops, passive.core.as_fid(), (level, option), value, len)
    })
}

unsafe extern "C" fn setopt(
    fid: *mut sys::fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the arguments pass unchanged to the same call on the core's listener.
    guard(|| unsafe {
        let passive = object::state::<Passive>(fid)?;
        call!(passive.ops.setopt, passive.core.as_fid(), level, option, value, len).map(drop)
    })
}

unsafe extern "C" fn setname(fid: *mut sys::fid, address: *mut c_void, len: usize) -> c_int {
    // SAFETY: the arguments pass unchanged to the same call on the core's listener.
    guard(|| unsafe {
        let passive = object::state::<Passive>(fid)?;
        if passive.port.is_listening() {
            return Err(Errno::BADSTATE);
        }
        call!(passive.cm.setname, passive.core.as_fid(), address, len).map(drop)
    })
}

unsafe extern "C" fn getname(fid: *mut sys::fid, address: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the arguments pass unchanged to the same call on the core's listener.
    guard(|| unsafe {
        let passive = object::state::<Passive>(fid)?;
        call!(passive.cm.getname, passive.core.as_fid(), address, len).map(drop)
    })
}

unsafe extern "C" fn listen(passive: *mut sys::fid_pep) -> c_int {
    // SAFETY: libfabric passes an open object.
    guard(|| unsafe { object::state::<Passive>(passive) }?.listen())
}

unsafe extern "C" fn reject(
    passive: *mut sys::fid_pep,
    handle: *mut sys::fid,
    data: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_reject`.
    guard(|| unsafe {
        let (passive, data) = (object::state::<Passive>(passive)?, abi::bytes(data, len)?);
        core::check_fits(&passive.ops, passive.core.as_fid(), data)?;
        passive.fabric.core.requests.take(Id::of(handle))?.reject(data)
    })
}

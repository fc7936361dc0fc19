//! Authorized connection requests that wait for the application's yes or no.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use authkey_proto::listener::Admitted;

use crate::abi::object::{self, Id};
use crate::abi::{Errno, Result, lock, sys};
use crate::credentials::Credentials;
use crate::door::Port;

pub struct Request {
    pub admitted: Admitted,
    /// The address by which the application will know it.
    pub caller: SocketAddr,
    /// The core's handle, which the application never sees: with it, it could open an endpoint
    /// for a request that nobody checked.
    pub core_handle: Id,
    /// On verbs the request lives in its listener's queue, even after the listener closes.
    pub port: Arc<Port>,
}

impl Request {
    /// Tells the caller no, with the application's `data`.
    pub fn reject(&self, data: &[u8]) -> Result<()> {
        let data = self.admitted.reject(Credentials::get()?, data);
        // SAFETY: `Requests::take` gives each request out once, and accepting takes it too.
        unsafe { self.port.reject(self.core_handle, &data) }
    }
}

/// What `fi_info::handle` points to.
struct Handle(sys::fid);

// SAFETY: its pointers are null.
unsafe impl Send for Handle {}

/// The requests of one fabric, by the handle that the application has for each.
#[derive(Default)]
pub struct Requests(Mutex<HashMap<Id, Entry>>);

type Entry = (Box<Handle>, Arc<Request>);

impl Requests {
    pub fn insert(&self, request: Request) -> Id {
        let handle = Box::new(Handle(object::new_fid(sys::FI_CLASS_CONNREQ, std::ptr::null_mut())));
        let id = Id::of(&handle.0);
        lock(&self.0).insert(id, (handle, Arc::new(request)));
        id
    }

    pub fn get(&self, handle: Id) -> Option<Arc<Request>> {
        lock(&self.0).get(&handle).map(|(_, request)| request.clone())
    }

    /// Ends a request, for a reject.
    pub fn take(&self, handle: Id) -> Result<Arc<Request>> {
        lock(&self.0).remove(&handle).map(|(_, request)| request).ok_or(Errno::INVAL)
    }

    /// Runs `accept` on `request` unless it has ended, and ends it on success. After a failure it
    /// can still be rejected.
    pub fn accept(
        &self,
        handle: Id,
        request: &Arc<Request>,
        accept: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let entry = {
            let mut all = lock(&self.0);
            // A later request may have been given the same address.
            all.get(&handle)
                .filter(|(_, found)| Arc::ptr_eq(found, request))
                .ok_or(Errno::BADSTATE)?;
            all.remove(&handle)
        };
        accept().inspect_err(|_| lock(&self.0).extend(entry.map(|entry| (handle, entry))))
    }
}

//! Authorized connection requests that wait for the application to accept or reject them.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use authkey_proto::listener::Admitted;
use libfabric::pep::ConnRequest;
use libfabric::{Id, Result};

use crate::credentials::Credentials;

pub struct Request {
    pub admitted: Admitted,
    /// The address by which the application will know the caller.
    pub caller: SocketAddr,
    pub lower: ConnRequest,
    /// What the caller's application sent with it.
    pub data: Vec<u8>,
}

impl Request {
    /// Rejects it with the application's `data`, and with proof of who says so.
    pub fn reject(&self, credentials: &Credentials, data: &[u8]) -> Result<()> {
        self.lower.reject(&self.admitted.reject(credentials, data))
    }
}

/// The requests of one fabric, by the handle that the application has for each.
#[derive(Default)]
pub struct Requests(Mutex<HashMap<Id, Arc<Request>>>);

impl Requests {
    /// Adds a request, and gives its handle.
    pub fn insert(&self, request: Request) -> Id {
        let request = Arc::new(request);
        let handle = request.lower.id();
        lock(&self.0).insert(handle, request);
        handle
    }

    pub fn get(&self, handle: Id) -> Option<Arc<Request>> {
        lock(&self.0).get(&handle).cloned()
    }

    pub fn remove(&self, handle: Id) -> Option<Arc<Request>> {
        lock(&self.0).remove(&handle)
    }
}

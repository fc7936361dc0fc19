//! A listener of the core, shared by the application's passive endpoint and the door.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock};

use authkey_io::listener_label;

use crate::abi::object::Id;
use crate::abi::{Errno, Result, lock, lower};

pub struct Port {
    listener: Mutex<Option<lower::Passive>>,
    /// Its own, since tcp keeps half-open sockets there that point to the listener: once that is
    /// closed, the queue must never be read again.
    queue: OnceLock<lower::EventQueue>,
    /// Tells `authkey run` that the port is ours, and outlives the listener.
    label: OnceLock<OwnedFd>,
}

impl Port {
    pub fn new(listener: lower::Passive) -> Self {
        Self {
            listener: Mutex::new(Some(listener)),
            queue: OnceLock::new(),
            label: OnceLock::new(),
        }
    }

    pub fn is_listening(&self) -> bool {
        self.queue.get().is_some()
    }

    /// Closes the listener.
    pub fn shut(&self) {
        *lock(&self.listener) = None;
    }

    /// # Safety
    /// `request` is this port's, and was neither accepted nor rejected.
    pub unsafe fn reject(&self, request: Id, data: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|listener| unsafe { listener.reject(request, data) })
    }

    pub(super) fn listen(&self, fabric: &Arc<lower::Fabric>) -> Result<()> {
        self.with(|listener| {
            if !self.is_listening() {
                let queue = lower::EventQueue::pollable(fabric)?;
                listener.bind(&queue, 0)?;
                self.queue.get_or_init(|| queue);
            }
            // The label comes first, unless the core picks its port only as it starts to listen.
            self.label(listener)?;
            listener.listen()?;
            self.label(listener)
        })
    }

    fn label(&self, listener: &lower::Passive) -> Result<()> {
        let port = listener.name().map_or(0, |name| name.port());
        if port != 0 && self.label.get().is_none() {
            let label = listener_label::create(port)?;
            self.label.get_or_init(|| label);
        }
        Ok(())
    }

    pub(super) fn queue(&self) -> Result<&lower::EventQueue> {
        self.queue.get().ok_or(Errno::BADSTATE)
    }

    pub(super) fn name(&self) -> Result<SocketAddr> {
        self.with(lower::Passive::name)
    }

    fn with<T>(&self, action: impl FnOnce(&lower::Passive) -> Result<T>) -> Result<T> {
        action(lock(&self.listener).as_ref().ok_or(Errno::BADSTATE)?)
    }
}

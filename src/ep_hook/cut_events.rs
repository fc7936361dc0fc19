//! Where the cuts of one domain are announced.

use std::sync::{Arc, Mutex};

use authkey_io::lock;
use authkey_proto::DenyReason;
use libfabric::ep::Ep;
use libfabric::{Errno, Id, Result};

use super::peers::Peer;

/// An event queue that has subscribed to cuts. The application may close it at any time.
pub trait CutSink: Send + Sync {
    fn is_open(&self) -> bool;

    /// Adds an event. Without a peer, the whole endpoint has been cut.
    fn announce(&self, endpoint: &Ep, peer: Option<&Peer>, reason: DenyReason);

    /// Takes back the unread events about an endpoint.
    fn withdraw(&self, endpoint: Id);
}

#[derive(Default)]
pub struct CutEvents(Mutex<Option<Arc<dyn CutSink>>>);

impl CutEvents {
    pub fn subscribe(&self, sink: impl CutSink + 'static) -> Result<()> {
        let mut slot = lock(&self.0);
        if slot.as_ref().is_some_and(|sink| sink.is_open()) {
            return Err(Errno::ALREADY);
        }
        *slot = Some(Arc::new(sink));
        Ok(())
    }

    /// The subscriber, unless it has closed.
    pub fn sink(&self) -> Option<Arc<dyn CutSink>> {
        lock(&self.0).clone().filter(|sink| sink.is_open())
    }
}

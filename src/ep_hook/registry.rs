//! The hooks of one domain's endpoints.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use libfabric::ep::EpHandle;
use libfabric::{Id, Result};

use super::cut_events::CutSink;
use super::hook::{Attachment, DomainState, EpHook};
use crate::cq_hook::Hooks;
use crate::key_domain::{KeyDomains, MrRegistry};

pub struct EpHooks {
    by_endpoint: Mutex<HashMap<Id, Arc<EpHook>>>,
    domain: Arc<DomainState>,
}

impl EpHooks {
    pub fn new(keys: Arc<KeyDomains>, regions: Arc<MrRegistry>) -> Self {
        let domain = Arc::new(DomainState { keys, regions, cut_events: Default::default() });
        Self { by_endpoint: Mutex::default(), domain }
    }

    pub fn get(&self, endpoint: Id) -> Option<Arc<EpHook>> {
        lock(&self.by_endpoint).get(&endpoint).cloned()
    }

    /// Announces every later cut in the domain to `sink`.
    pub fn subscribe(&self, sink: impl CutSink + 'static) -> Result<()> {
        self.domain.cut_events.subscribe(sink)
    }

    /// Follows a change in the number of keys.
    pub fn update_tables(&self) {
        for hook in lock(&self.by_endpoint).values() {
            hook.update_tables();
        }
    }

    /// Puts `hook` on a new endpoint, which must later [`close`](Self::close) through here.
    pub fn attach(&self, hook: &Arc<EpHook>, endpoint: Arc<EpHandle>) {
        self.insert(
            hook,
            Attachment { endpoint, cq_hooks: Hooks::new(), domain: self.domain.clone() },
        );
    }

    /// Closes the endpoint of `hook` with `close`. Meanwhile nothing is reported through it.
    pub fn close(&self, hook: &Arc<EpHook>, close: &dyn Fn() -> Result<()>) -> Result<()> {
        let Some(attachment) = hook.detach() else { return close() };
        // The endpoint's address may soon be another's, so nothing may name it any more.
        let id = attachment.endpoint.id();
        lock(&self.by_endpoint).remove(&id);
        if let Some(sink) = self.domain.cut_events.sink() {
            sink.withdraw(id);
        }
        let result = close();
        match result {
            Ok(()) => hook.reset(),
            Err(_) => self.insert(hook, attachment),
        }
        result
    }

    fn insert(&self, hook: &Arc<EpHook>, attachment: Attachment) {
        lock(&self.by_endpoint).insert(attachment.endpoint.id(), hook.clone());
        hook.attach(attachment);
    }
}

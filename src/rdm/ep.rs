//! `FI_EP_RDM` endpoints, which are rxm's own.
//!
//! Whatever its key, one binds the application's own queues and counters. rxm keeps those in
//! software, tied to no protection domain.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use authkey_io::{lock, rank};
use authkey_proto::DenyReason;
use libfabric::ep::{self, Ep, EpHandle, EpOrigin, EpRequest};
use libfabric::wait_set::{Member, WaitSet};
use libfabric::{AppFid, Exported, FidOps, InfoRef, Result, sys};

use super::av::AddressVector;
use super::flush::flush;
use super::rxm::{self, Opening};
use crate::cq_hook::CqHook;
use crate::domain::Domain;
use crate::ep_hook::{CutScope, EpHook};
use crate::key_domain::KeyDomain;
use crate::lease_monitor::{Right, Subscriber, Subscription};
use crate::msg::EventQueue;
use crate::tracker::Tracker;
use crate::{auth_key, cq_hook, log};

struct Endpoint {
    hook: Arc<EpHook>,
    /// Under `tpm`, this follows the job's own right to the key.
    _subscription: Option<Subscription>,
    key_domain: Arc<KeyDomain>,
    /// This has the queues of the connections below the endpoint, which close with it.
    opening: Arc<Opening>,
    /// Those of the queues and counters that it is bound to.
    wait_sets: Mutex<Vec<Arc<WaitSet>>>,
    /// Whether its injected writes must be made to complete on delivery, once it is enabled.
    ///
    /// rxm drops `FI_DELIVERY_COMPLETE` from them (`rxm_ep_inject_write` in rxm_rma.c), so on tcp it
    /// counts one as done once the socket has it. MPICH and its relatives inject each small put, and
    /// `MPI_Win_flush` would return before the target had the data. MPICH's variable against that,
    /// `MPIR_CVAR_CH4_OFI_DISABLE_INJECT_WRITE`, is never read (4.3 and 5.0).
    must_fix_injected_writes: AtomicBool,
    reports_sources: bool,
    domain: Arc<Domain>,
}

/// `fi_endpoint`.
pub fn open(
    domain: &Arc<Domain>,
    info: InfoRef<'_>,
    request: EpRequest<'_>,
) -> Result<Exported<sys::fid_ep>> {
    let Domain { credentials, fabric, .. } = &**domain;
    let quirks = &fabric.core.provider.quirks;
    let key = domain.default_keys.endpoint(auth_key::of_endpoint(info)?, None)?;
    let hook = EpHook::for_rdm(key);
    let mut subscription = None;
    if let Some(lease) = credentials.lease(key)? {
        let right = Right { key, peer: None };
        subscription = Some(fabric.core.leases.subscribe(
            credentials,
            right,
            lease,
            None,
            EndpointCutter(hook.clone()),
        )?);
    }

    let rxm_info = info.addressed_to(quirks.rxm_stack)?;
    let key_domain = domain.key_domain(key)?;
    let tracker = Tracker::new(hook.clone(), info, quirks);
    let opening =
        Arc::new(Opening { tracker, queue: OnceLock::new(), completions: OnceLock::new() });
    libfabric::rxm::turn_off_segments();
    let lower = rxm::call(Some(opening.clone()), || {
        request.open_in(&key_domain.lower, rxm_info, EpOrigin::Nothing)
    })?;
    let lower = Arc::new(EpHandle::from(lower));
    domain.ep_hooks.attach(&hook, lower.clone());

    let endpoint = Endpoint {
        hook,
        _subscription: subscription,
        key_domain,
        opening,
        wait_sets: Mutex::default(),
        must_fix_injected_writes: AtomicBool::new(
            info.completes_on_delivery() && !quirks.acknowledges_writes,
        ),
        reports_sources: info.reports_sources(),
        domain: domain.clone(),
    };
    ep::export_rdm(lower, info, Arc::new(endpoint))
}

impl Endpoint {
    fn connections(&self) -> Option<Arc<EventQueue>> {
        self.opening.queue.get()?.upgrade()
    }

    /// The queues below the endpoint that the application's own calls must read.
    fn lower_queues(&self) -> Vec<Arc<dyn Member>> {
        let mut queues = Vec::<Arc<dyn Member>>::new();
        if let Some(completions) = self.opening.completions.get().and_then(Weak::upgrade) {
            queues.push(completions);
        }
        // With automatic progress, rxm's own thread reads the events.
        if let Some(events) = self.connections()
            && !self.domain.info.view().has_auto_progress()
        {
            queues.push(events);
        }
        queues
    }
}

impl FidOps for Endpoint {
    type Class = sys::fid_ep;

    fn close(self: &Arc<Self>, close_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        if rank::own().is_some()
            && let Some(connections) = self.connections()
        {
            let method = self.domain.fabric.core.provider.quirks.flush;
            flush(method, connections.open_connections(), &|| self.hook.progress());
        }
        for queue in self.lower_queues() {
            for set in &*lock(&self.wait_sets) {
                set.remove(&queue);
            }
        }
        self.domain.ep_hooks.close(&self.hook, close_lower)
    }

    fn bind(&self, lower: &Ep, other: AppFid<'_>, flags: u64) -> Result<()> {
        if let Some(vector) = other.state::<AddressVector>() {
            match vector.mirror_in(&self.key_domain)? {
                Some(mirror) => lower.bind(mirror, flags)?,
                None => other.bind_to(lower, flags)?,
            }
            self.hook.set_address_vector(vector.lower.clone());
            return Ok(());
        }
        EventQueue::bind_to_rxm(lower, other, flags)?;
        if let Some(hook) = cq_hook::find(other) {
            lock(&self.wait_sets).extend(hook.wait_set());
            self.hook.add_cq_hook(hook);
        }
        if let Some(queue) = other.state::<CqHook>()
            && self.reports_sources
            && flags & u64::from(sys::FI_RECV) != 0
        {
            self.hook.set_source_queue(queue.clone());
        }
        // On such a queue the fixed call would leave an entry, which an injected write must not.
        if other.is_of_class(sys::FI_CLASS_CQ)
            && flags & u64::from(sys::FI_TRANSMIT) != 0
            && flags & sys::FI_SELECTIVE_COMPLETION == 0
        {
            self.must_fix_injected_writes.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    fn enable(&self, lower: &Ep, enable_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        rxm::call(Some(self.opening.clone()), enable_lower)?;
        for queue in self.lower_queues() {
            for set in &*lock(&self.wait_sets) {
                set.add(&queue)?;
            }
        }
        if self.must_fix_injected_writes.swap(false, Ordering::Relaxed) {
            lower.complete_injected_writes_on_delivery();
        }
        self.hook.enabled();
        Ok(())
    }
}

/// Cuts a whole endpoint when its job loses the key. Each connection below it has its own cut.
struct EndpointCutter(Arc<EpHook>);

impl Subscriber for EndpointCutter {
    fn cut(&mut self, reason: DenyReason) -> Result<()> {
        log::once(format_args!("an endpoint was cut off: {reason}; {}", reason.remedy()));
        self.0.report_cut(CutScope::Endpoint, reason);
        Ok(())
    }
}

//! The calls on a domain.

use std::ffi::{CStr, c_void};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use authkey_proto::Key;
use libfabric::av::AvRequest;
use libfabric::counter::CounterRequest;
use libfabric::cq::CqRequest;
use libfabric::domain::DomainOps;
use libfabric::ep::{EpRequest, SrxRequest};
use libfabric::mr::MrRequest;
use libfabric::{AppFid, Errno, Exported, FidOps, InfoRef, Object, Result, sys};

use crate::core_provider::Layer;
use crate::cq_hook::{CounterHook, CqHook};
use crate::domain::Domain;
use crate::msg::EventQueue;
use crate::rdm::av::AddressVector;
use crate::{auth_key, extension, log, msg, rdm};

impl FidOps for Domain {
    type Class = sys::fid_domain;

    fn close(self: &Arc<Self>, close_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        // rxm would say "busy" too, but only after freeing part of the domain (`rxm_domain_close`).
        let is_busy = self.layer == Layer::Rdm && self.keys.has_objects();
        if is_busy || self.keys.has_several() {
            return Err(Errno::BUSY);
        }
        match close_lower() {
            // rxm has lost the regions of large messages whose peers left. It has no endpoint now, so
            // nobody can reach them, and the core's domain stays open for them.
            Err(Errno::BUSY) if self.layer == Layer::UnderRxm => {
                mem::forget(self.keys.lower.close_late());
                Ok(())
            }
            result => result,
        }
    }

    fn bind(&self, lower: &Object<sys::fid_domain>, other: AppFid<'_>, flags: u64) -> Result<()> {
        match other.state::<EventQueue>() {
            Some(queue) => self.keys.bind(queue.lower(self.layer), flags),
            None => other.bind_to(lower, flags),
        }
    }

    fn extension(&self, name: &CStr) -> Option<*const c_void> {
        extension::named(name)
    }
}

impl DomainOps for Domain {
    fn open_endpoint(
        self: &Arc<Self>,
        info: InfoRef<'_>,
        request: EpRequest<'_>,
    ) -> Result<Exported<sys::fid_ep>> {
        match (self.layer, info.endpoint_type()) {
            (Layer::Msg | Layer::UnderRxm, sys::FI_EP_MSG) => msg::ep::open(self, info, request),
            (Layer::Rdm, sys::FI_EP_RDM) => rdm::ep::open(self, info, request),
            _ => Err(Errno::INVAL),
        }
    }

    fn open_cq(&self, request: CqRequest<'_>) -> Result<Exported<sys::fid_cq>> {
        let Some(opening) = rdm::rxm::opening() else {
            let lower = request.open_in(&self.keys.lower)?;
            return CqHook::new(lower, self.layer, &self.lower_fabric).export();
        };
        let lower = request.open_for_rxm(&self.keys.lower)?;
        let hook = CqHook::new(lower, self.layer, &self.lower_fabric);
        opening.completions.get_or_init(|| Arc::downgrade(&hook));
        hook.export()
    }

    fn open_counter(&self, request: CounterRequest<'_>) -> Result<Exported<sys::fid_cntr>> {
        CounterHook::new(request.open_in(&self.keys.lower)?, self.layer, &self.lower_fabric)
            .export()
    }

    fn open_av(&self, request: AvRequest<'_>) -> Result<Exported<sys::fid_av>> {
        AddressVector::export(request.open_in(&self.keys.lower)?)
    }

    fn open_srx(self: &Arc<Self>, request: SrxRequest<'_>) -> Result<Exported<sys::fid_ep>> {
        msg::srx::open(self, request)
    }

    fn register(self: &Arc<Self>, mut request: MrRequest<'_>) -> Result<Exported<sys::fid_mr>> {
        let exact = self.fabric.core.provider.quirks.exact_region_flags;
        if self.layer == Layer::UnderRxm {
            if self.needs_exact_regions.load(Ordering::Relaxed) {
                request.more_flags = exact;
            }
            return request.register_for_rxm(&self.keys.lower);
        }
        if request.has_av_key {
            return Err(log::error(
                Errno::INVAL,
                "FI_AUTH_KEY is not supported; put the key's bytes in auth_key",
            ));
        }
        let named = request.auth_key.map_or(Ok(None), auth_key::read)?;
        let domain = self.key_domain(named.unwrap_or(self.default_keys.memory))?;
        if domain.key != Key::Default || self.keys.has_several() {
            request.more_flags = exact;
        }
        self.regions.register(&domain, &request)
    }
}

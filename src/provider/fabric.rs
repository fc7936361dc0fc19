//! The calls on a fabric.

use std::ffi::CStr;
use std::sync::Arc;

use libfabric::domain::{DomainRequest, Intercept};
use libfabric::eq::EqRequest;
use libfabric::fabric::FabricOps;
use libfabric::wait_set::{Member, WaitSet};
use libfabric::{AppFid, Context, Errno, Exported, FidOps, InfoRef, Result, sys};

use crate::core_provider::Layer;
use crate::domain::Domain;
use crate::fabric::{CoreFabric, Fabric};
use crate::msg::EventQueue;
use crate::rdm::rxm;
use crate::{cq_hook, msg};

/// `fi_fabric`.
pub fn open(name: &CStr, api_version: u32, context: Context) -> Result<Exported<sys::fid_fabric>> {
    let core = CoreFabric::open(name, api_version)?;
    let lower = core.lower.clone();
    let fabric = Fabric::new(core, rxm::is_caller(), rxm::open_fabric);
    Ok(libfabric::fabric::export(lower, Arc::new(fabric), api_version, context))
}

impl FidOps for Fabric {
    type Class = sys::fid_fabric;

    fn close(self: &Arc<Self>, _: &dyn Fn() -> Result<()>) -> Result<()> {
        if Arc::strong_count(self) > 1 { Err(Errno::BUSY) } else { Ok(()) }
    }
}

impl FabricOps for Fabric {
    fn open_domain(
        self: &Arc<Self>,
        info: InfoRef<'_>,
        request: DomainRequest<'_>,
    ) -> Result<Exported<sys::fid_domain>> {
        let domain = Domain::open(self, info, request, rxm::open_domain)?;
        let intercept =
            Intercept { av: domain.layer == Layer::Rdm, srx: domain.layer == Layer::Msg };
        let (layer, lower) = (domain.layer, domain.keys.lower.clone());
        let exported = libfabric::domain::export(lower.clone(), Arc::new(domain), intercept)?;
        // Under rxm a region's key is settled already, and rxm registers memory while it sends.
        if layer != Layer::UnderRxm {
            lower.intercept_registrations::<Domain>()?;
        }
        Ok(exported)
    }

    fn open_pep(
        self: &Arc<Self>,
        info: InfoRef<'_>,
        context: Context,
    ) -> Result<Exported<sys::fid_pep>> {
        msg::pep::open(self, info, context)
    }

    fn open_eq(self: &Arc<Self>, request: EqRequest) -> Result<Exported<sys::fid_eq>> {
        let opening = rxm::opening();
        let queue = EventQueue::open(
            self,
            request,
            opening.as_ref().map(|opening| opening.tracker.clone()),
        )?;
        if let Some(opening) = opening {
            opening.queue.get_or_init(|| Arc::downgrade(&queue));
        }
        Ok(queue.export())
    }

    /// Wait sets are libfabric's common code, which rxm offers on every core and tcp also takes.
    fn wait_set_fabric(&self) -> Result<Arc<libfabric::Fabric>> {
        self.rxm()
    }

    fn try_wait(&self, object: AppFid<'_>) -> Result<()> {
        if let Some(queue) = object.state::<EventQueue>() {
            queue.try_wait()
        } else if let Some(hook) = cq_hook::find(object) {
            hook.try_wait()
        } else if let Some(set) = object.state::<WaitSet>() {
            set.try_wait()?;
            self.rxm()?.try_wait(object.as_fid())
        } else {
            self.core.lower.try_wait(object.as_fid())
        }
    }
}

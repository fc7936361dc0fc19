//! The state of a domain. The application holds a lower provider's own, which is rxm's or the core's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use authkey_proto::Key;
use libfabric::domain::DomainRequest;
use libfabric::{Errno, Info, InfoRef, Result, sys};

use crate::auth_key::DefaultKeys;
use crate::core_provider::Layer;
use crate::credentials::Credentials;
use crate::ep_hook::EpHooks;
use crate::fabric::Fabric;
use crate::key_domain::{KeyDomain, KeyDomains, MrRegistry};

/// Opens a lower provider's domain.
pub type Opener =
    fn(DomainRequest<'_>, &Arc<libfabric::Fabric>, &Info) -> Result<Arc<libfabric::Domain>>;

pub struct Domain {
    pub layer: Layer,
    /// What the lower domain was opened with. The domains of further keys and of knocks are like it.
    pub info: Arc<Info>,
    pub default_keys: DefaultKeys,
    pub keys: Arc<KeyDomains>,
    pub regions: Arc<MrRegistry>,
    /// Under rxm, whether the regions that rxm registers for itself must stay out of any cache.
    pub needs_exact_regions: AtomicBool,
    pub ep_hooks: Arc<EpHooks>,
    pub credentials: &'static Credentials,
    /// The fabric of the lower domain.
    pub lower_fabric: Arc<libfabric::Fabric>,
    pub fabric: Arc<Fabric>,
}

impl Domain {
    /// `open_rxm` opens the lower domains, if they are rxm's.
    pub fn open(
        fabric: &Arc<Fabric>,
        info: InfoRef<'_>,
        request: DomainRequest<'_>,
        open_rxm: Opener,
    ) -> Result<Self> {
        let credentials = Credentials::get()?;
        let default_keys = DefaultKeys::new(info, credentials.default_key)?;
        let layer = match (info.endpoint_type(), fabric.is_under_rxm) {
            (sys::FI_EP_MSG, false) => Layer::Msg,
            (sys::FI_EP_MSG, true) => Layer::UnderRxm,
            (sys::FI_EP_RDM, false) => Layer::Rdm,
            _ => return Err(Errno::INVAL),
        };
        let core = fabric.core.provider;
        let (lower_fabric, info, open): (_, _, Opener) = if layer == Layer::Rdm {
            (fabric.rxm()?, info.addressed_to(core.quirks.rxm_stack)?, open_rxm)
        } else {
            (fabric.core.lower.clone(), core.info_for(info)?, |request, fabric, info| {
                request.open_in(fabric, info)
            })
        };
        let info = Arc::new(info);

        // Flags tie a domain to another provider's, in a way that can't be repeated for another key.
        let can_repeat = !request.has_flags();
        let lower = open(request, &lower_fabric, &info)?;
        let open_another = {
            let (lower_fabric, info) = (lower_fabric.clone(), info.clone());
            move || open(DomainRequest::default(), &lower_fabric, &info)
        };
        let keys = Arc::new(KeyDomains::new(lower, can_repeat.then_some(Box::new(open_another))));
        let regions = Arc::<MrRegistry>::default();
        let ep_hooks = Arc::new(EpHooks::new(keys.clone(), regions.clone()));
        Ok(Self {
            layer,
            info,
            default_keys,
            keys,
            regions,
            needs_exact_regions: AtomicBool::new(false),
            ep_hooks,
            credentials,
            lower_fabric,
            fabric: fabric.clone(),
        })
    }

    /// Under rxm, prepares for a connection with `key`, before rxm can register anything for it.
    pub fn watch_rxm_regions(&self, key: Key, is_tracked: bool) -> Result<()> {
        let needs_exact =
            key != Key::Default && self.fabric.core.provider.quirks.exact_region_flags != 0;
        self.needs_exact_regions.fetch_or(needs_exact, Ordering::Relaxed);
        if needs_exact || is_tracked {
            self.keys.lower.intercept_registrations::<Self>()
        } else {
            Ok(())
        }
    }

    /// The lower domain of `key`, which is opened if need be.
    pub fn key_domain(&self, key: Key) -> Result<Arc<KeyDomain>> {
        let hooks = Arc::downgrade(&self.ep_hooks);
        self.keys.get(key, move || {
            if let Some(hooks) = hooks.upgrade() {
                hooks.update_tables();
            }
        })
    }
}

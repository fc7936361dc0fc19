//! Makes a back end and a layout from the `[enforcer]` table.

use authkey_cluster::config::OffloadMode::{Off, Rehearsed, Required};
use authkey_cluster::config::{BackendKind, Config, EnforcerConfig};
use authkey_cluster::wire::Bindings;
use authkey_filter::{Backend, Flower, Layout, Nftables, Offload};
use authkey_net::{Interface, Port};

use crate::Error;

pub(crate) fn backend(settings: &EnforcerConfig) -> Result<Box<dyn Backend>, Error> {
    let refuse = |why: &str| Err(Error::Settings(why.into()));
    let offload = match (settings.backend, settings.offload, settings.uplink.clone()) {
        (BackendKind::Nftables, Off, _) => return Ok(Box::new(Nftables::default())),
        (BackendKind::Nftables, ..) => {
            return refuse(r#"a NIC does not offload nftables; set backend = "flower""#);
        }
        (BackendKind::Flower, Off, _) => Offload::Off,
        (BackendKind::Flower, _, None) => {
            return refuse("offload needs the port that leads to the wire; name it in `uplink`");
        }
        (BackendKind::Flower, Required, Some(uplink)) => Offload::Required { uplink },
        (BackendKind::Flower, Rehearsed, Some(uplink)) => Offload::Rehearsed { uplink },
    };
    Ok(Box::new(Flower::new(offload)))
}

/// The layout has every configured port, and no other. A port with no valid binding is closed.
pub(crate) fn layout(config: &Config, bindings: &Bindings) -> Result<Layout, Error> {
    let settings = &config.enforcer;
    let refuse = |why: &str| Err(Error::Settings(why.into()));
    if settings.ports.is_empty() {
        return refuse("there is no port to guard; name those that lead to hosts in `ports`");
    }
    if settings.uplink.as_ref().is_some_and(|uplink| settings.ports.contains(uplink)) {
        return refuse("the uplink leads to no host; take it out of `ports`");
    }
    let port = |name: &Interface| {
        let bound = bindings.get(name).map(|binding| binding.on(name));
        bound.filter(|port| port.check().is_ok()).unwrap_or_else(|| Port::closed(name.clone()))
    };
    let ports = settings.ports.iter().map(port).collect();
    let layout = Layout::new(ports, settings.networks.clone(), settings.allow.clone());
    let mut layout = layout.map_err(|why| Error::Settings(why.to_string()))?;
    layout.carries_ipsec = config.ipsec.is_on();
    Ok(layout)
}

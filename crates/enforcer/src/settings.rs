//! From the `[enforcer]` table to a back end and a layout.

use authkey_cluster::config::{self, EnforcerConfig as Settings};
use authkey_cluster::wire::Bindings;
use authkey_filter::{Backend, Flower, Layout, Nftables, Offload};
use authkey_net::{Interface, Port};

use crate::Error;

pub(crate) fn backend(settings: &Settings) -> Result<Box<dyn Backend>, Error> {
    use config::BackendKind as Kind;
    use config::OffloadMode::{Off, Rehearsed, Required};
    let refuse = |why: &str| Err(Error::Settings(why.into()));
    let offload = match (settings.backend, settings.offload, settings.uplink.clone()) {
        (Kind::Nftables, Off, _) => return Ok(Box::new(Nftables::new())),
        (Kind::Nftables, ..) => {
            return refuse(r#"a NIC does not offload nftables; set backend = "flower""#);
        }
        (Kind::Flower, Off, _) => Offload::Off,
        (Kind::Flower, _, None) => {
            return refuse("offload needs the port that leads to the wire; name it in `uplink`");
        }
        (Kind::Flower, Required, Some(uplink)) => Offload::Required { uplink },
        (Kind::Flower, Rehearsed, Some(uplink)) => Offload::Rehearsed { uplink },
    };
    Ok(Box::new(Flower::new(offload)))
}

/// Every configured port, and no other. One that has no sound binding is closed.
pub(crate) fn layout(settings: &Settings, bindings: &Bindings) -> Result<Layout, Error> {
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
    Layout::new(ports, settings.networks.clone(), settings.allow.clone())
        .map_err(|why| Error::Settings(why.to_string()))
}

//! What the kernel says of the machine's interfaces.

use std::collections::BTreeMap;

use authkey_net::Interface;
use serde::Deserialize;

use crate::{Error, tool};

/// The kernel's numbers for interfaces, which show when one has been recreated.
pub(crate) type Indexes = BTreeMap<Interface, u32>;

#[derive(Deserialize)]
pub(crate) struct Link {
    pub(crate) ifindex: u32,
    ifname: String,
    master: Option<String>,
    #[serde(default)]
    linkinfo: Info,
    phys_switch_id: Option<String>,
}

#[derive(Default, Deserialize)]
struct Info {
    info_slave_kind: Option<String>,
}

pub(crate) struct Links(Vec<Link>);

impl Links {
    pub(crate) fn read() -> Result<Self, Error> {
        Self::parse(&tool::run("ip", &["-json", "-details", "link", "show"], "")?)
    }

    pub(crate) fn parse(json: &str) -> Result<Self, Error> {
        serde_json::from_str(json)
            .map(Self)
            .map_err(|error| Error::Listing("ip", error.to_string()))
    }

    pub(crate) fn indexes(&self) -> Indexes {
        self.0.iter().filter_map(|link| Some((link.ifname.parse().ok()?, link.ifindex))).collect()
    }

    pub(crate) fn get(&self, interface: &Interface) -> Option<&Link> {
        self.0.iter().find(|link| link.ifname == interface.as_str())
    }
}

impl Link {
    /// The Linux bridge that it is a port of. Anywhere else, the rules would not hold.
    pub(crate) fn bridge(&self) -> Result<Interface, Error> {
        match (&self.master, self.linkinfo.info_slave_kind.as_deref()) {
            (Some(master), Some("bridge")) => Ok(master.parse()?),
            _ => Err(Error::Invalid(format!(
                "{0} is not a port of a Linux bridge, so it can't be guarded; take it from Open \
                 vSwitch if it is there, and run `ip link set dev {0} master BRIDGE`",
                self.ifname
            ))),
        }
    }

    /// Refuses a port of a hardware switch, which may take over the bridge's forwarding.
    pub(crate) fn require_software(&self) -> Result<(), Error> {
        match self.phys_switch_id {
            None => Ok(()),
            Some(_) => Err(Error::Invalid(format!(
                "{} is a port of a hardware switch, which could forward past rules in software; \
                 use flower, with offload required",
                self.ifname
            ))),
        }
    }
}

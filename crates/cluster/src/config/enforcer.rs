//! The `[enforcer]` table.

use authkey_net::{AllowRule, Interface};
use ipnet::IpNet;
use serde::Deserialize;

/// The enforcer's name, TPM, folders and metrics are under `[agent]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EnforcerConfig {
    /// The ports that it guards. Each is closed until the administrator binds it.
    pub ports: Vec<Interface>,
    /// The networks that jobs' traffic uses.
    pub networks: Vec<IpNet>,
    pub backend: BackendKind,
    /// Whether the NIC forwards what is allowed.
    pub offload: OffloadMode,
    /// The port that leads to the wire, for offload.
    pub uplink: Option<Interface>,
    /// What hosts may reach with no job.
    pub allow: Vec<AllowRule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    /// nftables, in the bridge family.
    #[default]
    Nftables,
    Flower,
}

/// What is asked of the NIC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OffloadMode {
    #[default]
    Off,
    /// The NIC must take the rules.
    Required,
    /// The kernel runs the rules that the NIC would be given.
    Rehearsed,
}

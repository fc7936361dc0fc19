//! Where in tc a rule goes: its hook, chain and priority.

use std::fmt;

use authkey_net::Interface;

use crate::Direction;
use crate::rules::{Side, Stage};

/// Each installation of a layout has chains of its own, this far from the next one's.
pub(super) const CHAINS_PER_GENERATION: u32 = 100;

// One `tc` can be asked for many priorities but for only one chain, so a priority has one use.
// Shortcuts take three, one for each Ethernet type. Flower refuses two rules with the same keys in
// one priority, and a path may have the keys of an entry in the allow-list.
pub(super) const PATH_SHORTCUT_PRIORITY: u32 = 1;
pub(super) const ALLOW_SHORTCUT_PRIORITY: u32 = 4;
pub(super) const TRAP_PRIORITY: u32 = 7;
pub(super) const ENTRY_PRIORITY: u32 = 8;
pub(super) const PATH_PRIORITY: u32 = 9;
pub(super) const TAGGED_PATH_PRIORITY: u32 = 10;
/// The first of the layout's rules in each chain.
pub(super) const RULE_PRIORITY: u32 = 20;

/// One direction of an interface's `clsact`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Hook {
    pub(super) device: Interface,
    pub(super) egress: bool,
}

impl Hook {
    pub(super) fn ingress(device: &Interface) -> Self {
        Self { device: device.clone(), egress: false }
    }

    pub(super) fn both(device: &Interface) -> [Self; 2] {
        [false, true].map(|egress| Self { device: device.clone(), egress })
    }

    pub(super) fn of(side: Side<'_>) -> Self {
        Self { device: side.port.interface.clone(), egress: side.direction == Direction::ToHost }
    }
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dev {} {}", self.device, if self.egress { "egress" } else { "ingress" })
    }
}

pub(super) fn chain(generation: u32, stage: Stage) -> u32 {
    generation * CHAINS_PER_GENERATION + stage.name_and_number().1
}

/// A flower rule of a path or a shortcut, with all but its handle and its end.
pub(super) struct Rule {
    pub(super) hook: Hook,
    /// The chain and priority.
    pub(super) place: String,
    pub(super) protocol: &'static str,
    pub(super) keys: String,
    /// Where a shortcut sends its packets.
    pub(super) redirect: Option<Interface>,
    /// The port by which its packets must have come, if the peer is a guarded host.
    pub(super) from: Option<Interface>,
}

impl Rule {
    /// The devices that `tc` must find to add it.
    pub(super) fn devices(&self) -> impl Iterator<Item = &Interface> {
        [&self.hook.device].into_iter().chain(&self.redirect).chain(&self.from)
    }
}

//! Where a layout's ports are now. A host can make and destroy its virtual functions, and so
//! trouble with one port must leave the others alone.

use std::collections::BTreeMap;

use authkey_net::Interface;

use crate::links::{Indexes, Links};
use crate::{Error, Layout};

/// How many times rules are tried on a port that vanishes meanwhile.
const MAX_TRIES: usize = 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Placement {
    /// The ports on which the rules hold, each with its bridge.
    pub(crate) bridged: BTreeMap<Interface, Interface>,
    /// The ports on which they would not, each with the reason. These are closed.
    pub(crate) misplaced: BTreeMap<Interface, String>,
    /// The bound ports that don't exist.
    missing: Vec<Interface>,
    /// The interface indexes of the ports and their bridges.
    pub(crate) indexes: Indexes,
}

impl Placement {
    /// Unless the rules are `offloaded`, they don't hold on a port of a hardware switch.
    pub(crate) fn read(layout: &Layout, offloaded: bool) -> Result<Self, Error> {
        Ok(Self::among(&Links::read()?, layout, offloaded))
    }

    fn among(links: &Links, layout: &Layout, offloaded: bool) -> Self {
        let mut found = Self::default();
        for port in layout.ports() {
            let name = port.interface.clone();
            let Some(link) = links.get(&name) else {
                found.missing.extend((!port.macs.is_empty()).then_some(name));
                continue;
            };
            found.indexes.insert(name.clone(), link.ifindex);
            let checked = if offloaded { Ok(()) } else { link.require_software() };
            match checked.and(link.bridge()) {
                Ok(bridge) => {
                    found
                        .indexes
                        .extend(links.get(&bridge).map(|link| (bridge.clone(), link.ifindex)));
                    found.bridged.insert(name, bridge);
                }
                Err(why) => {
                    found.misplaced.insert(name, why.to_string());
                }
            }
        }
        found
    }

    /// The ports that exist.
    pub(crate) fn present(&self) -> impl Iterator<Item = &Interface> {
        self.bridged.keys().chain(self.misplaced.keys())
    }

    /// The port's bridge, and the indexes of both.
    pub(crate) fn attachment(&self, port: &Interface) -> Option<(&Interface, u32, u32)> {
        let bridge = self.bridged.get(port)?;
        Some((bridge, *self.indexes.get(port)?, *self.indexes.get(bridge)?))
    }

    /// Runs `work` on the current placement, and again if it failed because a port vanished. A port
    /// that keeps vanishing is treated as missing, so that the other ports still get their rules.
    pub(crate) fn with_current(
        layout: &Layout,
        mut work: impl FnMut(&Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut placement = Self::read(layout, false)?;
        let mut tries = BTreeMap::new();
        loop {
            let Err(error) = work(&placement) else { return Ok(()) };
            let mut now = Self::read(layout, false)?;
            let has_vanished =
                |port: &&Interface| placement.indexes.get(*port) != now.indexes.get(*port);
            let vanished = Vec::from_iter(placement.present().filter(has_vanished).cloned());
            if vanished.is_empty() {
                return Err(error);
            }
            for port in vanished {
                *tries.entry(port).or_insert(0) += 1;
            }
            for (port, _) in tries.iter().filter(|(_, tries)| **tries >= MAX_TRIES) {
                now.leave_out(port);
            }
            placement = now;
        }
    }

    fn leave_out(&mut self, port: &Interface) {
        if self.indexes.remove(port).is_some() {
            self.bridged.remove(port);
            self.misplaced.remove(port);
            self.missing.push(port.clone());
        }
    }

    pub(crate) fn last_error(&self) -> Option<Error> {
        let misplaced = self.misplaced.values().next().cloned().map(Error::Invalid);
        misplaced.or_else(|| self.missing.first().cloned().map(Error::Missing))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use authkey_net::Port;

    #[test]
    fn tells_where_rules_would_not_hold() {
        let links = Links::parse(
            r#"[{"ifindex":1,"ifname":"a","master":"br0","linkinfo":{"info_slave_kind":"bridge"}},
                {"ifindex":2,"ifname":"b","master":"ovs","linkinfo":{"info_slave_kind":"openvswitch"}},
                {"ifindex":3,"ifname":"c","master":"br0","linkinfo":{"info_slave_kind":"bridge"},
                 "phys_switch_id":"0c42a1"},
                {"ifindex":4,"ifname":"d"}]"#,
        )
        .unwrap();
        let ports = ["a", "b", "c", "d", "e"].map(|name| Port::closed(name.parse().unwrap()));
        let layout =
            Layout::new(ports.into(), vec!["10.0.0.0/8".parse().unwrap()], vec![]).unwrap();
        let closed = |offloaded| {
            let placement = Placement::among(&links, &layout, offloaded);
            String::from_iter(placement.misplaced.keys().map(Interface::as_str))
        };
        assert_eq!([closed(false), closed(true)], ["bcd", "bd"]);
    }
}

//! The policies under which a packet between protected addresses is encrypted or dropped.
//!
//! They hold no key, and stay in the kernel whatever becomes of the services. They ask for an
//! association rather than forbid the packet, because a refusal would fail an RDMA connection that a
//! short loss does not.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::Path;
use std::{fs, io};

use authkey_cluster::config::Config;
use authkey_io::file::{self, Access, FileError};
use authkey_net::PortRange;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::adapter::{OwnAddresses, own_addresses};
use crate::xfrm::{self, CLEAR_PRIORITY, GUARD_PRIORITY, Policies, Policy};
use crate::{Error, firewall};

/// The last guard, for a boot with a faulty configuration.
const STORED: &str = "/var/lib/authkey-ipsec/guard.json";
const PRIORITIES: [u32; 2] = [CLEAR_PRIORITY, GUARD_PRIORITY];
/// No association has it.
const NO_REQUEST_ID: u32 = u32::MAX;

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Guard {
    networks: Vec<Ipv4Net>,
    /// Those networks, less their exceptions.
    protected: Vec<Ipv4Net>,
    clear_ports: BTreeSet<u16>,
}

impl Guard {
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let networks = Ipv4Net::aggregate(&config.ipsec.networks.0);
        // Its policy would take the place of an association's.
        if let Some(single) = networks.iter().find(|network| network.prefix_len() == 32) {
            return Err(Error::SingleAddress(*single));
        }
        let protected =
            networks.iter().flat_map(|network| without(*network, &config.ipsec.except.0)).collect();
        Ok(Self { networks, protected, clear_ports: config.clear_ports() })
    }

    pub(crate) fn store(&self) -> Result<(), FileError> {
        let path = Path::new(STORED);
        file::create_folder(path.with_file_name("").as_path(), Access::Any)?;
        file::replace(path, &serde_json::to_vec(self).expect("it is plain data"))
    }

    /// Makes the kernel's policies, which are `present`, those of this guard.
    pub(crate) fn enforce(
        &self,
        own: &OwnAddresses,
        present: &BTreeSet<Policy>,
    ) -> Result<(), Error> {
        let mut all = self.kernel_policies(own);
        // A refusal is blamed on an adapter only if its own policies have caused it.
        let mut by_adapter = Vec::new();
        for (interface, policies) in self.adapter_policies(own) {
            by_adapter.push((interface, xfrm::changes(&policies, present, &[])));
            all.extend(policies.into_iter().filter(|(policy, _)| present.contains(policy)));
        }
        xfrm::apply(&xfrm::changes(&all, present, &PRIORITIES))?;
        for (interface, script) in by_adapter {
            if let Err(Error::Tool(_, why)) = xfrm::apply(&script) {
                return Err(Error::NoOffload(interface.into(), why));
            }
        }
        Ok(())
    }

    /// What an adapter will encrypt passes the firewall in the clear, so its address is left out.
    pub(crate) fn firewall_rules(&self, own: &OwnAddresses) -> String {
        let with_adapter = own.iter().filter(|(_, interface)| interface.is_some());
        let holes: Vec<Ipv4Net> = with_adapter.map(|(address, _)| (*address).into()).collect();
        let local: Vec<_> =
            self.protected.iter().flat_map(|network| without(*network, &holes)).collect();
        firewall::rules(&local, &self.protected, &self.clear_ports)
    }

    fn protects(&self, address: &Ipv4Addr) -> bool {
        self.protected.iter().any(|network| network.contains(address))
    }

    fn kernel_policies(&self, own: &OwnAddresses) -> Policies {
        // Nodes talk in the clear to a host whose own address is an exception, so it must answer so.
        let is_excepted_in = |network: &Ipv4Net| {
            let mut inside = own.keys().filter(|address| network.contains(*address)).peekable();
            inside.peek().is_some() && !inside.any(|address| self.protects(address))
        };
        let mut all = Policies::new();
        for local in self.networks.iter().filter(|network| !is_excepted_in(network)) {
            for remote in &self.protected {
                let guard = Policy::both_ways(*local, *remote, "", GUARD_PRIORITY);
                all.extend(guard.map(|policy| (policy, xfrm::needs_esp(NO_REQUEST_ID))));
                for port in &self.clear_ports {
                    for end in ["sport", "dport"] {
                        let protocol = format!(" proto tcp {end} {port}");
                        let clear = Policy::both_ways(*local, *remote, &protocol, CLEAR_PRIORITY);
                        all.extend(clear.map(|policy| (policy, "action allow".into())));
                    }
                }
            }
        }
        all
    }

    /// Each interface comes with the policies by which its adapter drops the RoCE that no association takes.
    fn adapter_policies<'a>(&self, own: &'a OwnAddresses) -> Vec<(&'a str, Policies)> {
        let roce = format!(" proto udp dport {}", PortRange::ROCE.first());
        let mut all = Vec::new();
        for (address, interface) in own.iter().filter(|(address, _)| self.protects(address)) {
            let Some(interface) = interface else { continue };
            let policies = self.protected.iter().flat_map(|remote| {
                Policy::both_ways((*address).into(), *remote, &roce, GUARD_PRIORITY)
            });
            let action = format!("action block offload packet dev {interface}");
            all.push((
                interface.as_str(),
                policies.map(|policy| (policy, action.clone())).collect(),
            ));
        }
        all
    }
}

/// Puts the last guard in force again, if there has been one.
pub fn restore() -> Result<(), Error> {
    let Ok(stored) = fs::read(STORED) else { return Ok(()) };
    let guard: Guard =
        serde_json::from_slice(&stored).map_err(|why| FileError::new(STORED.as_ref(), why))?;
    let own = own_addresses()?;
    guard.enforce(&own, &xfrm::policies()?).and(firewall::install(&guard.firewall_rules(&own)))
}

/// Takes away the guard and the associations, so that nodes talk in the clear. Gives whether there
/// has been a guard.
pub fn remove() -> Result<bool, Error> {
    // A ruleset that the site has saved can bring the table back at any boot.
    let has_table = firewall::listing().is_some();
    if has_table {
        firewall::install("")?;
    }
    if !Path::new(STORED).exists() {
        return Ok(has_table);
    }
    let mut script: String = xfrm::policies()?.iter().map(Policy::removal).collect();
    script.extend(xfrm::states()?.iter().map(xfrm::State::removal));
    xfrm::apply(&script)?;
    fs::remove_file(STORED).map_err(FileError::at::<io::Error>(STORED.as_ref()))?;
    Ok(true)
}

/// The parts of `network` that are in none of `holes`. The holes get no policy of ours at all.
fn without(network: Ipv4Net, holes: &[Ipv4Net]) -> Vec<Ipv4Net> {
    if holes.iter().any(|hole| hole.contains(&network)) {
        return Vec::new();
    }
    match network.subnets(network.prefix_len() + 1) {
        Ok(halves) if holes.iter().any(|hole| network.contains(hole)) => {
            halves.flat_map(|half| without(half, holes)).collect()
        }
        _ => vec![network],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guard(networks: &[&str], except: &[&str]) -> Result<Guard, Error> {
        let mut config = Config::default();
        config.ipsec.networks.0 = networks.iter().map(|text| text.parse().unwrap()).collect();
        config.ipsec.except.0 = except.iter().map(|text| text.parse().unwrap()).collect();
        Guard::new(&config)
    }

    #[test]
    fn every_address_but_the_exceptions_is_protected() {
        let guard = guard(
            &["10.0.0.0/24", "10.0.0.64/26"],
            &["10.0.0.10/32", "10.0.0.128/26", "10.9.0.0/16"],
        )
        .unwrap();
        for last in 0..=255 {
            assert_eq!(
                guard.protects(&[10, 0, 0, last].into()),
                last != 10 && !(128..192).contains(&last),
                "{last}"
            );
        }
        let policies = |own: &[u8]| {
            guard
                .kernel_policies(&own.iter().map(|last| ([10, 0, 0, *last].into(), None)).collect())
        };
        assert!(
            !policies(&[]).is_empty()
                && policies(&[]) == policies(&[1])
                && policies(&[]) == policies(&[1, 10])
        );
        assert_eq!(policies(&[10]), Policies::new());
    }

    #[test]
    fn the_firewall_leaves_an_adapters_address_to_the_adapter() {
        let guard = guard(&["10.0.0.0/30"], &[]).unwrap();
        let local = |adapter: Option<&str>| {
            let rules =
                guard.firewall_rules(&[([10, 0, 0, 1].into(), adapter.map(Into::into))].into());
            rules.lines().find(|line| line.contains("set local")).unwrap().to_owned()
        };
        assert!(local(None).contains("{ 10.0.0.0/30 }"));
        assert!(local(Some("eth0")).contains("{ 10.0.0.0/32, 10.0.0.2/31 }"));
    }

    #[test]
    fn a_network_of_one_address_is_refused() {
        assert!(matches!(guard(&["10.0.0.1/32"], &[]), Err(Error::SingleAddress(_))));
    }
}

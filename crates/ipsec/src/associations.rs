//! Makes the associations that are wanted, and makes them again when they are lost.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use authkey_authority_client::Backoff;
use authkey_cluster::config::IpsecConfig;
use authkey_cluster::ipsec::Ends;
use authkey_trust::ike::Credential;

use crate::Error;
use crate::charon::{Charon, Connection};
use crate::xfrm::{self, State};

/// The end with the higher address gives the other this long to begin.
const RESPONDER_DELAY: Duration = Duration::from_millis(300);
/// A peer refuses us until it has heard of the job too, which mostly takes milliseconds.
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(4);
/// How many of a node's protected addresses are used.
const MAX_ADDRESSES: usize = 16;

pub(crate) type Wanted = BTreeMap<Ends, Connection>;

/// The addresses that associations join: those in the same network, or if none are, all.
pub(crate) fn ends_between(config: &IpsecConfig, ours: &[IpAddr], theirs: &[IpAddr]) -> Vec<Ends> {
    let protected = |all: &[IpAddr]| {
        Vec::from_iter(all.iter().filter_map(|ip| config.network_of(*ip)).take(MAX_ADDRESSES))
    };
    let (mut near, mut all) = (Vec::new(), Vec::new());
    let theirs: Vec<(_, Ipv4Addr)> = protected(theirs);
    for (our_network, local) in protected(ours) {
        for &(their_network, remote) in &theirs {
            all.push(Ends { local, remote });
            near.extend((our_network == their_network).then_some(Ends { local, remote }));
        }
    }
    if near.is_empty() { all } else { near }
}

/// Those of `wanted` for which `states` has both directions, offloaded where they must be.
pub(crate) fn up<'a>(
    wanted: &Wanted,
    states: impl IntoIterator<Item = &'a State>,
) -> BTreeSet<Ends> {
    let used = states.into_iter().filter(|state| state.is_used);
    let directions: BTreeSet<_> =
        used.map(|state| (state.ends, state.is_inbound, state.is_offloaded)).collect();
    let is_up = |(ends, connection): &(&Ends, &Connection)| {
        let has =
            |is_inbound| directions.contains(&(**ends, is_inbound, connection.adapter.is_some()));
        has(true) && has(false)
    };
    wanted.iter().filter(is_up).map(|(ends, _)| *ends).collect()
}

/// One daemon, and what it has been told.
pub(crate) struct Associations {
    pub(crate) charon: Charon,
    /// What an earlier daemon left in the kernel. It gets no new keys, and the peer may have dropped it.
    inherited: BTreeSet<State>,
    /// Our identity in the connections that are loaded.
    identity: String,
    loaded: BTreeMap<Ends, Loaded>,
}

struct Loaded {
    connection: Connection,
    /// There is none while the daemon has the association.
    next_try: Option<Instant>,
    backoff: Backoff,
    /// Whether, at the last try, the daemon had an association that the kernel lacked.
    was_missing: bool,
}

impl Associations {
    pub(crate) fn start() -> Result<Self, Error> {
        let inherited = xfrm::states()?.into_iter().collect();
        Ok(Self {
            charon: Charon::start()?,
            inherited,
            identity: String::new(),
            loaded: BTreeMap::new(),
        })
    }

    pub(crate) fn next_try(&self) -> Option<Instant> {
        self.loaded.values().filter_map(|loaded| loaded.next_try).min()
    }

    /// `states` are those that the kernel has.
    pub(crate) fn update(
        &mut self,
        wanted: &Wanted,
        states: &[State],
        credential: &Credential,
        rekey: Duration,
    ) -> Result<(), Error> {
        let up = up(wanted, states.iter().filter(|state| !self.inherited.contains(state)));
        let is_kept = |ends: &Ends, old: &Loaded| {
            wanted.get(ends) == Some(&old.connection) && self.identity == credential.identity
        };
        let unwanted: Vec<_> = self
            .loaded
            .iter()
            .filter(|(ends, old)| !is_kept(ends, old))
            .map(|(ends, _)| *ends)
            .collect();
        for ends in unwanted {
            self.charon.unload(ends)?;
            self.loaded.remove(&ends);
        }
        self.identity.clone_from(&credential.identity);
        self.charon.use_credential(credential)?;
        let first_try = |ends: &Ends| {
            Instant::now() + if ends.local < ends.remote { Duration::ZERO } else { RESPONDER_DELAY }
        };
        let mut refusal = None;
        for (ends, connection) in wanted {
            if let Some(loaded) = self.loaded.get_mut(ends) {
                loaded.next_try = loaded.next_try.or((!up.contains(ends)).then(|| first_try(ends)));
                continue;
            }
            match self.charon.load(*ends, connection, &self.identity, rekey) {
                // It must not keep the others from being made.
                Err(why @ Error::Refused(..)) => refusal = Some(why),
                outcome => {
                    outcome?;
                    let backoff = Backoff::new(FIRST_BACKOFF, MAX_BACKOFF);
                    self.loaded.insert(
                        *ends,
                        Loaded {
                            connection: connection.clone(),
                            next_try: Some(first_try(ends)),
                            backoff,
                            was_missing: false,
                        },
                    );
                }
            }
        }
        self.initiate_due(&up)?;
        refusal.map_or(Ok(()), Err)
    }

    fn initiate_due(&mut self, up: &BTreeSet<Ends>) -> Result<(), Error> {
        let now = Instant::now();
        if self.next_try().is_none_or(|next| now < next) {
            return Ok(());
        }
        let progress = self.charon.progress()?;
        for (ends, loaded) in self
            .loaded
            .iter_mut()
            .filter(|(_, loaded)| loaded.next_try.is_some_and(|next| next <= now))
        {
            let is_established = progress.is_established(*ends);
            let is_missing = is_established && !up.contains(ends);
            // The kernel was read a moment earlier, so an association is lost only if it is missing twice.
            let is_lost = mem::replace(&mut loaded.was_missing, is_missing) && is_missing;
            if is_established && !is_missing {
                loaded.next_try = None;
                loaded.backoff.reset();
                continue;
            }
            loaded.next_try = Some(Instant::now() + loaded.backoff.next_delay());
            if is_lost {
                self.charon.terminate(*ends)?;
            } else if !is_established && !progress.is_under_way(*ends) {
                self.charon.initiate(*ends)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rails_are_joined_one_to_one_and_racks_across() {
        let mut config = IpsecConfig::default();
        config.networks.0 = ["10.1.0.0/16", "10.2.0.0/16"].map(|text| text.parse().unwrap()).into();
        config.except.0 = vec!["10.1.9.0/24".parse().unwrap()];
        let ends = |ours: &str, theirs: &str| {
            let list = |text: &str| Vec::from_iter(text.split(' ').map(|ip| ip.parse().unwrap()));
            let all = ends_between(&config, &list(ours), &list(theirs));
            Vec::from_iter(all.iter().map(|ends| format!("{}>{}", ends.local, ends.remote)))
                .join(" ")
        };
        assert_eq!(
            ends("10.1.0.1 10.2.0.1 127.0.0.1 ::1", "10.1.0.2 10.2.0.2"),
            "10.1.0.1>10.1.0.2 10.2.0.1>10.2.0.2"
        );
        assert_eq!(ends("10.1.0.1", "10.2.0.2 192.0.2.2"), "10.1.0.1>10.2.0.2");
        assert_eq!(ends("10.1.0.1", "10.1.9.2"), "");
    }
}

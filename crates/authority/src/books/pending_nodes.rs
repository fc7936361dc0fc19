//! The TPMs that have proved themselves and wait to be admitted. They ask again and again, so
//! nothing is stored.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_proto::{NodeName, PeerTable, PendingPeer};
use authkey_trust::Fingerprint;

const MAX: usize = 16_384;
/// So that one host can't push out the others.
const MAX_SHARE: usize = 8;
const MEMORY: Duration = Duration::from_secs(60 * 60);

#[derive(Clone, Debug)]
pub(crate) struct Applicant {
    pub(crate) name: NodeName,
    pub(crate) ek: Fingerprint,
    /// Whether a trusted manufacturer vouches for it.
    pub(crate) certified: bool,
    pub(crate) from: IpAddr,
    pub(crate) asked: SystemTime,
}

#[derive(Debug)]
pub(crate) struct Applicants {
    waiting: PeerTable<(NodeName, Fingerprint), Applicant, SystemTime>,
    /// When each of those that were pushed out had asked, so that pushing out a rival gains nothing.
    displaced: HashMap<(NodeName, Fingerprint), SystemTime>,
    /// When there were last too many of those to remember.
    swamped: Option<SystemTime>,
}

impl Default for Applicants {
    fn default() -> Self {
        Self { waiting: PeerTable::new(MAX), displaced: HashMap::new(), swamped: None }
    }
}

impl Applicants {
    pub(crate) fn add(&mut self, new: Applicant) {
        let now = new.asked;
        let key = (new.name.clone(), new.ek);
        self.waiting.remove(&key);
        let oldest =
            self.waiting.oldest_over_share(&new.from, MAX_SHARE).map(|old| old.key.clone());
        let over_share = oldest.and_then(|key| self.waiting.remove(&key));
        let evicted = self.waiting.insert(PendingPeer {
            key,
            source: new.from,
            expires: now + MEMORY,
            value: new,
        });
        if let Some(old) = over_share.or(evicted) {
            self.displaced.retain(|_, asked| now < *asked + MEMORY);
            if self.displaced.len() < MAX {
                self.displaced.insert(old.key, old.value.asked);
            } else {
                self.swamped = Some(now);
            }
        }
    }

    /// Whether another TPM, no longer listed, may have applied under the same name.
    pub(crate) fn is_contested(&self, applicant: &Applicant, now: SystemTime) -> bool {
        let rivals = self.displaced.iter();
        let rivals =
            rivals.filter(|((name, ek), _)| *name == applicant.name && *ek != applicant.ek);
        rivals.map(|(_, asked)| asked).chain(&self.swamped).any(|asked| now < *asked + MEMORY)
    }

    pub(crate) fn dismiss(&mut self, name: &NodeName, ek: Option<Fingerprint>) {
        if let Some(ek) = ek {
            self.waiting.remove(&(name.clone(), ek));
        }
    }

    pub(crate) fn recent(&self, now: SystemTime) -> impl Iterator<Item = &Applicant> {
        self.waiting.iter().filter(move |entry| now < entry.expires).map(|entry| &entry.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_host_displaces_only_its_own() {
        let (mut pending_nodes, now) = (Applicants::default(), SystemTime::now());
        for number in 0..100 {
            pending_nodes.add(Applicant {
                name: format!("n{number}").parse().unwrap(),
                ek: "00".repeat(32).parse().unwrap(),
                certified: false,
                from: [192, 0, 2, number.min(1)].into(),
                asked: now,
            });
        }
        let names: Vec<_> = pending_nodes.recent(now).map(|it| it.name.as_str()).collect();
        assert_eq!((names.len(), names[0], names[1]), (1 + MAX_SHARE, "n0", "n92"));
        assert_eq!(pending_nodes.recent(now + MEMORY).count(), 0);
    }

    #[test]
    fn pushing_out_a_rival_leaves_its_name_contested() {
        let (mut pending_nodes, now) = (Applicants::default(), SystemTime::now());
        let applicant = |name: &str, ek: &str| Applicant {
            name: name.parse().unwrap(),
            ek: ek.repeat(64).parse().unwrap(),
            certified: true,
            from: [192, 0, 2, 1].into(),
            asked: now,
        };
        pending_nodes.add(applicant("real", "0"));
        (0..MAX_SHARE).for_each(|number| pending_nodes.add(applicant(&format!("n{number}"), "1")));
        assert!(pending_nodes.is_contested(&applicant("real", "1"), now));
        assert!(!pending_nodes.is_contested(&applicant("real", "0"), now));
        assert!(!pending_nodes.is_contested(&applicant("real", "1"), now + MEMORY));
    }
}

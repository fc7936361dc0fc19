//! The TPMs that have proved themselves and wait to be admitted. Their agents keep asking, so
//! nothing is stored.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use authkey_proto::{NodeName, PeerTable, PendingPeer};
use authkey_trust::Fingerprint;

const MAX_PENDING: usize = 16_384;
/// This keeps one host from pushing out the others.
const MAX_PER_ADDRESS: usize = 8;
const PENDING_TIMEOUT: Duration = Duration::from_secs(60 * 60);

pub struct PendingNode {
    pub name: NodeName,
    pub ek: Fingerprint,
    /// Whether a trusted manufacturer vouches for the TPM.
    pub certified: bool,
    pub from: IpAddr,
}

pub struct PendingNodes {
    waiting: PeerTable<(NodeName, Fingerprint), PendingNode, SystemTime>,
    /// When each evicted entry would have expired. An impostor must gain nothing by pushing out the
    /// real node.
    evicted: HashMap<(NodeName, Fingerprint), SystemTime>,
    /// Until this time, there have been more evictions than are remembered.
    overflow_until: Option<SystemTime>,
}

impl Default for PendingNodes {
    fn default() -> Self {
        Self { waiting: PeerTable::new(MAX_PENDING), evicted: HashMap::new(), overflow_until: None }
    }
}

impl PendingNodes {
    pub fn add(&mut self, node: PendingNode, now: SystemTime) {
        let key = (node.name.clone(), node.ek);
        let expires = now + PENDING_TIMEOUT;
        self.waiting.remove(&key);
        let oldest = self.waiting.oldest_over_share(&node.from, MAX_PER_ADDRESS);
        let over_share =
            oldest.map(|old| old.key.clone()).and_then(|old| self.waiting.remove(&old));
        let entry = PendingPeer { key, source: node.from, expires, value: node };
        if let Some(old) = over_share.or(self.waiting.insert(entry)) {
            self.evicted.retain(|_, expires| now < *expires);
            if self.evicted.len() < MAX_PENDING {
                self.evicted.insert(old.key, old.expires);
            } else {
                self.overflow_until = Some(expires);
            }
        }
    }

    /// Whether another TPM, which is no longer listed, may have asked for the same name.
    pub fn is_contested(&self, node: &PendingNode, now: SystemTime) -> bool {
        let is_rival = |(name, ek): &(NodeName, Fingerprint)| *name == node.name && *ek != node.ek;
        self.overflow_until.is_some_and(|until| now < until)
            || self.evicted.iter().any(|(key, expires)| is_rival(key) && now < *expires)
    }

    pub fn remove(&mut self, name: &NodeName, ek: Fingerprint) {
        self.waiting.remove(&(name.clone(), ek));
    }

    pub fn recent(&self, now: SystemTime) -> impl Iterator<Item = &PendingNode> {
        self.waiting.iter().filter(move |entry| now < entry.expires).map(|entry| &entry.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, ek_digit: &str, host: u8) -> PendingNode {
        let ek = ek_digit.repeat(64).parse().unwrap();
        PendingNode {
            name: name.parse().unwrap(),
            ek,
            certified: true,
            from: [192, 0, 2, host].into(),
        }
    }

    #[test]
    fn one_host_evicts_only_its_own() {
        let mut pending = PendingNodes::default();
        let now = SystemTime::now();
        for number in 0..100 {
            pending.add(node(&format!("n{number}"), "0", number.min(1)), now);
        }
        let names: Vec<_> = pending.recent(now).map(|node| node.name.as_str()).collect();
        assert_eq!((names.len(), names[0], names[1]), (1 + MAX_PER_ADDRESS, "n0", "n92"));
        assert_eq!(pending.recent(now + PENDING_TIMEOUT).count(), 0);
    }

    #[test]
    fn evicting_a_rival_leaves_its_name_contested() {
        let mut pending = PendingNodes::default();
        let now = SystemTime::now();
        pending.add(node("real", "0", 1), now);
        for number in 0..MAX_PER_ADDRESS {
            pending.add(node(&format!("n{number}"), "1", 1), now);
        }
        assert!(pending.is_contested(&node("real", "1", 1), now));
        assert!(!pending.is_contested(&node("real", "0", 1), now));
        assert!(!pending.is_contested(&node("real", "1", 1), now + PENDING_TIMEOUT));
    }
}

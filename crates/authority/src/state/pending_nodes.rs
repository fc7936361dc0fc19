//! The TPMs that have proved themselves and wait to be admitted. Their agents keep asking, so
//! nothing is stored.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use authkey_proto::{NodeName, PeerTable, PendingPeer};
use authkey_trust::Fingerprint;

use super::multi_map::MultiMap;
use crate::store::PendingNode;

const MAX_PENDING: usize = 16_384;
/// This keeps one host from pushing out the others.
const MAX_PER_ADDRESS: usize = 8;
const PENDING_TIMEOUT: Duration = Duration::from_secs(60 * 60);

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

    pub fn remove(&mut self, name: &NodeName, ek: Fingerprint) {
        self.waiting.remove(&(name.clone(), ek));
    }

    pub fn list(&self, now: SystemTime) -> Vec<PendingNode> {
        let mut evicted = MultiMap::default();
        for ((name, ek), _) in self.evicted.iter().filter(|(_, expires)| now < **expires) {
            evicted.insert(name, *ek);
        }
        let has_overflowed = self.overflow_until.is_some_and(|until| now < until);
        let mut nodes = Vec::new();
        for PendingPeer { value: node, .. } in
            self.waiting.iter().filter(|entry| now < entry.expires)
        {
            let is_contested = has_overflowed || evicted.get(&&node.name).any(|ek| *ek != node.ek);
            nodes.push(PendingNode { is_contested, ..node.clone() });
        }
        nodes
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
            is_contested: false,
        }
    }

    #[test]
    fn one_host_evicts_only_its_own() {
        let mut pending = PendingNodes::default();
        let now = SystemTime::now();
        for number in 0..100 {
            pending.add(node(&format!("n{number}"), "0", number.min(1)), now);
        }
        let listed = pending.list(now);
        let names: Vec<_> = listed.iter().map(|node| node.name.as_str()).collect();
        assert_eq!((names.len(), names[0], names[1]), (1 + MAX_PER_ADDRESS, "n0", "n92"));
        assert_eq!(pending.list(now + PENDING_TIMEOUT).len(), 0);
    }

    #[test]
    fn evicting_a_rival_leaves_its_name_contested() {
        let mut pending = PendingNodes::default();
        let now = SystemTime::now();
        pending.add(node("real", "0", 1), now);
        for number in 0..MAX_PER_ADDRESS {
            pending.add(node(&format!("n{number}"), "1", 1), now);
        }
        let mut is_contested = |ek_digit, now| {
            pending.add(node("real", ek_digit, 2), now);
            pending.list(now).last().unwrap().is_contested
        };
        assert!(is_contested("1", now));
        assert!(!is_contested("0", now));
        assert!(!is_contested("1", now + PENDING_TIMEOUT));
    }
}

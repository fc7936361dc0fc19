//! The agents and enforcers that wait for a change.

use std::collections::{BTreeSet, HashMap};
use std::io;

use authkey_cluster::wire::{QuoteChallenge, Revision};
use authkey_io::host;
use authkey_proto::{JobId, NodeName};
use authkey_trust::boot::PcrValues;
use tokio::sync::{oneshot, watch};

pub struct Watchers {
    /// The revision of the latest snapshot.
    pub revision: Revision,
    /// Jobs whose watchers need not be notified before the next sweep.
    pub postponed: BTreeSet<JobId>,
    /// The quotes that administrators wait for.
    pub awaited_quotes: HashMap<NodeName, (QuoteChallenge, oneshot::Sender<PcrValues>)>,
    notifiers: HashMap<NodeName, watch::Sender<()>>,
}

impl Watchers {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            revision: Revision { start: u64::from_ne_bytes(host::random()?), serial: 0 },
            postponed: BTreeSet::new(),
            awaited_quotes: HashMap::new(),
            notifiers: HashMap::new(),
        })
    }

    pub fn subscribe(&mut self, node: &NodeName) -> watch::Receiver<()> {
        self.notifiers.entry(node.clone()).or_default().subscribe()
    }

    pub fn is_watching(&self, node: &NodeName) -> bool {
        self.notifiers.get(node).is_some_and(|notifier| !notifier.is_closed())
    }

    pub fn notify(&self, node: &NodeName) {
        if let Some(notifier) = self.notifiers.get(node) {
            notifier.send_replace(());
        }
    }

    pub fn notify_all(&self) {
        for notifier in self.notifiers.values() {
            notifier.send_replace(());
        }
    }
}

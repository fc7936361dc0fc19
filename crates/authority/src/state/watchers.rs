//! The agents and enforcers that wait for a change.

use std::collections::{BTreeSet, HashMap};

use authkey_cluster::wire::QuoteChallenge;
use authkey_proto::{JobId, NodeName};
use authkey_trust::boot::PcrValues;
use tokio::sync::{oneshot, watch};

use crate::model::QuoteRequest;

#[derive(Default)]
pub struct Watchers {
    /// Jobs whose watchers need not be notified before the next sweep.
    pub postponed: BTreeSet<JobId>,
    /// The quotes that administrators wait for.
    pub awaited_quotes: HashMap<NodeName, (QuoteChallenge, oneshot::Sender<PcrValues>)>,
    notifiers: HashMap<NodeName, watch::Sender<()>>,
}

impl Watchers {
    pub fn subscribe(&mut self, node: &NodeName) -> watch::Receiver<()> {
        self.notifiers.entry(node.clone()).or_default().subscribe()
    }

    pub fn is_watching(&self, node: &NodeName) -> bool {
        self.notifiers.get(node).is_some_and(|notifier| !notifier.is_closed())
    }

    pub fn watching(&self) -> impl Iterator<Item = &NodeName> {
        self.notifiers.iter().filter(|(_, notifier)| !notifier.is_closed()).map(|(node, _)| node)
    }

    /// Passes the answer in `request`, if any, to the administrator who waits for it here.
    pub(super) fn deliver_quote(&mut self, node: &NodeName, request: &QuoteRequest) {
        if let Some(values) = &request.answer
            && let Some((challenge, administrator)) = self.awaited_quotes.remove(node)
            && challenge == request.challenge
        {
            // The administrator may have given up waiting.
            let _ = administrator.send(values.clone());
        }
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

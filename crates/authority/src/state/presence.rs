//! Which nodes are connected or wait to be admitted, at this instance or at another.

use std::collections::BTreeMap;
use std::time::SystemTime;

use authkey_proto::{Clock, NodeName};

use super::State;
use crate::error::Result;
use crate::model::Stamp;
use crate::store::{InstanceReport, PendingNode};

impl State {
    pub fn is_online(&self, node: &NodeName) -> bool {
        self.watchers.is_watching(node)
            || self.other_reports().any(|report| report.online.contains(node))
    }

    pub fn enforcer_error(&self, enforcer: &NodeName) -> Option<&String> {
        match self.other_reports().find(|report| report.online.contains(enforcer)) {
            Some(report) if !self.watchers.is_watching(enforcer) => {
                report.enforcer_errors.get(enforcer)
            }
            _ => self.enforcer_errors.get(enforcer),
        }
    }

    /// The TPMs that wait to be admitted, in the order of their names.
    pub fn pending(&self, now: SystemTime) -> Vec<PendingNode> {
        let theirs = self.other_reports().flat_map(|report| report.pending.iter().cloned());
        let mut all = BTreeMap::new();
        for node in self.pending_nodes.list(now).into_iter().chain(theirs) {
            if self.records.nodes.all.get(&node.name).is_none_or(|known| known.ek != Some(node.ek))
            {
                let is_contested = node.is_contested;
                all.entry((node.name.clone(), node.ek)).or_insert(node).is_contested |=
                    is_contested;
            }
        }
        all.into_values().collect()
    }

    pub fn publish_report(&mut self) -> Result<()> {
        if !self.store.is_shared() {
            return Ok(());
        }
        let report = InstanceReport {
            online: self.watchers.watching().cloned().collect(),
            pending: self.pending_nodes.list(self.clock.now()),
            enforcer_errors: self.enforcer_errors.clone(),
        };
        self.store.publish_report(&mut self.instances, report, self.clock.now())
    }

    /// This also keeps the clock from falling behind another instance's.
    pub fn read_reports(&mut self) -> Result<()> {
        if self.store.is_shared()
            && let Some((time, _)) = self.store.read_reports(&mut self.instances)?
        {
            self.clock.advance_to(time);
        }
        Ok(())
    }

    /// An instance that starts takes the time of those that run, so that a wrong clock of its own
    /// moves nobody. If none runs, it goes on from no earlier than the `last` change.
    pub(super) fn join_instances(&mut self, last: Stamp) -> Result<()> {
        if self.store.is_shared() {
            let asked = self.clock.uptime();
            if let Some((time, age)) = self.store.read_reports(&mut self.instances)? {
                self.clock.follow(time, asked.saturating_sub(age));
            } else {
                self.clock.advance_to(last.time);
            }
        }
        Ok(())
    }

    fn other_reports(&self) -> impl Iterator<Item = &InstanceReport> {
        self.instances.others.values().map(|(_, report)| report)
    }
}

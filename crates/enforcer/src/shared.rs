//! What the enforcer's threads share.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use authkey_authority_client::Client;
use authkey_filter::DropKind;
use authkey_io::lock;
use authkey_telemetry::LatencyHistogram;

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) client: Client,
    pub(crate) apply_latency: LatencyHistogram,
    status: Mutex<Status>,
}

#[derive(Debug, Default)]
pub(crate) struct Status {
    pub(crate) is_stopping: bool,
    /// What keeps some of the policy from being in force.
    pub(crate) last_error: Option<String>,
    /// Why it runs with an earlier configuration.
    pub(crate) config_fault: Option<String>,
    pub(crate) paths: usize,
    pub(crate) dropped: BTreeMap<DropKind, u64>,
}

impl Shared {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, apply_latency: LatencyHistogram::default(), status: Mutex::default() }
    }

    pub(crate) fn status(&self) -> MutexGuard<'_, Status> {
        lock(&self.status)
    }

    pub(crate) fn metrics(&self) -> String {
        let metrics = self.client.metrics();
        let status = self.status();
        let dropped = status.dropped.iter().map(|(DropKind { port, direction, reason }, count)| {
            let labels = [
                ("port", port.as_str()),
                ("direction", direction.name()),
                ("reason", reason.name()),
            ];
            (labels.map(|(name, value)| (name, value.to_owned())), *count)
        });
        let latency = &self.apply_latency;
        metrics
            .flag(
                "enforcer_up",
                "Whether the whole policy is in force",
                status.last_error.is_none(),
            )
            .gauge("paths", "Pairs of a port and an address that it may reach", status.paths as u64)
            .counters("dropped_packets", "Packets that the enforcer dropped", dropped)
            .histogram("apply_duration_seconds", "Putting a new policy into the kernel", latency)
            .encode()
    }
}

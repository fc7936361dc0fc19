//! What the enforcer's threads share.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use authkey_authority_client::Client;
use authkey_io::lock;
use authkey_telemetry::LatencyHistogram;

use crate::drops::Kind;

#[derive(Debug)]
pub(crate) struct Station {
    pub(crate) client: Client,
    /// How long it takes to put a new policy into the kernel.
    pub(crate) apply_latency: LatencyHistogram,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
pub(crate) struct State {
    pub(crate) stopping: bool,
    /// What keeps it from carrying out its orders.
    pub(crate) last_error: Option<String>,
    pub(crate) paths: usize,
    pub(crate) dropped: BTreeMap<Kind, u64>,
}

impl Station {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, apply_latency: LatencyHistogram::default(), state: Mutex::default() }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(crate) fn metrics(&self) -> String {
        let metrics = self.client.metrics();
        let state = self.state();
        let dropped = state.dropped.iter().map(|((port, direction, reason), count)| {
            let labels = [
                ("port", port.to_string()),
                ("direction", direction.name().into()),
                ("reason", reason.name().into()),
            ];
            (labels, *count)
        });
        metrics
            .flag("enforcer_up", "Whether the whole policy is in force", state.last_error.is_none())
            .gauge("paths", "Pairs of a port and an address that it may reach", state.paths as u64)
            .counters("dropped_packets", "Packets that the enforcer dropped", dropped)
            .histogram(
                "apply_duration_seconds",
                "Putting a new policy into the kernel",
                &self.apply_latency,
            )
            .encode()
    }
}

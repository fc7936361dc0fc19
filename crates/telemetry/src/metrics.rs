//! Metrics, in Prometheus's text format.

use std::time::{Duration, Instant};

use authkey_audit::{AuditTrail, name_of};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// How long some work takes, in buckets from 0.5 ms to 16 s. Clones count into the same buckets.
#[derive(Clone, Debug)]
pub struct LatencyHistogram(Histogram);

impl Default for LatencyHistogram {
    fn default() -> Self {
        Self(Histogram::new(exponential_buckets(0.0005, 2.0, 16)))
    }
}

impl LatencyHistogram {
    pub fn observe(&self, duration: Duration) {
        self.0.observe(duration.as_secs_f64());
    }

    /// Does `work`, and counts it.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let outcome = work();
        self.observe(started.elapsed());
        outcome
    }
}

/// A service's metrics at one moment. Each name gets the prefix `authkey_`, and a counter's also
/// gets the suffix `_total`.
#[derive(Debug)]
pub struct Metrics(Registry);

impl Metrics {
    /// Starts with the metrics of the service's audit trail.
    pub fn new(trail: &AuditTrail) -> Self {
        let health = trail.health();
        let counts = trail.counts();
        let events = counts.events.into_iter().map(|((event, reason), count)| {
            ([("event", name_of(event)), ("reason", name_of(reason))], count)
        });
        Self(Registry::with_prefix("authkey"))
            .counters("events", "Audit events, written or not", events)
            .counter("audit_lost", "Events missing from the trail", health.lost)
            .flag("audit_failing", "1 while the trail can't be written", health.failing.is_some())
            .counter("audit_syslog_dropped", "Copies that syslog missed", counts.syslog_dropped)
    }

    pub fn gauge(mut self, name: &str, help: &str, value: u64) -> Self {
        self.0.register(name, help, ConstGauge::new(value));
        self
    }

    /// Adds a gauge that is 1 or 0.
    pub fn flag(self, name: &str, help: &str, value: bool) -> Self {
        self.gauge(name, help, value.into())
    }

    /// Adds a gauge of seconds, which may be negative.
    pub fn seconds(mut self, name: &str, help: &str, value: f64) -> Self {
        self.0.register(name, help, ConstGauge::new(value));
        self
    }

    /// Adds a count since the service started.
    pub fn counter(mut self, name: &str, help: &str, value: u64) -> Self {
        self.0.register(name, help, ConstCounter::new(value));
        self
    }

    /// Adds one such count for each set of labels.
    pub fn counters<const LABELS: usize>(
        mut self,
        name: &str,
        help: &str,
        counts: impl IntoIterator<Item = ([(&'static str, String); LABELS], u64)>,
    ) -> Self {
        let family = Family::<_, Counter>::default();
        for (labels, count) in counts {
            family.get_or_create(&labels).inc_by(count);
        }
        self.0.register(name, help, family);
        self
    }

    pub fn histogram(mut self, name: &str, help: &str, histogram: &LatencyHistogram) -> Self {
        self.0.register(name, help, histogram.0.clone());
        self
    }

    /// The text that Prometheus scrapes.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.0).expect("writing to a string can't fail");
        text
    }
}

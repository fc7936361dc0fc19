//! The services' log and metrics. The provider links none of this.

mod exporter;
pub mod log;
mod metrics;

pub use exporter::Exporter;
pub use metrics::{LatencyHistogram, Metrics};

//! The thread that sends the authority the node's health, and its records for the cluster's audit.

use std::time::{Duration, Instant};

use authkey_audit::{Batches, Position};
use authkey_authority_client::{Backoff, CallError, Connection, ask};
use authkey_cluster::wire::{NodeHealth, NodeRequest, Response};
use tracing::warn;

use super::health;
use super::node::Node;

const INTERVAL: Duration = Duration::from_secs(1);
/// This is long because all the nodes of a large job send at its end, and take turns.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How often health that has not changed is sent again. The verdict on a skewed clock may change sooner.
const HEALTH_REPEAT_INTERVAL: Duration = Duration::from_secs(30 * 60);
const SKEWED_REPEAT_INTERVAL: Duration = Duration::from_secs(30);
/// A smaller change of the skew, in milliseconds, is none.
const MIN_SKEW_CHANGE: u64 = 1000;

struct Reporter<'a> {
    node: &'a Node,
    /// It is open only for one round.
    connection: Option<Connection>,
    batches: Batches,
    stored: Option<Position>,
    next_health_check: Instant,
    /// The last report, and when to repeat it.
    reported: Option<(NodeHealth, Instant)>,
}

/// Runs until the agent stops.
pub(super) fn run(node: &Node) {
    let mut reporter = Reporter {
        node,
        connection: None,
        batches: Batches::new(&node.client.cluster_trail_folder()),
        stored: None,
        next_health_check: Instant::now(),
        reported: None,
    };
    let mut backoff = Backoff::new(INTERVAL, MAX_BACKOFF);
    let mut pause = Duration::ZERO;
    while node.wait_for(pause, |state| state.is_stopping.then_some(())).is_none() {
        pause = INTERVAL;
        if node.client.offline_reason().is_some() {
            continue;
        }
        let outcome = reporter.report_health().and(reporter.upload());
        reporter.connection = None;
        match outcome {
            Ok(()) => backoff.reset(),
            Err(why) => {
                if !backoff.is_failing() && !why.is_outage() {
                    warn!("{why}");
                }
                pause = backoff.next_delay();
            }
        }
    }
}

impl Reporter<'_> {
    fn call(&mut self, request: NodeRequest) -> Result<Response, CallError> {
        let connection = self.connection.take();
        let mut connection = connection.map_or_else(|| self.node.connect(REQUEST_TIMEOUT), Ok)?;
        let response = connection.call(request)?;
        self.connection = Some(connection);
        Ok(response)
    }

    fn report_health(&mut self) -> Result<(), CallError> {
        let now = Instant::now();
        let Some(skew) = self.node.client.skew().filter(|_| self.next_health_check <= now) else {
            return Ok(());
        };
        self.next_health_check = now + HEALTH_CHECK_INTERVAL;
        let problem = health::problems_but_clock(self.node).into_iter().next();
        let is_known = self.reported.as_ref().is_some_and(|(old, repeat)| {
            old.problem == problem
                && old.skew.abs_diff(skew) < MIN_SKEW_CHANGE
                && NodeHealth::is_skewed(old.skew) == NodeHealth::is_skewed(skew)
                && now < *repeat
        });
        if is_known {
            return Ok(());
        }
        let health = NodeHealth { version: env!("CARGO_PKG_VERSION").into(), skew, problem };
        let request = NodeRequest::ReportHealth(health.clone());
        let is_wrong = ask!(self, request, Response::ClockIsWrong(is_wrong) => is_wrong)?;
        self.node.state().is_clock_wrong = is_wrong;
        let repeat = if NodeHealth::is_skewed(skew) {
            SKEWED_REPEAT_INTERVAL
        } else {
            HEALTH_REPEAT_INTERVAL
        };
        self.reported = Some((health, now + repeat));
        Ok(())
    }

    fn upload(&mut self) -> Result<(), CallError> {
        let Some(head) = self.node.client.cluster_trail.as_ref().and_then(|trail| trail.head())
        else {
            return Ok(());
        };
        loop {
            let batch = self.batches.after(self.stored.as_ref(), &head).map_err(|why| {
                CallError::Failed(format!("cannot read the records for the authority: {why}"))
            })?;
            if batch.lines.is_empty() || self.node.state().is_stopping {
                return Ok(());
            }
            self.stored =
                ask!(self, NodeRequest::Upload(batch), Response::Stored(stored) => stored)?;
        }
    }
}

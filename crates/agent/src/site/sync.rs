//! The agent's part in the loop that keeps it in step with the authority.

use std::time::Duration;

use authkey_authority_client::{CallError, Connection, REQUEST_TIMEOUT, Subscriber};
use authkey_cluster::wire::{Refusal, WATCH_TIMEOUT};

use super::node::Node;

const MAX_CONNECT_BACKOFF: Duration = Duration::from_secs(2);

impl Subscriber for &Node {
    fn is_stopping(&self) -> bool {
        self.state().is_stopping
    }

    /// This waits for the credential manager, which also reports why there is no credential.
    fn connect(&mut self) -> Result<Option<Connection>, Refusal> {
        let woken = self.wait_for(WATCH_TIMEOUT, |state| {
            (state.is_stopping || state.credential.is_some()).then_some(())
        });
        if woken.is_none() || self.is_stopping() {
            return Ok(None);
        }
        Ok(Some(Node::connect(self, REQUEST_TIMEOUT)?))
    }

    fn poll(&mut self, connection: &mut Connection) -> Result<(), CallError> {
        self.poll_snapshot(connection)
    }

    fn on_enrolment_ended(&mut self, why: &Refusal) {
        self.update(|state| state.end_enrolment(why.reason));
    }

    fn on_status_change(&mut self) {
        self.notify();
    }

    fn max_backoff(&self) -> Duration {
        MAX_CONNECT_BACKOFF
    }
}

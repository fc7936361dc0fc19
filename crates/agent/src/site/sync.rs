//! The agent's part in the loop that keeps it in step with the authority.

use std::sync::Arc;
use std::time::Duration;

use authkey_authority_client::{CallError, Connection, REQUEST_TIMEOUT, Subscriber};
use authkey_cluster::wire::{Refusal, WATCH_TIMEOUT};

use super::node::Node;

const MAX_BACKOFF: Duration = Duration::from_secs(2);

pub(super) fn run(node: Arc<Node>) {
    authkey_authority_client::sync(&node.client, &mut NodeSubscriber(&node));
}

struct NodeSubscriber<'a>(&'a Arc<Node>);

impl Subscriber for NodeSubscriber<'_> {
    fn is_stopping(&self) -> bool {
        self.0.state().stopping
    }

    /// The thread that owns the TPM makes the credential, and reports why it can't.
    fn connect(&mut self) -> Result<Option<Connection>, Refusal> {
        let is_ready = self.0.wait_for(WATCH_TIMEOUT, |state| {
            (state.stopping || state.credential.is_some()).then_some(!state.stopping)
        });
        if is_ready != Some(true) {
            return Ok(None);
        }
        Ok(Some(self.0.dial(REQUEST_TIMEOUT)?))
    }

    fn poll(&mut self, connection: &mut Connection) -> Result<(), CallError> {
        self.0.listen(connection)
    }

    fn on_enrolment_ended(&mut self, why: &Refusal) {
        self.0.change(|state| state.disown(why.clone()));
    }

    fn on_status_change(&mut self) {
        self.0.change(|_| ());
    }

    fn max_backoff(&self) -> Duration {
        MAX_BACKOFF
    }
}

//! The enforcer's part in the loop that keeps it in step with the authority.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use authkey_audit::Event;
use authkey_authority_client::{
    CallError, Connection, Error, HeadReporter, REQUEST_TIMEOUT, Subscriber, enrolment,
};
use authkey_cluster::wire::{EnforcerRequest, NodeReport, NodeRequest, Refusal, Response};
use authkey_proto::{Clock, DenyReason};
use authkey_trust::Roots;
use authkey_trust::mtls::ClientCredential;
use tracing::info;

use crate::keeper::{Inbox, Message};
use crate::lag::Reading;
use crate::policy::ResolvedPolicy;
use crate::station::Station;

/// This is short, because revocations are missed meanwhile.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// Each attempt to enrol costs the TPM seconds.
const MAX_ENROL_BACKOFF: Duration = Duration::from_secs(8);

pub(crate) struct EnforcerSubscriber {
    station: Arc<Station>,
    keeper: Inbox,
    roots: Roots,
    credential: Option<ClientCredential>,
    /// Whether the stored enrolment is known to be void.
    is_disowned: bool,
    connection: ConnectionState,
}

/// What has been said on the current connection.
#[derive(Default)]
struct ConnectionState {
    policy: Option<ResolvedPolicy>,
    last_error: Option<Option<String>>,
    heads: HeadReporter,
}

impl EnforcerSubscriber {
    pub(crate) fn new(station: Arc<Station>, roots: Roots, keeper: Inbox) -> Self {
        Self {
            station,
            keeper,
            roots,
            credential: None,
            is_disowned: false,
            connection: ConnectionState::default(),
        }
    }

    pub(crate) fn run(mut self) {
        let station = self.station.clone();
        authkey_authority_client::sync(&station.client, &mut self);
    }

    /// Has the TPM make a credential, after enrolling it if need be.
    fn make_credential(&mut self) -> Result<ClientCredential, Error> {
        let client = &self.station.client;
        let stored = if self.is_disowned { None } else { enrolment::credential(&client.config)? };
        let credential = match stored {
            Some(credential) => credential,
            None => {
                enrolment::enrol(&client.config, &self.roots, Vec::new(), None, |_| {})?;
                client.audit_best_effort(client.record(Event::Enrol));
                info!("enrolled {}", client.name);
                self.is_disowned = false;
                enrolment::credential(&client.config)?.ok_or(Refusal::from(DenyReason::WrongTpm))?
            }
        };
        client.audit_best_effort(client.record(Event::TpmSign));
        Ok(credential)
    }

    fn report(&mut self, connection: &mut Connection) -> Result<(), CallError> {
        let last_error = self.station.state().last_error.clone();
        if self.connection.last_error.replace(last_error.clone()).as_ref() != Some(&last_error) {
            connection.call(EnforcerRequest::ReportError(last_error))?;
        }
        if let Some(head) = self.connection.heads.take_due(&self.station.client.trail) {
            connection.call(NodeRequest::Report(NodeReport {
                head: Some(head.clone()),
                ..NodeReport::default()
            }))?;
            self.connection.heads.confirm(head);
        }
        Ok(())
    }
}

impl Subscriber for EnforcerSubscriber {
    fn is_stopping(&self) -> bool {
        self.station.state().stopping
    }

    fn connect(&mut self) -> Result<Option<Connection>, Refusal> {
        let credential = match self.credential.take() {
            Some(credential) => credential,
            None => self.make_credential()?,
        };
        let credential = self.credential.insert(credential);
        self.connection = ConnectionState::default();
        Ok(Some(self.station.client.connect(&self.roots, credential, REQUEST_TIMEOUT)?))
    }

    fn poll(&mut self, connection: &mut Connection) -> Result<(), CallError> {
        let client = &self.station.client;
        let last = &mut self.connection.policy;
        let policy = match client.watch(connection, EnforcerRequest::Watch)?.0 {
            Response::FilterPolicy(orders, crews, _) => {
                self.roots = orders.roots.clone();
                *last = Some(ResolvedPolicy::new(orders, crews, last.as_ref())?);
                last.clone()
            }
            Response::NodeSnapshot(None, _) if last.is_some() => None,
            _ => return Err(CallError::UnexpectedResponse),
        };
        let (done, applied) = mpsc::channel();
        self.keeper.send(Message::Heard(policy, Reading(client.clock.now(), Instant::now()), done));
        let _ = applied.recv();
        if self.is_stopping() {
            return Ok(());
        }
        self.report(connection)
    }

    fn on_enrolment_ended(&mut self, _: &Refusal) {
        if self.credential.take().is_some() {
            self.is_disowned = true;
            self.keeper.send(Message::Disowned);
        }
    }

    fn max_backoff(&self) -> Duration {
        if self.credential.is_some() { MAX_BACKOFF } else { MAX_ENROL_BACKOFF }
    }
}

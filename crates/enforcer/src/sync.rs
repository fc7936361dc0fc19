//! The enforcer's part in the loop that keeps it in step with the authority.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use authkey_audit::Event;
use authkey_authority_client::{
    CallError, Connection, Error, HeadReporter, REQUEST_TIMEOUT, Subscriber, enrolment,
};
use authkey_cluster::wire::{EnforcerRequest, NodeReport, NodeRequest, Receipt, Refusal, Response};
use authkey_io::Waker;
use authkey_proto::DenyReason;
use authkey_trust::Roots;
use authkey_trust::mtls::ClientCredential;
use tracing::info;

use crate::clock_offset::AuthorityTime;
use crate::policy::ResolvedPolicy;
use crate::reconciler::Message;
use crate::shared::Shared;

/// This is short, because revocations are missed meanwhile.
const MAX_CONNECT_BACKOFF: Duration = Duration::from_secs(1);
/// This is longer, because each attempt to enrol costs the TPM seconds.
const MAX_ENROL_BACKOFF: Duration = Duration::from_secs(8);

pub(crate) struct PolicySubscriber<'a> {
    shared: &'a Shared,
    reconciler: Sender<Message>,
    reconciler_waker: Waker,
    roots: Roots,
    credential: Option<ClientCredential>,
    /// The authority has refused the stored enrolment.
    is_enrolment_void: bool,
    /// The receipt of the last policy. The enforcer never goes back to an older one.
    receipt: Option<Receipt>,
    connection: ConnectionState,
}

/// What has been sent and received on the current connection.
#[derive(Default)]
struct ConnectionState {
    policy: Option<ResolvedPolicy>,
    reported_error: Option<Option<String>>,
    heads: HeadReporter,
}

impl<'a> PolicySubscriber<'a> {
    pub(crate) fn new(
        shared: &'a Shared,
        roots: Roots,
        sender: Sender<Message>,
        waker: Waker,
    ) -> Self {
        Self {
            shared,
            reconciler: sender,
            reconciler_waker: waker,
            roots,
            credential: None,
            is_enrolment_void: false,
            receipt: None,
            connection: ConnectionState::default(),
        }
    }

    /// If the reconciler has stopped, the message is dropped.
    fn send(&self, message: Message) {
        let _ = self.reconciler.send(message);
        self.reconciler_waker.wake();
    }

    /// Has the TPM make a credential, after enrolling it if need be.
    fn make_credential(&mut self) -> Result<ClientCredential, Error> {
        let client = &self.shared.client;
        let mut credential =
            if self.is_enrolment_void { None } else { enrolment::credential(&client.config)? };
        if credential.is_none() {
            enrolment::enrol(&client.config, &self.roots, Vec::new(), None, |_| {})?;
            client.audit_best_effort(client.record(Event::Enrol));
            info!("enrolled {}", client.name);
            self.is_enrolment_void = false;
            credential = enrolment::credential(&client.config)?;
        }
        let credential = credential.ok_or(Refusal::from(DenyReason::WrongTpm))?;
        client.audit_best_effort(client.record(Event::TpmSign));
        Ok(credential)
    }

    fn report(&mut self, connection: &mut Connection) -> Result<(), CallError> {
        let last_error = self.shared.status().last_error.clone();
        if self.connection.reported_error.replace(last_error.clone()).as_ref() != Some(&last_error)
        {
            connection.call(EnforcerRequest::ReportError(last_error))?;
        }
        if let Some(head) = self.connection.heads.take_due(&self.shared.client.trail) {
            let report = NodeReport { head: Some(head.clone()), ..NodeReport::default() };
            connection.call(NodeRequest::Report(report))?;
            self.connection.heads.confirm(head);
        }
        Ok(())
    }
}

impl Subscriber for PolicySubscriber<'_> {
    fn is_stopping(&self) -> bool {
        self.shared.status().is_stopping
    }

    fn connect(&mut self) -> Result<Option<Connection>, Refusal> {
        let credential = match self.credential.take() {
            Some(credential) => credential,
            None => self.make_credential()?,
        };
        let credential = self.credential.insert(credential);
        self.connection = ConnectionState::default();
        Ok(Some(self.shared.client.connect(&self.roots, credential, REQUEST_TIMEOUT)?))
    }

    fn poll(&mut self, connection: &mut Connection) -> Result<(), CallError> {
        let last = &mut self.connection.policy;
        let known = self.receipt.as_ref().map(|receipt| receipt.revision).unwrap_or_default();
        let last_received = || Some((self.receipt.clone()?, None));
        let request = || EnforcerRequest::Watch(known).into();
        let policy = match self.shared.client.watch(connection, request, last_received)?.0 {
            Response::FilterPolicy(policy, addresses, receipt, _) if known <= receipt.revision => {
                self.receipt = Some(receipt);
                self.roots = policy.roots.clone();
                *last = Some(ResolvedPolicy::new(policy, addresses, last.as_ref())?);
                last.clone()
            }
            Response::Unchanged(_) if last.is_some() => None,
            _ => return Err(CallError::UnexpectedResponse),
        };
        let (done, applied) = mpsc::channel();
        self.send(Message::Answer(policy, AuthorityTime::read(&self.shared.client.clock), done));
        let _ = applied.recv();
        if self.is_stopping() {
            return Ok(());
        }
        // Once the authority shows the report, the enforcer's own status must agree with it.
        self.shared.client.set_offline_reason(None);
        self.report(connection)
    }

    fn on_enrolment_ended(&mut self, _: &Refusal) {
        if self.credential.take().is_some() {
            self.is_enrolment_void = true;
            self.send(Message::EnrolmentEnded);
        }
    }

    fn max_backoff(&self) -> Duration {
        if self.credential.is_some() { MAX_CONNECT_BACKOFF } else { MAX_ENROL_BACKOFF }
    }
}

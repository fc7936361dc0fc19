//! The thread that owns the TPM. It enrols the node, loads the node's key, and runs the renewer.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use authkey_audit::Event;
use authkey_authority_client::Backoff;
use authkey_authority_client::enrolment::{self, tpm_failed};
use authkey_cluster::wire::{JoinToken, Refusal};
use authkey_io::Worker;
use authkey_proto::DenyReason::{NoAuthority, NoTpm, NotAdmitted, WrongTpm};
use authkey_tpm::LoadedNodeKey;
use authkey_trust::mtls::ClientCredential;
use tracing::{error, info};

use super::node::Node;
use super::renewer::Renewer;

const FIRST_LOAD_BACKOFF: Duration = Duration::from_millis(250);
const MAX_LOAD_BACKOFF: Duration = Duration::from_secs(16);

pub(super) fn start(node: Arc<Node>) -> io::Result<Worker> {
    Worker::spawn_with("authkey-tpm", node.renewer_waker.clone(), move |context| {
        // This makes the cached jobs known before the TPM is ready, so their processes wait for it.
        node.notify();
        let mut manager = CredentialManager {
            node: &node,
            renewer: None,
            is_enrolment_void: false,
            next_load: Instant::now(),
            backoff: Backoff::new(FIRST_LOAD_BACKOFF, MAX_LOAD_BACKOFF),
        };
        while !context.is_stopping() {
            context.wait_until(&[], Some(manager.run_due()));
        }
    })
}

struct CredentialManager<'a> {
    node: &'a Arc<Node>,
    /// There is one while the node has a credential.
    renewer: Option<Renewer<'a>>,
    /// The authority has refused the stored enrolment.
    is_enrolment_void: bool,
    /// When to try again to load the node's key.
    next_load: Instant,
    backoff: Backoff,
}

impl CredentialManager<'_> {
    /// Does what is due, and gives the time at which more will be.
    fn run_due(&mut self) -> Instant {
        if self.renewer.is_some() && self.node.state().credential.is_none() {
            self.renewer = None;
            self.is_enrolment_void = true;
            self.backoff.reset();
        }
        let enrol_request = self.node.state().enrol_request.take();
        if let Some((token, outcome)) = enrol_request {
            self.renewer = None;
            self.next_load = Instant::now();
            self.backoff.reset();
            let enrolled = self.enrol(token);
            self.start_renewer();
            // The administrator may have stopped waiting.
            let _ = outcome.try_send(enrolled);
        }
        if !self.renewer.as_ref().is_some_and(Renewer::has_tpm) && self.next_load <= Instant::now()
        {
            self.start_renewer();
        }
        let Some(renewer) = &mut self.renewer else { return self.next_load };
        let next_renewal = renewer.run_due();
        if renewer.has_tpm() {
            return next_renewal;
        }
        if let Some(why) = renewer.tpm_failure.take() {
            self.on_failure(why);
        }
        next_renewal.min(self.next_load)
    }

    fn start_renewer(&mut self) {
        match self.load_or_enrol().and_then(|key| self.make_credential(key)) {
            Ok(key) => self.renewer = Some(Renewer::new(self.node, key)),
            Err(why) => self.on_failure(why),
        }
    }

    fn on_failure(&mut self, why: Refusal) {
        // A key may load and then fail to sign, so only a long quiet time counts as success.
        if self.next_load.elapsed() > 4 * MAX_LOAD_BACKOFF {
            self.backoff.reset();
        }
        self.next_load = Instant::now() + self.backoff.next_delay();
        let tpm_failure = (why.reason == NoTpm).then(|| why.to_string());
        if self.node.state().tpm_failure != tpm_failure {
            self.node.update(|state| state.tpm_failure = tpm_failure);
        }
        // With a credential, the node still reaches the authority and serves the jobs that it has.
        if self.node.state().credential.is_some() {
            error!("{why}");
        } else if self.node.client.set_offline_reason(Some(why)) {
            self.node.notify();
        }
    }

    /// Loads the enrolled key, or enrols a new one if that is missing, void or another TPM's.
    fn load_or_enrol(&mut self) -> Result<LoadedNodeKey, Refusal> {
        let client = &self.node.client;
        let stored =
            || enrolment::load(&client.config).map_err(|why| Refusal::new(NotAdmitted, why));
        let mut is_other_tpm = false;
        if let Some(old) = stored()?
            && !self.is_enrolment_void
        {
            let key = enrolment::load_key(&client.config, &old.seed)?;
            is_other_tpm = key.public() != old.record.node_key();
            if !is_other_tpm && *old.record.name() == client.name {
                self.node.state().ek = Some(old.record.ek());
                return Ok(key);
            }
            self.node.update(|state| state.end_enrolment(WrongTpm));
        }
        match self.enrol(None) {
            Ok(_) => enrolment::load_key(&client.config, &stored()?.ok_or(NotAdmitted)?.seed),
            Err(why) if why.reason == NoAuthority && is_other_tpm => Err(WrongTpm.into()),
            Err(why) => Err(why),
        }
    }

    fn enrol(&mut self, token: Option<JoinToken>) -> Result<Vec<IpAddr>, Refusal> {
        let client = &self.node.client;
        let roots = self.node.state().cache.roots().clone();
        let on_ek = |ek| self.node.state().ek = Some(ek);
        let addresses = enrolment::enrol(&client.config, &roots, host_addresses()?, token, on_ek)?;
        client.audit_best_effort(client.record(Event::Enrol));
        info!("enrolled {} with the addresses {addresses:?}", client.name);
        // Whatever names the old key is now void.
        self.node.update(|state| {
            state.end_enrolment(WrongTpm);
            state.cache.grants.clear();
        });
        self.is_enrolment_void = false;
        Ok(addresses)
    }

    /// Has `key` sign what the node presents to the authority, and gives the key back.
    fn make_credential(&self, mut key: LoadedNodeKey) -> Result<LoadedNodeKey, Refusal> {
        let client = &self.node.client;
        let public = key.public().clone();
        let credential =
            ClientCredential::for_node(&client.name, &public, &mut key).map_err(tpm_failed)?;
        client.audit_best_effort(client.record(Event::TpmSign));
        self.node.update(|state| {
            if state.cache.certificate().is_none_or(|certificate| *certificate.key() != public) {
                state.cache.certificate = None;
            }
            state.credential = Some(credential);
            state.tpm_failure = None;
        });
        Ok(key)
    }
}

/// The addresses that the node offers when it enrols.
pub(super) fn host_addresses() -> Result<Vec<IpAddr>, Refusal> {
    crate::embedded::host_addresses().map_err(|why| Refusal::new(NotAdmitted, why))
}

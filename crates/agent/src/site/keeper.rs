//! The thread that owns the TPM: it gets the node enrolled, and then does its chores.

mod chores;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use authkey_audit::Event;
use authkey_authority_client::Backoff;
use authkey_authority_client::enrolment::{self, tpm_failed};
use authkey_cluster::wire::{JoinToken, Refusal};
use authkey_io::WorkerContext;
use authkey_proto::DenyReason::{NoAuthority, NoTpm, NotAdmitted, WrongTpm};
use authkey_tpm::LoadedNodeKey;
use authkey_trust::mtls::ClientCredential;
use tracing::{error, info};

use self::chores::Chores;
use super::node::Node;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

pub(super) struct Keeper {
    node: Arc<Node>,
    working: Option<Chores>,
    /// The authority has refused the stored enrolment.
    disowned: bool,
    /// When to try again to load the keys.
    retry: Instant,
    backoff: Backoff,
}

impl Keeper {
    pub(super) fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            working: None,
            disowned: false,
            retry: Instant::now(),
            backoff: Backoff::new(FIRST_BACKOFF, LONGEST_PAUSE),
        }
    }

    pub(super) fn run(mut self, context: &WorkerContext) {
        // The remembered jobs are known before the TPM is, so that their processes wait for it.
        self.node.change(|_| ());
        while !context.is_stopping() {
            let next = self.turn();
            context.wait_until(&[], Some(next));
        }
    }

    /// Does what is due, and gives when more will be.
    fn turn(&mut self) -> Instant {
        let (order, is_disowned) = {
            let mut state = self.node.state();
            (state.order.take(), state.credential.is_none())
        };
        if self.working.is_some() && is_disowned {
            self.working = None;
            self.disowned = true;
            self.backoff.reset();
        }
        if let Some((token, outcome)) = order {
            self.working = None;
            self.retry = Instant::now();
            self.backoff.reset();
            let enrolled = self.enrol(token);
            self.begin();
            // They may have given up.
            let _ = outcome.try_send(enrolled);
        }
        if !self.working.as_ref().is_some_and(Chores::has_tpm) && self.retry <= Instant::now() {
            self.begin();
        }
        let Some(chores) = &mut self.working else { return self.retry };
        let (next, has_tpm) = (chores.turn(), chores.has_tpm());
        if let Some(why) = chores.tpm_failure.take() {
            self.fail(why);
        }
        if has_tpm { next } else { next.min(self.retry) }
    }

    fn begin(&mut self) {
        match self.load() {
            Ok(chores) => self.working = Some(chores),
            Err(why) => self.fail(why),
        }
    }

    fn fail(&mut self, why: Refusal) {
        // Keys that load and then fail to sign are no fresh start.
        if self.retry.elapsed() > 4 * LONGEST_PAUSE {
            self.backoff.reset();
        }
        self.retry = Instant::now() + self.backoff.next_delay();
        let failure = (why.reason == NoTpm).then(|| why.to_string());
        if self.node.state().tpm_failure != failure {
            self.node.change(|state| state.tpm_failure = failure);
        }
        // With a credential, the node still hears the authority and serves the jobs that it has.
        if self.node.state().credential.is_some() {
            error!("{why}");
            return;
        }
        self.node.set_offline_reason(Some(why));
    }

    /// Loads the enrolled key, after enrolling one if there is none that will do.
    fn load(&mut self) -> Result<Chores, Refusal> {
        let node = self.node.clone();
        let stored =
            || enrolment::load(&node.client.config).map_err(|why| Refusal::new(NotAdmitted, why));
        let resident = |seed| enrolment::load_key(&node.client.config, seed);
        let (old, mut is_foreign) = (stored()?.filter(|_| !self.disowned), false);
        if let Some(old) = &old {
            let resident = resident(&old.seed)?;
            is_foreign = resident.public() != old.record.node_key();
            if !is_foreign && *old.record.name() == node.client.name {
                node.state().ek = Some(old.record.ek());
                return self.equip(resident);
            }
            node.change(|state| state.disown(WrongTpm.into()));
        }
        self.enrol(None).map_err(|why| match why.reason {
            NoAuthority if is_foreign => WrongTpm.into(),
            _ => why,
        })?;
        let new = stored()?.ok_or(NotAdmitted)?;
        self.equip(resident(&new.seed)?)
    }

    fn enrol(&mut self, token: Option<JoinToken>) -> Result<Vec<IpAddr>, Refusal> {
        let (node, roots) = (&self.node, self.node.state().memory.roots().clone());
        let enrolled =
            enrolment::enrol(&node.client.config, &roots, host_addresses()?, token, |ek| {
                node.state().ek = Some(ek)
            });
        let addresses = enrolled?;
        node.client.audit_best_effort(node.client.record(Event::Enrol));
        info!("enrolled {} with the addresses {addresses:?}", node.client.name);
        // Whatever names the old key is void.
        node.change(|state| {
            state.disown(WrongTpm.into());
            state.memory.grants.clear();
        });
        self.disowned = false;
        Ok(addresses)
    }

    fn equip(&self, mut resident: LoadedNodeKey) -> Result<Chores, Refusal> {
        let (node, key) = (&self.node, resident.public().clone());
        let credential = ClientCredential::for_node(&node.client.name, &key, &mut resident)
            .map_err(tpm_failed)?;
        node.client.audit_best_effort(node.client.record(Event::TpmSign));
        node.change(|state| {
            state.memory.certificate.take_if(|(der, _)| {
                !authkey_trust::NodeCertificate::from_der(der).is_ok_and(|it| *it.key() == key)
            });
            (state.credential, state.tpm_failure) = (Some(credential), None);
        });
        Ok(Chores::new(node.clone(), resident))
    }
}

/// The addresses that the node offers when it enrols.
pub(super) fn host_addresses() -> Result<Vec<IpAddr>, Refusal> {
    crate::embedded::host_addresses().map_err(|why| Refusal::new(NotAdmitted, why))
}

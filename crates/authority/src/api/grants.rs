//! Signs or refuses a node's grants and certificates.
//!
//! Signing may wait for a TPM, so it happens after the state's lock is released.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use authkey_cluster::wire::{Evidence, QuoteChallenge, Refusal, Response};
use authkey_io::host;
use authkey_proto::DenyReason::{GrantExpired, NoGrant, PcrMismatch};
use authkey_proto::{Identity, JobId, NodeName};
use authkey_trust::boot::{BootPolicy, Quote};
use authkey_trust::enrol::Enrolment;
use authkey_trust::{Fingerprint, Grace};

use super::Api;
use super::access::NodeHandler;
use crate::error::Result;
use crate::keyring::CERTIFICATE_LEASES;
use crate::model::{BootCheck, Change, JobRecord};
use crate::state::State;

impl NodeHandler<'_> {
    pub fn sign_certificate(self) -> Result<Response> {
        let Self { api, state, node, now, .. } = self;
        let keyring = state.keyring.clone();
        let tag = state.certificate_tag(node.name());
        let mut addresses = state.records.nodes.get_or_default(node.name()).addresses;
        drop(state);
        addresses.extend([IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)]);
        let lifetime = api.lease() * CERTIFICATE_LEASES;
        let certificate = keyring.signer.certify(&node, &addresses, now, lifetime)?;
        Ok(Response::Certificate(certificate.der().into(), tag))
    }

    /// Under a boot policy, the answer may also be a challenge to ask again with a quote.
    pub fn sign_or_refuse_grant(mut self, name: JobId, evidence: Evidence) -> Result<Response> {
        let job = self.refuse_unless_job_runs_here(&name)?;
        let Self { api, state, connection, node, agent_key, now } = self;
        let grace = Grace { length: api.grace(), since: job.since };
        if job.until + grace.length <= now {
            return Err(GrantExpired.into());
        }
        let keyring = state.keyring.clone();
        let policy = boot_policy(&state);
        let last_check = state.records.boot_checks.get(node.name());
        let is_attested =
            last_check.is_some_and(|check| check.agent == agent_key && check.passed.is_some());
        drop(state);

        let identity = Identity { job: name, uid: job.uid, node: node.name().clone() };
        let challenge = connection.exchange.quote_challenge.take();
        if let Some(selection) = policy.selection() {
            match (evidence, challenge) {
                // A node that is in this run of the job already renews its grant without a quote.
                (Evidence::Grant(held), _)
                    if is_attested
                        && held.is_for(&identity, node.node_key())
                        && grace.check(&held, now).is_ok()
                        && held.is_issued_since(job.since)
                        && held.is_signed_by(&keyring.roots) =>
                {
                    api.note_boot(node.name(), agent_key, Some(job.since))
                }
                (Evidence::Quote(quote), Some(challenge)) if challenge.selection == selection => {
                    let verdict = refuse_unless_boot_is_allowed(&policy, &node, &quote, challenge);
                    api.note_boot(
                        node.name(),
                        agent_key,
                        verdict.is_ok().then_some(now.max(job.since)),
                    );
                    verdict?;
                }
                _ => {
                    let challenge = QuoteChallenge { nonce: host::random()?, selection };
                    connection.exchange.quote_challenge = Some(challenge);
                    return Ok(Response::QuoteChallenge(challenge));
                }
            }
        }
        // A job in its grace gets a grant that has expired already. Another instance's clock may be a
        // little ahead, but no grant may seem older than its run.
        let issued = now.min(job.until).max(job.since);
        let lifetime = job.until.duration_since(issued).unwrap_or_default();
        let grant =
            keyring.signer.sign_grant(&node, identity.job, identity.uid, issued, lifetime)?;
        api.grants_signed.fetch_add(1, Ordering::Relaxed);
        Ok(Response::Grant(grant))
    }

    /// It lets an idle node learn that it could join no job, or could again.
    pub fn check_boot(self, quote: Option<Quote>) -> Result<Response> {
        let policy = boot_policy(&self.state);
        drop(self.state);
        let Some(selection) = policy.selection() else { return Ok(Response::Done) };
        let challenge = &mut self.connection.exchange.quote_challenge;
        if let (Some(quote), Some(answered)) =
            (quote, challenge.take().filter(|old| old.selection == selection))
        {
            let verdict = refuse_unless_boot_is_allowed(&policy, &self.node, &quote, answered);
            self.api.note_boot(
                self.node.name(),
                self.agent_key,
                verdict.is_ok().then_some(self.now),
            );
            verdict?;
            return Ok(Response::Done);
        }
        Ok(Response::QuoteChallenge(
            *challenge.insert(QuoteChallenge { nonce: host::random()?, selection }),
        ))
    }

    fn refuse_unless_job_runs_here(&mut self, name: &JobId) -> Result<JobRecord, Refusal> {
        let job = self.state.records.jobs.all.get(name).ok_or(NoGrant)?;
        self.connection.subject = Some((Some(name.clone()), job.record.uid));
        job.check_runs_on(self.node.name())?;
        Ok(job.record.clone())
    }
}

impl Api {
    /// Stores the verdict on a quote, if that changes what the node may do.
    fn note_boot(&self, node: &NodeName, agent: Fingerprint, passed: Option<SystemTime>) {
        let mut state = self.state();
        // An agent that has passed keeps the jobs that it has when the policy changes.
        let last = state.records.boot_checks.get(node).filter(|last| last.agent == agent);
        if last.is_none_or(|last| last.passed < passed) {
            // If this can't be stored, the node has to give a quote again.
            let _ =
                state.commit(vec![Change::BootCheck(node.clone(), BootCheck { agent, passed })]);
        }
    }
}

fn boot_policy(state: &State) -> BootPolicy {
    let allowed = state.records.boot_states.values();
    allowed.map(|boot| (boot.name.to_string(), boot.state.clone())).collect()
}

fn refuse_unless_boot_is_allowed(
    policy: &BootPolicy,
    node: &Enrolment,
    quote: &Quote,
    challenge: QuoteChallenge,
) -> Result<(), Refusal> {
    let values = quote.verify(node, &challenge.nonce, challenge.selection);
    policy.check(&values.map_err(|why| Refusal::new(PcrMismatch, why))?).map_err(|mismatch| {
        let remedy = "boot it as before, or allow this with `authkey boot record`";
        Refusal::new(PcrMismatch, format!("on {}, {mismatch}; {remedy}", node.name()))
    })
}

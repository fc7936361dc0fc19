//! What is signed for a node, and the quotes that it rests on. Signing happens outside the lock.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::MutexGuard;
use std::sync::atomic::Ordering;

use authkey_cluster::wire::{Evidence, QuoteChallenge, Refusal, Response};
use authkey_io::host;
use authkey_proto::DenyReason::{GrantExpired, Malformed, NoGrant, PcrMismatch};
use authkey_proto::{Clock, Identity, JobId};
use authkey_trust::boot::{BootPolicy, PcrValues, Quote};
use authkey_trust::enrol::Enrolment;

use super::{Desk, Visit};
use crate::Error;
use crate::books::Books;
use crate::books::nodes::Attested;
use crate::keyring::CERTIFICATE_LEASES;
use crate::store::Batch;

impl Desk {
    pub(super) fn certify(
        &self,
        books: MutexGuard<'_, Books>,
        node: &Enrolment,
    ) -> Result<Response, Error> {
        let (keyring, tag) = (books.keyring.clone(), books.certificate_tag(node.name()));
        let mut addresses = books.node_or_new(node.name()).addresses;
        drop(books);
        addresses.extend(
            [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] as [std::net::IpAddr; 2]
        );
        let (now, lifetime) = (self.clock.now(), self.lease() * CERTIFICATE_LEASES);
        let certificate = keyring.signer.certify(node, &addresses, now, lifetime)?;
        Ok(Response::Certificate(certificate.der().into(), tag))
    }

    pub(super) fn grant(
        &self,
        books: MutexGuard<'_, Books>,
        visit: &mut Visit,
        node: &Enrolment,
        name: JobId,
        evidence: Evidence,
    ) -> Result<Response, Error> {
        let (job, now) = (books.jobs.all.get(&name).ok_or(NoGrant)?, self.clock.now());
        let facts = job.facts.clone();
        visit.concern = Some((Some(name.clone()), facts.uid));
        job.check(node.name())?;
        if facts.own {
            books.users.check(facts.uid, node.name())?;
        }
        let lifetime = facts.until.duration_since(now).map_err(|_| GrantExpired)?;
        let states = books.boot.values().map(|it| (it.name.to_string(), it.state.clone()));
        let (policy, keyring): (BootPolicy, _) = (states.collect(), books.keyring.clone());
        let agent = Attested(visit.agent().ok_or(Malformed)?);
        let is_attested =
            !books.boot.is_empty() && books.store.get(node.name().as_str())? == Some(agent);
        drop(books);

        let us = Identity { job: name, uid: facts.uid, node: node.name().clone() };
        match (policy.selection(), evidence, visit.quote_challenge.take()) {
            (None, ..) => {}
            // A grant's times are whole milliseconds.
            (_, Evidence::Grant(held), _)
                if is_attested
                    && held.is_for(&us, node.node_key())
                    && held.check_live(now).is_ok()
                    && held.issued() + std::time::Duration::from_millis(1) > facts.since
                    && held.is_signed_by(&keyring.roots) => {}
            (Some(selection), Evidence::Quote(quote), Some(quote_challenge))
                if quote_challenge.selection == selection =>
            {
                let name = node.name();
                policy.check(&verify(node, &quote, quote_challenge)?).map_err(|mismatch| {
                    let remedy = "boot it as before, or allow this with `authkey boot record`";
                    Refusal::new(PcrMismatch, format_args!("on {name}, {mismatch}; {remedy}"))
                })?;
                if !is_attested {
                    self.books().store.commit(Batch::default().put(name, &agent))?;
                }
            }
            (Some(selection), ..) => {
                let quote_challenge = QuoteChallenge { nonce: host::random()?, selection };
                return Ok(Response::QuoteChallenge(
                    *visit.quote_challenge.insert(quote_challenge),
                ));
            }
        }
        let grant = keyring.signer.grant(node, us.job, us.uid, now, lifetime)?;
        self.grants.fetch_add(1, Ordering::Relaxed);
        Ok(Response::Grant(grant))
    }
}

/// Passes a node's state to the administrator who waits for it.
pub(super) fn attest(
    mut books: MutexGuard<'_, Books>,
    node: &Enrolment,
    quote: &Quote,
) -> Result<Response, Error> {
    let (quote_challenge, asker) = books.newsroom.demands.remove(node.name()).ok_or(Malformed)?;
    books.newsroom.tell(node.name());
    drop(books);
    // They may have given up.
    let _ = asker.send(verify(node, quote, quote_challenge)?);
    Ok(Response::Done)
}

fn verify(
    node: &Enrolment,
    quote: &Quote,
    quote_challenge: QuoteChallenge,
) -> Result<PcrValues, Refusal> {
    quote
        .verify(node, &quote_challenge.nonce, quote_challenge.selection)
        .map_err(|why| Refusal::new(PcrMismatch, why))
}

//! Whether to admit a peer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use authkey_proto::DenyReason::{self, BadGrant, HandshakeFailed, Unenrolled, WrongAddress};
use authkey_proto::{Identity, since_epoch};
use rustls::pki_types::UnixTime;
use rustls::{CertificateError, Connection, OtherError};
use webpki::{EndEntityCert, KeyUsage};

use crate::certificate::JobCertificate;
use crate::tls::{Chain, ChainCheck, SIGNATURES};
use crate::{Grace, Grant, NodeCertificate, Roots};

/// Decides whether a peer that has proved its identity may have a session with us.
pub trait PeerCheck: FnOnce(&Identity) -> Result<(), DenyReason> {}

impl<F: FnOnce(&Identity) -> Result<(), DenyReason>> PeerCheck for F {}

/// A peer that passed every step. The private field lets only [`admit`] make one.
#[derive(Debug)]
pub(super) struct Admitted {
    pub(super) node: NodeCertificate,
    pub(super) grant: Grant,
    /// The grace that applies to this peer.
    pub(super) grace: Grace,
    _checked: (),
}

/// rustls's own verifiers would look for the peer's address in the job's certificate, which the node
/// signs, instead of in the node's, which the authority signs.
#[derive(Debug)]
pub(super) struct JobChain {
    pub(super) roots: Roots,
    pub(super) grace: Duration,
}

impl ChainCheck for JobChain {
    fn check(
        &self,
        chain: Chain<'_>,
        usage: KeyUsage,
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        check_chain(&self.roots, chain, usage, self.time_to_check_at(chain, now))
            .map_err(|reason| CertificateError::Other(OtherError(Arc::new(reason))))
    }
}

impl JobChain {
    /// A node certificate that has expired within the grace is checked as of its end. [`admit`] then
    /// refuses it unless the peer is in our job.
    fn time_to_check_at(&self, (_, issuers): Chain<'_>, now: UnixTime) -> UnixTime {
        let node = issuers.first().and_then(|der| NodeCertificate::from_der(der).ok());
        let Some(end) = node.map(|node| since_epoch(node.expires())) else { return now };
        let is_in_grace = (end..=end + self.grace).contains(&Duration::from_secs(now.as_secs()));
        if is_in_grace { UnixTime::since_unix_epoch(end) } else { now }
    }
}

/// The first step, which rustls runs: the chain is authority, node, job, and nothing else.
fn check_chain(
    roots: &Roots,
    (job, issuers): Chain<'_>,
    usage: KeyUsage,
    now: UnixTime,
) -> Result<(), DenyReason> {
    require(issuers.len() == 1, Unenrolled)?;
    let job = EndEntityCert::try_from(job).map_err(|_| Unenrolled)?;
    let anchors: Vec<_> = roots.iter().map(|root| root.anchor.clone()).collect();
    match job.verify_for_usage(SIGNATURES.all, &anchors, issuers, now, usage, None, None) {
        // The node's certificate is believed later, so the path must really run through it.
        Ok(path) => require(path.intermediate_certificates().count() == 1, Unenrolled),
        Err(webpki::Error::CertExpired { .. } | webpki::Error::CertNotValidYet { .. }) => {
            Err(HandshakeFailed)
        }
        Err(_) => Err(Unenrolled),
    }
}

/// The remaining steps, for a peer at `ip` that has finished TLS and sent `grant`.
pub(super) fn admit(
    roots: &Roots,
    (us, grace): (&Identity, Grace),
    now: SystemTime,
    tls: &Connection,
    grant: &[u8],
    ip: IpAddr,
    check_peer: impl PeerCheck,
) -> Result<Admitted, DenyReason> {
    let (identity, node) = read_chain(tls).ok_or(Unenrolled)?;
    let grace = if identity.same_job(us) { grace } else { Grace::NONE };
    // A certificate's times are whole seconds, and its last second counts.
    require(now < node.expires() + grace.length + Duration::from_secs(1), HandshakeFailed)?;
    require(!grant.is_empty(), HandshakeFailed)?;
    let grant = Grant::from_bytes(grant).map_err(|_| BadGrant)?;
    require(grant.is_signed_by(roots), BadGrant)?;
    require(grant.is_for(&identity, node.key()), BadGrant)?;
    grace.check(&grant, now)?;
    check_peer(&identity)?;
    require(node.owns(ip), WrongAddress)?;
    Ok(Admitted { node, grant, grace, _checked: () })
}

fn read_chain(tls: &Connection) -> Option<(Identity, NodeCertificate)> {
    let [job, node] = tls.peer_certificates()? else { return None };
    let JobCertificate { job, uid } = JobCertificate::parse(job)?;
    let node = NodeCertificate::from_der(node).ok()?;
    Some((Identity { job, uid, node: node.name().clone() }, node))
}

fn require(condition: bool, otherwise: DenyReason) -> Result<(), DenyReason> {
    if condition { Ok(()) } else { Err(otherwise) }
}

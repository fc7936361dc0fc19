//! Whether to admit a peer.

use std::net::IpAddr;

use authkey_proto::DenyReason::{self, BadGrant, HandshakeFailed, Unenrolled, WrongAddress};
use authkey_proto::Identity;
use rustls::Connection;
use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use super::config::SIGNATURES;
use super::{PeerCheck, TlsEndpoint};
use crate::certificate::JobCertificate;
use crate::{Grant, NodeCertificate, Roots};

/// A peer that passed every step. Only [`admit`] makes one.
#[derive(Debug)]
pub(super) struct Admitted {
    node: NodeCertificate,
    grant: Grant,
}

impl Admitted {
    pub(super) fn node(&self) -> &NodeCertificate {
        &self.node
    }

    pub(super) fn grant(&self) -> &Grant {
        &self.grant
    }
}

/// The first step, which rustls runs: the chain is authority, node, job, and nothing else.
pub(super) fn chain(
    roots: &Roots,
    job: &CertificateDer<'_>,
    issuers: &[CertificateDer<'_>],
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
    endpoint: &TlsEndpoint,
    tls: &Connection,
    grant: &[u8],
    ip: IpAddr,
    judge: impl PeerCheck,
) -> Result<Admitted, DenyReason> {
    let (identity, node) = read_chain(tls).ok_or(Unenrolled)?;
    let grant = read_grant(grant)?;
    require(grant.is_signed_by(&endpoint.roots), BadGrant)?;
    require(grant.is_for(&identity, node.key()), BadGrant)?;
    grant.check_live(endpoint.clock.now())?;
    judge(&identity)?;
    require(node.owns(ip), WrongAddress)?;
    Ok(Admitted { node, grant })
}

fn read_chain(tls: &Connection) -> Option<(Identity, NodeCertificate)> {
    let [job, node] = tls.peer_certificates()? else { return None };
    let JobCertificate { job, uid } = JobCertificate::parse(job)?;
    let node = NodeCertificate::from_der(node).ok()?;
    Some((Identity { job, uid, node: node.name().clone() }, node))
}

fn read_grant(bytes: &[u8]) -> Result<Grant, DenyReason> {
    require(!bytes.is_empty(), HandshakeFailed)?;
    Grant::from_bytes(bytes).map_err(|_| BadGrant)
}

fn require(condition: bool, otherwise: DenyReason) -> Result<(), DenyReason> {
    condition.then_some(()).ok_or(otherwise)
}

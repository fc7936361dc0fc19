//! The certificate in which a node names a job and its user.

use std::time::{Duration, SystemTime};

use authkey_proto::JobId;
use rcgen::{ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose};
use rustls::pki_types::CertificateDer;

use super::{Issuer, ParsedCertificate, params, uri};
use crate::{Error, PublicKey};

const URI_PREFIX: &str = "authkey:v1:job:";

/// The fields that are read from a job certificate. A node signs it, so it cannot be trusted for
/// that node's name or addresses.
pub(crate) struct JobCertificate {
    pub(crate) job: JobId,
    pub(crate) uid: u32,
}

impl JobCertificate {
    /// The certificate needs no expiry, because the grant and the node's certificate have one.
    pub(crate) fn issue(
        &self,
        job_key: &PublicKey,
        node: &Issuer<'_>,
        now: SystemTime,
    ) -> Result<CertificateDer<'static>, Error> {
        let mut params = params(&format!("job {}", self.job), now, Duration::MAX)?;
        params.subject_alt_names = vec![uri(format!("{URI_PREFIX}{}:{}", self.job, self.uid))?];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        node.issue(params, job_key)
    }

    pub(crate) fn parse(der: &[u8]) -> Option<Self> {
        let parsed = ParsedCertificate::new(der)?;
        let (name, []) = parsed.names(URI_PREFIX)? else { return None };
        let (job, uid) = name.rsplit_once(':')?;
        Some(Self { job: job.parse().ok()?, uid: uid.parse().ok()? })
    }
}

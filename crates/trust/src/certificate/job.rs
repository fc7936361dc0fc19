//! The certificate in which a node names a job and its user.

use std::time::{Duration, SystemTime};

use authkey_proto::{JobId, NodeName};
use rcgen::{ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose, SigningKey};
use rustls::pki_types::CertificateDer;

use super::{Parsed, issuer, params, uri};
use crate::{Error, PublicKey};

const URI_PREFIX: &str = "authkey:v1:job:";

/// All that is believed of a job certificate. It has no say in its node's name or addresses.
pub(crate) struct JobCertificate {
    pub(crate) job: JobId,
    pub(crate) uid: u32,
}

impl JobCertificate {
    /// It never expires by itself: the grant and the node's certificate do.
    pub(crate) fn issue(
        &self,
        job_key: &PublicKey,
        node: &NodeName,
        node_key: impl SigningKey,
        now: SystemTime,
    ) -> Result<CertificateDer<'static>, Error> {
        let mut params = params(&format!("job {}", self.job), now, Duration::MAX)?;
        params.subject_alt_names = vec![uri(format!("{URI_PREFIX}{}:{}", self.job, self.uid))?];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(job_key, &issuer(node.as_str(), node_key))?.into())
    }

    pub(crate) fn parse(der: &[u8]) -> Option<Self> {
        let parsed = Parsed::new(der)?;
        let (name, []) = parsed.names(URI_PREFIX)? else { return None };
        let (job, uid) = name.split_once(':')?;
        Some(Self { job: job.parse().ok()?, uid: uid.parse().ok()? })
    }
}

//! The node's side of an enrolment.

use authkey_trust::enrol::{Challenge, Request, Response};
use tss_esapi::constants::SessionType;
use tss_esapi::handles::{AuthHandle, SessionHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{Data, Digest, Nonce, SignatureScheme, SymmetricDefinition};

use crate::device::Tpm;
use crate::endorsement::{self, EkKind};
use crate::error::{During, Error};
use crate::keys::{self, BY_PASSWORD, KeySeed, LoadedKey, marshal};

/// The session in which the policy of an endorsement key is satisfied.
const EK_SESSION: (SessionType, SymmetricDefinition, HashingAlgorithm) =
    (SessionType::Policy, SymmetricDefinition::Null, HashingAlgorithm::Sha256);

/// A TPM with its endorsement and attestation keys loaded, until this is dropped.
pub struct EnrolmentSession<'a> {
    tpm: &'a mut Tpm,
    kind: EkKind,
    seed: &'a KeySeed,
    ek: LoadedKey,
    ak: LoadedKey,
}

impl Tpm {
    /// Starts to enrol the node key that `seed` selects.
    pub fn enrol<'a>(
        &'a mut self,
        kind: EkKind,
        seed: &'a KeySeed,
    ) -> Result<EnrolmentSession<'a>, Error> {
        let context = &mut self.context;
        let ek = endorsement::key(context, kind)?;
        let ak = keys::attestation_key(context, seed)
            .inspect_err(|_| keys::flush(context, ek.handle))?;
        Ok(EnrolmentSession { tpm: self, kind, seed, ek, ak })
    }
}

impl EnrolmentSession<'_> {
    /// Has the attestation key certify the node key, and describes all three keys.
    pub fn request(&mut self) -> Result<Request, Error> {
        let context = &mut self.tpm.context;
        let node = keys::node_key(context, self.seed)?;
        let certified =
            context.execute_with_sessions((BY_PASSWORD, BY_PASSWORD, None), |context| {
                context.certify(
                    node.handle.into(),
                    self.ak.handle,
                    Data::default(),
                    SignatureScheme::Null,
                )
            });
        keys::flush(context, node.handle);
        let (attestation, signature) = certified.during("certify the node key")?;
        self.tpm.signatures += 1;
        Ok(Request {
            ek_public: marshal(&self.ek.public)?,
            ek_certificate: endorsement::certificate(&mut self.tpm.context, self.kind)?,
            ek_issuers: endorsement::issuers(&mut self.tpm.context)?,
            ak_public: marshal(&self.ak.public)?,
            node_public: marshal(&node.public)?,
            attestation: marshal(&attestation)?,
            signature: keys::der_signature(&signature)?,
        })
    }

    /// Recovers the secret in the authority's challenge.
    pub fn activate(&mut self, challenge: &Challenge) -> Result<Response, Error> {
        // The P-384 template accepts a password; the two older ones accept only their policy.
        if self.ek.public.object_attributes().user_with_auth() {
            return self.activate_with(AuthSession::Password, challenge);
        }
        let (kind, cipher, hash) = EK_SESSION;
        let started = self.tpm.context.start_auth_session(None, None, None, kind, cipher, hash);
        let session =
            started.during("start a policy session")?.ok_or(Error::Unusable("session"))?;
        let response = self
            .satisfy_ek_policy(session)
            .during("authorize the endorsement key")
            .and_then(|()| self.activate_with(session, challenge));
        keys::flush(&mut self.tpm.context, SessionHandle::from(session));
        response
    }

    fn satisfy_ek_policy(&mut self, session: AuthSession) -> tss_esapi::Result<()> {
        self.tpm.context.execute_with_session(BY_PASSWORD, |context| {
            context.policy_secret(
                session.try_into()?,
                AuthHandle::Endorsement,
                Nonce::default(),
                Digest::default(),
                Nonce::default(),
                None,
            )?;
            Ok(())
        })
    }

    fn activate_with(
        &mut self,
        ek_auth: AuthSession,
        challenge: &Challenge,
    ) -> Result<Response, Error> {
        self.tpm
            .context
            .execute_with_sessions((BY_PASSWORD, Some(ek_auth), None), |context| {
                context.activate_credential(
                    self.ak.handle,
                    self.ek.handle,
                    challenge.credential_blob.as_slice().try_into()?,
                    challenge.encrypted_seed.as_slice().try_into()?,
                )
            })
            .map(|secret| Response::new(&secret))
            .map_err(Error::Activation)
    }
}

impl Drop for EnrolmentSession<'_> {
    fn drop(&mut self) {
        keys::flush(&mut self.tpm.context, self.ak.handle);
        keys::flush(&mut self.tpm.context, self.ek.handle);
    }
}

//! A TPM 2.0, real or software, as the holder of a node's key.
//!
//! [`Tpm`] answers the node's side of [`authkey_trust::enrol`] and signs with the [`NodeKey`].
//! A [`LoadedNodeKey`] keeps the keys loaded, and also answers [`authkey_trust::boot`].
//! [`Swtpm`] runs a private software TPM for hosts without a real one. Every key is a primary
//! key, so nothing is stored in the TPM and no persistent handle is taken.
//!
//! libtss2 prints its own errors on stderr unless the environment has `TSS2_LOG=all+none`.
//! Commands that succeed print nothing.

mod device;
mod endorsement;
mod enrolling;
mod error;
mod keys;
mod node_key;
mod pcrs;
mod recovery;
mod resident;
mod stored_enrolment;
mod swtpm;

use std::path::Path;

use authkey_io::file_lock::FileLock;
use authkey_trust::Fingerprint;
use tss_esapi::{Context, TctiNameConf};

pub use crate::endorsement::{BadEkKind, EkKind};
pub use crate::enrolling::EnrolmentSession;
use crate::error::During;
pub use crate::error::Error;
pub use crate::keys::KeySeed;
pub use crate::node_key::NodeKey;
pub use crate::resident::LoadedNodeKey;
pub use crate::stored_enrolment::StoredEnrolment;
pub use crate::swtpm::{Swtpm, SwtpmState};

/// An open TPM.
#[derive(Debug)]
pub struct Tpm {
    context: Context,
    signatures: usize,
    /// After the context, which uses the device as it is dropped.
    _claim: Option<FileLock>,
}

impl Tpm {
    /// Opens a character device, such as `/dev/tpmrm0` or [`Swtpm::device`].
    ///
    /// A device without a resource manager serves one `Tpm` at a time, and whatever an earlier
    /// user left loaded in it is flushed.
    pub fn open(device: &Path) -> Result<Self, Error> {
        let (config, _claim) = device::prepare(device)?;
        let context = Context::new(TctiNameConf::Device(config)).during("start a conversation")?;
        Ok(Self { context, signatures: 0, _claim })
    }

    /// The kind of endorsement key to enrol with: the quickest that has a certificate, else P-256.
    pub fn preferred_ek(&mut self) -> Result<EkKind, Error> {
        endorsement::preferred(&mut self.context)
    }

    /// The fingerprint by which the endorsement key of this kind can be admitted or pinned.
    pub fn ek_fingerprint(&mut self, kind: EkKind) -> Result<Fingerprint, Error> {
        endorsement::fingerprint(&mut self.context, kind)
    }

    /// Starts to enrol the node key that `seed` selects.
    pub fn enrol<'a>(
        &'a mut self,
        ek: EkKind,
        seed: &'a KeySeed,
    ) -> Result<EnrolmentSession<'a>, Error> {
        EnrolmentSession::new(self, ek, seed)
    }

    /// Loads the node key that `seed` selects.
    pub fn node_key(&mut self, seed: &KeySeed) -> Result<NodeKey<'_>, Error> {
        NodeKey::load(self, seed)
    }

    /// How many signatures the TPM has made since it was opened, by `TPM2_Sign` or `TPM2_Certify`.
    pub fn signatures(&self) -> usize {
        self.signatures
    }
}

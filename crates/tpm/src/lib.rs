//! A TPM 2.0, real or software, as the holder of a node's key.
//!
//! [`Tpm`] answers the node's side of [`authkey_trust::enrol`] and signs with the [`NodeKey`].
//! [`Swtpm`] runs a private software TPM for hosts without a real one. Every key is a primary
//! key, so nothing is stored in the TPM and no persistent handle is taken.
//!
//! libtss2 prints its own errors on stderr unless the environment has `TSS2_LOG=all+none`.
//! Commands that succeed print nothing.

mod endorsement;
mod enrolling;
mod error;
mod keys;
mod node_key;
mod swtpm;

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use tss_esapi::{Context, TctiNameConf};

pub use crate::endorsement::EkKind;
pub use crate::enrolling::Enrolling;
use crate::error::During;
pub use crate::error::Error;
pub use crate::keys::KeySeed;
pub use crate::node_key::NodeKey;
pub use crate::swtpm::{Swtpm, SwtpmState};

/// An open TPM.
#[derive(Debug)]
pub struct Tpm {
    context: Context,
    signatures: usize,
}

impl Tpm {
    /// Opens a character device, such as `/dev/tpmrm0` or [`Swtpm::device`].
    pub fn open(device: &Path) -> Result<Self, Error> {
        let cannot_open = |source| Error::Open { device: device.into(), source };
        // libtss2 would not say why it can't open a path, and would write into an ordinary file.
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let metadata = rustix::fs::open(device, flags, Mode::empty())
            .map_err(Into::into)
            .and_then(|fd| File::from(fd).metadata())
            .map_err(cannot_open)?;
        let config = device
            .to_str()
            .filter(|_| metadata.file_type().is_char_device())
            .and_then(|path| path.parse().ok())
            .ok_or_else(|| Error::NotADevice(device.into()))?;
        let context = Context::new(TctiNameConf::Device(config)).during("start a conversation")?;
        Ok(Self { context, signatures: 0 })
    }

    /// The kind of endorsement key to enrol with: the quickest that has a certificate, else P-256.
    pub fn preferred_ek(&mut self) -> Result<EkKind, Error> {
        endorsement::preferred(&mut self.context)
    }

    /// Starts to enrol the node key that `seed` selects.
    pub fn enrol<'a>(&'a mut self, ek: EkKind, seed: &'a KeySeed) -> Result<Enrolling<'a>, Error> {
        Enrolling::new(self, ek, seed)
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

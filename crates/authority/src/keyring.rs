//! The signing key, and its rotation.
//!
//! A new key is trusted for one lease before it signs, by which time every node with a live grant
//! has learned of it. The old one is trusted until the last certificate that it signed has expired.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use authkey_io::lock;
use authkey_tpm::{KeySeed, Tpm};
use authkey_trust::mtls::{self, MAX_ROTATIONS};
use authkey_trust::{ExternalKey, NodeSigner, PublicKey, Root, Roots, SigningAuthority};
use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::ServerConfig;
use tracing::error;
use zeroize::Zeroizing;

use crate::error::Result;

/// How many leases a node's certificate lasts.
pub const CERTIFICATE_LEASES: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
enum StoredKey {
    File(Zeroizing<Vec<u8>>),
    Tpm { device: PathBuf, seed: Zeroizing<[u8; 32]>, root: Vec<u8> },
}

/// Its encoding is part of the database's format.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredKeys {
    signing: StoredKey,
    /// The certificates in which each earlier key named the next, the oldest first.
    succession: Vec<Vec<u8>>,
    rotation: Option<Rotation>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Rotation {
    /// The new key and the old key's certificate for it, until the new key signs.
    next: Option<(StoredKey, Vec<u8>)>,
    /// The old root and the new.
    roots: Roots,
    switch: SystemTime,
    retire: SystemTime,
}

/// The keys as stored, and what is made from them.
pub struct Keyring {
    pub keys: StoredKeys,
    pub signer: SigningAuthority,
    pub roots: Roots,
    pub tls_config: Arc<ServerConfig>,
    /// This authenticates receipts.
    pub receipt_key: hmac::Key,
}

impl Keyring {
    pub fn load(keys: StoredKeys, now: SystemTime) -> Result<Self> {
        let signer = match &keys.signing {
            StoredKey::File(bytes) => SigningAuthority::from_bytes(bytes)?,
            StoredKey::Tpm { device, seed, root } => {
                let key = TpmKey::load(device, KeySeed::from_bytes(seed.clone()))?;
                let root = Root::from_der(root)?;
                SigningAuthority::with_external_key(Box::new(key), Some(root), now)?
            }
        };
        let roots = match &keys.rotation {
            Some(rotation) => rotation.roots.clone(),
            None => signer.root().clone().into(),
        };
        let tls_config = signer.server(&keys.succession)?.into();
        Ok(Self { tls_config, receipt_key: keys.signing.receipt_key(), keys, signer, roots })
    }

    pub fn is_in_tpm(&self) -> bool {
        matches!(self.keys.signing, StoredKey::Tpm { .. })
    }

    /// During a rotation, when the new key begins to sign and when the old one is dropped.
    pub fn rotation(&self) -> Option<(SystemTime, SystemTime)> {
        self.keys.rotation.as_ref().map(|rotation| (rotation.switch, rotation.retire))
    }

    /// Begins a rotation that takes a few `lease`s, or with `None` does all of it at once. Only the
    /// latter may interrupt another.
    pub fn rotate(
        &self,
        tpm: Option<&Path>,
        lease: Option<Duration>,
        now: SystemTime,
    ) -> Result<StoredKeys> {
        let (key, root) = generate_key(tpm, now)?;
        let certificate = self.signer.certify_successor(&root)?;
        let mut keys = self.keys.clone();
        match lease {
            Some(lease) => {
                keys.rotation = Some(Rotation {
                    next: Some((key, certificate)),
                    roots: self.roots.clone().and(root),
                    switch: now + lease,
                    retire: now + lease * (1 + CERTIFICATE_LEASES),
                });
            }
            None => {
                keys.rotation = None;
                keys.switch(key, certificate);
            }
        }
        Ok(keys)
    }

    /// The next stage of a rotation, if it is due.
    pub fn next_stage(&self, lease: Duration, now: SystemTime) -> Option<StoredKeys> {
        let rotation = self.keys.rotation.as_ref()?;
        let due = if rotation.next.is_some() { rotation.switch } else { rotation.retire };
        if now < due {
            return None;
        }
        let mut keys = self.keys.clone();
        let rotation = keys.rotation.as_mut()?;
        // An outage may have delayed the switch, and the old key has signed until now.
        rotation.retire = rotation.retire.max(now + lease * CERTIFICATE_LEASES);
        match rotation.next.take() {
            Some((key, certificate)) => keys.switch(key, certificate),
            None => keys.rotation = None,
        }
        Some(keys)
    }
}

impl StoredKey {
    fn receipt_key(&self) -> hmac::Key {
        let secret: &[u8] = match self {
            Self::File(bytes) => bytes,
            Self::Tpm { seed, .. } => &**seed,
        };
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"authkey receipts");
        hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref())
    }

    fn root(&self) -> Result<Root> {
        Ok(match self {
            Self::File(bytes) => SigningAuthority::from_bytes(bytes)?.root().clone(),
            Self::Tpm { root, .. } => Root::from_der(root)?,
        })
    }
}

impl StoredKeys {
    pub fn generate(tpm: Option<&Path>, now: SystemTime) -> Result<Self> {
        Ok(Self { signing: generate_key(tpm, now)?.0, succession: Vec::new(), rotation: None })
    }

    /// Whether these are the keys of the same authority as `earlier`, and at least as new.
    pub fn succeed(&self, earlier: &Self) -> Result<bool> {
        Ok(mtls::succeeds(&self.signing.root()?, &earlier.signing.root()?, &self.succession))
    }

    fn switch(&mut self, key: StoredKey, certificate: Vec<u8>) {
        self.signing = key;
        self.succession.push(certificate);
        self.succession.drain(..self.succession.len().saturating_sub(MAX_ROTATIONS));
    }
}

fn generate_key(tpm: Option<&Path>, now: SystemTime) -> Result<(StoredKey, Root)> {
    let Some(device) = tpm else {
        let authority = SigningAuthority::generate(now)?;
        return Ok((StoredKey::File(authority.to_bytes()?), authority.root().clone()));
    };
    let key = TpmKey::load(device, KeySeed::generate()?)?;
    let seed = Zeroizing::new(*key.seed.as_bytes());
    let root = SigningAuthority::with_external_key(Box::new(key), None, now)?.root().clone();
    Ok((StoredKey::Tpm { device: device.into(), seed, root: root.der().into() }, root))
}

/// A key that a TPM derives afresh for each signature, so that nothing is left loaded in it.
struct TpmKey {
    device: PathBuf,
    seed: KeySeed,
    public: PublicKey,
}

impl TpmKey {
    fn load(device: &Path, seed: KeySeed) -> Result<Self> {
        let public = with_tpm(device, |tpm| {
            tpm.unlock(None)?;
            Ok(tpm.node_key(&seed)?.public().clone())
        })?;
        Ok(Self { device: device.into(), seed, public })
    }
}

impl ExternalKey for TpmKey {
    fn public(&self) -> PublicKey {
        self.public.clone()
    }

    fn sign(&self, message: &[u8]) -> Option<Vec<u8>> {
        let signature = with_tpm(&self.device, |tpm| tpm.node_key(&self.seed)?.sign(message));
        signature.inspect_err(|why| error!("{why}")).ok()
    }
}

fn with_tpm<T>(
    device: &Path,
    work: impl FnOnce(&mut Tpm) -> Result<T, authkey_tpm::Error>,
) -> Result<T, authkey_tpm::Error> {
    static TPM_LOCK: Mutex<()> = Mutex::new(());
    let _exclusive = lock(&TPM_LOCK);
    work(&mut Tpm::open(device)?)
}

//! The signing key, and its rotation.
//!
//! A new key is trusted for one lease before it signs, by which time every node with a live grant
//! has heard of it. The old one is trusted until the last certificate that it signed has expired.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use authkey_io::lock;
use authkey_tpm::{KeySeed, Tpm};
use authkey_trust::mtls::MAX_ROTATIONS;
use authkey_trust::{ExternalKey, NodeSigner, PublicKey, Root, Roots, SigningAuthority};
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::ServerConfig;
use tracing::error;
use zeroize::Zeroizing;

use crate::Error;
use crate::error::ensure;
use crate::store::Stored;

/// How many leases a node's certificate lasts.
pub(crate) const CERTIFICATE_LEASES: u32 = 2;

#[derive(Clone, Serialize, Deserialize)]
enum Key {
    File(Zeroizing<Vec<u8>>),
    Tpm { device: PathBuf, seed: Zeroizing<[u8; 32]>, root: Vec<u8> },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Keys {
    signing: Key,
    /// How earlier keys led to it.
    lineage: Vec<Vec<u8>>,
    rotation: Option<Rotation>,
}

impl Stored for Keys {
    const SHELF: &str = "key";
}

#[derive(Clone, Serialize, Deserialize)]
struct Rotation {
    /// The new key and the old one's word for it, until it signs.
    next: Option<(Key, Vec<u8>)>,
    /// The old root and the new.
    roots: Roots,
    switch: SystemTime,
    retire: SystemTime,
}

/// The keys as stored, and what is made from them.
pub(crate) struct Keyring {
    pub(crate) keys: Keys,
    pub(crate) signer: SigningAuthority,
    pub(crate) roots: Roots,
    pub(crate) tls: Arc<ServerConfig>,
}

impl Keyring {
    pub(crate) fn generate(tpm: Option<&Path>, now: SystemTime) -> Result<Self, Error> {
        Self::load(
            Keys { signing: generate(tpm, now)?.0, lineage: Vec::new(), rotation: None },
            now,
        )
    }

    pub(crate) fn load(keys: Keys, now: SystemTime) -> Result<Self, Error> {
        let signer = match &keys.signing {
            Key::File(bytes) => SigningAuthority::from_bytes(bytes)?,
            Key::Tpm { device, seed, root } => {
                let key = InTpm::load(device, KeySeed::from_bytes(seed.clone()))?;
                SigningAuthority::with_external_key(
                    Box::new(key),
                    Some(Root::from_der(root)?),
                    now,
                )?
            }
        };
        let alone = || signer.root().clone().into();
        let roots = keys.rotation.as_ref().map_or_else(alone, |it| it.roots.clone());
        Ok(Self { tls: signer.server(&keys.lineage)?.into(), keys, signer, roots })
    }

    pub(crate) fn is_in_tpm(&self) -> bool {
        matches!(self.keys.signing, Key::Tpm { .. })
    }

    pub(crate) fn rotation(&self) -> Option<(SystemTime, SystemTime)> {
        self.keys.rotation.as_ref().map(|it| (it.switch, it.retire))
    }

    /// Begins a rotation that takes a few `lease`s, or with `None` does all of it at once.
    pub(crate) fn rotate(
        &self,
        tpm: Option<&Path>,
        lease: Option<Duration>,
        now: SystemTime,
    ) -> Result<Self, Error> {
        ensure!(
            self.keys.rotation.is_none() || lease.is_none(),
            "the last rotation is still under way; `authkey status` shows when it ends"
        );
        let (key, root) = generate(tpm, now)?;
        let word = self.signer.certify_successor(&root)?;
        let mut keys = self.keys.clone();
        match lease {
            Some(lease) => {
                keys.rotation = Some(Rotation {
                    next: Some((key, word)),
                    roots: self.roots.clone().and(root),
                    switch: now + lease,
                    retire: now + lease * (1 + CERTIFICATE_LEASES),
                });
            }
            None => {
                keys.rotation = None;
                keys.switch(key, word);
            }
        }
        Self::load(keys, now)
    }

    /// The next stage of a rotation, if it is due.
    pub(crate) fn advance(&self, now: SystemTime) -> Option<Result<Self, Error>> {
        let rotation = self.keys.rotation.as_ref()?;
        let due = if rotation.next.is_some() { rotation.switch } else { rotation.retire };
        let mut keys = (due <= now).then(|| self.keys.clone())?;
        match keys.rotation.as_mut()?.next.take() {
            Some((key, word)) => keys.switch(key, word),
            None => keys.rotation = None,
        }
        Some(Self::load(keys, now))
    }
}

impl Keys {
    fn switch(&mut self, key: Key, word: Vec<u8>) {
        self.signing = key;
        self.lineage.push(word);
        self.lineage.drain(..self.lineage.len().saturating_sub(MAX_ROTATIONS));
    }
}

fn generate(tpm: Option<&Path>, now: SystemTime) -> Result<(Key, Root), Error> {
    let Some(device) = tpm else {
        let authority = SigningAuthority::generate(now)?;
        return Ok((Key::File(authority.to_bytes()?), authority.root().clone()));
    };
    let key = InTpm::load(device, KeySeed::generate()?)?;
    let seed = Zeroizing::new(*key.seed.as_bytes());
    let root = SigningAuthority::with_external_key(Box::new(key), None, now)?.root().clone();
    Ok((Key::Tpm { device: device.into(), seed, root: root.der().into() }, root))
}

/// A key that a TPM derives afresh for each signature, so that nothing is left loaded in it.
struct InTpm {
    device: PathBuf,
    seed: KeySeed,
    public: PublicKey,
}

impl InTpm {
    fn load(device: &Path, seed: KeySeed) -> Result<Self, Error> {
        let public = with_tpm(device, |tpm| Ok(tpm.node_key(&seed)?.public().clone()))?;
        Ok(Self { device: device.into(), seed, public })
    }
}

impl ExternalKey for InTpm {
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
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = lock(&ALONE);
    work(&mut Tpm::open(device)?)
}

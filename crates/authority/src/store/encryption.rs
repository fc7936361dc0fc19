//! Keeps the signing key from someone who can only read a shared database.
//!
//! It is encrypted with AES-256-GCM, under a key that each instance has in its state folder.

use std::path::{Path, PathBuf};

use authkey_io::file::{self, Access, FileError};
use authkey_io::host;
use authkey_proto::text;
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use zeroize::Zeroizing;

use crate::error::Result;

pub const KEY_FILE: &str = "database.key";
const KEY_LEN: usize = 32;
const MAX_FILE_LEN: usize = 1024;
const REMEDY: &str = "copy it from another instance's state folder, or restore a backup";

pub struct Encryption {
    path: PathBuf,
    /// This is read when it is first needed, since an empty database needs none.
    key: Option<RandomizedNonceKey>,
}

impl Encryption {
    pub fn new(folder: &Path) -> Self {
        Self { path: folder.join(KEY_FILE), key: None }
    }

    /// Makes the key's file, unless there is one.
    pub fn create_key(&self) -> Result<()> {
        if !self.path.exists() {
            let key = Zeroizing::new(host::random::<KEY_LEN>()?);
            file::replace(&self.path, Zeroizing::new(hex::encode(*key) + "\n").as_bytes())?;
        }
        Ok(())
    }

    /// `purpose` keeps one column's value from being taken for another's.
    pub fn encrypt(&mut self, purpose: &str, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let nonce = self.key()?.seal_in_place_append_tag(Aad::from(purpose), &mut bytes);
        bytes.extend(nonce.map_err(authkey_trust::Error::from)?.as_ref());
        Ok(bytes)
    }

    pub fn decrypt(&mut self, purpose: &str, bytes: Vec<u8>) -> Result<Zeroizing<Vec<u8>>> {
        let mut bytes = Zeroizing::new(bytes);
        let key = self.key()?;
        let len = bytes.split_last_chunk_mut::<NONCE_LEN>().and_then(|(sealed, nonce)| {
            let opened = key.open_in_place(Nonce::from(&*nonce), Aad::from(purpose), sealed);
            opened.ok().map(|plain| plain.len())
        });
        let wrong =
            || FileError::new(&self.path, format_args!("it is not this database's key; {REMEDY}"));
        bytes.truncate(len.ok_or_else(wrong)?);
        Ok(bytes)
    }

    fn key(&mut self) -> Result<&RandomizedNonceKey> {
        let key = match self.key.take() {
            Some(key) => key,
            None => self.read_key()?,
        };
        Ok(self.key.insert(key))
    }

    fn read_key(&self) -> Result<RandomizedNonceKey> {
        let fault = |fault| FileError::new(&self.path, format_args!("{fault}; {REMEDY}"));
        let contents = file::read_optional(&self.path, Access::PrivateOrRoot, MAX_FILE_LEN)?;
        let digits = text::decode(&contents.ok_or_else(|| fault("there is no such file"))?).text;
        let mut key = Zeroizing::new([0; KEY_LEN]);
        hex::decode_to_slice(digits.trim(), &mut *key)
            .map_err(|_| fault("it does not hold 64 hexadecimal digits"))?;
        Ok(RandomizedNonceKey::new(&AES_256_GCM, &*key).map_err(authkey_trust::Error::from)?)
    }
}

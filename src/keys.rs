//! Which key a domain and its endpoints use.

use std::sync::OnceLock;

use authkey_proto::{BadKey, Key};

use crate::abi::{Errno, InfoRef, KeyField, Result};
use crate::report;

/// The key in an `auth_key` field, if the application set one.
pub fn read(field: KeyField<'_>) -> Result<Option<Key>> {
    let invalid = |why: &dyn std::fmt::Display| {
        report::error(
            Errno::INVAL,
            format_args!("{why}; set auth_key and auth_key_size together, or neither"),
        )
    };
    match field.shape() {
        (false, 0) => Ok(None),
        (_, usize::MAX) => {
            Err(invalid(&"an endpoint has one key, so FI_AV_AUTH_KEY is not supported"))
        }
        (false, size) => {
            Err(invalid(&format_args!("auth_key_size is {size}, but auth_key is null")))
        }
        (true, size) if size > Key::MAX_LEN => Err(invalid(&BadKey::Length(size))),
        (true, _) => Key::new(field.bytes()?).map(Some).map_err(|why| invalid(&why)),
    }
}

/// The key that `info` gives an endpoint: its own, else its domain's.
pub fn of_endpoint(info: InfoRef<'_>) -> Result<Option<Key>> {
    Ok(read(info.endpoint_key())?.or(read(info.domain_key())?))
}

/// A domain's key. A domain is one protection domain, where any peer can reach any region, so it
/// can hold only one.
pub struct DomainKey {
    /// From `fi_domain_attr`.
    declared: Option<Key>,
    used: OnceLock<Key>,
}

impl DomainKey {
    /// A domain opened without a key takes the first that is used in it.
    pub fn new(info: InfoRef<'_>) -> Result<Self> {
        read(info.endpoint_key())?;
        let declared = read(info.domain_key())?;
        Ok(Self { declared, used: declared.map(OnceLock::from).unwrap_or_default() })
    }

    /// Uses `key` in the domain, or with `None` the domain's declared key or the job's default.
    pub fn claim(&self, key: Option<Key>) -> Result<Key> {
        let key = key.or(self.declared).unwrap_or(Key::Default);
        if *self.used.get_or_init(|| key) != key {
            let why = "this domain already uses another auth_key, and can hold only one; open a domain for each key";
            return Err(report::error(Errno::KEYREJECTED, why));
        }
        Ok(key)
    }

    /// The key in use, once there is one.
    pub fn current(&self) -> Option<Key> {
        self.used.get().copied()
    }
}

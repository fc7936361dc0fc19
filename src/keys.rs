//! Which key an endpoint or a region has.

use authkey_proto::{BadKey, Key};

use crate::abi::{Errno, InfoRef, KeyField, Result};
use crate::credentials::Credentials;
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

/// The keys of a domain's objects that name none.
pub struct Defaults {
    /// From `fi_domain_attr`.
    declared: Option<Key>,
    job: Key,
    /// Of regions and shared receive contexts.
    pub memory: Key,
}

impl Defaults {
    /// `info` is what the domain is opened with. Programs that set only `ep_attr->auth_key` open it
    /// with their endpoint's info, and mean their memory for that endpoint. But memory is never
    /// opened to another job by a guess.
    pub fn new(info: InfoRef<'_>, credentials: &Credentials) -> Result<Self> {
        let (declared, job) = (read(info.domain_key())?, credentials.default_key);
        let guessed = read(info.endpoint_key())?.filter(|key| !matches!(key, Key::Shared(_)));
        Ok(Self { declared, job, memory: declared.or(guessed).unwrap_or(job) })
    }

    /// The key of an endpoint that `asked` for one or not. One that answers a request must have the
    /// key that its caller `proved`.
    pub fn endpoint(&self, asked: Option<Key>, proved: Option<Key>) -> Result<Key> {
        match asked.or(self.declared).or(proved).unwrap_or(self.job) {
            key if proved.is_none_or(|proved| proved == key) => Ok(key),
            _ => Err(report::error(
                Errno::KEYREJECTED,
                "the request came to a listener with another auth_key; open the endpoint with the \
                 request's info, and give the listener its domain's key or one of its own",
            )),
        }
    }
}

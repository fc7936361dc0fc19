//! Decides which key an endpoint or a region has.

use authkey_proto::{BadKey, Key};
use libfabric::{AuthKeyField, BadAuthKey, Errno, InfoRef, Result};

use crate::log;

/// The key in an `auth_key` field, if the application has set one.
pub fn read(field: AuthKeyField<'_>) -> Result<Option<Key>> {
    let why = match field.read(Key::MAX_LEN as u16) {
        Ok(None) => return Ok(None),
        Ok(Some(bytes)) => match Key::new(bytes) {
            Ok(key) => return Ok(Some(key)),
            Err(why) => why.to_string(),
        },
        Err(BadAuthKey::InAddressVector) => {
            "an endpoint has one key, so FI_AV_AUTH_KEY is not supported".to_owned()
        }
        Err(BadAuthKey::Null(size)) => format!("auth_key_size is {size}, but auth_key is null"),
        Err(BadAuthKey::TooLong(size)) => BadKey::Length(size).to_string(),
    };
    let remedy = "set auth_key and auth_key_size together, or neither";
    Err(log::error(Errno::INVAL, format_args!("{why}; {remedy}")))
}

/// The key that `info` gives an endpoint, which is its own or else its domain's.
pub fn of_endpoint(info: InfoRef<'_>) -> Result<Option<Key>> {
    Ok(read(info.endpoint_key())?.or(read(info.domain_key())?))
}

/// The keys of a domain's objects that name none.
pub struct DefaultKeys {
    /// The key in `fi_domain_attr`.
    declared: Option<Key>,
    job: Key,
    /// The key of regions and shared receive contexts.
    pub memory: Key,
}

impl DefaultKeys {
    /// `info` is what the domain is opened with, and `job` is the job's default key.
    ///
    /// Programs that set only `ep_attr->auth_key` open the domain with their endpoint's info, and
    /// mean their memory for that endpoint. But memory is never opened to another job by a guess.
    pub fn new(info: InfoRef<'_>, job: Key) -> Result<Self> {
        let declared = read(info.domain_key())?;
        let guessed = read(info.endpoint_key())?.filter(|key| !matches!(key, Key::Shared(_)));
        Ok(Self { declared, job, memory: declared.or(guessed).unwrap_or(job) })
    }

    /// The key of an endpoint, given the one that it `asked` for. An endpoint that answers a request
    /// must have the key that its caller `proved`.
    pub fn endpoint(&self, asked: Option<Key>, proved: Option<Key>) -> Result<Key> {
        let key = asked.or(self.declared).or(proved).unwrap_or(self.job);
        if proved.is_some_and(|proved| proved != key) {
            return Err(log::error(
                Errno::KEYREJECTED,
                "the request came to a listener with another auth_key; open the endpoint with the \
                 request's info, and give the listener its domain's key or one of its own",
            ));
        }
        Ok(key)
    }
}

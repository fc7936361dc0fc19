//! Values that several commands take.

use std::time::Duration;

use authkey_proto::shared::{KeyError, MAX_LIFETIME};

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|_| "give a number and a unit, such as 90s, 15m, 2h or 7d".into())
}

/// How far away the expiry of a key, a place on its list or a revocation is.
pub fn expiry(text: &str) -> Result<Duration, String> {
    let lifetime = duration(text)?;
    let allowed = (Duration::from_secs(1)..=MAX_LIFETIME).contains(&lifetime);
    allowed.then_some(lifetime).ok_or_else(|| KeyError::Lifetime.to_string())
}

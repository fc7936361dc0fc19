//! Values that several commands take.

use std::time::Duration;

use authkey_cluster::{BadNodeList, NodeList, config};
use authkey_proto::shared::{KeyError, MAX_LIFETIME};
use nix::unistd::User;

pub fn duration(text: &str) -> Result<Duration, String> {
    config::duration(text)
        .ok_or_else(|| "give a number and a unit, such as 90s, 15m, 2h or 7d".into())
}

/// How far away the expiry of a key, a membership or a revocation is.
pub fn expiry(text: &str) -> Result<Duration, String> {
    let lifetime = duration(text)?;
    let allowed = (Duration::from_secs(1)..=MAX_LIFETIME).contains(&lifetime);
    allowed.then_some(lifetime).ok_or_else(|| KeyError::Lifetime.to_string())
}

/// A list of nodes, checked here and expanded by the authority.
pub fn node_list(text: &str) -> Result<String, BadNodeList> {
    text.parse::<NodeList>().map(|_| text.into())
}

/// A user's name or uid.
pub fn user(text: &str) -> Result<u32, String> {
    let uid = text.parse().ok().or_else(|| Some(User::from_name(text).ok()??.uid.as_raw()));
    uid.ok_or_else(|| "this host has no such user; give another name, or a uid".into())
}

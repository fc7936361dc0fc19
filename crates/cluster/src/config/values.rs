//! The kinds of value that several tables have.

use std::time::Duration;

use authkey_proto::NodeName;
use serde::Deserialize;

use crate::NodeList;

pub(super) const DAY: u64 = 24 * 60 * 60;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "i64")]
pub struct InRange<const MIN: u32, const MAX: u32>(pub u32);

impl<const MIN: u32, const MAX: u32> TryFrom<i64> for InRange<MIN, MAX> {
    type Error = String;

    fn try_from(value: i64) -> Result<Self, String> {
        let value = value.try_into().ok().filter(|value| (MIN..=MAX).contains(value));
        value.map(Self).ok_or_else(|| format!("it must be from {MIN} to {MAX}"))
    }
}

/// A time from `MIN` to `MAX` seconds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ConfigDuration<const MIN: u64 = 1, const MAX: u64 = DAY>(pub Duration);

impl<const MIN: u64, const MAX: u64> TryFrom<String> for ConfigDuration<MIN, MAX> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let length = duration(&text).filter(|length| (MIN..=MAX).contains(&length.as_secs()));
        let hours = MAX / 3600;
        length.map(Self).ok_or_else(|| format!(r#"it must be a time from "{MIN}s" to "{hours}h""#))
    }
}

/// Some nodes, or with `"*"` all.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeSet(Option<NodeList>);

impl NodeSet {
    pub fn contains(&self, node: &NodeName) -> bool {
        self.0.as_ref().is_none_or(|hosts| hosts.names().contains(node))
    }
}

impl TryFrom<String> for NodeSet {
    type Error = crate::BadNodeList;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Ok(Self(if text.trim() == "*" { None } else { Some(text.parse()?) }))
    }
}

/// A time such as `90s` or `1h 30m`, of at most 11 digits: with more, humantime can panic.
pub fn duration(text: &str) -> Option<Duration> {
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    if digits <= 11 { humantime::parse_duration(text).ok() } else { None }
}

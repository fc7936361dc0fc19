//! The names of jobs, identities and boot states.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The name of a job, safe to put in a file name, a certificate or a log.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct JobId(String);

/// A string that can't name a job.
#[derive(Debug, thiserror::Error)]
#[error(
    "a job name is 1 to {} letters, digits, '.', '_' or '-', and starts with a letter or digit",
    JobId::MAX_LEN
)]
pub struct BadJobId;

impl JobId {
    /// The longest name, in bytes.
    pub const MAX_LEN: usize = 48;

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for JobId {
    type Error = BadJobId;

    fn try_from(name: String) -> Result<Self, BadJobId> {
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        let valid = name.len() <= Self::MAX_LEN
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(plain);
        valid.then_some(Self(name)).ok_or(BadJobId)
    }
}

impl FromStr for JobId {
    type Err = BadJobId;

    fn from_str(name: &str) -> Result<Self, BadJobId> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An administrator's name for an identity or a boot state. It has the form of a job's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Label(String);

/// A string that can't be a [`Label`].
#[derive(Debug, thiserror::Error)]
#[error(
    "a name is 1 to {} letters, digits, '.', '_' or '-', and starts with a letter or digit",
    JobId::MAX_LEN
)]
pub struct BadLabel;

impl Label {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Label {
    type Error = BadLabel;

    fn try_from(name: String) -> Result<Self, BadLabel> {
        JobId::try_from(name).map(|JobId(name)| Self(name)).map_err(|_| BadLabel)
    }
}

impl FromStr for Label {
    type Err = BadLabel;

    fn from_str(name: &str) -> Result<Self, BadLabel> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_names_parse() {
        for good in ["1", "run-2.a_b", &"x".repeat(48)] {
            assert_eq!(good.parse::<JobId>().unwrap().as_str(), good);
        }
        for bad in ["", "..", "-x", "a/b", "a b", "a\n", "é", &"x".repeat(49)] {
            assert!(bad.parse::<JobId>().is_err(), "{bad:?}");
        }
    }
}

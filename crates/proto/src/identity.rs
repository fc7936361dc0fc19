//! The names of nodes, and of jobs on them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::JobId;

/// One user's job on one node: what an agent speaks for.
#[derive(Clone, Debug, Eq, PartialEq, Ord, PartialOrd, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// The job.
    pub job: JobId,
    /// Its user.
    pub uid: u32,
    /// The node.
    pub node: NodeName,
}

impl Identity {
    /// Whether both are the same job of the same user, on whichever nodes.
    pub fn same_job(&self, other: &Self) -> bool {
        self.job == other.job && self.uid == other.uid
    }
}

/// The name of a node, safe to put in a file name, a certificate or a log.
#[derive(Clone, Debug, Eq, PartialEq, Ord, PartialOrd, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct NodeName(String);

/// A string that can't name a node.
#[derive(Debug, thiserror::Error)]
#[error(
    "a node name is 1 to {} letters, digits, '.', '_' or '-', and doesn't start with '.' or '-'",
    NodeName::MAX_LEN
)]
pub struct BadNodeName;

impl NodeName {
    /// The longest name, in bytes: the limit of both Linux and X.509.
    pub const MAX_LEN: usize = 64;

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for NodeName {
    type Error = BadNodeName;

    fn try_from(name: String) -> Result<Self, BadNodeName> {
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        let valid = (1..=Self::MAX_LEN).contains(&name.len())
            && !name.starts_with(['.', '-'])
            && name.chars().all(plain);
        valid.then_some(Self(name)).ok_or(BadNodeName)
    }
}

impl FromStr for NodeName {
    type Err = BadNodeName;

    fn from_str(name: &str) -> Result<Self, BadNodeName> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_escape_a_folder_or_a_uri() {
        for name in ["", "..", "a/b", "a:b", "-a", "a b", &"n".repeat(65)] {
            assert!(name.parse::<NodeName>().is_err(), "{name:?}");
        }
        for name in ["n01.example.org", "_odd", &"n".repeat(64)] {
            assert!(name.parse::<NodeName>().is_ok(), "{name:?}");
        }
    }
}

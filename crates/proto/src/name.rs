//! Names that are safe to put in a file name, a certificate or a log.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Defines a name of letters, digits and `$marks`, and the error for any other string.
macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $error:ident, $max_len:literal, $marks:literal, $may_start:expr, $rule:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        #[derive(Debug, thiserror::Error)]
        #[error($rule, $max_len)]
        pub struct $error;

        impl $name {
            pub const MAX_LEN: usize = $max_len;

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = $error;

            fn try_from(name: String) -> Result<Self, $error> {
                let is_valid = name.len() <= Self::MAX_LEN
                    && name.starts_with($may_start)
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || $marks.contains(c));
                if is_valid { Ok(Self(name)) } else { Err($error) }
            }
        }

        impl FromStr for $name {
            type Err = $error;

            fn from_str(name: &str) -> Result<Self, $error> {
                name.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

name! {
    JobId, BadJobId, 48, "._-:", char::is_alphanumeric,
    "a job name is 1 to {} letters, digits, '.', '_', '-' or ':', and starts with a letter or digit"
}

name! {
    /// An administrator's name for an identity or a boot state.
    Label, BadLabel, 48, "._-", char::is_alphanumeric,
    "a name is 1 to {} letters, digits, '.', '_' or '-', and starts with a letter or digit"
}

name! {
    /// What the names of one scheduler's jobs start with, followed by a colon. It has no dot, so that
    /// it is never the start of a user's own job's name.
    JobPrefix, BadJobPrefix, 16, "_-", char::is_alphanumeric,
    "a prefix is 1 to {} letters, digits, '_' or '-', and starts with a letter or digit"
}

name! {
    /// Both Linux and X.509 limit a host's name to 64 bytes.
    NodeName, BadNodeName, 64, "._-", |c| c != '.' && c != '-',
    "a node name is 1 to {} letters, digits, '.', '_' or '-', and doesn't start with '.' or '-'"
}

impl JobId {
    /// The name of the job that a Slurm with this prefix calls `number`.
    pub fn numbered(prefix: Option<&JobPrefix>, number: u32) -> Self {
        Self(prefix.map_or(number.to_string(), |prefix| format!("{prefix}:{number}")))
    }

    pub fn prefix(&self) -> Option<JobPrefix> {
        self.0.split_once(':')?.0.parse().ok()
    }

    /// The inverse of [`Self::numbered`].
    pub fn number(&self, prefix: Option<&JobPrefix>) -> Option<u32> {
        let number = self.0.rsplit(':').next()?.parse().ok()?;
        (Self::numbered(prefix, number) == *self).then_some(number)
    }

    /// Whether, on a cluster, only a scheduler can start a job of this name.
    pub fn is_schedulers(&self) -> bool {
        self.prefix().is_some() || self.number(None).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_job_names_and_labels_parse() {
        for good in ["1", "run-2.a_b", &"x".repeat(48)] {
            assert_eq!(good.parse::<JobId>().unwrap().as_str(), good);
            assert_eq!(good.parse::<Label>().unwrap().as_str(), good);
        }
        for bad in ["", "..", "-x", "_x", "a/b", "a b", "a\n", "é", &"x".repeat(49)] {
            assert!(bad.parse::<JobId>().is_err(), "{bad:?}");
            assert!(bad.parse::<Label>().is_err(), "{bad:?}");
        }
        assert!(BadJobId.to_string().starts_with("a job name is 1 to 48 letters"));
    }

    #[test]
    fn a_name_shows_whose_job_it_is() {
        let (gpu, name) = ("gpu".parse().unwrap(), |text: &str| text.parse::<JobId>().unwrap());
        assert_eq!(JobId::numbered(Some(&gpu), 7), name("gpu:7"));
        let names = ["7", "gpu:7", "gpu:07", "gpu:a:7", "pbs:7", "u1.gpu:7", "sim"].map(name);
        let numbered = |prefix| names.iter().filter(move |name| name.number(prefix) == Some(7));
        assert!(numbered(None).eq([&names[0]]) && numbered(Some(&gpu)).eq([&names[1]]));
        assert!(names.iter().filter(|name| name.is_schedulers()).eq(&names[..5]));
    }

    #[test]
    fn node_names_cannot_escape_a_folder_or_a_uri() {
        for name in ["", "..", "a/b", "a:b", "-a", "a b", &"n".repeat(65)] {
            assert!(name.parse::<NodeName>().is_err(), "{name:?}");
        }
        for name in ["n01.example.org", "_odd", &"n".repeat(64)] {
            assert!(name.parse::<NodeName>().is_ok(), "{name:?}");
        }
    }
}

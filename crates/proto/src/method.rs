//! The ways in which a peer can prove itself.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where the secret behind a proof comes from. The value is its bit on the wire, and is higher
/// for a stronger method.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum Method {
    /// A session between two agents, each with an enrolled TPM and a live grant.
    Tpm = 4,
    /// A key file that both ends hold.
    Key = 2,
    /// A public constant, which proves nothing.
    None = 1,
}

impl Method {
    const STRONGEST_FIRST: [Self; 3] = [Self::Tpm, Self::Key, Self::None];

    pub(crate) fn from_bit(bit: u8) -> Option<Self> {
        Self::STRONGEST_FIRST.into_iter().find(|m| *m as u8 == bit)
    }

    /// The name that settings and audit records use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tpm => "tpm",
            Self::Key => "key",
            Self::None => "none",
        }
    }

    /// The method called `name`, in any case and with any blanks around it.
    pub fn named(name: &str) -> Option<Self> {
        Self::STRONGEST_FIRST.into_iter().find(|m| m.name().eq_ignore_ascii_case(name.trim()))
    }
}

/// The methods that one end accepts. Bits of methods unknown to this release are kept, since
/// proofs cover them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Methods(pub(crate) u8);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a method; list one or more of tpm, key and none, separated by commas")]
pub struct BadMethods(String);

impl Methods {
    pub fn contains(self, method: Method) -> bool {
        self.0 & method as u8 != 0
    }

    pub fn strongest_common(self, other: Self) -> Option<Method> {
        Self(self.0 & other.0).iter().next()
    }

    /// Those that are no weaker than `minimum`, if there are any.
    pub fn at_least(self, minimum: Method) -> Option<Self> {
        let weaker = minimum as u8 - 1;
        Some(Self(self.0 & !weaker)).filter(|left| left.0 != 0)
    }

    /// The listed methods, strongest first.
    pub fn iter(self) -> impl Iterator<Item = Method> {
        Method::STRONGEST_FIRST.into_iter().filter(move |method| self.contains(*method))
    }
}

impl From<Method> for Methods {
    fn from(method: Method) -> Self {
        Self(method as u8)
    }
}

impl FromStr for Methods {
    type Err = BadMethods;

    fn from_str(list: &str) -> Result<Self, BadMethods> {
        let mut bits = 0;
        for name in list.split(',') {
            let unknown = || BadMethods(name.chars().take(32).collect());
            bits |= Method::named(name).ok_or_else(unknown)? as u8;
        }
        Ok(Self(bits))
    }
}

impl fmt::Display for Methods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.iter().map(Method::name).collect();
        write!(f, "[{}]", names.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_parse_in_any_order_case_and_spacing() {
        let methods: Methods = "Key , TPM".parse().unwrap();
        assert_eq!(methods.to_string(), "[tpm,key]");
        for bad in ["", "tpm,", "tpm key", "munge"] {
            assert!(bad.parse::<Methods>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn the_strongest_common_method_wins() {
        let list = |text: &str| text.parse::<Methods>().unwrap();
        let common = |a, b| list(a).strongest_common(list(b));
        assert_eq!(common("key,tpm", "none,key,tpm"), Some(Method::Tpm));
        assert_eq!(common("tpm,key,none", "none,key"), Some(Method::Key));
        assert_eq!(common("tpm", "key,none"), None);
    }

    #[test]
    fn a_minimum_removes_the_weaker_methods() {
        let left = |list: &str, minimum| list.parse::<Methods>().unwrap().at_least(minimum);
        assert_eq!(left("tpm,key,none", Method::None).unwrap().to_string(), "[tpm,key,none]");
        assert_eq!(left("tpm,key,none", Method::Key).unwrap().to_string(), "[tpm,key]");
        assert_eq!(left("key,none", Method::Tpm), None);
    }
}

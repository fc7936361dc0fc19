//! Where the authority's instances listen.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};

/// The authority's port, where none is named.
pub const PORT: u16 = 7461;
const MAX_INSTANCES: usize = 16;

/// A host's name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct AuthorityAddress(pub String, pub u16);

impl AuthorityAddress {
    pub fn port(&self) -> u16 {
        self.1
    }
}

impl TryFrom<String> for AuthorityAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let address = text.parse().or(text.parse().map(|ip: IpAddr| SocketAddr::new(ip, PORT)));
        if let Ok(address) = address {
            return Ok(address.into());
        }
        let (host, port) = match text.split_once(':') {
            Some((host, port)) => (host, port.parse()),
            None => (text, Ok(PORT)),
        };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
        match port {
            Ok(port) if (1..=253).contains(&host.len()) && host.chars().all(is_plain) => {
                Ok(Self(host.into(), port))
            }
            _ => Err(r#"it must be a host, with or without a port, like "head:7461""#),
        }
    }
}

impl From<SocketAddr> for AuthorityAddress {
    fn from(address: SocketAddr) -> Self {
        Self(address.ip().to_string(), address.port())
    }
}

impl fmt::Display for AuthorityAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(host, port) = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// The addresses of one or more instances, written as a string or as a list of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuthorityList(Vec<AuthorityAddress>);

impl AuthorityList {
    /// There is at least one.
    pub fn addresses(&self) -> &[AuthorityAddress] {
        &self.0
    }

    /// Adds `others` at the end.
    pub fn and(mut self, others: &[AuthorityAddress]) -> Self {
        self.0.extend_from_slice(others);
        self
    }
}

impl<T: Into<AuthorityAddress>> From<T> for AuthorityList {
    fn from(address: T) -> Self {
        Self(vec![address.into()])
    }
}

impl<'de> Deserialize<'de> for AuthorityList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OneOrMore)
    }
}

/// An untagged enum would hide why an address is wrong.
struct OneOrMore;

impl<'de> Visitor<'de> for OneOrMore {
    type Value = AuthorityList;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a host like "head", or a list like ["head1", "head2"]"#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<AuthorityList, E> {
        if text.contains(',') {
            return Err(E::custom(r#"write several hosts as a list, like ["head1", "head2"]"#));
        }
        AuthorityAddress::try_from(text.to_owned()).map(Into::into).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<AuthorityList, A::Error> {
        let addresses = Vec::deserialize(SeqAccessDeserializer::new(items))?;
        if !(1..=MAX_INSTANCES).contains(&addresses.len()) {
            return Err(de::Error::custom(format!("it must list 1 to {MAX_INSTANCES} hosts")));
        }
        Ok(AuthorityList(addresses))
    }
}

//! The certificate in which the authority names a node and its addresses.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, SystemTime};

use authkey_proto::{FormatError, NodeName};
use rcgen::SanType;
use rustls::pki_types::CertificateDer;
use x509_parser::extensions::GeneralName;

use super::{ParsedCertificate, Root, make_ca, params, uri};
use crate::enrol::Enrolment;
use crate::key::Signer;
use crate::{Error, PublicKey};

const URI_PREFIX: &str = "authkey:v1:node:";

/// A node's name, key and addresses. The key may certify job keys, and nothing below them.
#[derive(Clone, Debug)]
pub struct NodeCertificate {
    der: CertificateDer<'static>,
    name: NodeName,
    key: PublicKey,
    addresses: Vec<IpAddr>,
    expires: SystemTime,
}

impl NodeCertificate {
    pub const MAX_ADDRESSES: usize = 256;

    pub(crate) fn issue(
        authority: &Signer,
        node: &Enrolment,
        addresses: &[IpAddr],
        now: SystemTime,
        lifetime: Duration,
    ) -> Result<Self, Error> {
        if addresses.len() > Self::MAX_ADDRESSES {
            return Err(Error::TooManyAddresses(addresses.len(), Self::MAX_ADDRESSES));
        }
        let mut params = params(node.name().as_str(), now, lifetime)?;
        make_ca(&mut params, 0);
        params.subject_alt_names.push(uri(format!("{URI_PREFIX}{}", node.name()))?);
        params.subject_alt_names.extend(addresses.iter().copied().map(SanType::IpAddress));
        Ok(Self::from_der(&Root::issuer(authority).issue(params, node.node_key())?)?)
    }

    /// Reads a node certificate. Its signature is checked by the peer, in a handshake.
    pub fn from_der(der: &[u8]) -> Result<Self, FormatError> {
        Self::parse(der).ok_or(FormatError::Malformed { name: "node certificate" })
    }

    fn parse(der: &[u8]) -> Option<Self> {
        let parsed = ParsedCertificate::new(der)?;
        let (name, addresses) = parsed.names(URI_PREFIX)?;
        if addresses.len() > Self::MAX_ADDRESSES {
            return None;
        }
        Some(Self {
            der: der.to_vec().into(),
            name: name.parse().ok()?,
            key: parsed.key(),
            expires: parsed.expires()?,
            addresses: addresses.iter().map(address).collect::<Option<_>>()?,
        })
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    pub fn key(&self) -> &PublicKey {
        &self.key
    }

    pub fn expires(&self) -> SystemTime {
        self.expires
    }

    /// The node's addresses, in [canonical](Self::canonical) form.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// Whether the node may use `ip`.
    pub fn owns(&self, ip: IpAddr) -> bool {
        self.addresses.contains(&Self::canonical(ip))
    }

    /// The form in which addresses are compared: an IPv4-mapped address as IPv4, and all of
    /// 127.0.0.0/8, which no interface lists in full, as 127.0.0.1.
    pub fn canonical(ip: IpAddr) -> IpAddr {
        match ip.to_canonical() {
            IpAddr::V4(ip) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
            ip => ip,
        }
    }
}

fn address(name: &GeneralName<'_>) -> Option<IpAddr> {
    let GeneralName::IPAddress(octets) = *name else { return None };
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    let v6 = <[u8; 16]>::try_from(octets).map(IpAddr::from);
    v4.or(v6).ok().map(NodeCertificate::canonical)
}

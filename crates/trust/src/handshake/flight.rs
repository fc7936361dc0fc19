//! Whole flights in and out of rustls.

use std::io::{Read, Write};

use authkey_proto::DenyReason::{self, HandshakeFailed};
use authkey_proto::wire::MAX_FLIGHT;
use rustls::{CertificateError, Connection};

use crate::Grant;

/// The ALPN name, which versions the handshake.
pub(super) const PROTOCOL: &[u8] = b"authkey/1";

/// Feeds `flight` to rustls, and gives the application data in it.
pub(super) fn read(tls: &mut Connection, mut flight: &[u8]) -> Result<Vec<u8>, DenyReason> {
    if flight.len() > MAX_FLIGHT {
        return Err(HandshakeFailed);
    }
    let mut len = 0;
    while !flight.is_empty() {
        if !matches!(tls.read_tls(&mut flight), Ok(1..)) {
            return Err(HandshakeFailed);
        }
        len = tls.process_new_packets().map_err(reason)?.plaintext_bytes_to_read();
    }
    let mut data = vec![0; len];
    tls.reader().read_exact(&mut data).map_err(|_| HandshakeFailed)?;
    Ok(data)
}

/// Like [`read`], for a flight after which the peer must have authenticated.
pub(super) fn read_finished(tls: &mut Connection, flight: &[u8]) -> Result<Vec<u8>, DenyReason> {
    let data = read(tls, flight)?;
    if tls.is_handshaking() || tls.alpn_protocol() != Some(PROTOCOL) {
        return Err(HandshakeFailed);
    }
    Ok(data)
}

/// Our next flight, ending with `grant`. An empty one means that the peer's was incomplete.
pub(super) fn write(tls: &mut Connection, grant: Option<&Grant>) -> Result<Vec<u8>, DenyReason> {
    if let Some(grant) = grant {
        let bytes = grant.to_bytes().map_err(|_| DenyReason::BadGrant)?;
        tls.writer().write_all(&bytes).map_err(|_| HandshakeFailed)?;
    }
    let mut flight = Vec::new();
    while tls.wants_write() {
        tls.write_tls(&mut flight).map_err(|_| HandshakeFailed)?;
    }
    (1..=MAX_FLIGHT).contains(&flight.len()).then_some(flight).ok_or(HandshakeFailed)
}

pub(super) fn reason(error: rustls::Error) -> DenyReason {
    match error {
        rustls::Error::InvalidCertificate(CertificateError::Other(other)) => {
            other.0.downcast_ref().copied().unwrap_or(HandshakeFailed)
        }
        rustls::Error::NoCertificatesPresented => DenyReason::Unenrolled,
        rustls::Error::NoApplicationProtocol => DenyReason::Version,
        _ => HandshakeFailed,
    }
}

//! The node's side of its enrolment.

use std::net::IpAddr;
use std::path::PathBuf;

use authkey_cluster::config::{Config, EkChoice};
use authkey_cluster::wire::{JoinRequest, JoinToken, Refusal, Request, Response};
use authkey_io::file::{self, Access, FileError};
use authkey_proto::DenyReason::NoTpm;
use authkey_tpm::{EkKind, KeySeed, LoadedNodeKey, StoredEnrolment, Tpm};
use authkey_trust::enrol::EkCertificateFile;
use authkey_trust::mtls::ClientCredential;
use authkey_trust::{Fingerprint, Roots};

use crate::ask;
use crate::connection::{CallError, Connector, REQUEST_TIMEOUT};
use crate::error::Error;

const MAX_FILE_LEN: usize = 4096;
/// Its certificates must fit in a request.
const MAX_CERTIFICATE_FILE_LEN: usize = 10 << 10;

/// Has the TPM sign a credential for the authority, if it is the TPM that enrolled under this name.
pub fn credential(config: &Config) -> Result<Option<ClientCredential>, Error> {
    let name = config.agent.node_name()?;
    let Some(StoredEnrolment { record, seed, .. }) = load(config)? else { return Ok(None) };
    let mut key = load_key(config, &seed)?;
    if key.public() != record.node_key() || *record.name() != name {
        return Ok(None);
    }
    Ok(Some(ClientCredential::for_node(&name, record.node_key(), &mut key).map_err(tpm_failed)?))
}

/// Loads the node key that the TPM derives from `seed`.
pub fn load_key(config: &Config, seed: &KeySeed) -> Result<LoadedNodeKey, Refusal> {
    LoadedNodeKey::new(open_tpm(config)?, seed).map_err(tpm_failed)
}

/// The fingerprint of the endorsement key that this node enrols with.
pub fn endorsement_key(config: &Config) -> Result<Fingerprint, Refusal> {
    let mut tpm = open_tpm(config)?;
    let kind = ek_kind(config, certificate_file(config)?.as_ref(), &mut tpm)?;
    tpm.ek_fingerprint(kind).map_err(tpm_failed)
}

/// Enrols a new node key. Until that has succeeded, what is stored stays as it is.
///
/// It gives the addresses that the authority has for the node. A machine that runs no jobs offers
/// none. The caller holds the [state folder](crate::lock_state).
pub fn enrol(
    config: &Config,
    roots: &Roots,
    addresses: Vec<IpAddr>,
    token: Option<JoinToken>,
    on_ek: impl FnOnce(Fingerprint),
) -> Result<Vec<IpAddr>, Error> {
    let authority = config.cluster.authority.clone().ok_or(Error::NoAuthority)?;
    let name = config.agent.node_name()?;
    let (mut tpm, file) = (open_tpm(config)?, certificate_file(config)?);
    let seed = KeySeed::generate().map_err(tpm_failed)?;
    let kind = ek_kind(config, file.as_ref(), &mut tpm)?;
    let mut enrolling = tpm.enrol(kind, &seed).map_err(tpm_failed)?;
    let mut request = enrolling.request().map_err(tpm_failed)?;
    if let Some(EkCertificateFile { certificate, issuers, .. }) = file {
        request.ek_certificate = Some(certificate);
        if !issuers.is_empty() {
            request.ek_issuers = issuers;
        }
    }
    if let Ok(ek) = request.ek_fingerprint() {
        on_ek(ek);
    }

    let mut connection = Connector::new(authority.into(), roots, None)?.connect(REQUEST_TIMEOUT)?;
    let join = Request::Enrol(JoinRequest { name, addresses, token, request }.into());
    let challenge = ask!(connection, join, Response::Challenge(challenge) => challenge)?;
    let activate = Request::Activate(enrolling.activate(&challenge).map_err(tpm_failed)?);
    let Response::Enrolled(record, addresses) = connection.call(activate)? else {
        return Err(CallError::UnexpectedResponse.into());
    };
    drop(enrolling);
    let enrolled = StoredEnrolment { record, seed, is_new: true };
    let path = path(config);
    file::replace(&path, &enrolled.to_bytes().map_err(|why| FileError::new(&path, why))?)?;
    Ok(addresses)
}

pub fn load(config: &Config) -> Result<Option<StoredEnrolment>, FileError> {
    let path = path(config);
    let Some(bytes) = file::read_optional(&path, Access::Any, MAX_FILE_LEN)? else {
        return Ok(None);
    };
    let damaged = |why| FileError::new(&path, format_args!("{why}; remove it to enrol again"));
    StoredEnrolment::from_bytes(&bytes).map(Some).map_err(damaged)
}

pub fn tpm_failed(error: impl std::fmt::Display) -> Refusal {
    Refusal::new(NoTpm, error)
}

fn open_tpm(config: &Config) -> Result<Tpm, Refusal> {
    let mut tpm = Tpm::open(&config.agent.tpm).map_err(tpm_failed)?;
    tpm.unlock(Some(&config.agent.state)).map_err(tpm_failed)?;
    Ok(tpm)
}

fn certificate_file(config: &Config) -> Result<Option<EkCertificateFile>, Refusal> {
    let path = &config.agent.ek_certificate;
    let contents =
        file::read_optional(path, Access::Any, MAX_CERTIFICATE_FILE_LEN).map_err(tpm_failed)?;
    let why = "it is not an EK certificate in PEM or DER; fetch it again, or remove it";
    let parse = |contents: &[u8]| {
        EkCertificateFile::parse(contents).ok_or_else(|| tpm_failed(FileError::new(path, why)))
    };
    contents.map(|contents| parse(&contents)).transpose()
}

fn ek_kind(
    config: &Config,
    file: Option<&EkCertificateFile>,
    tpm: &mut Tpm,
) -> Result<EkKind, Refusal> {
    match config.agent.ek {
        Some(EkChoice::P256) => Ok(EkKind::P256),
        Some(EkChoice::P384) => Ok(EkKind::P384),
        Some(EkChoice::Rsa2048) => Ok(EkKind::Rsa2048),
        None => file
            .map(EkKind::certified_by)
            .map_or_else(|| tpm.preferred_ek().map_err(tpm_failed), Ok),
    }
}

fn path(config: &Config) -> PathBuf {
    config.agent.state.join("enrolment")
}

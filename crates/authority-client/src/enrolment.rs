//! The node's side of its enrolment.

use std::net::IpAddr;
use std::path::PathBuf;

use authkey_cluster::config::{Config, EkChoice};
use authkey_cluster::wire::{JoinRequest, JoinToken, Refusal, Request, Response};
use authkey_io::file::{self, Access, FileError};
use authkey_proto::DenyReason::NoTpm;
use authkey_tpm::{EkKind, KeySeed, LoadedNodeKey, StoredEnrolment, Tpm};
use authkey_trust::mtls::ClientCredential;
use authkey_trust::{Fingerprint, Roots};

use crate::ask;
use crate::connection::{CallError, Connector, REQUEST_TIMEOUT};
use crate::error::Error;

const MAX_FILE_LEN: usize = 4096;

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
    Tpm::open(&config.agent.tpm).and_then(|tpm| LoadedNodeKey::new(tpm, seed)).map_err(tpm_failed)
}

/// The fingerprint of the endorsement key that this node enrols with.
pub fn endorsement_key(config: &Config) -> Result<Fingerprint, authkey_tpm::Error> {
    let mut tpm = Tpm::open(&config.agent.tpm)?;
    let kind = ek_kind(config, &mut tpm)?;
    tpm.ek_fingerprint(kind)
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
    let mut tpm = Tpm::open(&config.agent.tpm).map_err(tpm_failed)?;
    let seed = KeySeed::generate().map_err(tpm_failed)?;
    let kind = ek_kind(config, &mut tpm).map_err(tpm_failed)?;
    let mut enrolling = tpm.enrol(kind, &seed).map_err(tpm_failed)?;
    let request = enrolling.request().map_err(tpm_failed)?;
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

fn ek_kind(config: &Config, tpm: &mut Tpm) -> Result<EkKind, authkey_tpm::Error> {
    match config.agent.ek {
        Some(EkChoice::P256) => Ok(EkKind::P256),
        Some(EkChoice::P384) => Ok(EkKind::P384),
        Some(EkChoice::Rsa2048) => Ok(EkKind::Rsa2048),
        None => tpm.preferred_ek(),
    }
}

fn path(config: &Config) -> PathBuf {
    config.agent.state.join("enrolment")
}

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
use crate::connection::{Connector, REQUEST_TIMEOUT};
use crate::error::Error;

const MAX_FILE: usize = 4096;

/// Has the TPM make what to show the authority, if it is the one that enrolled under this name.
pub fn credential(config: &Config) -> Result<Option<ClientCredential>, Error> {
    let (name, Some(StoredEnrolment { record, seed, .. })) =
        (config.agent.node_name()?, load(config)?)
    else {
        return Ok(None);
    };
    let (mut resident, key) = (load_key(config, &seed)?, record.node_key());
    if resident.public() != key || *record.name() != name {
        return Ok(None);
    }
    Ok(Some(ClientCredential::for_node(&name, key, &mut resident).map_err(tpm_failed)?))
}

/// Loads the node key that the TPM derives from `seed`.
pub fn load_key(config: &Config, seed: &KeySeed) -> Result<LoadedNodeKey, Refusal> {
    Tpm::open(&config.agent.tpm).and_then(|tpm| LoadedNodeKey::new(tpm, seed)).map_err(tpm_failed)
}

/// The fingerprint of the endorsement key that this node enrols with.
pub fn endorsement_key(config: &Config) -> Result<Fingerprint, authkey_tpm::Error> {
    let mut tpm = Tpm::open(&config.agent.tpm)?;
    let kind = kind(config, &mut tpm)?;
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
    learn_ek: impl FnOnce(Fingerprint),
) -> Result<Vec<IpAddr>, Error> {
    let authority = config.cluster.authority.clone().ok_or(Error::NoAuthority)?;
    let name = config.agent.node_name()?;
    let (seed, mut tpm) = (KeySeed::generate(), Tpm::open(&config.agent.tpm).map_err(tpm_failed)?);
    let (seed, kind) = (seed.map_err(tpm_failed)?, kind(config, &mut tpm).map_err(tpm_failed)?);
    let mut enrolling = tpm.enrol(kind, &seed).map_err(tpm_failed)?;
    let request = enrolling.request().map_err(tpm_failed)?;
    request.ek_fingerprint().into_iter().next().map(learn_ek);

    let exchange = || -> Result<_, Refusal> {
        let mut link = Connector::new(authority, roots, None)?.connect(REQUEST_TIMEOUT)?;
        let application = Request::Enrol(JoinRequest { name, addresses, token, request }.into());
        let challenge = ask!(link, application, Response::Challenge(it) => it)?;
        let response = Request::Activate(enrolling.activate(&challenge).map_err(tpm_failed)?);
        Ok(ask!(link, response, Response::Enrolled(record, addresses) => (record, addresses))?)
    };
    let (record, addresses) = { exchange }()?;
    drop(enrolling);
    let (path, enrolled) = (path(config), StoredEnrolment { record, seed, is_new: true });
    file::replace(&path, &enrolled.to_bytes().map_err(|why| FileError::new(&path, why))?)?;
    Ok(addresses)
}

/// The stored enrolment, if there is one.
pub fn load(config: &Config) -> Result<Option<StoredEnrolment>, FileError> {
    let path = path(config);
    let stored = file::read_optional(&path, Access::Any, MAX_FILE)?
        .map(|bytes| StoredEnrolment::from_bytes(&bytes));
    stored
        .transpose()
        .map_err(|why| FileError::new(&path, format_args!("{why}; remove it to enrol again")))
}

/// The refusal for a TPM that has failed.
pub fn tpm_failed(error: impl std::fmt::Display) -> Refusal {
    Refusal::new(NoTpm, error)
}

fn kind(config: &Config, tpm: &mut Tpm) -> Result<EkKind, authkey_tpm::Error> {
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

//! Reads the parts of the credentials from the settings and the site's configuration.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use authkey_audit::{AuditFile, Event, Origin, Record};
use authkey_io::{AgentClient, AgentError, SITE_AGENT, host, key_file, site};
use authkey_proto::{Key, Method, Methods, Secret};
use libfabric::{Errno, Result};

use crate::{log, settings};

pub const NEEDS_AGENT: &str = "shared keys need the tpm method; start the job with `authkey run -- \
                               COMMAND`, and leave tpm in FI_AUTHKEY_METHODS";

/// Who writes the audit trail.
pub enum Backend {
    /// The agent does, whenever `tpm` is among the methods.
    Agent { main: AgentClient, renewals: Box<AgentClient> },
    /// This process does. The secret only disguises the names of keys.
    File { file: Box<AuditFile>, origin: Origin, key_id_secret: Secret },
}

/// The methods that the environment lists and the site permits.
pub fn methods() -> Result<Methods> {
    let site = site::Config::load().map_err(unusable)?;
    let asked: Methods = match settings::METHODS.get() {
        Some(list) => list
            .to_string_lossy()
            .parse()
            .map_err(|why| unusable(format_args!("FI_AUTHKEY_METHODS: {why}")))?,
        None if settings::KEY_FILE.get().is_some() => Method::Key.into(),
        None => Method::Tpm.into(),
    };
    let methods = site.permitted(asked).map_err(unusable)?;
    if methods != asked {
        log::once(format_args!(
            "warning: FI_AUTHKEY_METHODS lists {asked}, but minimum_method in {} leaves {methods}",
            site::PATH
        ));
    }
    if methods.contains(Method::None) {
        log::once("warning: FI_AUTHKEY_METHODS lists none, so anyone can connect without proof");
    }
    Ok(methods)
}

/// The secret of the `key` method, if that is among `methods`.
pub fn secret(methods: Methods) -> Result<Option<Secret>> {
    if !methods.contains(Method::Key) {
        return Ok(None);
    }
    let Some(path) = settings::KEY_FILE.get() else {
        return Err(unusable(
            "the key method needs a key file; make one with `authkey keygen FILE` and set \
             FI_AUTHKEY_KEY_FILE, or use `authkey run --method key -- COMMAND`",
        ));
    };
    key_file::read(Path::new(&path)).map(Some).map_err(unusable)
}

pub fn default_key(methods: Methods) -> Result<Key> {
    let Some(text) = settings::DEFAULT_KEY.get() else { return Ok(Key::Default) };
    let invalid = |why: &dyn Display| unusable(format_args!("FI_AUTHKEY_DEFAULT_KEY: {why}"));
    let key = text.to_string_lossy().trim().parse().map_err(|why| invalid(&why))?;
    if !methods.contains(Method::Tpm) {
        return Err(invalid(&NEEDS_AGENT));
    }
    Ok(Key::Shared(key))
}

pub fn backend(methods: Methods, secret: Option<&Secret>) -> Result<Backend> {
    if !methods.contains(Method::Tpm) {
        return audit_file(secret);
    }
    match AgentClient::connect(&agent_socket()) {
        Ok(main) => Ok(Backend::Agent { renewals: main.renewal_client().into(), main }),
        Err(error @ AgentError::Refused(_)) => Err(unusable(error)),
        Err(error @ AgentError::Unreachable(..)) => Err(unusable(format_args!(
            "{error}; start the job with `authkey run -- COMMAND`, or set FI_AUTHKEY_KEY_FILE \
             to a key from `authkey keygen FILE`"
        ))),
    }
}

fn audit_file(secret: Option<&Secret>) -> Result<Backend> {
    let job = settings::JOB.get().map(|name| name.to_string_lossy().parse()).transpose();
    let job = job.map_err(|why| unusable(format_args!("FI_AUTHKEY_JOB: {why}")))?;
    let origin = Origin { job, uid: host::uid(), node: host::node_name() };
    let path = match settings::AUDIT.get() {
        Some(path) => PathBuf::from(path),
        None => host::state_folder()
            .map_err(|why| {
                unusable(format_args!("{why}, or name an audit file in FI_AUTHKEY_AUDIT"))
            })?
            .join(format!("audit/{}.jsonl", origin.node)),
    };
    let unwritable = |why| {
        unusable(format_args!(
            "the audit file {path:?} can't be written: {why}; name another in FI_AUTHKEY_AUDIT"
        ))
    };
    let file = AuditFile::open(&path).map_err(unwritable)?;
    file.write(Record::new(SystemTime::now(), Event::Open, &origin)).map_err(unwritable)?;
    let key_id_secret = match secret {
        Some(secret) => secret.clone(),
        None => Secret::new(host::random()?),
    };
    Ok(Backend::File { file: Box::new(file), origin, key_id_secret })
}

fn agent_socket() -> PathBuf {
    let named = settings::HOST_AGENT.get().or_else(|| settings::AGENT.get());
    named.map_or_else(|| SITE_AGENT.into(), PathBuf::from)
}

/// The addresses in this node's certificate, if an agent knows of one. Nothing is audited.
pub fn certified_addresses() -> Option<Vec<IpAddr>> {
    authkey_io::certified_addresses(&agent_socket()).ok().filter(|all| !all.is_empty())
}

/// Explains why there is no usable credential, and gives the error for that.
pub fn unusable(why: impl Display) -> Errno {
    log::error(Errno::NOKEY, why)
}

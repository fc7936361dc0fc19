//! What the `authkey` program does without starting an enforcer.

use std::time::{Instant, SystemTime};

use authkey_audit::ChainHead;
use authkey_authority_client::{
    CallError, Connection, Connector, Error as ClientError, REQUEST_TIMEOUT, ask, enrolment,
    lock_state,
};
use authkey_cluster::config::Config;
use authkey_cluster::wire::{EnforcerRequest, JoinToken, NodeRequest, Refusal, Response};
use authkey_filter::Paths;
use authkey_io::file_lock;
use authkey_proto::DenyReason;

use crate::cache::CachedState;
use crate::clock_offset::ClockOffset;
use crate::policy::ResolvedPolicy;
use crate::{Error, settings};

/// Gives the rules that the enforcer would put in force now, and changes nothing. If the authority
/// can't be asked, it gives those that the enforcer would start with, and the reason.
pub fn dry_run(config: &Config) -> Result<(String, Option<ClientError>), Error> {
    let backend = settings::backend(&config.enforcer)?;
    let mut paths = Paths::new();
    let (policy, offset) = match fetch_policy(config) {
        Ok(fetched) => fetched,
        Err(why) => {
            let bindings =
                CachedState::load(config).map(|cache| cache.bindings).unwrap_or_default();
            let layout = settings::layout(config, &bindings)?;
            return Ok((backend.render(&layout, &paths), Some(why)));
        }
    };
    let layout = settings::layout(config, &policy.bindings())?;
    for port in &config.enforcer.ports {
        if let Some(access) = policy.access(port, offset, SystemTime::now()) {
            paths.extend(access.paths(port, &layout));
        }
    }
    Ok((backend.render(&layout, &paths), None))
}

/// Takes away the rules of an enforcer that is not running, which leaves its ports unguarded. Gives
/// whether there were any.
pub fn remove(config: &Config) -> Result<bool, Error> {
    let _lock = lock_state(config)?;
    Ok(settings::backend(&config.enforcer)?.remove()?)
}

/// Ends the overdue paths that the kernel can't end by itself, unless the enforcer is running. They
/// may be left from other settings, so this also works with no configuration or state folder.
pub fn expire(config: Option<&Config>) -> Result<(), Error> {
    let shared_lock = config.map(|config| file_lock::share_folder(&config.agent.state));
    if let Some(Ok(None)) = shared_lock {
        return Ok(());
    }
    Ok(authkey_filter::remove_expired_rules()?)
}

/// Enrols an enforcer that is not running.
pub fn enrol(config: &Config, token: Option<JoinToken>) -> Result<(), ClientError> {
    let _lock = lock_state(config)?;
    enrolment::enrol(config, &CachedState::load(config)?.roots, Vec::new(), token, |_| {}).map(drop)
}

/// The heads of this enforcer's audit trail that the authority has kept.
pub fn heads(config: &Config) -> Result<Vec<ChainHead>, ClientError> {
    Ok(ask!(connect(config)?, NodeRequest::Heads, Response::Heads(heads) => heads)?)
}

fn fetch_policy(config: &Config) -> Result<(ResolvedPolicy, ClockOffset), ClientError> {
    let mut connection = connect(config)?;
    let asked = Instant::now();
    let Response::FilterPolicy(policy, addresses, _, time) =
        connection.call(EnforcerRequest::Fetch)?
    else {
        return Err(CallError::UnexpectedResponse.into());
    };
    let mut offset = ClockOffset::default();
    offset.update(time, SystemTime::now() - asked.elapsed());
    Ok((ResolvedPolicy::new(policy, addresses, None)?, offset))
}

fn connect(config: &Config) -> Result<Connection, ClientError> {
    let authority = config.cluster.authority.clone().ok_or(ClientError::NoAuthority)?;
    let unenrolled = || Refusal::new(DenyReason::NotAdmitted, "this enforcer has not enrolled yet");
    let credential = enrolment::credential(config)?.ok_or_else(unenrolled)?;
    let roots = CachedState::load(config)?.roots;
    Ok(Connector::new(authority.into(), &roots, Some(&credential))?.connect(REQUEST_TIMEOUT)?)
}

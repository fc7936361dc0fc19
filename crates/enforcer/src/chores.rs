//! What is done once, from the command line.

use std::time::{Instant, SystemTime};

use authkey_audit::ChainHead;
use authkey_authority_client::{
    CallError, Connection, Connector, Error as ClientError, REQUEST_TIMEOUT, ask, enrolment,
    lock_state,
};
use authkey_cluster::config::Config;
use authkey_cluster::pem;
use authkey_cluster::wire::{EnforcerRequest, JoinToken, NodeRequest, Refusal, Response};
use authkey_filter::{Backend, Flower, Offload, Paths};
use authkey_io::file_lock;
use authkey_net::Interface;
use authkey_proto::DenyReason;

use crate::lag::{Lag, Reading};
use crate::memory::Memory;
use crate::policy::ResolvedPolicy;
use crate::{Error, settings};

/// The rules that the enforcer would put in force now. It changes nothing.
///
/// If the authority can't be asked, they are those that it would start with, and this says why.
pub fn dry_run(config: &Config) -> Result<(String, Option<ClientError>), Error> {
    let backend = settings::backend(&config.enforcer)?;
    let (policy, lag) = match peek(config) {
        Ok(heard) => heard,
        Err(why) => {
            let bindings = remember(config).map(|memory| memory.bindings).unwrap_or_default();
            let layout = settings::layout(&config.enforcer, &bindings)?;
            return Ok((backend.render(&layout, &Paths::new()), Some(why)));
        }
    };
    let (layout, now) =
        (settings::layout(&config.enforcer, &policy.bindings())?, SystemTime::now());
    let paths = |port: &Interface| Some(policy.post(port, lag, now)?.paths(port, &layout));
    let paths = config.enforcer.ports.iter().filter_map(paths).flatten().collect();
    Ok((backend.render(&layout, &paths), None))
}

/// Takes away the rules of an enforcer that is not running, which leaves its ports unguarded.
pub fn remove(config: &Config) -> Result<(), Error> {
    let _lock = lock_state(config)?;
    Ok(settings::backend(&config.enforcer)?.remove()?)
}

/// Ends the overdue paths that the kernel can't end by itself, unless the enforcer is running.
///
/// They may be left from other settings, so this needs none, and no folder for the state.
pub fn expire(config: Option<&Config>) -> Result<(), Error> {
    match config.map(|config| file_lock::share_folder(&config.agent.state)) {
        Some(Ok(None)) => Ok(()),
        _visit => Ok(Flower::new(Offload::Off).expire()?),
    }
}

/// Enrols an enforcer that is not running.
pub fn enrol(config: &Config, token: Option<JoinToken>) -> Result<(), ClientError> {
    let _lock = lock_state(config)?;
    enrolment::enrol(config, &remember(config)?.roots, Vec::new(), token, |_| {}).map(drop)
}

/// What the authority has kept of this enforcer's audit trail.
pub fn heads(config: &Config) -> Result<Vec<ChainHead>, ClientError> {
    let heads = ask!(dial(config)?, NodeRequest::Heads, Response::Heads(heads) => heads);
    Ok(heads.map_err(Refusal::from)?)
}

fn peek(config: &Config) -> Result<(ResolvedPolicy, Lag), ClientError> {
    let hear = |mut link: Connection| -> Result<_, CallError> {
        let (request, asked) = (EnforcerRequest::Fetch, Instant::now());
        let (orders, crews, time) =
            ask!(link, request, Response::FilterPolicy(a, b, c) => (a, b, c))?;
        let mut lag = Lag::default();
        lag.observe(Reading(time, asked), SystemTime::now());
        Ok((ResolvedPolicy::new(orders, crews, None)?, lag))
    };
    Ok(hear(dial(config)?).map_err(Refusal::from)?)
}

fn remember(config: &Config) -> Result<Memory, ClientError> {
    Ok(Memory::load(&config.agent.state, pem::read_roots(&config.cluster.root)?))
}

fn dial(config: &Config) -> Result<Connection, ClientError> {
    let authority = config.cluster.authority.clone().ok_or(ClientError::NoAuthority)?;
    let unenrolled = || Refusal::new(DenyReason::NotAdmitted, "this enforcer has not enrolled yet");
    let credential = enrolment::credential(config)?.ok_or_else(unenrolled)?;
    let dialler = Connector::new(authority, &remember(config)?.roots, Some(&credential));
    Ok(dialler.and_then(|dialler| dialler.connect(REQUEST_TIMEOUT)).map_err(Refusal::from)?)
}

//! What is done once, from the command line.

use std::time::{Instant, SystemTime};

use authkey_agent::site;
use authkey_cluster::config::Config;
use authkey_cluster::wire::{EnforcerRequest, NodeRequest, Refusal, Response, Token};
use authkey_cluster::{CallError, Dialler, Link, ask, files};
use authkey_filter::{Backend, Flower, Interface, Offload, Paths};
use authkey_monitor::Head;
use authkey_proto::DenyReason;

use crate::lag::{Lag, Reading};
use crate::listener::PATIENCE;
use crate::memory::Memory;
use crate::policy::Policy;
use crate::{Error, settings};

/// The rules that the enforcer would put in force now. It changes nothing.
///
/// If the authority can't be asked, they are those that it would start with, and this says why.
pub fn dry_run(config: &Config) -> Result<(String, Option<site::Error>), Error> {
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
    let _lock = site::take_state(config)?;
    Ok(settings::backend(&config.enforcer)?.remove()?)
}

/// Ends the overdue paths that the kernel can't end by itself, unless the enforcer is running.
///
/// They may be left from other settings, so this needs none, and no folder for the state.
pub fn expire(config: Option<&Config>) -> Result<(), Error> {
    match config.map(|config| files::visit(&config.agent.state)) {
        Some(Ok(None)) => Ok(()),
        _visit => Ok(Flower::new(Offload::Off).expire()?),
    }
}

/// Enrols an enforcer that is not running.
pub fn enrol(config: &Config, token: Option<Token>) -> Result<(), site::Error> {
    let _lock = site::take_state(config)?;
    site::enrol_unaddressed(config, &remember(config)?.roots, token)
}

/// What the authority has kept of this enforcer's audit trail.
pub fn heads(config: &Config) -> Result<Vec<Head>, site::Error> {
    let heads = ask!(dial(config)?, NodeRequest::Heads, Response::Heads(heads) => heads);
    Ok(heads.map_err(Refusal::from)?)
}

fn peek(config: &Config) -> Result<(Policy, Lag), site::Error> {
    let hear = |mut link: Link| -> Result<_, CallError> {
        let (request, asked) = (EnforcerRequest::Peek, Instant::now());
        let (orders, crews, time) = ask!(link, request, Response::Orders(a, b, c) => (a, b, c))?;
        let mut lag = Lag::default();
        lag.observe(Reading(time, asked), SystemTime::now());
        Ok((Policy::new(orders, crews, None)?, lag))
    };
    Ok(hear(dial(config)?).map_err(Refusal::from)?)
}

fn remember(config: &Config) -> Result<Memory, site::Error> {
    Ok(Memory::load(&config.agent.state, files::roots(&config.cluster.root)?))
}

fn dial(config: &Config) -> Result<Link, site::Error> {
    let authority = config.cluster.authority.clone().ok_or(site::Error::NoAuthority)?;
    let unenrolled = || Refusal::new(DenyReason::NotAdmitted, "this enforcer has not enrolled yet");
    let credential = site::credential(config)?.ok_or_else(unenrolled)?;
    let dialler = Dialler::new(authority, &remember(config)?.roots, Some(&credential));
    Ok(dialler.and_then(|dialler| dialler.dial(PATIENCE)).map_err(Refusal::from)?)
}

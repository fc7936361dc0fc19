//! Where a job here would get its proofs, and whether it can.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use authkey_cluster::config::Config;
use authkey_io::{AgentError, KeyClient, SITE_AGENT, host, key_file, site};
use authkey_proto::{Method, Methods};
use tempfile::TempDir;

use super::setting::var;
use super::{Bounds, Finding, Level, Setting, cluster, embedded};
use crate::admin::Admin;
use crate::desk::named_agent;

/// Also gives a state folder for trials, if a job here would have an agent of its own.
pub fn examine(
    setting: Setting,
    config: &Config,
    admin: Arc<Admin>,
    bounds: &Bounds,
) -> (Vec<Finding>, Option<TempDir>) {
    let (ours, theirs) = (config.clone(), config.clone());
    let authority = bounds.start(1, move |_| cluster::authority(&admin, &theirs));
    let local = bounds.start(1, move |_| match setting {
        Setting::Job => in_job(&ours),
        Setting::Shell => outside(&ours),
    });
    let is_cluster = config.cluster.authority.is_some() || config.agent.socket.exists();
    let is_embedded = setting == Setting::Shell && (!is_cluster || var("AUTHKEY_HOME").is_some());
    let private = is_embedded
        .then(|| (bounds.start(1, |_| embedded::state()), bounds.start(1, embedded::tpm)));

    let mut findings = local.wait().unwrap_or_else(|why| vec![Finding::late("agent", why)]);
    let mut home = None;
    if let Some((state, tpm)) = private {
        findings.push(state.wait().unwrap_or_else(|why| Finding::late("state", why)));
        let (finding, folder) = tpm.wait().unwrap_or_else(|why| (Finding::late("tpm", why), None));
        findings.push(finding);
        home = folder;
    }
    findings.extend(authority.wait().unwrap_or_else(|why| vec![Finding::late("authority", why)]));
    (findings, home)
}

fn outside(config: &Config) -> Vec<Finding> {
    let mut findings = cluster::node(config);
    // `authkey key` and `authkey run --hosts` would go there.
    findings.extend(named_agent().filter(|it| *it != config.agent.socket).map(|it| job(&it)));
    findings
}

fn in_job(config: &Config) -> Vec<Finding> {
    let methods = match methods() {
        Ok(methods) => methods,
        Err(finding) => return vec![finding],
    };
    let mut findings = vec![match methods.contains(Method::None) {
        true => Finding::warning(
            "methods",
            format_args!("{methods}: with none, anyone can connect without proof"),
            "take none out of FI_AUTHKEY_METHODS",
        ),
        false => Finding::ok("methods", methods),
    }];
    findings.extend(methods.contains(Method::Key).then(key));
    if !methods.contains(Method::Tpm) {
        findings.push(audit());
        return findings;
    }
    let socket = named_agent().unwrap_or(SITE_AGENT.into());
    if socket == config.agent.socket {
        let node = cluster::node(config);
        let is_silent = node.first().is_some_and(|it| it.level == Level::Problem);
        findings.extend(node);
        if is_silent {
            return findings;
        }
    }
    findings.push(job(&socket));
    findings
}

/// Those that the provider would accept.
fn methods() -> Result<Methods, Finding> {
    let asked = match var("FI_AUTHKEY_METHODS") {
        Some(list) => list.parse().map_err(|why| {
            let detail = format!("FI_AUTHKEY_METHODS: {why}");
            Finding::problem("methods", detail, "set it to tpm or key, or unset it")
        })?,
        None if var("FI_AUTHKEY_KEY_FILE").is_some() => Method::Key.into(),
        None => Method::Tpm.into(),
    };
    // A broken configuration has a finding of its own.
    let permitted = site::Config::load().unwrap_or_default().permitted(asked);
    permitted.map_err(|error| Finding::from_error("methods", error, "use the tpm method"))
}

fn key() -> Finding {
    let fix = "make one with `authkey keygen FILE`, and set FI_AUTHKEY_KEY_FILE";
    let Some(path) = var("FI_AUTHKEY_KEY_FILE") else {
        return Finding::problem("key", "the key method needs a key file", fix);
    };
    match key_file::read(path.as_ref()) {
        Ok(_) => Finding::ok("key", path),
        Err(error) => Finding::from_error("key", error, fix),
    }
}

/// The file that the provider writes when there is no agent.
fn audit() -> Finding {
    let default =
        || host::state_folder().map(|it| it.join(format!("audit/{}.jsonl", host::node_name())));
    let path = var("FI_AUTHKEY_AUDIT").map(PathBuf::from).map_or_else(default, Ok);
    let fix = "name another file in FI_AUTHKEY_AUDIT";
    match path.map(|path| (embedded::writable(&path), path)) {
        Ok((Ok(()), path)) if !path.is_dir() => Finding::ok("audit", path.display()),
        Ok((outcome, path)) => {
            let why = outcome.err().map_or("it is a folder".into(), |why| why.to_string());
            Finding::problem("audit", format_args!("{path:?} can't be written: {why}"), fix)
        }
        Err(error) => Finding::from_error("audit", error, fix),
    }
}

/// Asks as `authkey key` does, which doesn't count as the job's use of the provider.
fn job(socket: &Path) -> Finding {
    match KeyClient::connect(socket).as_ref().map(KeyClient::job) {
        Ok(Some(job)) => {
            Finding::ok("job", format_args!("the agent at {} serves job {job}", socket.display()))
        }
        Ok(None) => Finding::problem(
            "job",
            "the agent has no grant for this process",
            "start it with srun or sbatch in a partition that has authkey on, or with `authkey \
             run`; if you did, have the administrator run `authkey doctor` on the authority's host",
        ),
        Err(error @ AgentError::Unreachable(..)) => Finding::problem(
            "agent",
            error,
            "start the job with `authkey run -- COMMAND`, and keep that alive; if its job has \
             ended, unset FI_AUTHKEY_AGENT",
        ),
        Err(error) => Finding::from_error("job", error, "start the job again"),
    }
}

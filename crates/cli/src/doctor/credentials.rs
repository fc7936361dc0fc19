//! Where a job here would get its proofs, and whether it can.

use std::path::Path;

use authkey_cluster::config::Config;
use authkey_io::{AgentError, KeyClient, SITE_AGENT, host, key_file, site};
use authkey_proto::{Method, Methods};
use tempfile::TempDir;

use super::context::Context;
use super::finding::Finding;
use super::runner::Runner;
use super::{cluster, embedded};
use crate::admin::Admin;
use crate::agent;
use crate::input::{path_var, var};

/// Also gives a state folder for the trial job, if a job here would have an agent of its own.
pub fn check(
    context: Context,
    config: &Config,
    admin: Admin,
    runner: &Runner,
) -> (Vec<Finding>, Option<TempDir>) {
    let copy = config.clone();
    let authority = runner.start("authority", 1, move |_| cluster::authority(&admin, &copy));
    let copy = config.clone();
    let agent = runner.start("agent", 1, move |_| match context {
        Context::Job => in_job(&copy),
        Context::Shell => outside_job(&copy),
    });
    let is_cluster = config.cluster.authority.is_some() || config.agent.socket.exists();
    let is_embedded = context == Context::Shell && (!is_cluster || var("AUTHKEY_HOME").is_some());
    let state = is_embedded.then(|| runner.start("state", 1, |_| embedded::check_state()));
    let tpm = is_embedded.then(|| runner.start("tpm", 1, embedded::check_tpm));

    let mut findings = agent.wait().unwrap_or_else(|late| vec![late]);
    findings.extend(state.map(|state| state.wait().unwrap_or_else(|late| late)));
    let (tpm, home) = tpm.map(|tpm| tpm.wait().unwrap_or_else(|late| (late, None))).unzip();
    findings.extend(tpm);
    findings.extend(authority.wait().unwrap_or_else(|late| vec![late]));
    (findings, home.flatten())
}

fn outside_job(config: &Config) -> Vec<Finding> {
    let mut findings = cluster::node(config);
    // `authkey key` and `authkey run --hosts` would ask the agent that the environment names.
    let other = agent::socket_from_environment().filter(|socket| *socket != config.agent.socket);
    findings.extend(other.as_deref().map(check_job));
    findings
}

fn in_job(config: &Config) -> Vec<Finding> {
    let methods = match methods() {
        Ok(methods) => methods,
        Err(finding) => return vec![finding],
    };
    let mut findings = vec![if methods.contains(Method::None) {
        let detail = format!("{methods}: with none, anyone can connect without proof");
        Finding::warning("methods", detail, "take none out of FI_AUTHKEY_METHODS")
    } else {
        Finding::ok("methods", methods)
    }];
    findings.extend(methods.contains(Method::Key).then(check_key_file));
    if !methods.contains(Method::Tpm) {
        findings.push(check_audit_file());
        return findings;
    }
    let socket = agent::socket_from_environment().unwrap_or(SITE_AGENT.into());
    let node = if socket == config.agent.socket { cluster::node(config) } else { Vec::new() };
    let is_unreachable = node.first().is_some_and(Finding::is_problem);
    findings.extend(node);
    if !is_unreachable {
        findings.push(check_job(&socket));
    }
    findings
}

/// The methods that the provider would accept.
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

fn check_key_file() -> Finding {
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
fn check_audit_file() -> Finding {
    let fix = "name another file in FI_AUTHKEY_AUDIT";
    let path = match (path_var("FI_AUTHKEY_AUDIT"), host::state_folder()) {
        (Some(path), _) => path,
        (None, Ok(state)) => state.join(format!("audit/{}.jsonl", host::node_name())),
        (None, Err(error)) => return Finding::from_error("audit", error, fix),
    };
    let why = match embedded::writable(&path) {
        Ok(()) if !path.is_dir() => return Finding::ok("audit", path.display()),
        Ok(()) => "it is a folder".into(),
        Err(why) => why.to_string(),
    };
    Finding::problem("audit", format_args!("{path:?} can't be written: {why}"), fix)
}

/// Asks as `authkey key` does, which doesn't count as the job's use of the provider.
fn check_job(socket: &Path) -> Finding {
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

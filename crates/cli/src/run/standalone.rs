//! `authkey run` with an agent or a key of its own.

use std::io;
use std::path::{self, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow, ensure};
use authkey_audit::{AuditFile, Event, Origin, Record};
use authkey_io::{host, key_file};
use authkey_proto::JobId;

use super::background::{self, Background, Task};
use super::tally::Trail;
use super::{Ending, Method, Run, ssh, verdict};
use crate::desk::home;
use crate::environment::Secret;
use crate::say;

/// `name` is this run's own.
pub fn run(mut run: Run, job: JobId, name: &str) -> Result<Ending> {
    if let Some(theirs) = &run.args.joining {
        check_shared(theirs)?;
    }
    let (trail, log) = open_audit(run.args.audit.clone(), name)?;
    let (secret, agent) = match run.args.method {
        Method::Key => (make_key(&run, &job)?, None),
        Method::Tpm => {
            let socket = run.private.path().join("agent.sock");
            let task = Task::Agent(background::Agent {
                job: job.clone(),
                socket: socket.clone().into(),
                audit: trail.path().into(),
                tpm: run.args.tpm.clone(),
                grant_lifetime: run.args.grant_lifetime,
                key: run.args.key,
            });
            match Background::start(&task, &mut run.supervisor)? {
                Ok(agent) => (Secret::Agent(socket), Some(agent)),
                Err(ending) => return Ok(ending),
            }
        }
    };
    if let Some(agent) = agent.as_ref().filter(|_| run.is_first()) {
        say(format_args!("job {job} uses {}", agent.answer));
    }

    let mut environment = run.environment(&job, &secret)?;
    environment.set("FI_AUTHKEY_AUDIT", Some(trail.path()));
    if agent.is_some() {
        let home = home()?;
        let options =
            run.joining_options(&job, &home.authority()?.root().fingerprint().to_string());
        ssh::take_over(&mut environment, run.private.path(), Some(home.path()), options)?;
    }
    let origin = Origin { job: Some(job.clone()), uid: host::uid(), node: host::node_name() };
    let audit = |detail: &str| {
        let record = Record::new(SystemTime::now(), Event::Unprotected, &origin).detailed(detail);
        Ok(log.write(record)?)
    };
    verdict::announce_allowed(&run, &audit)?;
    let mut outcome = match run.launch(&environment) {
        Ok(outcome) => outcome,
        Err(ending) => return Ok(ending),
    };
    // The agent writes its last records as it stops.
    drop(agent);

    match trail.tally(&job) {
        Ok(tally) => outcome.hosts[0].tally = tally,
        Err(error) => say(format_args!("cannot read back {:?}: {error}", trail.path())),
    }
    if !run.is_first() {
        return Ok(ssh::send_reports(&outcome));
    }
    let tally = outcome.total();
    let ending = verdict::judge(&run, &outcome, tally.used, &audit);
    let is_local = run.choices.shm && outcome.hosts.len() == 1;
    if ending == Ending::Status(0) && tally.used && tally.is_empty() && is_local {
        say("there was no connection to protect: ranks on one host talk through shared memory, \
             unless you pass --no-shm");
    }
    let others =
        if outcome.hosts.len() > 1 { "; `authkey audit` has the other hosts'" } else { "" };
    say(format_args!("job {job}: {tally}; audit trail in {}{others}", trail.path().display()));
    Ok(ending)
}

/// Refuses to join a job whose first host has another state folder at the same path.
fn check_shared(theirs: &str) -> Result<()> {
    let folder = host::state_folder()?;
    // Opening what is missing would create it.
    let is_same = folder.join("authority").exists()
        && home()?.authority()?.root().fingerprint().to_string() == theirs;
    ensure!(
        is_same,
        "{} doesn't share the state folder {folder:?} with the job's first host; set AUTHKEY_HOME \
         to a folder that all the hosts share",
        host::node_name()
    );
    Ok(())
}

fn make_key(run: &Run, job: &JobId) -> Result<Secret> {
    let path = run.private.path().join("key");
    key_file::create(&path)
        .map_err(|error| anyhow!("cannot write the job's key: {error}; set TMPDIR"))?;
    say(format_args!("job {job} uses a fresh key"));
    Ok(Secret::KeyFile(path))
}

fn open_audit(path: Option<PathBuf>, run: &str) -> Result<(Trail, AuditFile)> {
    let (path, remedy) = match path {
        Some(path) => (path, "name another with --audit"),
        None => (
            home()?.audit_folder()?.join(format!("{run}.jsonl")),
            "mend that, or set AUTHKEY_HOME to another folder",
        ),
    };
    // The job's processes may change folder.
    let open = || {
        let path = path::absolute(&path)?;
        let log = AuditFile::open(&path)?;
        io::Result::Ok((Trail::start(path)?, log))
    };
    open().map_err(|error| anyhow!("cannot use the audit file {path:?}: {error}; {remedy}"))
}

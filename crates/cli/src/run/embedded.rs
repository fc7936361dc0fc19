//! `authkey run` in embedded mode, with an agent or a key of its own.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::{self, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow, ensure};
use authkey_audit::{AuditFile, Event, Origin, Record};
use authkey_io::{host, key_file};
use authkey_proto::JobId;

use super::args::Method;
use super::background::{Background, Task};
use super::counts::ConnectionCounts;
use super::job_run::JobRun;
use super::supervisor::Exit;
use super::{report, ssh, verdict};
use crate::environment::Credentials;
use crate::key_service::open_home;
use crate::output::say;

/// `run_name` names this run's audit file. Several runs may share one `job`.
pub fn run(mut run: JobRun, job: JobId, run_name: &str) -> Result<Exit> {
    if let Some(authority) = &run.args.joining {
        check_shared(authority)?;
    }
    let (audit_path, writer, reader) = open_audit(run.args.audit.clone(), run_name)?;
    let mut agent = None;
    let credentials = match run.args.method {
        Method::Key => make_key(&run, &job)?,
        Method::Tpm => {
            let socket = run.private_folder.path().join("agent.sock");
            let task = Task::Agent {
                job: job.clone(),
                socket: socket.clone().into(),
                audit: audit_path.clone().into(),
                tpm: run.args.tpm.clone(),
                grant_lifetime: run.args.grant_lifetime,
                key: run.args.key,
            };
            let started = agent.insert(Background::start(&task, &mut run.supervisor)?);
            if run.is_first_host() {
                say!("job {job} uses {}", started.answer);
            }
            Credentials::Agent(socket)
        }
    };

    let mut environment = run.environment(&job, &credentials)?;
    environment.set("FI_AUTHKEY_AUDIT", Some(&audit_path));
    if agent.is_some() {
        let home = open_home()?;
        let authority = home.authority()?.root().fingerprint().to_string();
        let options = run.joining_options(&job, &authority);
        ssh::install_wrapper(
            &mut environment,
            run.private_folder.path(),
            Some(home.path()),
            options,
        )?;
    }
    let origin = Origin { job: Some(job.clone()), uid: host::uid(), node: host::node_name() };
    let audit = |detail: &str| {
        let record = Record::new(SystemTime::now(), Event::Unprotected, &origin).detailed(detail);
        Ok(writer.write(record)?)
    };
    verdict::announce_allowed(&run, &audit)?;
    let mut outcome = run.execute(environment)?;
    // The agent writes its last records as it stops.
    drop(agent);

    match ConnectionCounts::read(&reader, &job) {
        Ok(counts) => outcome.hosts[0].counts = counts,
        Err(error) => say!("cannot read back {audit_path:?}: {error}"),
    }
    if !run.is_first_host() {
        return Ok(report::send(&outcome));
    }
    let counts =
        ConnectionCounts::sum(outcome.hosts.iter().map(|host| (&*host.node, &host.counts)));
    let exit = verdict::decide(&run, &outcome, counts.used, &audit);
    let is_local = outcome.hosts.len() == 1;
    if exit == Exit::Status(0) && counts.used && counts.is_empty() && is_local && run.transports.shm
    {
        say!(
            "there was no connection to protect: ranks on one host talk through shared memory, \
             unless you pass --no-shm"
        );
    }
    let others = if is_local { "" } else { "; `authkey audit` has the other hosts'" };
    say!("job {job}: {counts}; audit trail in {}{others}", audit_path.display());
    Ok(exit)
}

/// Refuses to join a job whose first host has another state folder at the same path.
fn check_shared(authority: &str) -> Result<()> {
    let folder = host::state_folder()?;
    // Opening what is missing would create it.
    let is_same = folder.join("authority").exists()
        && open_home()?.authority()?.root().fingerprint().to_string() == authority;
    ensure!(
        is_same,
        "{} doesn't share the state folder {folder:?} with the job's first host; set AUTHKEY_HOME \
         to a folder that all the hosts share",
        host::node_name()
    );
    Ok(())
}

fn make_key(run: &JobRun, job: &JobId) -> Result<Credentials> {
    let path = run.private_folder.path().join("key");
    key_file::create(&path)
        .map_err(|error| anyhow!("cannot write the job's key: {error}; set TMPDIR"))?;
    say!("job {job} uses a fresh key");
    Ok(Credentials::KeyFile(path))
}

/// Gives the audit file's path, a writer, and a reader that is at the file's present end.
fn open_audit(path: Option<PathBuf>, run: &str) -> Result<(PathBuf, AuditFile, File)> {
    let (path, remedy) = match path {
        Some(path) => (path, "name another with --audit"),
        None => (
            open_home()?.audit_folder()?.join(format!("{run}.jsonl")),
            "mend that, or set AUTHKEY_HOME to another folder",
        ),
    };
    // The job's processes may change their working folder.
    let open = || {
        let path = path::absolute(&path)?;
        let writer = AuditFile::open(&path)?;
        let mut reader = File::open(&path)?;
        reader.seek(SeekFrom::End(0))?;
        io::Result::Ok((path, writer, reader))
    };
    open().map_err(|error| anyhow!("cannot use the audit file {path:?}: {error}; {remedy}"))
}

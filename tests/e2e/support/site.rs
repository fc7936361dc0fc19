//! One user's state folder, and the ways to start a process under some credential.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use authkey_agent::embedded::{EmbeddedAgent, Home, Options, TpmChoice};
use authkey_audit::{AuditFile, Event, Record};
use authkey_io::host;
use authkey_proto::DenyReason;
use authkey_tpm::SwtpmState;
use tempfile::TempDir;

use super::lock::lock_folder;
use super::{Answer, Peer, Stack, address, built, core, eventually, program, run};

pub struct Site {
    scratch: TempDir,
    pub tpm: TpmChoice,
}

impl Site {
    /// A site on the members' TPM.
    pub fn new() -> Self {
        match env::var_os("AUTHKEY_TEST_TPM") {
            Some(device) => {
                Self { scratch: TempDir::new().unwrap(), tpm: TpmChoice::Device(device.into()) }
            }
            None => Self::with_software_tpm(&manufactured("members")),
        }
    }

    /// A site on a different TPM.
    pub fn elsewhere() -> Self {
        Self::with_software_tpm(
            &env::var_os("AUTHKEY_TEST_SWTPM")
                .map_or_else(|| manufactured("others"), PathBuf::from),
        )
    }

    fn with_software_tpm(state: &Path) -> Self {
        let site = Self { scratch: TempDir::new().unwrap(), tpm: TpmChoice::Software };
        site.add_tpm(&host::node_name(), state);
        site
    }

    /// A site whose state folder the hosts of `scripts/two-hosts` share too.
    pub fn with_two_hosts() -> Self {
        let site = Self::new();
        site.add_tpm("a", &manufactured("members"));
        site.add_tpm("b", &manufactured("others"));
        site
    }

    fn add_tpm(&self, node: &str, state: &Path) {
        let node = self.home().join("nodes").join(node);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&node).unwrap();
        run(Command::new("cp").args(["-rT", "--preserve=mode"]).arg(state).arg(node.join("swtpm")))
            .succeeded();
    }

    /// How many of `job`'s connections the hosts `a` and `b` both allowed, each with the other proved.
    pub fn connections_between_hosts(&self, job: &Job) -> usize {
        let with = |peer: &str, records: Vec<Record>| -> HashSet<_> {
            let proved =
                records.into_iter().filter(|record| record.peer_node.as_deref() == Some(peer));
            proved.map(|record| record.connection).collect()
        };
        let files = fs::read_dir(self.home().join("audit")).into_iter().flatten();
        let on_b = files.flat_map(|file| Job::new(file.unwrap().path()).records(Event::Allow));
        with("b", job.records(Event::Allow)).intersection(&with("a", on_b.collect())).count()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn home(&self) -> PathBuf {
        self.path("home")
    }

    /// A path that is new each time.
    pub fn fresh(&self, name: &str) -> PathBuf {
        TempDir::new_in(&self.scratch).unwrap().keep().join(name)
    }

    /// Under `authkey run OPTIONS`.
    pub fn run(&self, options: &[&str]) -> Job {
        let mut job = Job::new(self.fresh("audit")).env("AUTHKEY_HOME", self.home());
        job.prefix = vec![built("authkey").into(), "run".into(), "--core".into(), core().into()];
        job.prefix.extend(["--audit".into(), job.audit.clone().into()]);
        match &self.tpm {
            _ if options.contains(&"key") => {}
            TpmChoice::Device(path) => job.prefix.extend(["--tpm".into(), path.into()]),
            _ => job.prefix.extend(["--tpm".into(), "software".into()]),
        }
        job.prefix.extend(options.iter().chain(&["--"]).map(OsString::from));
        job
    }

    /// A member of the job `name`, under `tpm`.
    pub fn job(&self, name: &str) -> Job {
        self.run(&["--job", name])
    }

    /// An agent of the job `job` in this process, and the way to start its ranks.
    pub fn agent(&self) -> (EmbeddedAgent, Job) {
        let socket = self.fresh("socket");
        let members = self.provider().env("FI_AUTHKEY_AGENT", &socket);
        let options = Options::new(
            "job".parse().unwrap(),
            socket,
            Arc::new(AuditFile::open(&members.audit).unwrap()),
        );
        let agent = EmbeddedAgent::start(
            &Home::open(&self.home()).unwrap(),
            Options { tpm: self.tpm.clone(), ..options },
        )
        .unwrap();
        (agent, members)
    }

    /// A member of the job `name`, whose default key is a shared one.
    pub fn sharing(&self, name: &str, key: &str) -> Job {
        self.run(&["--job", name, "--key", key])
    }

    /// `authkey ARGUMENTS`, outside any job.
    pub fn authkey(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(built("authkey"));
        command.env_clear().env("AUTHKEY_HOME", self.home()).args(arguments);
        command
    }

    /// A new shared key, with these jobs on its list.
    pub fn shared_key(&self, jobs: &[&str]) -> String {
        let mut command = self.authkey(&["key", "create"]);
        command.args(jobs.iter().flat_map(|job| ["--job", job]));
        run(&mut command).succeeded().stdout.trim_end().to_owned()
    }

    /// With the key file `name`, and no daemon.
    pub fn key(&self, name: &str) -> Job {
        self.provider().env("FI_AUTHKEY_KEY_FILE", self.key_file(name))
    }

    pub fn key_file(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        let _lock = lock_folder(self.scratch.path());
        if !path.exists() {
            run(Command::new(built("authkey")).arg("keygen").arg(&path)).succeeded();
        }
        path
    }

    /// A member of one job, by `method`.
    pub fn member(&self, method: &str) -> Job {
        if method == "tpm" { self.job("job") } else { self.key("job.key") }
    }

    /// On the provider, with no credential.
    pub fn provider(&self) -> Job {
        let audit = self.fresh("audit");
        Job::new(audit.clone())
            .env("FI_PROVIDER", "authkey")
            .env("FI_PROVIDER_PATH", built("libauthkey_fi.so").parent().unwrap())
            .env("FI_AUTHKEY_CORE", core())
            .env("FI_AUTHKEY_AGENT", self.path("no-agent"))
            .env("FI_AUTHKEY_AUDIT", audit)
    }
}

/// Making a TPM takes seconds, so each is made once and copied.
fn manufactured(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    // The state appears complete or not at all.
    if !path.exists() {
        let _lock = lock_folder(env!("CARGO_TARGET_TMPDIR"));
        SwtpmState::open(&path).unwrap();
    }
    path
}

/// A way to start processes, and their audit file.
#[derive(Clone)]
pub struct Job {
    prefix: Vec<OsString>,
    env: Vec<(String, OsString)>,
    options: Vec<String>,
    pub audit: PathBuf,
}

impl Job {
    fn new(audit: PathBuf) -> Self {
        Self { prefix: Vec::new(), env: Vec::new(), options: Vec::new(), audit }
    }

    /// On the core and plain ofi_rxm, without authkey.
    pub fn bare() -> Self {
        Self::new(PathBuf::new()).option("--provider", format!("{};ofi_rxm", core()))
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// With the command `wrapper` in front of everything else.
    pub fn inside(mut self, wrapper: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.prefix.splice(..0, wrapper.into_iter().map(Into::into));
        self
    }

    /// With the command `wrapper` just in front of the program.
    pub fn through(mut self, wrapper: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.prefix.extend(wrapper.into_iter().map(Into::into));
        self
    }

    /// Adds an option of `peer` and `features`.
    pub fn option(mut self, name: &str, value: impl ToString) -> Self {
        self.options.extend([name.into(), value.to_string()]);
        self
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut words = self.prefix.iter().map(OsString::as_os_str).chain([program.as_ref()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        for (name, _) in env::vars()
            .filter(|(name, _)| name.starts_with("FI_PROVIDER") || name.contains("AUTHKEY"))
            .filter(|(name, _)| name != "AUTHKEY_DEPS")
        {
            command.env_remove(name);
        }
        command.envs(self.env.iter().map(|(name, value)| (name, value)));
        command
    }

    /// `peer` or `features`, with `arguments` first.
    pub fn test_program(&self, name: &str, arguments: &[&str], stack: Stack) -> Command {
        let mut command = self.command(program(name));
        command
            .args(arguments)
            .args(["--type", stack.kind, "--addr", &address()])
            .args(&self.options);
        stack.library.select(&mut command);
        command
    }

    pub fn try_peer(&self, stack: Stack) -> Result<Peer, (Answer, String)> {
        Peer::try_start(&mut self.test_program("peer", &[], stack))
    }

    #[track_caller]
    pub fn peer(&self, stack: Stack) -> Peer {
        self.try_peer(stack).unwrap()
    }

    /// The one line with which the provider refuses to start for lack of a credential.
    #[track_caller]
    pub fn refusal(&self) -> String {
        let Err((answer, stderr)) = self.try_peer(Stack::MSG) else { panic!("it started") };
        assert_eq!([&answer["call"], &answer["errno"]], ["fi_domain", "266"], "{stderr}");
        assert_eq!(stderr.matches("authkey: ").count(), 1, "{stderr}");
        stderr
    }

    /// A connected peer that holds requests until told what to answer.
    pub fn manual_peer(&self, stack: Stack) -> Peer {
        Peer::try_start(&mut self.test_program(
            "peer",
            &["--manual"],
            Stack { kind: "msg", ..stack },
        ))
        .unwrap()
    }

    pub fn records(&self, event: Event) -> Vec<Record> {
        let text = fs::read_to_string(&self.audit).unwrap_or_default();
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole
            .map(|line| Record::from_line(line.as_bytes()).expect(line))
            .filter(|record| record.event == event)
            .collect()
    }

    /// Waits until this job has denied a peer for `reason`.
    #[track_caller]
    pub fn await_denial(&self, reason: DenyReason) {
        let ours = |record: &Record| record.reason == Some(reason) && record.by_peer == Some(false);
        eventually(&format!("a denial for {reason:?} in {:?}", self.audit), || {
            self.records(Event::Deny).iter().any(ours)
        });
    }
}

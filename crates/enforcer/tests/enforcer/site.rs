//! An authority, the hosts n1 to n4, and the enforcer d with the ports p1 and p2.

use std::fmt::Debug;
use std::fs::File;
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use authkey_audit::{Event, Record};
use authkey_authority::AuthorityService;
use authkey_authority_client::{Error as ClientError, ask, enrolment};
use authkey_cluster::config::{Config, ConfigDuration};
use authkey_cluster::wire::{AdminRequest, Admission, Binding, ClientRole, Response};
use authkey_enforcer::{Enforcer, Error};
use authkey_io::file_lock::FileLock;
use authkey_proto::Clock;
use authkey_simulator::{IdentityClient, SimulatedNode, SimulatedTpm};
use authkey_tpm::{Swtpm, SwtpmState};
use tempfile::TempDir;

use crate::kernel::Kernel;

pub const UID: u32 = 1000;
pub const GRACE: Duration = Duration::from_secs(3);
pub const LONG: Duration = Duration::from_secs(600);

/// The authority's clock, which can be set apart from the enforcer's.
#[derive(Debug, Default)]
pub struct Skewed {
    pub ahead: Mutex<Duration>,
    pub behind: Mutex<Duration>,
}

impl Clock for Skewed {
    fn now(&self) -> SystemTime {
        SystemTime::now() + *self.ahead.lock().unwrap() - *self.behind.lock().unwrap()
    }
}

pub struct Site {
    pub enforcer: Option<Enforcer>,
    pub authority: Option<AuthorityService>,
    pub kernel: Kernel,
    pub config: Config,
    pub admin: IdentityClient,
    pub scheduler: IdentityClient,
    pub clock: Arc<Skewed>,
    _tpm: Swtpm,
    _scratch: TempDir,
}

impl Site {
    /// The enforcer is neither admitted nor running.
    pub fn new(lease: Duration) -> Self {
        let scratch = TempDir::new().unwrap();
        let mut config = Config::default();
        let path = |name| scratch.path().join(name);
        let tpm = Swtpm::start(&copy_tpm(&path("tpm"))).unwrap();
        config.authority.listen = Some((Ipv4Addr::LOCALHOST, 0).into());
        config.authority.lease = ConfigDuration(lease);
        config.authority.grace = ConfigDuration(GRACE);
        config.authority.state = path("authority");
        config.authority.audit = path("authority's audit");
        config.authority.manufacturers = path("none");
        config.cluster.root = path("root.pem");
        config.agent.name = Some("d".parse().unwrap());
        config.agent.tpm = tpm.device().into();
        (config.agent.state, config.agent.audit) = (path("state"), path("audit"));
        config.enforcer.ports = vec!["p1".parse().unwrap(), "p2".parse().unwrap()];
        config.enforcer.networks = vec!["192.0.2.0/24".parse().unwrap()];

        let clock = Arc::new(Skewed::default());
        let authority = AuthorityService::start(config.clone(), clock.clone()).unwrap();
        config.authority.listen = Some(authority.address());
        config.cluster.authority = Some(authority.address().into());
        let admin =
            IdentityClient::open(authority.address(), &config.authority.admin_identity()).unwrap();
        fs::write(&config.cluster.root, admin.roots.to_pem()).unwrap();
        let request = AdminRequest::Tokens {
            nodes: "n[1-4]".into(),
            pin: true,
            replace: true,
            lifetime: LONG,
        };
        let tokens = ask!(admin, request, Response::Tokens(tokens) => tokens).unwrap();
        for ((name, token), number) in tokens.into_iter().zip(1..) {
            let (chip, address) = (SimulatedTpm::new(name.as_str()), [192, 0, 2, number].into());
            SimulatedNode::enrol(&admin, name, chip, address, Some(token)).unwrap();
        }
        Self {
            enforcer: None,
            authority: Some(authority),
            kernel: Kernel::default(),
            scheduler: admin.add_identity("slurm", ClientRole::Scheduler).unwrap(),
            config,
            admin,
            clock,
            _tpm: tpm,
            _scratch: scratch,
        }
    }

    /// The enforcer runs, and guards n1 on p1 and n2 on p2.
    pub fn guarded(lease: Duration) -> Self {
        let mut site = Self::new(lease);
        site.admit();
        site.bind("p1", 1);
        site.bind("p2", 2);
        site.start().unwrap();
        eventually_eq(|| site.metric("authkey_authority_up"), 1.0);
        site
    }

    pub fn admission(&self) -> Admission {
        let ek = Some(enrolment::endorsement_key(&self.config).unwrap());
        Admission { name: "d".parse().unwrap(), ek, addresses: Vec::new() }
    }

    pub fn admit(&self) {
        self.admin.call(AdminRequest::Admit(vec![self.admission()])).unwrap();
    }

    pub fn bind(&self, port: &str, host: u8) {
        let binding = Binding {
            host: format!("n{host}").parse().unwrap(),
            macs: [format!("02:00:00:00:00:0{host}").parse().unwrap()].into(),
            addresses: [[192, 0, 2, host].into()].into(),
            vlans: [].into(),
        };
        let all = vec![("d".parse().unwrap(), port.parse().unwrap(), binding)];
        self.admin.call(AdminRequest::Bind(all)).unwrap();
    }

    /// Starts the enforcer, or starts it again. Another test's child shares locks until it execs,
    /// and the last enforcer's sync thread keeps the trail until it wakes.
    pub fn start(&mut self) -> Result<(), Error> {
        self.enforcer = None;
        let mut outcome = None;
        let mut is_locked = || {
            let started = Enforcer::start_with(self.config.clone(), Box::new(self.kernel.clone()));
            match outcome.insert(started) {
                Err(Error::Client(ClientError::Running(_))) => true,
                Err(Error::Client(ClientError::File(error))) => error.is(ErrorKind::ResourceBusy),
                _ => false,
            }
        };
        eventually_eq(&mut is_locked, false);
        outcome.unwrap().map(|enforcer| self.enforcer = Some(enforcer))
    }

    pub fn start_authority(&mut self) {
        let mut start = || {
            self.authority = AuthorityService::start(self.config.clone(), self.clock.clone()).ok();
            self.authority.is_some()
        };
        eventually_eq(&mut start, true);
    }

    pub fn run(&self, job: u32, nodes: &str) {
        self.scheduler.start(job, UID, nodes).unwrap();
    }

    /// Renews these jobs, and ends the rest.
    pub fn keep(&self, jobs: &[(u32, &str)]) {
        let running = jobs.iter().map(|(job, nodes)| IdentityClient::running(*job, UID, nodes));
        let others = (1..100).filter(|number| jobs.iter().all(|(job, _)| job != number));
        self.scheduler.reconcile(running.collect(), others.collect()).unwrap();
    }

    #[track_caller]
    pub fn opens(&self, paths: &str) {
        eventually_eq(|| self.kernel.open(), paths.into());
    }

    pub fn metric(&self, name: &str) -> f64 {
        let all = self.enforcer.as_ref().unwrap().metrics();
        let value = all.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.map_or(f64::NAN, |value| value.parse().unwrap())
    }

    /// The error that the enforcer has last reported to the authority.
    pub fn last_error(&self) -> String {
        let all =
            ask!(self.admin, AdminRequest::Enforcers, Response::Enforcers(all) => all).unwrap();
        all[0].last_error.clone().unwrap_or_default()
    }

    pub fn records(&self, event: Event) -> Vec<Record> {
        let files =
            fs::read_dir(&self.config.agent.audit).unwrap().map(|entry| entry.unwrap().path());
        let files =
            files.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
        let text: String = files.map(|path| fs::read_to_string(path).unwrap()).collect();
        let records = text.lines().filter_map(|line| Record::from_line(line.as_bytes()));
        records.filter(|record| record.event == event).collect()
    }

    /// The job and the detail of each record of `event`.
    pub fn details(&self, event: Event) -> Vec<String> {
        let line = |Record { job, detail, .. }| {
            let job = job.map_or("-".into(), |job| job.to_string());
            format!("{job} {}", detail.unwrap()).replace("192.0.2.", "")
        };
        self.records(event).into_iter().map(line).collect()
    }
}

/// A copy at `to` of a TPM that is manufactured only once, because that takes seconds.
fn copy_tpm(to: &Path) -> SwtpmState {
    let original = Path::new(env!("CARGO_TARGET_TMPDIR")).join("swtpm-enforcer");
    // The tests of every crate lock this folder, since only one may manufacture in it at a time.
    let lock_file = File::open(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let _lock = FileLock::exclusive(lock_file, LONG).unwrap().unwrap();
    SwtpmState::open(&original).unwrap();
    assert!(Command::new("cp").arg("-a").args([&original, to]).status().unwrap().success());
    SwtpmState::open(to).unwrap()
}

/// Waits until `observe` gives `expected`, which it must.
#[track_caller]
pub fn eventually_eq<T: Debug + PartialEq>(mut observe: impl FnMut() -> T, expected: T) {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let seen = observe();
        if seen == expected || Instant::now() > deadline {
            return assert_eq!(seen, expected);
        }
        thread::sleep(Duration::from_millis(10));
    }
}

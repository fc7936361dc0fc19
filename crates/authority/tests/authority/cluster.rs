//! An authority in a temporary folder, whose clock moves only when told.

use std::fmt::Debug;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use authkey_authority::{AuthorityService, Error, Restored, backup, restore};
use authkey_authority_client::{CallError, ask};
use authkey_cluster::config::{Config, ConfigDuration};
use authkey_cluster::wire::{AdminRequest, ClientRole, JoinToken, NodeState, Overview, Response};
use authkey_io::file::{self, Access};
use authkey_proto::{Clock, DenyReason};
use authkey_simulator::{IdentityClient, Postgres, SimulatedNode, SimulatedTpm};
use authkey_trust::Roots;
use tempfile::TempDir;

pub const LEASE: Duration = Duration::from_secs(600);
pub const GRACE: Duration = Duration::from_secs(24 * 60 * 60);
pub const ALICE: u32 = 1000;
pub const BOB: u32 = 1001;
/// When every test begins, in seconds since 1970. The fixtures were written then too.
const EPOCH: Duration = Duration::from_secs(1_800_000_000);

#[derive(Debug)]
struct TestClock {
    wall: Mutex<SystemTime>,
    uptime: Mutex<Duration>,
}

impl Clock for TestClock {
    fn now(&self) -> SystemTime {
        *self.wall.lock().unwrap()
    }

    fn uptime(&self) -> Duration {
        *self.uptime.lock().unwrap()
    }
}

pub struct TestCluster {
    service: Option<AuthorityService>,
    pub config: Config,
    pub postgres: Option<Postgres>,
    clock: Arc<TestClock>,
    scratch: TempDir,
}

impl TestCluster {
    /// One that has never run. Alice may use n1 and n2 outside the scheduler's jobs.
    pub fn stopped() -> Self {
        let mut cluster = Self::without_database();
        if crate::USES_POSTGRESQL {
            cluster.use_postgresql(&[]);
        }
        cluster
    }

    pub fn use_postgresql(&mut self, settings: &[&str]) {
        let settings = [&["fsync=off", "shared_buffers=8MB"], settings].concat();
        let postgres =
            Postgres::start(&self.path("pg"), Path::new(env!("CARGO_TARGET_TMPDIR")), &settings)
                .unwrap();
        self.config.authority.database = Some(postgres.url());
        self.postgres = Some(postgres);
    }

    /// Until it is given another, it uses SQLite.
    pub fn without_database() -> Self {
        let (scratch, mut config) = (TempDir::new().unwrap(), Config::default());
        config.agent.name = Some("first".parse().unwrap());
        config.cluster.root = scratch.path().join("root.pem");
        config.slurm.identity = scratch.path().join("scheduler.pem");
        config.authority.listen = Some((Ipv4Addr::LOCALHOST, 0).into());
        config.authority.lease = ConfigDuration(LEASE);
        config.authority.state = scratch.path().join("state");
        config.authority.socket = scratch.path().join("audit.sock");
        config.authority.audit = scratch.path().join("audit");
        config.authority.manufacturers = scratch.path().join("manufacturers");
        config.users.insert(ALICE.to_string(), "n[1-2]".to_owned().try_into().unwrap());
        let clock = Arc::new(TestClock {
            wall: Mutex::new(SystemTime::UNIX_EPOCH + EPOCH),
            uptime: Mutex::default(),
        });
        Self { service: None, config, postgres: None, clock, scratch }
    }

    pub fn running() -> Self {
        let mut cluster = Self::stopped();
        cluster.start().unwrap();
        cluster
    }

    /// Starts it, or starts it again, on a new port.
    pub fn start(&mut self) -> Result<(), Error> {
        self.stop();
        self.service = Some(retry_while_locked(|| {
            AuthorityService::start(self.config.clone(), self.clock.clone())
        })?);
        Ok(())
    }

    pub fn stop(&mut self) {
        self.service = None;
    }

    /// Another instance with the same database and clock, which has yet to start.
    #[allow(dead_code, reason = "only PostgreSQL has several")]
    pub fn second_instance(&self) -> Self {
        let mut other = Self { clock: self.clock.clone(), ..Self::without_database() };
        other.config.agent.name = Some("second".parse().unwrap());
        other.config.authority.database = self.config.authority.database.clone();
        let key = fs::read(self.config.authority.state.join("database.key")).unwrap();
        other.put_in_state_folder("database.key", &key);
        other
    }

    #[allow(dead_code, reason = "only PostgreSQL has several instances")]
    pub fn with_own_clock(self) -> Self {
        Self { clock: Self::without_database().clock, ..self }
    }

    pub fn put_in_state_folder(&self, name: &str, contents: &[u8]) {
        file::create_folder(&self.config.authority.state, Access::PrivateOrRoot).unwrap();
        file::replace(&self.config.authority.state.join(name), contents).unwrap();
    }

    /// Stops it, and destroys its state folder and its database.
    pub fn lose_database(&mut self) {
        self.stop();
        fs::remove_dir_all(&self.config.authority.state).unwrap();
        if let Some(postgres) = &self.postgres {
            postgres.sql("authkey", "DROP SCHEMA public CASCADE; CREATE SCHEMA public").unwrap();
        }
    }

    pub fn lose_trail(&mut self) {
        self.stop();
        fs::remove_dir_all(&self.config.authority.audit).unwrap();
    }

    /// Makes a backup, after which a moment passes.
    pub fn backup(&self) -> PathBuf {
        let path = self.path("backup");
        backup(&self.config, &path, false).unwrap();
        self.advance(Duration::from_secs(1));
        path
    }

    /// Stops it, restores the backup at `path` over whatever is there, and starts it.
    pub fn restore(&mut self, path: &Path) -> Restored {
        self.stop();
        let restored = retry_while_locked(|| restore(&self.config, path, true)).unwrap().unwrap();
        self.start().unwrap();
        restored
    }

    pub fn address(&self) -> SocketAddr {
        self.service.as_ref().unwrap().address()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn now(&self) -> SystemTime {
        self.clock.now()
    }

    pub fn advance(&self, by: Duration) {
        // Uptime comes first, or the authority could see a forward step in between.
        *self.clock.uptime.lock().unwrap() += by;
        *self.clock.wall.lock().unwrap() += by;
    }

    /// Sets the wall clock, with no time passing.
    pub fn step_to(&self, wall: SystemTime) {
        *self.clock.wall.lock().unwrap() = wall;
    }

    pub fn admin(&self) -> IdentityClient {
        IdentityClient::open(self.address(), &self.config.authority.admin_identity()).unwrap()
    }

    /// A new identity of the scheduler's.
    pub fn scheduler(&self) -> IdentityClient {
        // One that is there may be of no use, since the authority has another port after each start.
        let _ = self.admin().call(AdminRequest::RemoveIdentity("slurm".parse().unwrap()));
        self.admin().add_identity("slurm", ClientRole::Scheduler).unwrap()
    }

    pub fn token(&self, node: &str, pin: bool) -> JoinToken {
        let request =
            AdminRequest::Tokens { nodes: node.into(), pin, replace: true, lifetime: LEASE };
        ask!(self.admin(), request, Response::Tokens(mut all) => all.remove(0).1).unwrap()
    }

    /// `name` ends in a digit, which also ends its address.
    pub fn apply(
        &self,
        name: &str,
        tpm: SimulatedTpm,
        token: Option<&JoinToken>,
    ) -> Result<SimulatedNode, CallError> {
        SimulatedNode::enrol(
            &self.admin(),
            name.parse().unwrap(),
            tpm,
            address(name),
            token.cloned(),
        )
    }

    /// Enrols the node with its own TPM.
    pub fn enrol(&self, name: &str) -> SimulatedNode {
        self.apply(name, SimulatedTpm::new(name), Some(&self.token(name, true))).unwrap()
    }

    /// The node with its own TPM, enrolled or not.
    pub fn node(&self, name: &str) -> SimulatedNode {
        SimulatedNode::new(&self.admin(), name.parse().unwrap(), SimulatedTpm::new(name))
    }

    pub fn state_of(&self, name: &str) -> Option<NodeState> {
        let all = ask!(self.admin(), AdminRequest::Nodes, Response::Nodes(nodes) => nodes).unwrap();
        all.iter().find(|entry| entry.name.as_str() == name).map(|entry| entry.state)
    }

    pub fn overview(&self) -> Overview {
        ask!(self.admin(), AdminRequest::Overview, Response::Overview(overview) => overview)
            .unwrap()
    }

    pub fn roots(&self) -> Roots {
        ask!(self.admin(), AdminRequest::Roots, Response::Roots(roots) => roots).unwrap()
    }
}

pub fn address(name: &str) -> IpAddr {
    [192, 0, 2, name.as_bytes().last().unwrap() - b'0'].into()
}

#[track_caller]
pub fn refusal<T: Debug>(outcome: Result<T, CallError>) -> DenyReason {
    match outcome {
        Err(CallError::Refused(refusal)) => refusal.reason,
        other => panic!("not a refusal: {other:?}"),
    }
}

/// Waits for `condition`, which must come true.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Does what needs the state's lock, which another test's child shares until it has exec'd.
pub fn retry_while_locked<T>(mut work: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let mut outcome = None;
    eventually(|| !matches!(outcome.insert(work()), Err(Error::Running(_))));
    outcome.unwrap()
}

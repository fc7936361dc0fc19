//! Agents made from parts, and the provider's side of the requests to them.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use authkey_agent::embedded::{
    EmbeddedAgent, Home, HomePolicySource, KeyManager, LocalTpm, Options, PolicyStore, TpmChoice,
};
use authkey_agent::{Agent, Config};
use authkey_audit::{AuditFile, Event, Origin, Record};
use authkey_io::file_lock::FileLock;
use authkey_io::{AgentClient, file, host};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::shared::{KeyError, KeyRequest, KeyResponse, Member, SharedKey};
use authkey_proto::{
    Attempt, Clock, DenyReason, Identity, Key, Lease, Method, ProverError, Role, SessionId,
    Statement, Step,
};
use authkey_tpm::SwtpmState;
use authkey_trust::enrol::Enrolment;
use authkey_trust::{Grant, JobCredential, NodeCertificate, Root, SigningAuthority};
use tempfile::TempDir;

pub const GRANT_LIFETIME: Duration = Duration::from_secs(120);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const NO_SESSION: Response = Response::Refused(ProverError::NoSession);

/// A clock that moves only when told.
#[derive(Debug)]
pub struct TestClock(Mutex<SystemTime>);

impl TestClock {
    pub fn at(time: SystemTime) -> Arc<Self> {
        Arc::new(Self(Mutex::new(time)))
    }

    pub fn advance(&self, by: Duration) {
        *self.0.lock().unwrap() += by;
    }
}

impl Clock for TestClock {
    fn now(&self) -> SystemTime {
        *self.0.lock().unwrap()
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

pub fn job(name: &str) -> Member {
    Member::Job(name.parse().unwrap())
}

/// The job `name` on this host.
pub fn identity(name: &str) -> Identity {
    Identity {
        job: name.parse().unwrap(),
        uid: host::uid(),
        node: host::node_name().parse().unwrap(),
    }
}

/// A copy at `to` of a TPM that is manufactured only once, because that takes seconds.
pub fn copy_tpm(to: &Path) -> SwtpmState {
    let original = Path::new(env!("CARGO_TARGET_TMPDIR")).join("swtpm-agent");
    // The tests of every crate lock this folder, since only one may manufacture in it at a time.
    let lock_file = File::open(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let _lock = FileLock::exclusive(lock_file, HOUR).unwrap().unwrap();
    SwtpmState::open(&original).unwrap();
    file::create_folder(to.parent().unwrap(), file::Access::Any).unwrap();
    assert!(Command::new("cp").arg("-a").args([&original, to]).status().unwrap().success());
    SwtpmState::open(to).unwrap()
}

/// A state folder.
pub struct Site {
    pub home: Home,
    pub authority: SigningAuthority,
    scratch: TempDir,
}

impl Site {
    pub fn new() -> Self {
        let scratch = TempDir::new().unwrap();
        let home = Home::open(&scratch.path().join("home")).unwrap();
        copy_tpm(&home.path().join("nodes").join(host::node_name()).join("swtpm"));
        Self { authority: home.authority().unwrap(), home, scratch }
    }

    pub fn node_folder(&self, name: &str) -> PathBuf {
        self.home.path().join("nodes").join(name)
    }

    fn files(&self) -> (PathBuf, Arc<AuditFile>) {
        let dir = TempDir::new_in(&self.scratch).unwrap().keep();
        (dir.join("socket"), Arc::new(AuditFile::open(&dir.join("audit")).unwrap()))
    }

    pub fn options(&self, job: &str) -> Options {
        let (socket, audit) = self.files();
        Options { tpm: TpmChoice::Software, ..Options::new(job.parse().unwrap(), socket, audit) }
    }

    pub fn run(&self, job: &str) -> (EmbeddedAgent, Rank) {
        let embedded = EmbeddedAgent::start(&self.home, self.options(job)).unwrap();
        let rank = Rank::new(embedded.socket(), [127, 0, 0, 1].into());
        (embedded, rank)
    }

    /// The authority as a command outside any job sees it.
    pub fn key_manager(&self) -> KeyManager {
        let origin = Origin { job: None, uid: host::uid(), node: host::node_name() };
        KeyManager { store: PolicyStore::new(&self.home), origin, audit: Some(self.files().1) }
    }

    #[track_caller]
    pub fn change(&self, request: KeyRequest) -> KeyResponse {
        self.key_manager().ask(request, SystemTime::now()).unwrap()
    }

    /// A new key for an hour, which lists `jobs`.
    pub fn share(&self, jobs: &[&str]) -> SharedKey {
        let KeyResponse::Created(key) = self.change(KeyRequest::Create(HOUR)) else { panic!() };
        for name in jobs {
            self.change(KeyRequest::Allow(key, job(name), None));
        }
        key
    }

    /// The honest parts of job `j` on the host `name`, which has loopback and 192.0.2.`number`.
    pub fn parts(&self, name: &str, number: u8) -> Parts {
        self.parts_showing(name, number, None)
    }

    pub fn parts_showing(&self, name: &str, number: u8, copy: Option<NodeCertificate>) -> Parts {
        copy_tpm(&self.node_folder(name).join("swtpm"));
        let mut node =
            LocalTpm::open(&self.home, name.parse().unwrap(), &TpmChoice::Software).unwrap();
        let enrolled = node.enrol().unwrap();
        let (ip, now) = (IpAddr::from([192, 0, 2, number]), SystemTime::now());
        let certificate = copy.unwrap_or_else(|| {
            let addresses = [ip, [127, 0, 0, 1].into()];
            self.authority.certify(&enrolled.record, &addresses, now, Duration::MAX).unwrap()
        });
        let job = "j".parse().unwrap();
        Parts {
            credential: node.credential(&enrolled, certificate, job, host::uid(), now).unwrap(),
            grant: self.grant(&enrolled.record, host::uid(), now),
            enrolment: enrolled.record.clone(),
            root: self.authority.root().clone(),
            clock: TestClock::at(now),
            ip,
        }
    }

    pub fn grant(&self, node: &Enrolment, uid: u32, issued: SystemTime) -> Grant {
        self.authority.sign_grant(node, "j".parse().unwrap(), uid, issued, GRANT_LIFETIME).unwrap()
    }

    pub fn config(&self, parts: &Parts) -> Config {
        let (socket, audit) = self.files();
        let Parts { credential, grant, root, clock, .. } = parts.clone();
        let grants = Arc::new(grant);
        let policy =
            HomePolicySource::start(&self.home, grants.clone(), clock.clone(), audit.clone());
        Config { socket, credential, grants, policy: Arc::new(policy.unwrap()), root, clock, audit }
    }

    pub fn start(&self, parts: &Parts) -> (Agent, Rank) {
        let agent = Agent::start(self.config(parts)).unwrap();
        let rank = Rank::new(agent.socket(), parts.ip);
        (agent, rank)
    }
}

#[derive(Clone)]
pub struct Parts {
    pub enrolment: Enrolment,
    pub credential: JobCredential,
    pub grant: Grant,
    pub root: Root,
    pub clock: Arc<TestClock>,
    pub ip: IpAddr,
}

/// The records of one kind that the agent at `socket` has written.
pub fn records(socket: &Path, event: Event) -> Vec<Record> {
    let text = fs::read_to_string(socket.with_file_name("audit")).unwrap();
    let all = text.lines().map(|line| Record::from_line(line.as_bytes()).unwrap());
    all.filter(|record| record.event == event).collect()
}

/// A process of a job.
pub struct Rank {
    client: AgentClient,
    socket: PathBuf,
    pub ip: IpAddr,
    /// Where it listens.
    pub port: u16,
    pub key: Key,
}

/// Which end refused, and how.
pub type Refused = (Role, ProverError);

pub fn denied<T>(by: Role, reason: DenyReason) -> Result<T, Refused> {
    Err((by, ProverError::Denied(reason)))
}

impl Rank {
    pub fn new(socket: &Path, ip: IpAddr) -> Self {
        let client = AgentClient::connect(socket).unwrap();
        Self { client, socket: socket.into(), ip, port: 2000, key: Key::Default }
    }

    /// Another process of its job, which uses a shared key.
    pub fn using(&self, key: SharedKey) -> Self {
        Self { key: Key::Shared(key), ..Self::new(&self.socket, self.ip) }
    }

    /// Renews its right to its key, with the job `peer` on this host if one is named.
    pub fn renew(&self, peer: Option<&str>) -> Result<Lease, DenyReason> {
        match self.ask(Request::Renew(self.key, peer.map(identity))) {
            Response::Lease(lease) => Ok(lease),
            Response::Refused(ProverError::Denied(reason)) => Err(reason),
            other => panic!("unexpected {other:?}"),
        }
    }

    pub fn manage(&self, request: KeyRequest) -> Result<KeyResponse, KeyError> {
        match self.ask(Request::Keys(request)) {
            Response::Keys(outcome) => outcome,
            other => panic!("unexpected {other:?}"),
        }
    }

    /// A new key of its job's, for an hour, which also lists `jobs`.
    pub fn share(&self, jobs: &[&str]) -> SharedKey {
        let Ok(KeyResponse::Created(key)) = self.manage(KeyRequest::Create(HOUR)) else { panic!() };
        for name in jobs {
            self.manage(KeyRequest::Allow(key, job(name), None)).unwrap();
        }
        key
    }

    pub fn ask(&self, request: Request) -> Response {
        self.client.call(&request).unwrap()
    }

    pub fn records(&self, event: Event) -> Vec<Record> {
        records(&self.socket, event)
    }

    /// One end's view of this rank calling `listener`.
    pub fn attempt(&self, listener: &Rank, role: Role) -> Attempt {
        Attempt {
            role,
            caller: SocketAddr::new(self.ip, 1000),
            listener: SocketAddr::new(listener.ip, listener.port),
            key: if role == Role::Caller { self.key } else { listener.key },
            method: Some(Method::Tpm),
            nonce: Some([7; 16]),
        }
    }

    pub fn statement(
        &self,
        listener: &Rank,
        session: SessionId,
        step: Step,
        role: Role,
    ) -> Statement {
        Statement {
            step,
            attempt: self.attempt(listener, role),
            offered: Method::Tpm.into(),
            session,
            core: "tcp".into(),
            ticket: Default::default(),
            previous: Default::default(),
            user_data: Vec::new(),
        }
    }

    pub fn find(&self, listener: &Rank) -> Response {
        self.ask(Request::FindSession(self.attempt(listener, Role::Caller)))
    }

    /// Relays a handshake, then connects with its session.
    pub fn call(&self, listener: &Rank) -> Result<SessionId, Refused> {
        let session = self.handshake(listener)?;
        self.connect(listener, session).map(|()| session)
    }

    pub fn handshake(&self, listener: &Rank) -> Result<SessionId, Refused> {
        let mut flight = Vec::new();
        let mut sessions = Vec::new();
        for (turn, role) in [Role::Caller, Role::Listener].into_iter().cycle().take(5).enumerate() {
            let request = match turn {
                0 | 1 => Request::StartHandshake(role as u64, self.attempt(listener, role), flight),
                _ => Request::ContinueHandshake(role as u64, flight),
            };
            flight = match self.ask_end(listener, role, request)? {
                Response::Flight(flight) if turn < 3 => flight,
                Response::Established(session, flight) if turn >= 3 => {
                    sessions.push(session);
                    flight
                }
                other => panic!("unexpected {other:?}"),
            };
        }
        assert_eq!((sessions[0], flight), (sessions[1], vec![]));
        Ok(sessions[0])
    }

    /// Proves and verifies every message of a connection.
    pub fn connect(&self, listener: &Rank, session: SessionId) -> Result<(), Refused> {
        for step in [Step::Knock, Step::Answer, Step::Connect, Step::Accept] {
            let sender = step.sender();
            let receiver = if sender == Role::Caller { Role::Listener } else { Role::Caller };
            let statement = |role| self.statement(listener, session, step, role);
            let proof = self.ask_end(listener, sender, Request::Prove(statement(sender)))?;
            let Response::Proof(mac) = proof else { panic!("unexpected {proof:?}") };
            let verify = Request::Verify(statement(receiver), mac);
            assert!(matches!(self.ask_end(listener, receiver, verify)?, Response::Verified(..)));
        }
        Ok(())
    }

    fn ask_end(&self, listener: &Rank, end: Role, request: Request) -> Result<Response, Refused> {
        match if end == Role::Caller { self } else { listener }.ask(request) {
            Response::Refused(refusal) => Err((end, refusal)),
            response => Ok(response),
        }
    }
}

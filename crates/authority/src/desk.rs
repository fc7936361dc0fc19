//! Who a caller is, and what they may ask.

mod admin;
mod admission;
mod enforcers;
mod enrolment;
mod grants;
mod jobs;
mod keys;
mod quota;
mod status;
mod sweep;

use std::net::SocketAddr;
use std::process;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use authkey_audit::{AuditSink, AuditTrail, Event, Origin, Record};
use authkey_cluster::SteadyClock;
use authkey_cluster::config::Config;
use authkey_cluster::wire::{
    ClientRole, NodeRequest, NodeSnapshot, QuoteChallenge, Refusal, Request, Response,
    WATCH_TIMEOUT,
};
use authkey_io::file::{self, Access, FileError};
use authkey_io::file_lock::{self, FileLock};
use authkey_io::{host, lock};
use authkey_proto::{Clock, Denial, DenyReason, JobId, Label, NodeName};
use authkey_telemetry::LatencyHistogram;
use authkey_trust::Fingerprint;
use authkey_trust::boot::PcrValues;
use authkey_trust::enrol::{EkPolicy, Enrolment};
use authkey_trust::mtls::Claim;
use tokio::sync::{oneshot, watch};
use tokio_rustls::rustls::ServerConfig;
use tracing::{debug, error};

use self::enforcers::Told;
use self::enrolment::Enrolling;
use crate::books::Books;
use crate::keyring::Keyring;
use crate::lobby::Party;
use crate::sqlite::SqliteStore;
use crate::{CLOCK_FILE, Error};

/// `EX_SOFTWARE`, after which systemd starts the service again.
const INTERNAL_ERROR: i32 = 70;

pub(crate) struct Desk {
    config: Config,
    clock: SteadyClock,
    books: Mutex<Books>,
    /// The books' own, for whoever must not wait on a disk.
    tls: Mutex<Arc<ServerConfig>>,
    /// Held from reading the keyring to replacing it, which may take a TPM seconds.
    rotating: Mutex<()>,
    manufacturers: EkPolicy,
    debts: Mutex<quota::Debts>,
    trail: AuditTrail,
    origin: Origin,
    grants: AtomicU64,
    /// How long it takes to decide a request.
    request_latency: LatencyHistogram,
    _lock: FileLock,
}

enum Caller {
    Nobody,
    /// It claimed to be this node, and isn't.
    Impostor(NodeName),
    /// With the key of that run of its agent.
    Node(Enrolment, Fingerprint),
    Identity(Fingerprint),
}

/// What the authority remembers of one link.
pub(crate) struct Visit {
    caller: Caller,
    from: SocketAddr,
    enrolling: Option<Enrolling>,
    quote_challenge: Option<QuoteChallenge>,
    heard: Option<NodeSnapshot>,
    told: Told,
    survey_began: Option<Instant>,
    /// The job and the user that the present request concerns.
    concern: Option<(Option<JobId>, u32)>,
    /// The node that it concerns, other than the caller.
    applicant: Option<NodeName>,
}

pub(crate) enum Reply {
    Now(Response),
    NoNews(Wait),
    /// Wait for a node's state, and pass it on if it comes.
    AfterQuote(oneshot::Receiver<PcrValues>, Finish),
}

/// If the bell rings in time, ask again. If not, say that there is no news.
pub(crate) struct Wait {
    pub(crate) bell: watch::Receiver<()>,
    /// From when the caller asked.
    pub(crate) at_most: Duration,
    pub(crate) again: Request,
}

type Finish = Box<dyn FnOnce(&Desk, Option<PcrValues>) -> Response + Send>;

impl Visit {
    pub(crate) fn party(&self) -> Party {
        match &self.caller {
            Caller::Nobody | Caller::Impostor(_) => Party::Stranger(self.from.ip()),
            Caller::Node(node, _) => Party::Node(node.name().clone()),
            Caller::Identity(key) => Party::Identity(*key),
        }
    }

    fn agent(&self) -> Option<Fingerprint> {
        if let Caller::Node(_, key) = self.caller { Some(key) } else { None }
    }

    fn node(&self) -> Option<&NodeName> {
        match &self.caller {
            Caller::Impostor(name) => Some(name),
            Caller::Node(node, _) => Some(node.name()),
            _ => self.applicant.as_ref(),
        }
    }
}

impl Desk {
    pub(crate) fn open(config: Config, clock: Arc<dyn Clock>) -> Result<Self, Error> {
        let (state, audit) = (&config.authority.state, &config.authority.audit);
        file::create_folder(state, Access::PrivateOrRoot)?;
        file::create_folder(audit, Access::PrivateOrRoot)?;
        let _lock = file_lock::own_folder(state)?.ok_or_else(|| Error::Running(state.clone()))?;
        let origin = Origin { job: None, uid: host::uid(), node: host::node_name() };
        let trail = AuditTrail::open(audit, origin.clone(), config.audit.settings());
        let clock = SteadyClock::open(clock, state.join(CLOCK_FILE), None);
        let books = Books::open(Box::new(SqliteStore::open(state)?), &config, clock.now())?;
        let desk = Self {
            trail: trail.map_err(FileError::at(audit))?,
            manufacturers: enrolment::manufacturers(&config.authority.manufacturers)?,
            debts: Mutex::default(),
            tls: books.keyring.tls.clone().into(),
            rotating: Mutex::default(),
            books: books.into(),
            grants: AtomicU64::default(),
            request_latency: LatencyHistogram::default(),
            config,
            clock,
            origin,
            _lock,
        };
        desk.equip_admin()?;
        desk.note(desk.record(Event::Start).detailed("authority"));
        Ok(desk)
    }

    pub(crate) fn tls(&self) -> Arc<ServerConfig> {
        lock(&self.tls).clone()
    }

    /// Judges a caller that has finished TLS. Each request is checked again against the books.
    pub(crate) fn receive(&self, claim: Claim, from: SocketAddr) -> Visit {
        let caller = match claim {
            Claim::ClientIdentity(key) if self.books().identities.contains_key(&key) => {
                Caller::Identity(key)
            }
            Claim::Anonymous | Claim::ClientIdentity(_) => Caller::Nobody,
            Claim::Node(claim) => {
                let known =
                    self.books().nodes.get(claim.name()).and_then(|it| it.enrolment.clone());
                let impostor = || Caller::Impostor(claim.name().clone());
                let genuine = known.filter(|known| claim.is_certified_by(known));
                genuine.map_or_else(impostor, |node| Caller::Node(node, claim.key()))
            }
        };
        Visit {
            caller,
            from,
            enrolling: None,
            quote_challenge: None,
            heard: None,
            told: Told::default(),
            survey_began: None,
            concern: None,
            applicant: None,
        }
    }

    /// The one place where a refusal becomes a response, so that none goes unrecorded.
    pub(crate) fn answer(&self, visit: &mut Visit, request: Request) -> Reply {
        visit.concern = None;
        self.request_latency.time(|| self.decide(visit, request)).unwrap_or_else(|error| {
            if let Error::Refused(Refusal { reason, detail }) = &error {
                debug!("refused a request from {}: {error}", visit.from);
                let record = self.record_of(Event::Deny, visit).because(Denial::ours(*reason));
                self.note(Record { detail: detail.clone(), ..record });
            }
            Reply::Now(failure(error))
        })
    }

    pub(crate) fn no_news(&self) -> Response {
        Response::NodeSnapshot(None, self.clock.now())
    }

    fn decide(&self, visit: &mut Visit, request: Request) -> Result<Reply, Error> {
        match request {
            Request::Enrol(application) => self.begin_enrolment(visit, *application),
            Request::Activate(response) => self.finish_enrolment(visit, &response),
            Request::Scheduler(request) => {
                self.identity(visit, ClientRole::Scheduler)?;
                self.answer_scheduler(visit, request)
            }
            Request::Admin(request) => {
                let admin = self.identity(visit, ClientRole::Admin)?;
                return self.answer_admin(visit, admin, request);
            }
            Request::Node(request) => return self.answer_node(visit, request),
            Request::Enforcer(request) => return self.answer_enforcer(visit, request),
        }
        .map(Reply::Now)
    }

    fn answer_node(&self, visit: &mut Visit, request: NodeRequest) -> Result<Reply, Error> {
        // Under one lock with what follows, so that nothing is given to a node once it is revoked.
        let mut books = self.books();
        let node = &enrolment(&books, visit)?;
        match request {
            NodeRequest::Report(report) => self.take_report(books, visit, node.name(), report),
            NodeRequest::Heads => books.heads(node.name()).map(Response::Heads),
            _ if books.guards.is_enforcer(node.name()) => {
                let why = "an enforcer runs no jobs; stop the agent there, or unbind its ports";
                Err(Refusal::new(DenyReason::NotPermitted, why).into())
            }
            NodeRequest::Watch => {
                let bell = books.newsroom.subscribe(node.name());
                let (stamp, news) = books.news(node.name(), self.clock.now());
                if visit.heard.as_ref() == Some(&news) {
                    let again = NodeRequest::Watch.into();
                    return Ok(Reply::NoNews(Wait { bell, at_most: WATCH_TIMEOUT, again }));
                }
                visit.heard = Some(news.clone());
                Ok(Response::NodeSnapshot(Some((stamp, news)), self.clock.now()))
            }
            NodeRequest::Certify => self.certify(books, node),
            NodeRequest::Grant(job, evidence) => self.grant(books, visit, node, job, evidence),
            NodeRequest::Attest(quote) => grants::attest(books, node, &quote),
            NodeRequest::CheckJob(number) => {
                let (name, job) = books.jobs.numbered(number).ok_or(DenyReason::NoGrant)?;
                visit.concern = Some((Some(name.clone()), job.facts.uid));
                Ok(job.check(node.name()).map(|()| Response::Done)?)
            }
            NodeRequest::Keys(by, request) => {
                self.manage_keys(books, visit, node.name(), by, request)
            }
            NodeRequest::RegisterUserJob { uid, name, run_id, nodes } => {
                self.hold(books, visit, node.name(), (uid, &name, run_id), &nodes)
            }
            NodeRequest::ReleaseUserJob { uid, job, run_id } => {
                self.release(books, visit, node.name(), (uid, &job, run_id))
            }
            NodeRequest::ReportKeyUse(job, since, key) => {
                self.take_use(books, visit, node.name(), (job, since), key)
            }
        }
        .map(Reply::Now)
    }

    /// The name of the caller's identity, if it has `role`.
    fn identity(&self, visit: &Visit, role: ClientRole) -> Result<Label, Error> {
        let books = self.books();
        let known = match &visit.caller {
            Caller::Identity(key) => books.identities.get(key).filter(|it| it.role == role),
            _ => None,
        };
        let whose =
            if role == ClientRole::Admin { "an administrator's" } else { "the scheduler's" };
        let why = format!("that needs {whose} identity; see `authkey authority identity list`");
        Ok(known.ok_or(Refusal::new(DenyReason::NotPermitted, why))?.name.clone())
    }

    /// A panic under this lock may have come between a commit and the update of memory, so that a
    /// revoked right would still be granted. Only a restart, which reads the store again, mends that.
    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(|_| {
            error!(
                "the authority stops, since an internal error may have left its state incomplete; \
                 start it again, and report the error above"
            );
            process::exit(INTERNAL_ERROR)
        })
    }

    fn lease(&self) -> Duration {
        self.config.authority.lease.0
    }

    fn set_keyring(&self, keyring: Keyring) -> Result<(), Error> {
        let tls = keyring.tls.clone();
        self.books().set_keyring(keyring)?;
        *lock(&self.tls) = tls;
        self.equip_admin()
    }

    fn record(&self, event: Event) -> Record {
        Record::new(self.clock.wall(), event, &self.origin)
    }

    fn record_of(&self, event: Event, visit: &Visit) -> Record {
        let (job, uid) = visit.concern.clone().unwrap_or((None, self.origin.uid));
        let (peer, peer_node) = (Some(visit.from), visit.node().map(NodeName::to_string));
        Record { job, uid, peer, peer_node, ..self.record(event) }
    }

    /// Records something that must not happen unrecorded.
    fn permit(&self, record: Record) -> Result<(), Error> {
        let why = |error| format!("the authority can't write its audit trail ({error}); make room");
        Ok(self.trail.write(record).map_err(|it| Refusal::new(DenyReason::AuditFailed, why(it)))?)
    }

    /// Records something that stands even if it can't be written.
    fn note(&self, record: Record) {
        let _ = self.trail.write(record);
    }
}

/// The caller's enrolment, if it is a node's agent and that still stands.
fn enrolment(books: &Books, visit: &Visit) -> Result<Enrolment, DenyReason> {
    let (Caller::Node(..) | Caller::Impostor(_)) = visit.caller else {
        return Err(DenyReason::NotPermitted);
    };
    let node = visit.node().and_then(|name| books.nodes.get(name));
    match (node.and_then(|node| node.enrolment.as_ref()), &visit.caller) {
        _ if node.is_some_and(|node| node.revoked) => Err(DenyReason::NodeRevoked),
        (Some(known), Caller::Node(shown, _)) if known == shown => Ok(shown.clone()),
        (Some(_), _) => Err(DenyReason::WrongTpm),
        (None, _) => Err(DenyReason::NotAdmitted),
    }
}

fn failure(error: Error) -> Response {
    match error {
        Error::Refused(refusal) => Response::Refused(refusal),
        Error::Invalid(_) | Error::Hosts(_) => Response::Failed(error.to_string()),
        ours => {
            error!("{ours}");
            Response::Failed(ours.to_string())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::Command;
    use std::{env, thread};

    use super::*;

    const FOLDER: &str = "AUTHKEY_TEST_FOLDER";

    fn panic_under_the_lock(folder: &Path) {
        let mut config = Config::default();
        config.authority.state = folder.join("state");
        config.authority.audit = folder.join("audit");
        config.authority.manufacturers = folder.join("none");
        let desk = Desk::open(config, Arc::new(host::SystemClock)).unwrap();
        desk.sweep().unwrap();
        println!("served before");
        let poison = || {
            let _books = desk.books();
            panic!("between a commit and the update of memory");
        };
        thread::scope(|scope| scope.spawn(poison).join().unwrap_err());
        desk.sweep().unwrap();
        println!("served after");
    }

    #[test]
    fn nothing_is_served_after_a_panic_under_the_lock() {
        if let Some(folder) = env::var_os(FOLDER) {
            return panic_under_the_lock(folder.as_ref());
        }
        let folder = tempfile::tempdir().unwrap();
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--nocapture", "--exact", thread::current().name().unwrap()]);
        let output = again.env(FOLDER, folder.path()).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        assert!(
            printed.contains("served before") && !printed.contains("served after"),
            "{printed}"
        );
        assert_eq!(output.status.code(), Some(INTERNAL_ERROR));
    }
}

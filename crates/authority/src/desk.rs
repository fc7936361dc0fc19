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

use std::fs::File;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use authkey_cluster::SteadyClock;
use authkey_cluster::config::Config;
use authkey_cluster::files::{self, FileError};
use authkey_cluster::wire::{Demand, News, NodeRequest, QUIET, Refusal, Request, Response, Role};
use authkey_io::{AuditSink, host, lock};
use authkey_monitor::Trail;
use authkey_proto::audit::{Event, Origin, Record};
use authkey_proto::{Denial, DenyReason, JobId, NodeName};
use authkey_trust::boot::State;
use authkey_trust::enrol::{EkPolicy, Enrolment};
use authkey_trust::link::Claim;
use authkey_trust::{Clock, Fingerprint};
use tokio::sync::{oneshot, watch};
use tokio_rustls::rustls::ServerConfig;

use self::enforcers::Told;
use self::enrolment::Enrolling;
use crate::books::Books;
use crate::keyring::Keyring;
use crate::lobby::Party;
use crate::{CLOCK_FILE, Error};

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
    trail: Trail,
    origin: Origin,
    grants: AtomicU64,
    _lock: File,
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
    demand: Option<Demand>,
    heard: Option<News>,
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
    AfterQuote(oneshot::Receiver<State>, Finish),
}

/// If the bell rings in time, ask again. If not, say that there is no news.
pub(crate) struct Wait {
    pub(crate) bell: watch::Receiver<()>,
    /// From when the caller asked.
    pub(crate) at_most: Duration,
    pub(crate) again: Request,
}

type Finish = Box<dyn FnOnce(&Desk, Option<State>) -> Response + Send>;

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
        files::private_folder(state)?;
        files::private_folder(audit)?;
        let _lock = files::lock(state)?.ok_or_else(|| Error::Running(state.clone()))?;
        let origin = Origin { job: None, uid: host::uid(), node: host::node_name() };
        let trail = Trail::open(audit, origin.clone(), config.audit.settings());
        let clock = SteadyClock::open(clock, state.join(CLOCK_FILE), None);
        let books = Books::open(&config, clock.now())?;
        let desk = Self {
            trail: trail.map_err(FileError::at(audit))?,
            manufacturers: enrolment::manufacturers(&config.authority.manufacturers)?,
            debts: Mutex::default(),
            tls: books.keyring.tls.clone().into(),
            rotating: Mutex::default(),
            books: books.into(),
            grants: AtomicU64::default(),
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
            Claim::Badge(key) if self.books().identities.contains_key(&key) => {
                Caller::Identity(key)
            }
            Claim::Nobody | Claim::Badge(_) => Caller::Nobody,
            Claim::Node(claim) => {
                let known =
                    self.books().nodes.get(claim.name()).and_then(|it| it.enrolment.clone());
                let impostor = || Caller::Impostor(claim.name().clone());
                let genuine = known.filter(|known| claim.is_true(known));
                genuine.map_or_else(impostor, |node| Caller::Node(node, claim.key()))
            }
        };
        Visit {
            caller,
            from,
            enrolling: None,
            demand: None,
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
        self.decide(visit, request).unwrap_or_else(|error| {
            if let Error::Refused(Refusal { reason, detail }) = &error {
                let record = self.record_of(Event::Deny, visit).because(Denial::ours(*reason));
                self.note(Record { detail: detail.clone(), ..record });
            }
            Reply::Now(failure(error))
        })
    }

    pub(crate) fn no_news(&self) -> Response {
        Response::News(None, self.clock.now())
    }

    fn decide(&self, visit: &mut Visit, request: Request) -> Result<Reply, Error> {
        match request {
            Request::Enrol(application) => self.begin_enrolment(visit, *application),
            Request::Activate(response) => self.finish_enrolment(visit, &response),
            Request::Scheduler(request) => {
                self.identity(visit, Role::Scheduler)?;
                self.answer_scheduler(visit, request)
            }
            Request::Admin(request) => {
                let admin = self.identity(visit, Role::Admin)?;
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
            NodeRequest::Listen => {
                let bell = books.newsroom.subscribe(node.name());
                let (stamp, news) = books.news(node.name(), self.clock.now());
                if visit.heard.as_ref() == Some(&news) {
                    let again = NodeRequest::Listen.into();
                    return Ok(Reply::NoNews(Wait { bell, at_most: QUIET, again }));
                }
                visit.heard = Some(news.clone());
                Ok(Response::News(Some((stamp, news)), self.clock.now()))
            }
            NodeRequest::Certify => self.certify(books, node),
            NodeRequest::Grant(job, evidence) => self.grant(books, visit, node, job, evidence),
            NodeRequest::Attest(quote) => grants::attest(books, node, &quote),
            NodeRequest::Explain(number) => {
                let (name, job) = books.jobs.numbered(number).ok_or(DenyReason::NoGrant)?;
                visit.concern = Some((Some(name.clone()), job.facts.uid));
                Ok(job.check(node.name()).map(|()| Response::Done)?)
            }
            NodeRequest::Keys(by, request) => {
                self.manage_keys(books, visit, node.name(), by, request)
            }
            NodeRequest::Hold { uid, name, holder, nodes } => {
                self.hold(books, visit, node.name(), (uid, &name, holder), &nodes)
            }
            NodeRequest::Release { uid, job, holder } => {
                self.release(books, visit, node.name(), (uid, &job, holder))
            }
            NodeRequest::Uses(job, since, key) => {
                self.take_use(books, visit, node.name(), (job, since), key)
            }
        }
        .map(Reply::Now)
    }

    /// The name of the caller's identity, if it has `role`.
    fn identity(&self, visit: &Visit, role: Role) -> Result<JobId, Error> {
        let books = self.books();
        let known = match &visit.caller {
            Caller::Identity(key) => books.identities.get(key).filter(|it| it.role == role),
            _ => None,
        };
        let whose = if role == Role::Admin { "an administrator's" } else { "the scheduler's" };
        let why = format!("that needs {whose} identity; see `authkey authority identity list`");
        Ok(known.ok_or(Refusal::new(DenyReason::NotPermitted, why))?.name.clone())
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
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
            authkey_cluster::log(&ours);
            Response::Failed(ours.to_string())
        }
    }
}

//! This process's means of proof, and its audit trail.

mod methods;

use std::fmt::Display;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::{Instant, SystemTime};

use authkey_audit::{AuditFile, Event, Origin, Record};
use authkey_io::{AgentClient, AgentError, SITE_AGENT, host, key_file, listener_label};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::shared::BadSharedKey;
use authkey_proto::{
    Attempt, Denial, DenyReason, Identity, Key, Lease, Mac, Method, Methods, Prover, ProverError,
    Secret, SessionId, Statement,
};

use crate::abi::{Errno, Result, lock};
use crate::{report, settings};

pub const NEEDS_AGENT: &str = "shared keys need the tpm method; start the job with `authkey run -- \
                               COMMAND`, and leave tpm in FI_AUTHKEY_METHODS";

pub struct Credentials {
    /// Of endpoints and regions for which the application sets none.
    pub default_key: Key,
    methods: Methods,
    key: Option<Secret>,
    keeper: Keeper,
    _in_use: OwnedFd,
}

/// Who writes the audit trail.
enum Keeper {
    /// Whenever `tpm` is listed.
    Agent(AgentClient),
    /// The secret only disguises the names of keys.
    File(AuditFile, Origin, Secret),
}

impl Credentials {
    /// Loads them on first use. Every listed method must work: none is skipped for a weaker one.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Credentials> = OnceLock::new();
        static LOADING: Mutex<()> = Mutex::new(());
        let _loading = lock(&LOADING);
        match LOADED.get() {
            Some(credentials) => Ok(credentials),
            None => Self::load().map(|credentials| LOADED.get_or_init(|| credentials)),
        }
    }

    fn load() -> Result<Self> {
        let key_file = settings::KEY_FILE.get().map(PathBuf::from);
        let methods = methods::listed(key_file.is_some())?;
        let key = match (methods.contains(Method::Key), key_file) {
            (false, _) => None,
            (true, Some(path)) => Some(key_file::read(&path).map_err(missing)?),
            (true, None) => {
                return Err(missing(
                    "the key method needs a key file; make one with `authkey keygen FILE` and set \
                     FI_AUTHKEY_KEY_FILE, or use `authkey run --method key -- COMMAND`",
                ));
            }
        };
        let keeper = match methods.contains(Method::Tpm) {
            true => Keeper::agent()?,
            false => Keeper::file(key.as_ref())?,
        };
        let shared = settings::DEFAULT_KEY.get().map(|text| text.to_string_lossy().trim().parse());
        let default_key = match shared.transpose() {
            Ok(Some(_)) if !methods.contains(Method::Tpm) => Err(NEEDS_AGENT.to_owned()),
            Ok(shared) => Ok(shared.map_or(Key::Default, Key::Shared)),
            Err(why) => Err(BadSharedKey::to_string(&why)),
        }
        .map_err(|why| missing(format_args!("FI_AUTHKEY_DEFAULT_KEY: {why}")))?;
        let _in_use = listener_label::create(listener_label::IN_USE)?;
        Ok(Self { default_key, methods, key, keeper, _in_use })
    }

    pub fn agent(&self) -> Option<&AgentClient> {
        match &self.keeper {
            Keeper::Agent(agent) => Some(agent),
            Keeper::File(..) => None,
        }
    }

    /// For how long this job may use `key`. Without an agent nothing ends that.
    pub fn lease(&self, key: Key) -> Result<Option<Lease>> {
        if self.agent().is_none() {
            return if matches!(key, Key::Shared(_)) {
                Err(missing(NEEDS_AGENT))
            } else {
                Ok(None)
            };
        }
        let reason = match self.ask(&Request::Use(key)) {
            Ok(Response::Lease(lease)) => return Ok(Some(lease)),
            Err(ProverError::Denied(reason)) => reason,
            Ok(_) | Err(ProverError::NoSession) => DenyReason::Version,
        };
        Err(missing(format_args!("this job can't use the key: {reason}; {}", reason.remedy())))
    }

    /// `key`, unless it is a shared one that this job may not use. It spares the agent a call for
    /// each connection under other keys, which the handshake checks anyway.
    pub fn usable(&self, key: Key) -> Result<Key> {
        if matches!(key, Key::Shared(_)) { self.lease(key).map(|_| key) } else { Ok(key) }
    }

    /// Asks the agent. Its silence is a denial, and the one decision that can't be audited.
    pub fn ask(&self, request: &Request) -> std::result::Result<Response, ProverError> {
        match self.agent().ok_or(ProverError::Denied(DenyReason::NoAgent))?.call(request) {
            Ok(Response::Refused(refusal)) => Err(refusal),
            Ok(response) => Ok(response),
            Err(AgentError::Refused(reason)) => Err(ProverError::Denied(reason)),
            Err(error) => {
                report::once(format_args!(
                    "{error}, so new connections are denied; {}",
                    DenyReason::NoAgent.remedy()
                ));
                Err(ProverError::Denied(DenyReason::NoAgent))
            }
        }
    }

    /// Writes the counts of folded denials that are due, or `all` of them. Gives the next deadline.
    pub fn flush_audit(&self, all: bool) -> Option<Instant> {
        let Keeper::File(log, ..) = &self.keeper else { return None };
        let _ = if all { log.flush() } else { log.flush_due() }.map_err(unaudited);
        log.deadline()
    }

    /// The secret of a method that needs no agent.
    fn secret(&self, attempt: &Attempt) -> Option<Secret> {
        match attempt.method.filter(|method| self.methods.contains(*method))? {
            Method::Tpm => None,
            Method::Key => self.key.clone(),
            Method::None => Some(Secret::public()),
        }
    }

    fn audit(
        &self,
        attempt: &Attempt,
        denial: Option<Denial>,
    ) -> std::result::Result<(), ProverError> {
        match (&self.keeper, denial) {
            (Keeper::Agent(_), Some(denial)) => {
                self.ask(&Request::Denied(*attempt, denial)).map(drop)
            }
            (Keeper::Agent(_), None) => self.ask(&Request::Allowed(*attempt)).map(drop),
            (Keeper::File(log, origin, disguise), _) => {
                let record = |event| {
                    Record::new(SystemTime::now(), event, origin)
                        .about(attempt, disguise.key_id(&attempt.key))
                };
                log.write(match denial {
                    Some(denial) => record(Event::Deny).because(denial),
                    None => record(Event::Allow),
                })
                .map_err(unaudited)
            }
        }
    }
}

impl Prover for Credentials {
    fn methods(&self) -> Methods {
        self.methods
    }

    fn find_session(&self, attempt: &Attempt) -> std::result::Result<SessionId, ProverError> {
        match self.ask(&Request::FindSession(*attempt))? {
            Response::Session(session) => Ok(session),
            _ => Err(CONFUSED),
        }
    }

    fn prove(&self, statement: &Statement) -> std::result::Result<Mac, ProverError> {
        if let Some(secret) = self.secret(&statement.attempt) {
            return Ok(secret.prove(statement));
        }
        match self.ask(&Request::Prove(statement.clone()))? {
            Response::Proof(mac) => Ok(mac),
            _ => Err(CONFUSED),
        }
    }

    fn verify(
        &self,
        statement: &Statement,
        mac: &Mac,
    ) -> std::result::Result<Option<(Identity, Lease)>, ProverError> {
        let Some(secret) = self.secret(&statement.attempt) else {
            return match self.ask(&Request::Verify(statement.clone(), *mac))? {
                Response::Verified(peer, lease) => Ok(Some((peer, lease))),
                _ => Err(CONFUSED),
            };
        };
        match secret.verify(statement, mac) {
            Ok(()) if statement.step.is_decisive() => {
                self.audit(&statement.attempt, None).map(|()| None)
            }
            Ok(()) => Ok(None),
            Err(reason) => {
                self.denied(&statement.attempt, Denial::ours(reason));
                Err(ProverError::Denied(reason))
            }
        }
    }

    fn denied(&self, attempt: &Attempt, denial: Denial) {
        // The denial stands whether or not it could be written, and a failure was reported.
        let _ = self.audit(attempt, Some(denial));
    }
}

/// The agent answered another question than the one we asked.
pub const CONFUSED: ProverError = ProverError::Denied(DenyReason::Version);

impl Keeper {
    fn agent() -> Result<Self> {
        AgentClient::connect(&agent_socket()).map(Self::Agent).map_err(|error| match error {
            AgentError::Refused(_) => missing(error),
            AgentError::Unreachable(..) => missing(format_args!(
                "{error}; start the job with `authkey run -- COMMAND`, or set FI_AUTHKEY_KEY_FILE \
                 to a key from `authkey keygen FILE`"
            )),
        })
    }

    fn file(key: Option<&Secret>) -> Result<Self> {
        let job = settings::JOB.get().map(|name| name.to_string_lossy().parse()).transpose();
        let job = job.map_err(|why| missing(format_args!("FI_AUTHKEY_JOB: {why}")))?;
        let origin = Origin { job, uid: host::uid(), node: host::node_name() };
        let path = match settings::AUDIT.get() {
            Some(path) => PathBuf::from(path),
            None => host::state_folder()
                .map_err(|why| {
                    missing(format_args!("{why}, or name an audit file in FI_AUTHKEY_AUDIT"))
                })?
                .join(format!("audit/{}.jsonl", origin.node)),
        };
        let opened = Record::new(SystemTime::now(), Event::Open, &origin);
        let log = AuditFile::open(&path).and_then(|log| log.write(opened).map(|()| log)).map_err(|why| {
            missing(format_args!("the audit file {path:?} can't be written: {why}; name another in FI_AUTHKEY_AUDIT"))
        })?;
        let disguise = match key {
            Some(secret) => secret.clone(),
            None => Secret::new(host::random()?),
        };
        Ok(Self::File(log, origin, disguise))
    }
}

fn agent_socket() -> PathBuf {
    let named = settings::HOST_AGENT.get().or_else(|| settings::AGENT.get());
    named.map_or_else(|| SITE_AGENT.into(), PathBuf::from)
}

/// The addresses in this node's certificate, if an agent knows of one. Nothing is audited.
pub fn certified_addresses() -> Option<Vec<IpAddr>> {
    authkey_io::certified_addresses(&agent_socket()).ok().filter(|all| !all.is_empty())
}

fn missing(why: impl Display) -> Errno {
    report::error(Errno::NOKEY, why)
}

fn unaudited(why: std::io::Error) -> ProverError {
    let reason = DenyReason::AuditFailed;
    report::once(format_args!(
        "the audit file can't be written ({why}), so new connections are denied; {}",
        reason.remedy()
    ));
    ProverError::Denied(reason)
}

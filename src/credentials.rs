//! This process's means of proof, and where its decisions are audited.

mod load;

use std::os::fd::OwnedFd;
use std::sync::{Mutex, OnceLock};
use std::time::{Instant, SystemTime};

use authkey_audit::{Event, Record};
use authkey_io::{AgentClient, AgentError, EpochStream, listener_label, lock};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::{
    Attempt, Denial, DenyReason, Identity, Key, Lease, Mac, Method, Methods, Prover, ProverError,
    Secret, SessionId, Statement,
};

use self::load::{Backend, unusable};
pub use self::load::{NEEDS_AGENT, certified_addresses};
use crate::{log, settings, sockets};

/// The agent answered another question than the one that we asked.
pub const UNEXPECTED_RESPONSE: ProverError = ProverError::Denied(DenyReason::Version);

pub struct Credentials {
    /// The key of endpoints and regions for which the application sets none.
    pub default_key: Key,
    methods: Methods,
    /// The secret of the `key` method.
    secret: Option<Secret>,
    backend: Backend,
    _in_use_label: OwnedFd,
}

impl Credentials {
    /// Loads them on first use. Every listed method must work, and none is skipped for a weaker one.
    pub fn get() -> libfabric::Result<&'static Self> {
        static LOADED: OnceLock<Credentials> = OnceLock::new();
        static LOADING: Mutex<()> = Mutex::new(());
        let _loading = lock(&LOADING);
        if let Some(credentials) = LOADED.get() {
            return Ok(credentials);
        }
        // Without a descriptor, each of these steps would report a missing credential.
        sockets::spare_descriptor()?;
        let methods = load::methods()?;
        let secret = load::secret(methods)?;
        let backend = load::backend(methods, secret.as_ref())?;
        let default_key = load::default_key(methods)?;
        let _in_use_label = listener_label::create(listener_label::IN_USE)?;
        Ok(LOADED.get_or_init(|| Self { default_key, methods, secret, backend, _in_use_label }))
    }

    pub fn agent(&self) -> Option<&AgentClient> {
        match &self.backend {
            Backend::Agent { main, .. } => Some(main),
            Backend::File { .. } => None,
        }
    }

    /// For how long this job may use `key`. Without an agent nothing ends that.
    pub fn lease(&self, key: Key) -> libfabric::Result<Option<Lease>> {
        if self.agent().is_none() {
            return if matches!(key, Key::Shared(_)) {
                Err(unusable(NEEDS_AGENT))
            } else {
                Ok(None)
            };
        }
        let reason = match self.ask(&Request::Use(key)) {
            Ok(Response::Lease(lease)) => return Ok(Some(lease)),
            Err(ProverError::Denied(reason)) => reason,
            Ok(_) | Err(ProverError::NoSession) => DenyReason::Version,
        };
        Err(unusable(format_args!("this job can't use the key: {reason}; {}", reason.remedy())))
    }

    /// Fails for a shared key that this job may not use. Other keys are left to the handshake, which
    /// spares the agent a call for each connection.
    pub fn check_usable(&self, key: Key) -> libfabric::Result<()> {
        if matches!(key, Key::Shared(_)) {
            self.lease(key)?;
        }
        Ok(())
    }

    /// Asks the agent. Its silence is a denial, and is the one decision that can't be audited.
    pub fn ask(&self, request: &Request) -> Result<Response, ProverError> {
        ask(self.agent(), request)
    }

    /// Asks the agent to renew a lease, on a connection that no stranger's knock can hold up.
    pub fn renew(&self, key: Key, peer: Option<Identity>) -> Result<Response, ProverError> {
        ask(self.renewal_client(), &Request::Renew(key, peer))
    }

    /// Opens the agent's stream of epochs. The connection for renewals is opened too, since the agent
    /// takes no new one from a job that has ended, and could then not say why.
    pub fn watch_epochs(&self) -> Option<EpochStream> {
        let client = self.renewal_client()?;
        client.ensure_connected().and_then(|()| client.watch_epochs()).ok()
    }

    fn renewal_client(&self) -> Option<&AgentClient> {
        match &self.backend {
            Backend::Agent { renewals, .. } => Some(renewals),
            Backend::File { .. } => None,
        }
    }

    /// Has the agent audit that some of the job's traffic is unprotected, as `detail` says.
    pub fn report_unprotected(&self, detail: &str) {
        let job = settings::JOB.get().and_then(|job| job.to_str()?.parse().ok());
        if let (Some(agent), Some(job)) = (self.agent(), job)
            && let Err(error) = authkey_io::report_unprotected(agent.path(), &job, detail)
        {
            log::once(error);
        }
    }

    /// Writes the counts of coalesced denials that are due, and tells when the next will be.
    pub fn flush_due_audit(&self) -> Option<Instant> {
        let Backend::File { file, .. } = &self.backend else { return None };
        let _ = file.flush_due().map_err(audit_failed);
        file.deadline()
    }

    /// Writes all those counts now.
    pub fn flush_audit(&self) {
        if let Backend::File { file, .. } = &self.backend {
            let _ = file.flush().map_err(audit_failed);
        }
    }

    /// The secret of a method that needs no agent.
    fn local_secret(&self, attempt: &Attempt) -> Option<Secret> {
        match attempt.method.filter(|method| self.methods.contains(*method))? {
            Method::Tpm => None,
            Method::Key => self.secret.clone(),
            Method::None => Some(Secret::public()),
        }
    }

    /// Audits a denial, or with `None` that the attempt was allowed.
    fn audit(&self, attempt: &Attempt, denial: Option<Denial>) -> Result<(), ProverError> {
        let Backend::File { file, origin, key_id_secret } = &self.backend else {
            let request = match denial {
                Some(denial) => Request::Denied(*attempt, denial),
                None => Request::Allowed(*attempt),
            };
            return self.ask(&request).map(drop);
        };
        let record = |event| {
            Record::new(SystemTime::now(), event, origin)
                .about(attempt, key_id_secret.key_id(&attempt.key))
        };
        let record = match denial {
            Some(denial) => record(Event::Deny).because(denial),
            None => record(Event::Allow),
        };
        file.write(record).map_err(audit_failed)
    }
}

impl Prover for Credentials {
    fn methods(&self) -> Methods {
        self.methods
    }

    fn find_session(&self, attempt: &Attempt) -> Result<SessionId, ProverError> {
        match self.ask(&Request::FindSession(*attempt))? {
            Response::Session(session) => Ok(session),
            _ => Err(UNEXPECTED_RESPONSE),
        }
    }

    fn prove(&self, statement: &Statement) -> Result<Mac, ProverError> {
        if let Some(secret) = self.local_secret(&statement.attempt) {
            return Ok(secret.prove(statement));
        }
        match self.ask(&Request::Prove(statement.clone()))? {
            Response::Proof(mac) => Ok(mac),
            _ => Err(UNEXPECTED_RESPONSE),
        }
    }

    fn verify(
        &self,
        statement: &Statement,
        mac: &Mac,
    ) -> Result<Option<(Identity, Lease)>, ProverError> {
        let Some(secret) = self.local_secret(&statement.attempt) else {
            return match self.ask(&Request::Verify(statement.clone(), *mac))? {
                Response::Verified(peer, lease) => Ok(Some((peer, lease))),
                _ => Err(UNEXPECTED_RESPONSE),
            };
        };
        if let Err(reason) = secret.verify(statement, mac) {
            self.denied(&statement.attempt, Denial::ours(reason));
            return Err(ProverError::Denied(reason));
        }
        if statement.step.is_decisive() {
            self.audit(&statement.attempt, None)?;
        }
        Ok(None)
    }

    fn denied(&self, attempt: &Attempt, denial: Denial) {
        // The denial holds whether or not it could be written, and a failure has been reported.
        let _ = self.audit(attempt, Some(denial));
    }
}

fn ask(agent: Option<&AgentClient>, request: &Request) -> Result<Response, ProverError> {
    match agent.ok_or(ProverError::Denied(DenyReason::NoAgent))?.call(request) {
        Ok(Response::Refused(refusal)) => Err(refusal),
        Ok(response) => Ok(response),
        Err(AgentError::Refused(reason)) => Err(ProverError::Denied(reason)),
        Err(error) => {
            let remedy = match sockets::spare_descriptor() {
                Ok(_) => DenyReason::NoAgent.remedy(),
                Err(_) => "raise this process's limit on descriptors with `ulimit -n`",
            };
            log::once(format_args!("{error}, so new connections are denied; {remedy}"));
            Err(ProverError::Denied(DenyReason::NoAgent))
        }
    }
}

fn audit_failed(why: std::io::Error) -> ProverError {
    let reason = DenyReason::AuditFailed;
    log::once(format_args!(
        "the audit file can't be written ({why}), so new connections are denied; {}",
        reason.remedy()
    ));
    ProverError::Denied(reason)
}

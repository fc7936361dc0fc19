//! Starts one job's agent from a state folder.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use authkey_audit::{AuditFile, Event, Record};
use authkey_io::host;
use authkey_proto::shared::SharedKey;
use authkey_proto::{Clock, Denial, Identity, JobId};
use authkey_trust::NodeCertificate;

use super::grant_source::RenewingGrant;
use super::{Error, Home, HomePolicySource, LocalTpm, TpmChoice, TpmKind, ledger};
use crate::{Agent, Config, auditor};

/// The certificate serves one job and is never renewed, so it only has to outlast that job.
const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
const GRANT_LIFETIMES: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Debug)]
pub struct Options {
    /// Hosts that share a [`Home`], a job and a user can reach each other.
    pub job: JobId,
    pub socket: PathBuf,
    pub audit: Arc<AuditFile>,
    pub tpm: TpmChoice,
    pub grant_lifetime: Duration,
    /// A key that the job must have a right to, or it doesn't start.
    pub key: Option<SharedKey>,
}

impl Options {
    pub fn new(job: JobId, socket: PathBuf, audit: Arc<AuditFile>) -> Self {
        let grant_lifetime = Duration::from_secs(600);
        Self { job, socket, audit, tpm: TpmChoice::Auto, grant_lifetime, key: None }
    }
}

/// One job's agent, with its own authority. It stops when dropped.
#[derive(Debug)]
pub struct EmbeddedAgent {
    agent: Agent,
    tpm: TpmKind,
    newly_enrolled: bool,
}

impl EmbeddedAgent {
    /// Enrols this host if need be, has its TPM sign the job's key, and starts the agent.
    ///
    /// The TPM is free again when this returns, so any number of jobs can run at once.
    pub fn start(home: &Home, options: Options) -> Result<Self, Error> {
        let Options { job, socket, audit, tpm, grant_lifetime, key } = options;
        if !GRANT_LIFETIMES.contains(&grant_lifetime) {
            return Err(Error::GrantLifetime);
        }
        let identity = Identity { job, uid: host::uid(), node: host::node_name().parse()? };
        deny_job_without_rights(home, &identity, key, &audit)?;
        let authority = home.authority()?;
        let clock = home.clock().clone();

        let mut local_tpm = LocalTpm::open(home, identity.node.clone(), &tpm)
            .map_err(|error| home.explain(error))?;
        let now = clock.now();
        let signed = local_tpm.enrol().and_then(|enrolled| {
            let certificate = authority.certify(
                &enrolled.record,
                &host_addresses()?,
                now,
                CERTIFICATE_LIFETIME,
            )?;
            let Identity { job, uid, .. } = identity.clone();
            Ok((local_tpm.credential(&enrolled, certificate, job, uid, now)?, enrolled))
        });
        // The signatures are audited even if a later step failed.
        for _ in 0..local_tpm.signatures() {
            audit.write(record(Event::TpmSign, &identity)).map_err(Error::Audit)?;
        }
        let tpm = local_tpm.tpm().clone();
        let (credential, enrolled) = signed.map_err(|error| match (error, &tpm) {
            (Error::Tpm(why), TpmKind::Device(_)) => Error::Device(why),
            (error, _) => home.explain(error),
        })?;
        drop(local_tpm);

        let root = authority.root().clone();
        let node = enrolled.record.clone();
        let grants =
            Arc::new(RenewingGrant::new(authority, node, identity, clock.now(), grant_lifetime)?);
        let policy = HomePolicySource::start(home, grants.clone(), clock.clone(), audit.clone())?;
        let policy = Arc::new(policy);
        let agent =
            Agent::start(Config { socket, credential, grants, policy, root, clock, audit })?;
        Ok(Self { agent, tpm, newly_enrolled: enrolled.is_new })
    }

    pub fn socket(&self) -> &Path {
        self.agent.socket()
    }

    /// The TPM that signed the job's key.
    pub fn tpm(&self) -> &TpmKind {
        &self.tpm
    }

    /// Whether that TPM was enrolled by this start.
    pub fn newly_enrolled(&self) -> bool {
        self.newly_enrolled
    }
}

/// Keeps a job from starting if every connection of it would be denied.
fn deny_job_without_rights(
    home: &Home,
    job: &Identity,
    key: Option<SharedKey>,
    audit: &AuditFile,
) -> Result<(), Error> {
    let policy = ledger::read(home.path())?;
    let now = home.clock().now();
    let mut decision = policy.check_unrevoked(job, now);
    if let (Ok(()), Some(key)) = (decision, key) {
        decision = policy.listed_until(&key, job, now).map(drop);
    }
    let Err(reason) = decision else { return Ok(()) };
    let denial = Record { key_id: key.map(|key| key.id()), ..record(Event::Deny, job) };
    // The denial holds even if it can't be written.
    let _ = audit.write(denial.because(Denial::ours(reason)));
    Err(Error::Denied(job.job.clone(), reason))
}

fn record(event: Event, job: &Identity) -> Record {
    Record::new(SystemTime::now(), event, &auditor::origin(job))
}

/// This host's addresses. If a certificate can't list them all, link-local ones are left out first.
pub fn host_addresses() -> Result<Vec<IpAddr>, Error> {
    host::addresses(NodeCertificate::MAX_ADDRESSES).map_err(Error::Addresses)
}

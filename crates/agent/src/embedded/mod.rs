//! The default with no site agent: an authority in the user's own state folder.
//!
//! [`EmbeddedAgent::start`] does everything. [`Home`], [`LocalTpm`], [`HomePolicySource`] and
//! [`host_addresses`] are its parts. A [`KeyManager`] manages keys with no job and no TPM.

mod clock;
mod desk;
mod error;
mod follower;
mod heartbeat;
mod home;
mod jump;
mod node;
mod renewal;
mod source;
mod store;
mod vigil;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use authkey_audit::{AuditFile, Event, Record};
use authkey_io::host;
use authkey_proto::shared::SharedKey;
use authkey_proto::{Clock, Denial, Identity, JobId};
use authkey_tpm::StoredEnrolment;
use authkey_trust::{JobCredential, NodeCertificate, SigningAuthority};

pub use self::desk::KeyManager;
pub use self::error::Error;
pub use self::home::Home;
pub use self::node::{LocalTpm, TpmChoice, TpmKind};
use self::renewal::Renewing;
pub use self::source::HomePolicySource;
pub use self::store::PolicyStore;
use crate::{Agent, Config, auditor};

/// The certificate serves one job, whose TPM is not asked again; it only has to outlast it.
const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
const GRANT_LIFETIMES: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(24 * 60 * 60);

/// How to run one job's agent.
#[derive(Clone, Debug)]
pub struct Options {
    /// The job. Hosts that share a [`Home`], a job and a user can reach each other.
    pub job: JobId,
    /// The path of the socket to create.
    pub socket: PathBuf,
    /// Where decisions go.
    pub audit: Arc<AuditFile>,
    /// Which TPM to use.
    pub tpm: TpmChoice,
    /// How long each grant lasts: a second to a day.
    pub grant_lifetime: Duration,
    /// A key that the job must have a right to, or it doesn't start.
    pub key: Option<SharedKey>,
}

impl Options {
    /// Options with [`TpmChoice::Auto`] and ten-minute grants.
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
        check_rights(home, &identity, key, &audit)?;
        let (authority, clock) = (home.authority()?, home.clock().clone());

        let mut node = LocalTpm::open(home, identity.node.clone(), &tpm)?;
        let made = make_credential(&mut node, &authority, &identity, clock.now());
        for _ in 0..node.signatures() {
            let record =
                Record::new(SystemTime::now(), Event::TpmSign, &auditor::origin(&identity));
            audit.write(record).map_err(Error::Audit)?;
        }
        let (enrolled, credential) = made?;
        let tpm = node.tpm().clone();
        drop(node);

        let root = authority.root().clone();
        let node = enrolled.record.clone();
        let grants =
            Arc::new(Renewing::new(authority, node, identity, clock.now(), grant_lifetime)?);
        let policy =
            Arc::new(HomePolicySource::start(home, grants.clone(), clock.clone(), audit.clone())?);
        let agent =
            Agent::start(Config { socket, credential, grants, policy, root, clock, audit })?;
        Ok(Self { agent, tpm, newly_enrolled: enrolled.is_new })
    }

    /// The path of the agent's socket.
    pub fn socket(&self) -> &Path {
        self.agent.socket()
    }

    /// The TPM that signed the job's key.
    pub fn tpm(&self) -> &TpmKind {
        &self.tpm
    }

    /// Whether that TPM was enrolled just now.
    pub fn newly_enrolled(&self) -> bool {
        self.newly_enrolled
    }
}

/// Refuses a job whose every connection would be denied.
fn check_rights(
    home: &Home,
    us: &Identity,
    key: Option<SharedKey>,
    audit: &AuditFile,
) -> Result<(), Error> {
    let (policy, now) = (PolicyStore::new(home).read()?, home.clock().now());
    let listed = || key.map_or(Ok(()), |key| policy.listed_until(&key, us, now).map(drop));
    policy.check_unrevoked(us, now).and_then(|()| listed()).map_err(|reason| {
        let record = Record::new(SystemTime::now(), Event::Deny, &auditor::origin(us));
        let record = Record { key_id: key.map(|key| key.id()), ..record };
        // The denial stands even if it can't be written.
        let _ = audit.write(record.because(Denial::ours(reason)));
        Error::Refused(us.job.clone(), reason)
    })
}

fn make_credential(
    node: &mut LocalTpm,
    authority: &SigningAuthority,
    identity: &Identity,
    now: SystemTime,
) -> Result<(StoredEnrolment, JobCredential), Error> {
    let enrolled = node.enrol()?;
    let addresses = host_addresses()?;
    let certificate = authority.certify(&enrolled.record, &addresses, now, CERTIFICATE_LIFETIME)?;
    let credential =
        node.credential(&enrolled, certificate, identity.job.clone(), identity.uid, now)?;
    Ok((enrolled, credential))
}

/// This host's addresses. If a certificate can't list them all, link-local ones are left out first.
pub fn host_addresses() -> Result<Vec<IpAddr>, Error> {
    host::addresses(NodeCertificate::MAX_ADDRESSES).map_err(Error::Addresses)
}

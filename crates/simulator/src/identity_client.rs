//! The administrator's and the scheduler's side of their connections.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use authkey_authority_client::{CallError, Connection, Connector};
use authkey_cluster::pem;
use authkey_cluster::wire::{
    AdminRequest, ClientRole, IdentityInfo, JobAttempt, JobComponent, JobListing, JobState,
    Request, Response, SchedulerRequest,
};
use authkey_io::file::FileError;
use authkey_proto::{JobId, JobPrefix};
use authkey_trust::Roots;
use authkey_trust::mtls::{ClientCredential, ClientIdentity};

pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const LISTING_INTERVAL: Duration = Duration::from_secs(30);

/// The holder of an identity.
#[derive(Clone, Debug)]
pub struct IdentityClient {
    pub address: SocketAddr,
    pub roots: Roots,
    credential: ClientCredential,
}

impl IdentityClient {
    pub fn open(address: SocketAddr, path: &Path) -> Result<Self, FileError> {
        Ok(Self::of(address, &pem::read_identity(path)?))
    }

    /// The holder of `identity`, whether or not the authority knows it.
    pub fn of(address: SocketAddr, identity: &ClientIdentity) -> Self {
        let credential = identity.credential().expect("an identity signs");
        Self { address, roots: identity.roots().clone(), credential }
    }

    pub fn connect(&self) -> Result<Connection, CallError> {
        Connector::new(self.address.into(), &self.roots, Some(&self.credential))?
            .connect(CALL_TIMEOUT)
    }

    pub fn connect_anonymously(&self) -> Result<Connection, CallError> {
        Connector::new(self.address.into(), &self.roots, None)?.connect(CALL_TIMEOUT)
    }

    /// Makes one request, on a new connection.
    pub fn call(&self, request: impl Into<Request>) -> Result<Response, CallError> {
        self.connect()?.call(request)
    }

    /// Has the authority add an identity, and gives its holder.
    pub fn add_identity(&self, name: &str, role: ClientRole) -> Result<Self, CallError> {
        self.add(name, role, None)
    }

    /// The same for a scheduler that is named by its prefix.
    pub fn add_scheduler(&self, prefix: &str) -> Result<Self, CallError> {
        self.add(prefix, ClientRole::Scheduler, prefix.parse().ok())
    }

    fn add(
        &self,
        name: &str,
        role: ClientRole,
        prefix: Option<JobPrefix>,
    ) -> Result<Self, CallError> {
        let identity = ClientIdentity::generate(self.roots.clone()).expect("there is randomness");
        let name = name.parse().expect("a plain word");
        let info = IdentityInfo { name, role, key: identity.fingerprint(), prefix };
        self.call(AdminRequest::AddIdentity(info))?;
        Ok(Self::of(self.address, &identity))
    }

    /// Starts the scheduler's job of this number, and gives its name.
    pub fn start(&self, number: u32, uid: u32, nodes: &str) -> Result<JobId, CallError> {
        self.call(Self::start_request(number, uid, nodes))?;
        Ok(number.to_string().parse().expect("digits name a job"))
    }

    pub fn start_request(number: u32, uid: u32, nodes: &str) -> SchedulerRequest {
        SchedulerRequest::Start(Self::running(number, uid, nodes))
    }

    /// Tells the authority what the scheduler has said of its jobs.
    pub fn reconcile(
        &self,
        components: Vec<JobComponent>,
        forgotten: Vec<u32>,
    ) -> Result<(), CallError> {
        let mut connection = self.connect()?;
        connection.call(SchedulerRequest::BeginReconcile)?;
        connection
            .call(SchedulerRequest::Reconcile(
                JobListing { components, forgotten, problem: None },
                LISTING_INTERVAL,
            ))
            .map(drop)
    }

    /// The first run of a protected job.
    pub fn running(number: u32, uid: u32, nodes: &str) -> JobComponent {
        let attempt = JobAttempt { id: number, run: 0 };
        let state = JobState::Running(nodes.into());
        JobComponent { job: number, attempt, uid, state, wants_grants: true }
    }
}

//! The administrator's and the scheduler's side of their links.

use std::net::SocketAddr;
use std::path::Path;

use authkey_authority_client::{CallError, Connection, Connector};
use authkey_cluster::pem;
use authkey_cluster::wire::{
    AdminRequest, ClientRole, IdentityInfo, JobAttempt, JobComponent, Request, Response,
    SchedulerRequest,
};
use authkey_io::file::FileError;
use authkey_proto::JobId;
use authkey_trust::Roots;
use authkey_trust::mtls::{ClientCredential, ClientIdentity};

use crate::PATIENCE;

/// The holder of an identity.
#[derive(Clone, Debug)]
pub struct IdentityClient {
    /// Where it looks for the authority.
    pub address: SocketAddr,
    /// What it knows the authority by.
    pub roots: Roots,
    credential: ClientCredential,
}

impl IdentityClient {
    /// The holder of the identity in the file at `path`.
    pub fn open(address: SocketAddr, path: &Path) -> Result<Self, FileError> {
        Ok(Self::of(address, &pem::read_identity(path)?))
    }

    /// The holder of `badge`, whether or not the authority knows it.
    pub fn of(address: SocketAddr, badge: &ClientIdentity) -> Self {
        let credential = badge.credential().expect("a badge signs");
        Self { address, roots: badge.roots().clone(), credential }
    }

    /// Opens a new link.
    pub fn connect(&self) -> Result<Connection, CallError> {
        Connector::new(self.address.into(), &self.roots, Some(&self.credential))?.connect(PATIENCE)
    }

    /// Opens a new link, as nobody.
    pub fn connect_anonymously(&self) -> Result<Connection, CallError> {
        Connector::new(self.address.into(), &self.roots, None)?.connect(PATIENCE)
    }

    /// Makes one request, on a new link.
    pub fn call(&self, request: impl Into<Request>) -> Result<Response, CallError> {
        self.connect()?.call(request)
    }

    /// Has the authority add an identity, and gives its holder.
    pub fn add_identity(&self, name: &str, role: ClientRole) -> Result<Self, CallError> {
        let badge = ClientIdentity::generate(self.roots.clone()).expect("there is randomness");
        let name = name.parse().expect("a plain word");
        self.call(AdminRequest::AddIdentity(IdentityInfo {
            name,
            role,
            key: badge.fingerprint(),
        }))?;
        Ok(Self::of(self.address, &badge))
    }

    /// Starts the scheduler's job of this number, and gives its name.
    pub fn start(&self, number: u32, uid: u32, nodes: &str) -> Result<JobId, CallError> {
        self.call(Self::start_request(number, uid, nodes))?;
        Ok(number.to_string().parse().expect("digits name a job"))
    }

    /// What [`start`](Self::start) asks.
    pub fn start_request(number: u32, uid: u32, nodes: &str) -> SchedulerRequest {
        let attempt = JobAttempt { id: number, run: 0 };
        SchedulerRequest::Start(JobComponent {
            job: number,
            attempt,
            uid,
            nodes: Some(nodes.into()),
        })
    }
}

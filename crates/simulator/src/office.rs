//! The administrator's and the scheduler's side of their links.

use std::net::SocketAddr;
use std::path::Path;

use authkey_cluster::files::{self, FileError};
use authkey_cluster::wire::{
    AdminRequest, IdentityInfo, Part, Request, Response, Role, SchedulerRequest, Slot,
};
use authkey_cluster::{CallError, Dialler, Link};
use authkey_proto::JobId;
use authkey_trust::Roots;
use authkey_trust::link::{Badge, Credential};

use crate::PATIENCE;

/// The holder of an identity.
#[derive(Clone, Debug)]
pub struct Office {
    /// Where it looks for the authority.
    pub address: SocketAddr,
    /// What it knows the authority by.
    pub roots: Roots,
    credential: Credential,
}

impl Office {
    /// The holder of the identity in the file at `path`.
    pub fn open(address: SocketAddr, path: &Path) -> Result<Self, FileError> {
        Ok(Self::of(address, &files::badge(path)?))
    }

    /// The holder of `badge`, whether or not the authority knows it.
    pub fn of(address: SocketAddr, badge: &Badge) -> Self {
        let credential = badge.credential().expect("a badge signs");
        Self { address, roots: badge.roots().clone(), credential }
    }

    /// Opens a new link.
    pub fn dial(&self) -> Result<Link, CallError> {
        Dialler::new(self.address.into(), &self.roots, Some(&self.credential))?.dial(PATIENCE)
    }

    /// Opens a new link, as nobody.
    pub fn dial_unknown(&self) -> Result<Link, CallError> {
        Dialler::new(self.address.into(), &self.roots, None)?.dial(PATIENCE)
    }

    /// Makes one request, on a new link.
    pub fn call(&self, request: impl Into<Request>) -> Result<Response, CallError> {
        self.dial()?.call(request)
    }

    /// Has the authority add an identity, and gives its holder.
    pub fn appoint(&self, name: &str, role: Role) -> Result<Self, CallError> {
        let badge = Badge::generate(self.roots.clone()).expect("there is randomness");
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
        let slot = Slot { id: number, run: 0 };
        SchedulerRequest::Start(Part { job: number, slot, uid, nodes: Some(nodes.into()) })
    }
}

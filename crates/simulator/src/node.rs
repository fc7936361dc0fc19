//! A node's side of its links.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};

use authkey_cluster::wire::{Application, Evidence, News, NodeRequest, Request, Response, Token};
use authkey_cluster::{CallError, Dialler, Link, ask};
use authkey_proto::{JobId, NodeName};
use authkey_trust::enrol::Pending;
use authkey_trust::link::{self, Credential};
use authkey_trust::{Grant, NodeCertificate, PublicKey, Roots};
use rustls::{ClientConnection, StreamOwned};

use crate::{Chip, Office, PATIENCE};

/// A link whose frames are its user's to write and read.
pub type Stream = StreamOwned<ClientConnection, TcpStream>;

/// A node that the authority has enrolled, or that claims so.
#[derive(Debug)]
pub struct Node {
    /// Its name.
    pub name: NodeName,
    /// Its TPM.
    pub chip: Chip,
    /// Its node key.
    pub key: PublicKey,
    /// Where it looks for the authority.
    pub authority: SocketAddr,
    /// What it knows the authority by.
    pub roots: Roots,
    credential: Credential,
}

impl Node {
    /// The node that `chip` would be if it were enrolled as `name`.
    pub fn new(office: &Office, name: NodeName, chip: Chip) -> Self {
        let request = chip.request();
        let (pending, challenge) =
            Pending::begin_unvetted(name.clone(), &request).expect("the chip's request is sound");
        let response = chip.activate(&challenge).expect("the challenge is sound");
        let key = pending.finish(&response).expect("the chip has its own keys").node_key().clone();
        Self::with_key(office, name, chip, key)
    }

    /// Applies to the authority, and answers its challenge.
    pub fn enrol(
        office: &Office,
        name: NodeName,
        chip: Chip,
        address: IpAddr,
        token: Option<Token>,
    ) -> Result<Self, CallError> {
        let mut link = office.dial_unknown()?;
        let application = Application {
            name: name.clone(),
            addresses: vec![address],
            token,
            request: chip.request(),
        };
        let challenge =
            ask!(link, Request::Enrol(application.into()), Response::Challenge(it) => it)?;
        let response = Request::Activate(chip.activate(&challenge).ok_or(CallError::Confused)?);
        let enrolment = ask!(link, response, Response::Enrolled(it, _) => it)?;
        Ok(Self::with_key(office, name, chip, enrolment.node_key().clone()))
    }

    fn with_key(office: &Office, name: NodeName, chip: Chip, key: PublicKey) -> Self {
        let credential = Credential::for_node(&name, &key, &mut &chip).expect("the chip signs");
        Self { name, chip, key, authority: office.address, roots: office.roots.clone(), credential }
    }

    /// Opens a new link.
    pub fn dial(&self) -> Result<Link, CallError> {
        Dialler::new(self.authority.into(), &self.roots, Some(&self.credential))?.dial(PATIENCE)
    }

    /// Opens a new link, on which a request need not wait for its response.
    pub fn stream(&self) -> io::Result<Stream> {
        let config = link::client(&self.roots, Some(&self.credential)).map_err(io::Error::other)?;
        let tls = ClientConnection::new(config.into(), self.authority.ip().into());
        let socket = TcpStream::connect(self.authority)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(StreamOwned::new(tls.map_err(io::Error::other)?, socket))
    }

    /// Makes one request, on a new link.
    pub fn call(&self, request: impl Into<Request>) -> Result<Response, CallError> {
        self.dial()?.call(request)
    }

    /// What the authority has to tell it now.
    pub fn news(&self) -> Result<News, CallError> {
        ask!(self, NodeRequest::Listen, Response::News(Some((_, news)), _) => news)
    }

    /// A new certificate.
    pub fn certificate(&self) -> Result<NodeCertificate, CallError> {
        let der = ask!(self, NodeRequest::Certify, Response::Certificate(der, _) => der)?;
        NodeCertificate::from_der(&der).map_err(|_| CallError::Confused)
    }

    /// A grant for `job`, on a new link and with a quote if that is demanded, as an agent gets it.
    pub fn grant(&self, job: &JobId) -> Result<Grant, CallError> {
        let (mut link, request) = (self.dial()?, |it| NodeRequest::Grant(job.clone(), it));
        match link.call(request(Evidence::None))? {
            Response::Grant(grant) => Ok(grant),
            Response::Demand(demand) => {
                let quote = Evidence::Quote(self.chip.quote(demand));
                ask!(link, request(quote), Response::Grant(it) => it)
            }
            _ => Err(CallError::Confused),
        }
    }
}

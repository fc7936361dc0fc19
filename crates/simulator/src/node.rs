//! A node's side of its links.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};

use authkey_authority_client::{CallError, Connection, Connector, ask};
use authkey_cluster::wire::{
    Evidence, JoinRequest, JoinToken, NodeRequest, NodeSnapshot, Request, Response,
};
use authkey_proto::{JobId, NodeName};
use authkey_trust::enrol::PendingEnrolment;
use authkey_trust::mtls::{self, ClientCredential};
use authkey_trust::{Grant, NodeCertificate, PublicKey, Roots};
use rustls::{ClientConnection, StreamOwned};

use crate::{IdentityClient, PATIENCE, SimulatedTpm};

/// A link whose frames are its user's to write and read.
pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// A node that the authority has enrolled, or that claims so.
#[derive(Debug)]
pub struct SimulatedNode {
    /// Its name.
    pub name: NodeName,
    /// Its TPM.
    pub tpm: SimulatedTpm,
    /// Its node key.
    pub key: PublicKey,
    /// Where it looks for the authority.
    pub authority: SocketAddr,
    /// What it knows the authority by.
    pub roots: Roots,
    credential: ClientCredential,
}

impl SimulatedNode {
    /// The node that `chip` would be if it were enrolled as `name`.
    pub fn new(identity_client: &IdentityClient, name: NodeName, tpm: SimulatedTpm) -> Self {
        let request = tpm.request();
        let (pending, challenge) = PendingEnrolment::begin_without_policy(name.clone(), &request)
            .expect("the chip's request is sound");
        let response = tpm.activate(&challenge).expect("the challenge is sound");
        let key = pending.finish(&response).expect("the chip has its own keys").node_key().clone();
        Self::with_key(identity_client, name, tpm, key)
    }

    /// Applies to the authority, and answers its challenge.
    pub fn enrol(
        identity_client: &IdentityClient,
        name: NodeName,
        tpm: SimulatedTpm,
        address: IpAddr,
        token: Option<JoinToken>,
    ) -> Result<Self, CallError> {
        let mut link = identity_client.connect_anonymously()?;
        let application = JoinRequest {
            name: name.clone(),
            addresses: vec![address],
            token,
            request: tpm.request(),
        };
        let challenge =
            ask!(link, Request::Enrol(application.into()), Response::Challenge(it) => it)?;
        let response =
            Request::Activate(tpm.activate(&challenge).ok_or(CallError::UnexpectedResponse)?);
        let enrolment = ask!(link, response, Response::Enrolled(it, _) => it)?;
        Ok(Self::with_key(identity_client, name, tpm, enrolment.node_key().clone()))
    }

    fn with_key(
        identity_client: &IdentityClient,
        name: NodeName,
        tpm: SimulatedTpm,
        key: PublicKey,
    ) -> Self {
        let credential =
            ClientCredential::for_node(&name, &key, &mut &tpm).expect("the chip signs");
        Self {
            name,
            tpm,
            key,
            authority: identity_client.address,
            roots: identity_client.roots.clone(),
            credential,
        }
    }

    /// Opens a new link.
    pub fn connect(&self) -> Result<Connection, CallError> {
        Connector::new(self.authority.into(), &self.roots, Some(&self.credential))?
            .connect(PATIENCE)
    }

    /// Opens a new link, on which a request need not wait for its response.
    pub fn stream(&self) -> io::Result<TlsStream> {
        let config = mtls::client(&self.roots, Some(&self.credential)).map_err(io::Error::other)?;
        let tls = ClientConnection::new(config.into(), self.authority.ip().into());
        let socket = TcpStream::connect(self.authority)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(StreamOwned::new(tls.map_err(io::Error::other)?, socket))
    }

    /// Makes one request, on a new link.
    pub fn call(&self, request: impl Into<Request>) -> Result<Response, CallError> {
        self.connect()?.call(request)
    }

    /// What the authority has to tell it now.
    pub fn snapshot(&self) -> Result<NodeSnapshot, CallError> {
        ask!(self, NodeRequest::Watch, Response::NodeSnapshot(Some((_, news)), _) => news)
    }

    /// A new certificate.
    pub fn certificate(&self) -> Result<NodeCertificate, CallError> {
        let der = ask!(self, NodeRequest::Certify, Response::Certificate(der, _) => der)?;
        NodeCertificate::from_der(&der).map_err(|_| CallError::UnexpectedResponse)
    }

    /// A grant for `job`, on a new link and with a quote if that is demanded, as an agent gets it.
    pub fn grant(&self, job: &JobId) -> Result<Grant, CallError> {
        let (mut link, request) = (self.connect()?, |it| NodeRequest::Grant(job.clone(), it));
        match link.call(request(Evidence::None))? {
            Response::Grant(grant) => Ok(grant),
            Response::QuoteChallenge(quote_challenge) => {
                let quote = Evidence::Quote(self.tpm.quote(quote_challenge));
                ask!(link, request(quote), Response::Grant(it) => it)
            }
            _ => Err(CallError::UnexpectedResponse),
        }
    }
}

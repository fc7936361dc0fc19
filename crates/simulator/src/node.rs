//! A node's side of its connections.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};

use authkey_authority_client::{CallError, Connection, Connector, Instances, ask};
use authkey_cluster::wire::{
    Evidence, JoinRequest, JoinToken, NodeRequest, NodeSnapshot, NodeUpdate, Request, Response,
    Revision,
};
use authkey_io::frame;
use authkey_proto::{JobId, NodeName};
use authkey_trust::enrol::PendingEnrolment;
use authkey_trust::mtls::{self, ClientCredential};
use authkey_trust::{Grant, NodeCertificate, PublicKey, Roots};
use rustls::{ClientConnection, StreamOwned};

use crate::identity_client::{CALL_TIMEOUT, IdentityClient};
use crate::tpm::SimulatedTpm;

/// A connection whose frames are its user's to write and read.
pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// A node that the authority has enrolled, or that claims so.
#[derive(Debug)]
pub struct SimulatedNode {
    pub name: NodeName,
    pub tpm: SimulatedTpm,
    pub key: PublicKey,
    pub authority: SocketAddr,
    pub roots: Roots,
    credential: ClientCredential,
}

impl SimulatedNode {
    /// The node that `tpm` would be if it were enrolled as `name`.
    pub fn new(client: &IdentityClient, name: NodeName, tpm: SimulatedTpm) -> Self {
        let request = tpm.request();
        let (pending, challenge) = PendingEnrolment::begin_without_policy(name.clone(), &request)
            .expect("the TPM's request is sound");
        let response = tpm.activate(&challenge).expect("the challenge is sound");
        let key = pending.finish(&response).expect("the TPM has its own keys").node_key().clone();
        Self::with_key(client, name, tpm, key)
    }

    /// Applies to the authority, and answers its challenge.
    pub fn enrol(
        client: &IdentityClient,
        name: NodeName,
        tpm: SimulatedTpm,
        address: IpAddr,
        token: Option<JoinToken>,
    ) -> Result<Self, CallError> {
        let mut connection = client.connect_anonymously()?;
        let request = tpm.request();
        let join = JoinRequest { name: name.clone(), addresses: vec![address], token, request };
        let challenge =
            ask!(connection, Request::Enrol(join.into()), Response::Challenge(sent) => sent)?;
        let response =
            Request::Activate(tpm.activate(&challenge).ok_or(CallError::UnexpectedResponse)?);
        let enrolment = ask!(connection, response, Response::Enrolled(record, _) => record)?;
        Ok(Self::with_key(client, name, tpm, enrolment.node_key().clone()))
    }

    fn with_key(
        client: &IdentityClient,
        name: NodeName,
        tpm: SimulatedTpm,
        key: PublicKey,
    ) -> Self {
        let credential = ClientCredential::for_node(&name, &key, &mut &tpm).expect("the TPM signs");
        Self { name, tpm, key, authority: client.address, roots: client.roots.clone(), credential }
    }

    pub fn connect(&self) -> Result<Connection, CallError> {
        self.connector(self.authority.into())?.connect(CALL_TIMEOUT)
    }

    pub fn connector(&self, instances: Instances) -> Result<Connector, CallError> {
        Connector::new(instances, &self.roots, Some(&self.credential))
    }

    /// Opens a new connection, on which a request need not wait for its response.
    pub fn stream(&self) -> io::Result<TlsStream> {
        let config = mtls::client(&self.roots, Some(&self.credential)).map_err(io::Error::other)?;
        let tls = ClientConnection::new(config.into(), self.authority.ip().into());
        let socket = TcpStream::connect(self.authority)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(CALL_TIMEOUT))?;
        let mut stream = StreamOwned::new(tls.map_err(io::Error::other)?, socket);
        match frame::read(&mut stream, frame::MAX_LEN)? {
            Response::Ready { .. } => Ok(stream),
            other => Err(io::Error::other(format!("the authority said {other:?}"))),
        }
    }

    /// Makes one request, on a new connection.
    pub fn call(&self, request: impl Into<Request>) -> Result<Response, CallError> {
        self.connect()?.call(request)
    }

    pub fn snapshot(&self) -> Result<NodeSnapshot, CallError> {
        self.update().map(|update| update.snapshot)
    }

    /// What an agent that knows nothing yet is told.
    pub fn update(&self) -> Result<NodeUpdate, CallError> {
        ask!(self, NodeRequest::Watch(Revision::default()), Response::NodeUpdate(update, _) => *update)
    }

    /// Comes back to the authority with what it was `last` told, as an agent does, and gives what it
    /// is told now.
    pub fn reconnect(&self, last: &NodeUpdate) -> Result<NodeUpdate, CallError> {
        self.hand_back(last)?;
        ask!(self, NodeRequest::Watch(last.receipt.revision), Response::NodeUpdate(update, _) => *update)
    }

    /// Offers the authority the enrolment, and then the rest, of what it was `last` told.
    pub fn hand_back(&self, last: &NodeUpdate) -> Result<(), CallError> {
        for _ in 0..2 {
            self.call(Request::Recover(last.receipt.clone(), Some(last.snapshot.clone().into())))?;
        }
        Ok(())
    }

    pub fn certificate(&self) -> Result<NodeCertificate, CallError> {
        let der = ask!(self, NodeRequest::Certify, Response::Certificate(der, _) => der)?;
        NodeCertificate::from_der(&der).map_err(|_| CallError::UnexpectedResponse)
    }

    /// A grant for `job`, on a new connection and with a quote if that is demanded, as an agent gets it.
    pub fn grant(&self, job: &JobId) -> Result<Grant, CallError> {
        let mut connection = self.connect()?;
        let request = |evidence| NodeRequest::Grant(job.clone(), evidence);
        match connection.call(request(Evidence::None))? {
            Response::Grant(grant) => Ok(grant),
            Response::QuoteChallenge(quote_challenge) => {
                let quote = Evidence::Quote(self.tpm.quote(quote_challenge));
                ask!(connection, request(quote), Response::Grant(grant) => grant)
            }
            _ => Err(CallError::UnexpectedResponse),
        }
    }
}

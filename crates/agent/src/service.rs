//! The state that all of a job's processes on a node share.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use authkey_audit::AuditSink;
use authkey_io::{host, lock};
use authkey_proto::{Identity, Nonce, Role, Secret};
use authkey_telemetry::LatencyHistogram;
use authkey_trust::handshake::TlsEndpoint;
use authkey_trust::{JobCredential, NodeCertificate, Roots};

use crate::Error;
use crate::authorizer::Authorizer;
use crate::handshakes::Handshakes;
use crate::sessions::Sessions;
use crate::single_flight::SingleFlight;

/// Names one end of a connection by its nonce, its role and its peer's address.
pub(crate) type ConnectionId = (Option<Nonce>, Role, SocketAddr);

#[derive(Debug)]
pub(crate) struct JobService {
    pub(crate) identity: Identity,
    pub(crate) authorizer: Authorizer,
    pub(crate) audit: Arc<dyn AuditSink>,
    /// Key ids depend on this secret, so that an id helps nobody to guess its key.
    pub(crate) key_id_secret: Secret,
    pub(crate) sessions: Mutex<Sessions>,
    pub(crate) handshakes: Mutex<Handshakes>,
    pub(crate) single_flight: Mutex<SingleFlight>,
    pub(crate) handshake_latency: LatencyHistogram,
    /// The connections whose cut has been audited. The agent and the process may both report one.
    pub(crate) audited_cuts: Mutex<HashSet<ConnectionId>>,
    /// Each descriptor that the job has delegated holds a clone, so that they can be counted.
    pub(crate) descriptor_token: Arc<()>,
    tls: Mutex<Arc<TlsEndpoint>>,
}

impl JobService {
    pub(crate) fn new(
        credential: JobCredential,
        roots: Roots,
        authorizer: Authorizer,
        audit: Arc<dyn AuditSink>,
    ) -> Result<Self, Error> {
        Ok(Self {
            identity: credential.identity().clone(),
            tls: Arc::new(TlsEndpoint::new(
                credential,
                roots,
                authorizer.grace(),
                authorizer.clock.clone(),
            )?)
            .into(),
            authorizer,
            audit,
            key_id_secret: Secret::new(host::random()?),
            sessions: Mutex::default(),
            handshakes: Mutex::default(),
            single_flight: Mutex::default(),
            handshake_latency: LatencyHistogram::default(),
            audited_cuts: Mutex::default(),
            descriptor_token: Arc::default(),
        })
    }

    pub(crate) fn now(&self) -> SystemTime {
        self.authorizer.clock.now()
    }

    pub(crate) fn tls(&self) -> Arc<TlsEndpoint> {
        lock(&self.tls).clone()
    }

    /// Makes later handshakes present `certificate`, trust `roots` and allow the present grace.
    pub(crate) fn update_tls(
        &self,
        certificate: NodeCertificate,
        roots: Roots,
    ) -> Result<(), Error> {
        let credential = self.tls().credential().with_node(certificate);
        *lock(&self.tls) = TlsEndpoint::new(
            credential,
            roots,
            self.authorizer.grace(),
            self.authorizer.clock.clone(),
        )?
        .into();
        Ok(())
    }
}

//! What the handlers of all requests have in common.

use authkey_proto::rpc::Response;
use authkey_proto::{DenyReason, ProverError};

use crate::auditor::Auditor;
use crate::server::ClientProcess;
use crate::service::JobService;

pub(super) const NO_SESSION: Response = Response::Refused(ProverError::NoSession);

/// An error is a denial that has yet to be audited.
pub(super) type Decision = Result<Response, DenyReason>;

/// Serves one connection to the agent's socket.
pub(crate) struct RequestHandler<'a> {
    pub(super) job: &'a JobService,
    pub(super) client: &'a ClientProcess,
    pub(super) auditor: Auditor<'a>,
}

impl<'a> RequestHandler<'a> {
    pub(crate) fn new(job: &'a JobService, client: &'a ClientProcess) -> Self {
        Self { job, client, auditor: Auditor::new(job, client) }
    }
}

pub(super) fn deny_unless(condition: bool, reason: DenyReason) -> Result<(), DenyReason> {
    if condition { Ok(()) } else { Err(reason) }
}

//! Hands each client of the node's socket to its job's service, or denies it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use authkey_audit::{Event, Record};
use authkey_cluster::wire::JobRef;
use authkey_io::{WorkerContext, frame};
use authkey_policy::Requester;
use authkey_proto::JobId;
use authkey_proto::rpc::{self, Request, Response};

use super::job_lookup::JobLookup;
use super::node::Node;
use super::{attestor, control, ipsec};
use crate::requests::RequestHandler;
use crate::server::{ClientHandler, ClientProcess};

/// How long a process that is not known to be in a job may take over each request.
const OUTSIDE_JOB_TIMEOUT: Duration = Duration::from_secs(5);

impl ClientHandler for Arc<Node> {
    fn has_job(&self, uid: u32) -> bool {
        uid == 0 || self.state().jobs.values().any(|job| job.assignment.uid == uid)
    }

    fn serve(&self, mut client: ClientProcess, server: &WorkerContext) -> io::Result<()> {
        let stream = &*client.stream;
        let opening = frame::receive(stream)?;
        stream.set_read_timeout(Some(OUTSIDE_JOB_TIMEOUT))?;
        stream.set_write_timeout(Some(OUTSIDE_JOB_TIMEOUT))?;
        if let Request::Control { version } = opening
            && rpc::SERVED_VERSIONS.contains(&version)
        {
            frame::send(stream, &Response::Done)?;
            return control::serve(self, &client);
        }
        if opening == Request::Addresses {
            let all = self.state().cache.addresses();
            let protected = ipsec::protected(self, &all);
            let addresses = if protected.is_empty() { all } else { protected };
            return frame::send(stream, &Response::Addresses(addresses));
        }
        let (step, claim) = attestor::attest(&self.host, &client)?;
        client.step = step.as_ref().and_then(|step| step.step.clone());
        let lookup = JobLookup { node: self, uid: client.uid, step, claim };
        let refusal = match lookup.find_service() {
            Ok(Some(service)) => {
                stream.set_write_timeout(None)?;
                let mut handler = RequestHandler::new(&service, &client);
                let outcome = handler.serve(&opening, || ());
                // A process outlives an agent that stops, and so do its connections.
                if !server.is_stopping() {
                    handler.on_disconnect();
                }
                return outcome;
            }
            Ok(None) if matches!(opening, Request::Manage { .. }) => {
                return manage_keys_outside_job(self, &client);
            }
            Ok(None) => lookup.deny_without_job(),
            Err(refusal) => refusal,
        };
        let record = Record {
            job: lookup.step.map(|step| match step.job {
                JobRef::Name(name) => name,
                JobRef::Number(number) => JobId::numbered(self.slurm_prefix(), number),
            }),
            uid: client.uid,
            pid: Some(client.pid),
            step: client.step,
            detail: lookup.claim.map(|claim| format!("its environment names job {claim}")),
            ..self.client.record(Event::Deny)
        };
        self.client.audit_denial(record, &refusal);
        frame::send(stream, &Response::from(refusal.reason))
    }
}

fn manage_keys_outside_job(node: &Node, client: &ClientProcess) -> io::Result<()> {
    frame::send(&client.stream, &Response::OutsideJob)?;
    while let Request::Keys(request) = frame::receive(&client.stream)? {
        let outcome = node.manage_keys(Requester { uid: client.uid, job: None }, request);
        frame::send(&client.stream, &Response::Keys(outcome))?;
    }
    Ok(())
}

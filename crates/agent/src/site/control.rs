//! Answers the `authkey` program's requests about the node.

use std::io;
use std::sync::mpsc;

use authkey_audit::{Event, Record};
use authkey_authority_client::{CallError, REQUEST_TIMEOUT};
use authkey_cluster::control::{
    ENROL_TIMEOUT, JobStatus, MAX_REQUEST, Request, Response, Status, StepFinding,
};
use authkey_cluster::wire::{self, JobRef, NodeRequest, Refusal};
use authkey_io::{frame, host, lock};
use authkey_proto::DenyReason::{
    AuditFailed, NoAuthority, NoGrant, NoLedger, NoTpm, NotInJob, NotPermitted, WrongUser,
};
use authkey_proto::{Clock, Key};
use authkey_scheduler::{JobStep, job_of_process};

use super::job::Job;
use super::job_lookup::{JobLookup, start_failure};
use super::node::Node;
use super::{health, ipsec};
use crate::server::ClientProcess;

pub(super) fn serve(node: &Node, client: &ClientProcess) -> io::Result<()> {
    let response = answer(node, client, frame::read(&*client.stream, MAX_REQUEST)?);
    frame::write(&*client.stream, &response.unwrap_or_else(Response::Refused))
}

fn answer(node: &Node, client: &ClientProcess, request: Request) -> Result<Response, Refusal> {
    let uid = client.uid;
    let is_admin = uid == 0 || uid == host::uid();
    let forward = |request: NodeRequest| node.connect_for_user(uid)?.call(request);
    let unexpected = Err(CallError::UnexpectedResponse.into());
    match request {
        Request::Status => Ok(Response::Status(status(node, (!is_admin).then_some(uid)).into())),
        Request::RegisterUserJob { name, run_id, nodes } => {
            match forward(NodeRequest::RegisterUserJob { uid, name, run_id, nodes })? {
                wire::Response::UserJobRegistered(job, lease) => {
                    Ok(Response::UserJobRegistered(job, lease))
                }
                _ => unexpected,
            }
        }
        Request::ReleaseUserJob(job, run_id) => {
            let is_used_here = node.state().cache.unreported.used.contains(&job);
            match forward(NodeRequest::ReleaseUserJob { uid, job, run_id })? {
                wire::Response::Used(is_used) => Ok(Response::Used(is_used || is_used_here)),
                _ => unexpected,
            }
        }
        Request::AwaitIpsec(_) if !node.client.config.ipsec.is_on() => Ok(Response::Done),
        Request::AwaitIpsec(job) => {
            let lookup = JobLookup { node, uid, step: None, claim: Some(job) };
            let service = lookup.find_service()?.ok_or_else(|| lookup.deny_without_job())?;
            ipsec::await_job(node, &service.identity.job).map(|()| Response::Done)
        }
        Request::Audit(query) => match forward(NodeRequest::Audit(uid, query))? {
            wire::Response::AuditPage(page) => Ok(Response::AuditPage(page)),
            _ => unexpected,
        },
        Request::AuditLevelChoice(level) => {
            let found = job_of_process(&node.host, client.pid).ok_or(NotInJob)?;
            let step = found.step.clone();
            let lookup = JobLookup { node, uid, step: Some(found), claim: None };
            let service = lookup.find_service()?.ok_or_else(|| lookup.deny_without_job())?;
            if service.identity.uid != uid {
                return Err(WrongUser.into());
            }
            let record = node.client.record(Event::LevelChoice).detailed(level);
            audit(
                node,
                Record {
                    job: Some(service.identity.job.clone()),
                    uid,
                    step,
                    pid: Some(client.pid),
                    ..record
                },
            )
        }
        _ if !is_admin => {
            let why = Refusal::new(NotPermitted, "only root may ask the agent that; use sudo");
            let record = Record { uid, pid: Some(client.pid), ..node.client.record(Event::Deny) };
            node.client.audit_denial(record, &why);
            Err(why)
        }
        Request::Prepare(job) => {
            let is_slurms = matches!(job, JobRef::Number(_));
            let lookup =
                JobLookup { node, uid, step: Some(JobStep { job, step: None }), claim: None };
            match lookup.find_service()? {
                Some(service) => {
                    ipsec::await_job(node, &service.identity.job).map(|()| Response::Done)
                }
                // Slurm's prolog keeps asking, on every node of the job, so it spares the authority.
                None if is_slurms => Err(node.client.offline_reason().unwrap_or(NoGrant.into())),
                None => Err(lookup.deny_without_job()),
            }
        }
        Request::Finish(number) => {
            node.update(|state| {
                let Some(job) = state.scheduler_job(&JobRef::Number(number), node.slurm_prefix())
                else {
                    return;
                };
                let mut finished = job.assignment.attempts.clone();
                finished.retain(|attempt| attempt.id == number);
                state.cache.unreported.finished.extend(finished);
            });
            // Once the scheduler is told that the job has ended, no restart may bring it back.
            node.cache_writer.flush(REQUEST_TIMEOUT).map_err(|why| Refusal::new(NoLedger, why))?;
            Ok(Response::Done)
        }
        Request::Enrol(token) => {
            let (sender, outcome) = mpsc::sync_channel(1);
            node.update(|state| state.enrol_request = Some((token, sender)));
            let late = "the TPM is slow, or another enrolment came between; try again";
            let addresses =
                outcome.recv_timeout(ENROL_TIMEOUT).map_err(|_| Refusal::new(NoTpm, late))?;
            addresses.map(Response::Enrolled)
        }
        Request::Heads => match forward(NodeRequest::Heads)? {
            wire::Response::Heads(heads) => Ok(Response::Heads(heads)),
            _ => unexpected,
        },
        Request::Metrics => Ok(Response::Metrics(metrics(node))),
        Request::AuditStep(finding) => {
            let StepFinding { event, job, uid, step, pid, peer, peer_node, detail } = *finding;
            let peer_node = peer_node.map(|name| name.to_string());
            let record = node.client.record(event).detailed(detail);
            audit(
                node,
                Record { job: Some(job), uid, step, pid: Some(pid), peer, peer_node, ..record },
            )
        }
        Request::FindNode(address) => match forward(NodeRequest::FindNode(address))? {
            wire::Response::NodeAt(name) => Ok(Response::NodeAt(name)),
            _ => unexpected,
        },
    }
}

fn audit(node: &Node, record: Record) -> Result<Response, Refusal> {
    node.client.audit(record).map(|()| Response::Done).map_err(|_| AuditFailed.into())
}

/// The status lists the jobs of `user`, or without one those of everyone.
fn status(node: &Node, user: Option<u32>) -> Status {
    let client = &node.client;
    let audit_failure = client.trail.health().failing;
    let problems = health::problems(node);
    let state = node.state();
    let valid_until = |job: &Job| {
        let Some((service, grant)) = &job.service else {
            let starting = Refusal::new(NoAuthority, "it is starting");
            return Err(start_failure(node, &state, job).unwrap_or(starting));
        };
        service.authorizer.check(&Key::Default, None)?;
        let (grant, grace) = &*lock(grant);
        let is_in_grace = grant.check_live(client.clock.now()).is_err();
        Ok((
            client.clock.to_wall(if is_in_grace { grace.end_of(grant) } else { grant.expires() }),
            is_in_grace,
        ))
    };
    let jobs = state.jobs.values().filter(|job| user.is_none_or(|uid| uid == job.assignment.uid));
    let jobs = jobs.map(|job| {
        let validity: Result<_, Refusal> = valid_until(job);
        JobStatus {
            job: job.assignment.job.clone(),
            uid: job.assignment.uid,
            is_in_grace: validity.as_ref().is_ok_and(|(_, is_in_grace)| *is_in_grace),
            valid_until: validity.map(|(until, _)| until),
        }
    });
    Status {
        node: client.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        ek: state.ek,
        tpm_failure: state.tpm_failure.clone(),
        offline_reason: client.offline_reason(),
        skew: client.skew(),
        certificate: state.cache.certificate().map(|certificate| {
            (client.clock.to_wall(certificate.expires()), certificate.addresses().to_vec())
        }),
        boot_failure: state.boot_failure.clone(),
        audit_failure,
        problems,
        ipsec: ipsec::status(node, &state),
        jobs: jobs.collect(),
    }
}

pub(super) fn metrics(node: &Node) -> String {
    let Node { client, handshake_latency, tpm_latency, .. } = node;
    let status = status(node, None);
    let denied = status.jobs.iter().filter(|job| job.valid_until.is_err()).count();
    let lapsed = status.jobs.iter().filter(|job| job.is_in_grace).count();
    let is_ipsec_up = status.ipsec.as_ref().is_some_and(|ipsec| ipsec.problem.is_none());
    let ipsec = status.ipsec.unwrap_or_default();
    client
        .metrics()
        .flag("tpm_up", "Whether the TPM works", status.tpm_failure.is_none())
        .flag("node_healthy", "Whether the node can serve jobs", status.problems.is_empty())
        .gauge("jobs", "Jobs on this node", status.jobs.len() as u64)
        .gauge("jobs_lapsed", "Those of them that are in their grace", lapsed as u64)
        .gauge("jobs_denied", "Those of them that can't connect", denied as u64)
        .flag("ipsec_up", "Whether the node uses IPsec, and can give it to jobs", is_ipsec_up)
        .gauge("ipsec_associations", "IPsec associations that are up", ipsec.associations)
        .gauge(
            "ipsec_peers_down",
            "Nodes that share a job or a key with this one, and lack an association",
            ipsec.peers_down.len() as u64,
        )
        .histogram("handshake_duration_seconds", "Handshakes with other agents", handshake_latency)
        .histogram(
            "tpm_sign_duration_seconds",
            "The TPM's signatures of job keys and quotes",
            tpm_latency,
        )
        .encode()
}

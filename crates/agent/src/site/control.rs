//! The agent's answers to the `authkey` program.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use authkey_audit::{Event, Record};
use authkey_authority_client::{REQUEST_TIMEOUT, ask};
use authkey_cluster::control::{ENROL_TIMEOUT, JobStatus, MAX_REQUEST, Request, Response, Status};
use authkey_cluster::wire::{self, NodeRequest, Refusal};
use authkey_io::{frame, host};
use authkey_proto::Clock;
use authkey_proto::DenyReason::{NoAuthority, NoGrant, NoTpm, NotPermitted};

use super::node::Node;
use crate::GrantSource;
use crate::client::Caller;

impl Node {
    pub(super) fn control(
        self: &Arc<Self>,
        caller: &Caller,
        stream: &UnixStream,
    ) -> io::Result<()> {
        let response = self.obey(caller, frame::read(stream, MAX_REQUEST)?);
        frame::write(stream, &response.unwrap_or_else(Response::Refused))
    }

    fn obey(self: &Arc<Self>, caller: &Caller, request: Request) -> Result<Response, Refusal> {
        let (uid, is_admin) = (caller.uid, caller.uid == 0 || caller.uid == host::uid());
        match request {
            Request::Status => Ok(Response::Status(self.status((!is_admin).then_some(uid)).into())),
            Request::RegisterUserJob { name, run_id, nodes } => {
                let (mut link, hold) = (
                    self.dial_for(uid)?,
                    NodeRequest::RegisterUserJob { uid, name, run_id, nodes },
                );
                Ok(
                    ask!(link, hold, wire::Response::UserJobRegistered(job, lease) => Response::UserJobRegistered(job, lease))?,
                )
            }
            Request::ReleaseUserJob(job, run_id) => {
                let (mut link, report) =
                    (self.dial_for(uid)?, self.state().memory.outbox.used.clone());
                let is_used_here = report.contains(&job);
                let release = NodeRequest::ReleaseUserJob { uid, job, run_id };
                Ok(
                    ask!(link, release, wire::Response::Used(used) => Response::Used(used || is_used_here))?,
                )
            }
            _ if !is_admin => {
                let why = Refusal::new(NotPermitted, "only root may ask the agent that; use sudo");
                self.client.audit_denial(
                    Record { uid, pid: Some(caller.pid), ..self.client.record(Event::Deny) },
                    &why,
                );
                Err(why)
            }
            Request::Prepare(number) => match self.find_service(uid, Some(number), None, false) {
                Ok(_) => Ok(Response::Done),
                Err(why) => Err(why.or(self.client.offline_reason()).unwrap_or(NoGrant.into())),
            },
            Request::Finish(number) => {
                self.change(|state| {
                    let attempts = state.numbered(number).map(|job| job.posting.attempts.clone());
                    state
                        .memory
                        .outbox
                        .finished
                        .extend(attempts.into_iter().flatten().filter(|it| it.id == number));
                });
                // A restart must not bring the job back once the scheduler has been told that it ended.
                self.cache_writer.flush(REQUEST_TIMEOUT);
                Ok(Response::Done)
            }
            Request::Enrol(token) => {
                let (report, outcome) = mpsc::sync_channel(1);
                self.change(|state| state.order = Some((token, report)));
                let late = |_| {
                    Refusal::new(
                        NoTpm,
                        "the TPM is slow, or another enrolment came between; try again",
                    )
                };
                outcome.recv_timeout(ENROL_TIMEOUT).map_err(late)?.map(Response::Enrolled)
            }
            Request::Heads => Ok(
                ask!(self.dial_for(uid)?, NodeRequest::Heads, wire::Response::Heads(it) => Response::Heads(it))?,
            ),
            Request::Metrics => Ok(Response::Metrics(self.metrics())),
        }
    }

    /// With the jobs of `user`, or of everyone.
    fn status(&self, user: Option<u32>) -> Status {
        let (audit_failure, state) = (self.client.trail.health().failing, self.state());
        let jobs = state.jobs.values().filter(|job| user.is_none_or(|uid| uid == job.posting.uid));
        let jobs = jobs.map(|job| JobStatus {
            job: job.posting.job.clone(),
            uid: job.posting.uid,
            valid_until: match &job.service {
                Some((service, held)) => {
                    let expires =
                        self.client.clock.to_wall(held.current(self.client.clock.now()).expires());
                    service.standing().map(|()| expires).map_err(Into::into)
                }
                None => Err(state
                    .obstacle(job, &self.client)
                    .unwrap_or(Refusal::new(NoAuthority, "it is starting"))),
            },
        });
        Status {
            node: self.client.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            ek: state.ek,
            tpm_failure: state.tpm_failure.clone(),
            offline_reason: self.client.offline_reason(),
            skew: self.client.skew(),
            certificate: state
                .certificate()
                .map(|it| (self.client.clock.to_wall(it.expires()), it.addresses().to_vec())),
            boot_failure: state.boot_failure.clone(),
            audit_failure,
            jobs: jobs.collect(),
        }
    }

    pub(super) fn metrics(&self) -> String {
        let status = self.status(None);
        let denied = status.jobs.iter().filter(|job| job.valid_until.is_err()).count();
        self.client
            .metrics()
            .flag("tpm_up", "Whether the TPM works", status.tpm_failure.is_none())
            .gauge("jobs", "Jobs on this node", status.jobs.len() as u64)
            .gauge("jobs_denied", "Those of them that can't connect", denied as u64)
            .histogram(
                "handshake_duration_seconds",
                "Handshakes with other agents",
                &self.handshake_latency,
            )
            .histogram(
                "tpm_sign_duration_seconds",
                "The TPM's signatures of job keys and quotes",
                &self.tpm_latency,
            )
            .encode()
    }
}

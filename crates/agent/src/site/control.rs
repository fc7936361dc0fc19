//! The agent's answers to the `authkey` program.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use authkey_cluster::control::{ENROL_TIMEOUT, JobStatus, MAX_REQUEST, Request, Response, Status};
use authkey_cluster::wire::{self, NodeRequest, Refusal};
use authkey_cluster::{ask, frame};
use authkey_io::host;
use authkey_monitor::gauge;
use authkey_proto::DenyReason::{NoAuthority, NoGrant, NoTpm, NotPermitted};
use authkey_proto::audit::{Event, Record};
use authkey_trust::Clock;

use super::node::Node;
use crate::GrantSource;
use crate::client::Caller;

impl Node {
    pub(super) fn control(
        self: &Arc<Self>,
        caller: &Caller,
        stream: &UnixStream,
    ) -> io::Result<()> {
        let response = self.obey(caller, frame::receive(stream, MAX_REQUEST)?);
        frame::send(stream, &response.unwrap_or_else(Response::Refused))
    }

    fn obey(self: &Arc<Self>, caller: &Caller, request: Request) -> Result<Response, Refusal> {
        let (uid, is_admin) = (caller.uid, caller.uid == 0 || caller.uid == host::uid());
        match request {
            Request::Status => Ok(Response::Status(self.status((!is_admin).then_some(uid)).into())),
            Request::Hold { name, holder, nodes } => {
                let (mut link, hold) =
                    (self.dial_for(uid)?, NodeRequest::Hold { uid, name, holder, nodes });
                Ok(
                    ask!(link, hold, wire::Response::Held(job, lease) => Response::Held(job, lease))?,
                )
            }
            Request::Release(job, holder) => {
                let (mut link, report) =
                    (self.dial_for(uid)?, self.state().memory.outbox.used.clone());
                let is_used_here = report.contains(&job);
                let release = NodeRequest::Release { uid, job, holder };
                Ok(
                    ask!(link, release, wire::Response::Used(used) => Response::Used(used || is_used_here))?,
                )
            }
            _ if !is_admin => {
                let why = Refusal::new(NotPermitted, "only root may ask the agent that; use sudo");
                self.deny(Record { uid, pid: Some(caller.pid), ..self.record(Event::Deny) }, &why);
                Err(why)
            }
            Request::Prepare(number) => match self.find_service(uid, Some(number), None, false) {
                Ok(_) => Ok(Response::Done),
                Err(why) => Err(why.or(self.state().cut_off.clone()).unwrap_or(NoGrant.into())),
            },
            Request::Finish(number) => self.change(|state| {
                let slots = state.numbered(number).map(|job| job.posting.slots.clone());
                state
                    .memory
                    .outbox
                    .left
                    .extend(slots.into_iter().flatten().filter(|it| it.id == number));
                Ok(Response::Done)
            }),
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
        let (audit_failure, state) = (self.trail.health().failing, self.state());
        let jobs = state.jobs.values().filter(|job| user.is_none_or(|uid| uid == job.posting.uid));
        let jobs = jobs.map(|job| JobStatus {
            job: job.posting.job.clone(),
            uid: job.posting.uid,
            standing: match &job.service {
                Some((service, held)) => {
                    let expires = self.clock.to_wall(held.current(self.clock.now()).expires());
                    service.standing().map(|()| expires).map_err(Into::into)
                }
                None => {
                    Err(state.obstacle(job).unwrap_or(Refusal::new(NoAuthority, "it is starting")))
                }
            },
        });
        Status {
            node: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            ek: state.ek,
            tpm_failure: state.tpm_failure.clone(),
            cut_off: state.cut_off.clone(),
            skew: state.skew,
            certificate: state
                .certificate()
                .map(|it| (self.clock.to_wall(it.expires()), it.addresses().to_vec())),
            boot_failure: state.boot_failure.clone(),
            audit_failure,
            jobs: jobs.collect(),
        }
    }

    pub(super) fn metrics(&self) -> String {
        let status = self.status(None);
        let (up, good) = (status.cut_off.is_none(), status.tpm_failure.is_none());
        let stuck = status.jobs.iter().filter(|job| job.standing.is_err()).count();
        let gauges = [
            ("authority_up", "Whether the authority is being heard", f64::from(u8::from(up))),
            ("tpm_up", "Whether the TPM works", f64::from(u8::from(good))),
            ("jobs", "Jobs on this node", status.jobs.len() as f64),
            ("jobs_denied", "Those of them that can't connect", stuck as f64),
            (
                "clock_skew_seconds",
                "How far the authority's clock is ahead",
                status.skew.unwrap_or_default() as f64 / 1000.0,
            ),
        ];
        gauges.map(|(name, help, it)| gauge(&format!("authkey_{name}"), help, it)).concat()
            + &self.trail.metrics()
    }
}

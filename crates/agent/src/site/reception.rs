//! Finds the job that a calling process is in.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use authkey_audit::{Event, Record};
use authkey_authority_client::{Client, ask};
use authkey_cluster::wire::{self, NodeRequest, Refusal};
use authkey_io::{frame, host};
use authkey_policy::Requester;
use authkey_proto::DenyReason::{self, JobEnded, Malformed, NoGrant, NoTpm, NotInJob, WrongUser};
use authkey_proto::JobId;
use authkey_proto::rpc::{self, Request, Response};
use authkey_scheduler::JobStep;
use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, UnixCredentials, recvmsg, setsockopt, sockopt,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::job::Job;
use super::node::{Node, State};
use crate::client::{self, Caller};
use crate::server::{Host, Signals};
use crate::service::Service;

/// How long a process waits for its job's grant and key. It gives up after 4 s.
const PATIENCE: Duration = Duration::from_millis(2500);
/// How long a process that is in no job may take over each request.
pub(super) const VISITOR_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Reception(pub(super) Arc<Node>);

impl Host for Reception {
    fn serves(&self, uid: u32) -> bool {
        uid == 0 || self.0.state().jobs.values().any(|job| job.posting.uid == uid)
    }

    fn converse(
        &self,
        mut caller: Caller,
        stream: &UnixStream,
        signals: &Signals,
    ) -> io::Result<()> {
        let (node, opening) = (&self.0, frame::receive(stream)?);
        stream.set_read_timeout(Some(VISITOR_PATIENCE))?;
        stream.set_write_timeout(Some(VISITOR_PATIENCE))?;
        if opening == (Request::Control { version: rpc::VERSION }) {
            frame::send(stream, &Response::Done)?;
            return node.control(&caller, stream);
        }
        if opening == Request::Addresses {
            let certificate = node.state().certificate();
            let addresses = certificate.map(|certificate| certificate.addresses().to_vec());
            return frame::send(stream, &Response::Addresses(addresses.unwrap_or_default()));
        }
        let (place, claim) = identify(node, &caller, stream)?;
        stream.set_write_timeout(None)?;
        caller.step = place.as_ref().and_then(|place| place.step.clone());
        let (number, is_manager) =
            (place.map(|it| it.number), matches!(opening, Request::Manage { .. }));
        let refusal = match node.find_service(caller.uid, number, claim.as_ref(), !is_manager) {
            Ok(service) => {
                let outcome = client::converse(&service, &caller, stream, &opening, || ());
                // A process outlives the agent, and so do its connections.
                if !signals.is_stopping() {
                    service.forget(&caller);
                }
                return outcome;
            }
            Err(None) if is_manager => return receive_visitor(node, &caller, stream),
            Err(refusal) => refusal.unwrap_or(NotInJob.into()),
        };
        let job = number.and_then(|number| number.to_string().parse().ok());
        let record = Record {
            job,
            uid: caller.uid,
            pid: Some(caller.pid),
            step: caller.step,
            ..node.client.record(Event::Deny)
        };
        let detail = claim.map(|claim| format!("its environment names job {claim}"));
        node.client.audit_denial(Record { detail, ..record }, &refusal);
        frame::send(stream, &Response::from(refusal.reason))
    }
}

/// Where the caller is, and the job that it believes it is in.
///
/// Its pid may have passed to another process since it connected. So the agent takes hold of
/// whatever process has the pid, and then has the caller repeat a nonce: if the kernel gives that
/// pid as the sender's, and the process is still there after its cgroup is read, it was the caller's.
fn identify(
    node: &Node,
    caller: &Caller,
    stream: &UnixStream,
) -> io::Result<(Option<JobStep>, Option<JobId>)> {
    let pid = i32::try_from(caller.pid).ok().and_then(Pid::from_raw);
    let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let nonce = host::random()?;
    setsockopt(stream, sockopt::PassCred, &true)?;
    frame::send(stream, &Response::Challenge(nonce))?;
    let (sender, echo) = receive_signed(stream)?;
    setsockopt(stream, sockopt::PassCred, &false)?;
    let claim = match echo {
        Request::Echo(echoed, claim) if echoed == nonce => claim,
        _ => return Err(io::Error::other(Malformed)),
    };
    let process =
        process.filter(|_| (sender.uid(), sender.pid().unsigned_abs()) == (caller.uid, caller.pid));
    let place = node.scheduler.job_of_process(caller.pid);
    Ok((place.filter(|_| process.is_some_and(is_alive)), claim))
}

/// One short message, and who sent all of it: the kernel never joins two senders' bytes.
fn receive_signed(stream: &UnixStream) -> io::Result<(UnixCredentials, Request)> {
    // There is no room for descriptors, so the kernel closes any that are sent.
    let (mut bytes, mut control) = ([0; 128], nix::cmsg_space!(UnixCredentials));
    let mut buffers = [IoSliceMut::new(&mut bytes)];
    let message = recvmsg::<()>(
        stream.as_raw_fd(),
        &mut buffers,
        Some(&mut control),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let (len, sender) = (message.bytes, message.cmsgs()?.next());
    let mut unread = &bytes[..len];
    let request = frame::read(&mut unread, len).ok().filter(|_| unread.is_empty());
    match (sender, request) {
        (Some(ControlMessageOwned::ScmCredentials(sender)), Some(request)) => Ok((sender, request)),
        _ => Err(io::Error::other(Malformed)),
    }
}

fn is_alive(process: OwnedFd) -> bool {
    poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
}

/// Manages keys for a user outside any job.
fn receive_visitor(node: &Arc<Node>, caller: &Caller, stream: &UnixStream) -> io::Result<()> {
    stream.set_write_timeout(Some(VISITOR_PATIENCE))?;
    frame::send(stream, &Response::OutsideJob)?;
    while let Request::Keys(request) = frame::receive(stream)? {
        let outcome = node.manage_keys(Requester { uid: caller.uid, job: None }, request);
        frame::send(stream, &Response::Keys(outcome))?;
    }
    Ok(())
}

impl State {
    pub(super) fn numbered(&self, number: u32) -> Option<&Job> {
        self.jobs
            .values()
            .find(|job| job.posting.attempts.iter().any(|attempt| attempt.id == number))
    }

    /// The scheduler's job of that number; or else a job of the user's own, by its name.
    fn job_of(&self, uid: u32, number: Option<u32>, claim: Option<&JobId>) -> Option<&Job> {
        let own = |job: &&Job| job.posting.attempts.is_empty() && job.posting.uid == uid;
        number.and_then(|it| self.numbered(it)).or_else(|| self.jobs.get(claim?).filter(own))
    }

    /// Why a job has no service yet, if waiting won't help.
    pub(super) fn obstacle(&self, job: &Job, client: &Client) -> Option<Refusal> {
        let is_granted = self.memory.grants.contains_key(&job.posting.job);
        let offline_reason =
            client.offline_reason().filter(|_| !is_granted && self.credential.is_some());
        job.refusal
            .clone()
            .or(self.tpm_failure.as_ref().map(|why| Refusal::new(NoTpm, why)))
            .or(offline_reason)
    }
}

impl Node {
    /// The service of a process's job. With `None` for a reason, it is in no job that has one here.
    pub(super) fn find_service(
        self: &Arc<Self>,
        uid: u32,
        number: Option<u32>,
        claim: Option<&JobId>,
        wants_reason: bool,
    ) -> Result<Arc<Service>, Option<Refusal>> {
        let is_known = || self.state().job_of(uid, number, claim).is_some();
        if !is_known() && (number.is_some() || claim.is_some()) {
            self.catch_up();
        }
        let found = self.wait_for(PATIENCE, |state| {
            let Some(job) = state.job_of(uid, number, claim) else { return Some(Err(None)) };
            match &job.service {
                Some((service, _)) => Some(Ok(service.clone())),
                None => state.obstacle(job, &self.client).map(|why| Err(Some(why))),
            }
        });
        match found.unwrap_or_else(|| Err(Some(self.delay(uid, number, claim)))) {
            Err(None) if wants_reason => Err(self.explain(uid, number, claim)),
            found => found,
        }
    }

    /// What a job that is still waiting waits for.
    fn delay(&self, uid: u32, number: Option<u32>, claim: Option<&JobId>) -> Refusal {
        let state = self.state();
        let job = state.job_of(uid, number, claim);
        match job.is_some_and(|job| state.memory.grants.contains_key(&job.posting.job)) {
            true => Refusal::new(NoTpm, "the TPM has yet to sign the job's key; try again"),
            false => DenyReason::NoAuthority.into(),
        }
    }

    fn explain(&self, uid: u32, number: Option<u32>, claim: Option<&JobId>) -> Option<Refusal> {
        let state = self.state();
        if claim.and_then(|claim| state.jobs.get(claim)).is_some_and(|job| job.posting.uid != uid) {
            return Some(WrongUser.into());
        }
        let Some(number) = number else {
            // A user's own job may be one that the node has not heard of.
            return self
                .client
                .offline_reason()
                .filter(|_| claim.is_some_and(|it| it.as_str().starts_with('u')));
        };
        if state.memory.outbox.finished.iter().any(|attempt| attempt.id == number) {
            return Some(JobEnded.into());
        }
        if let Some(why) = self.client.offline_reason() {
            return Some(why);
        }
        drop(state);
        let explained = self.dial_for(uid).and_then(|mut link| {
            link.set_timeout(super::node::HASTE)?;
            ask!(link, NodeRequest::CheckJob(number), wire::Response::Done => ())
        });
        Some(explained.map_or_else(Refusal::from, |()| NoGrant.into()))
    }
}

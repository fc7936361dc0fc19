//! Cuts the connections of a process that is stopped, and so can't cut them itself.
//!
//! The agent doesn't ask whether the process is stopped. One that runs withdraws each connection as
//! it cuts or closes it, and whatever is still delegated some time after its right has ended is cut.

use std::io;
use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use authkey_io::frame;
use authkey_proto::DenyReason::{self, Malformed};
use authkey_proto::rpc::{Delegation, Request, Response};

use super::handler::RequestHandler;
use crate::auditor::{Auditor, Subject};
use crate::delegations::Delegations;

impl RequestHandler<'_> {
    /// Serves the connection until it ends, which closes the descriptors that came on it.
    pub(super) fn serve_delegations(&self) -> io::Result<()> {
        let stream = &*self.client.stream;
        // A stopped process reads nothing, and must not hold up its later cuts.
        stream.set_nonblocking(true)?;
        let waker = self.job.authorizer.policy.policy_cache().watch()?;
        thread::scope(|scope| {
            let mut delegations = Delegations::new(self.job);
            loop {
                let ended = delegations.renew_due();
                // This comes last before the cuts, because the handle of a queue pair that has been
                // withdrawn may now be another's.
                self.receive_delegations(&mut delegations)?;
                let mut cuts = Vec::new();
                for (connection, reason) in delegations.take(&ended) {
                    let result = connection.cut();
                    cuts.push((connection.delegation, reason, result));
                }
                if !cuts.is_empty() {
                    // A stalled disk must not hold up later cuts either. Without this thread, the
                    // process audits the cuts when it is continued.
                    let _ = thread::Builder::new().spawn_scoped(scope, || self.audit_cuts(cuts));
                    for ((key, peer), reason) in ended {
                        // If there is no room for this, the process's own renewal tells it.
                        let _ = frame::send(stream, &Response::Cut(key, peer, reason));
                    }
                }
                let due = delegations.next_due();
                let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
                waker.wait(&[stream.as_fd()], timeout);
            }
        })
    }

    fn receive_delegations(&self, delegations: &mut Delegations<'_>) -> io::Result<()> {
        while frame::is_readable(&self.client.stream) {
            match frame::receive_with_descriptor(&self.client.stream)? {
                (Request::Delegate(_, delegation), _) if delegations.is_full() => {
                    let detail = "the process has too many connections for the agent to cut this \
                                  one while the process is stopped";
                    self.audit_unprotected(delegation, detail);
                }
                (Request::Delegate(id, delegation), sent) => delegations.add(id, delegation, sent),
                (Request::Withdraw(id), _) => delegations.withdraw(id),
                _ => return Err(io::Error::other(Malformed)),
            }
        }
        Ok(())
    }

    fn audit_cuts(&self, cuts: Vec<(Delegation, DenyReason, io::Result<()>)>) {
        let mut auditor = Auditor::new(self.job, self.client);
        for (delegation, reason, result) in cuts {
            let Err(error) = result else {
                auditor.record_cut(delegation.attempt, delegation.peer, reason);
                continue;
            };
            let detail = format!(
                "the process has not cut a connection that lost its right ({}), and the agent can't \
                 ({error}), so the peer may reach the process's memory until it is continued or ended",
                reason.name()
            );
            self.audit_unprotected(delegation, &detail);
        }
    }

    fn audit_unprotected(&self, Delegation { attempt, peer, .. }: Delegation, detail: &str) {
        let mut auditor = Auditor::new(self.job, self.client);
        auditor.subject = Subject { attempt: Some(attempt), key: None, peer };
        let _ = auditor.record_unprotected(detail);
    }
}

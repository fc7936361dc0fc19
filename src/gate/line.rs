//! An endpoint's connection as other threads may touch it: to cut it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use authkey_proto::rpc::Request;
use authkey_proto::{DenyReason, Proved};

use super::core;
use super::endpoint::CoreEndpoint;
use super::mailbox::{Mailbox, Post};
use crate::abi::{Errno, Result, lock};
use crate::domain::Domain;
use crate::report;
use crate::sentry::{Peer, Sentry};
use crate::tap::Tap;
use crate::warden::{Right, Watch};

/// Empty once the endpoint has closed.
pub struct Line(Mutex<Option<Open>>);

struct Open {
    core: CoreEndpoint,
    /// Of the queues and counters that it is bound to.
    taps: Vec<Arc<Tap>>,
    /// Its own, or beneath rxm that of rxm's endpoint.
    sentry: Option<Arc<Sentry>>,
    /// Of its event queue.
    mailbox: Option<Arc<Mailbox>>,
    peer: Option<Arc<Peer>>,
    watch: Option<Watch>,
    domain: Arc<Domain>,
}

impl Line {
    pub fn new(core: CoreEndpoint, domain: &Arc<Domain>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(Open {
            core,
            taps: Vec::new(),
            sentry: None,
            mailbox: None,
            peer: None,
            watch: None,
            domain: domain.clone(),
        }))))
    }

    pub fn report_to(&self, sentry: Arc<Sentry>, mailbox: Arc<Mailbox>) {
        if let Some(open) = &mut *lock(&self.0) {
            (open.sentry, open.mailbox) = (Some(sentry), Some(mailbox));
        }
    }

    /// # Safety
    /// The tap's object is open until `close`.
    pub unsafe fn driven_by(&self, tap: &Arc<Tap>) {
        lock(&self.0).iter_mut().for_each(|open| open.taps.push(tap.clone()));
    }

    /// Closes the endpoint with `close`, while no cut can be using it.
    pub fn close(&self, close: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut open = lock(&self.0);
        close()?;
        *open = None;
        Ok(())
    }

    /// Puts a connection under watch, now that the core has been told to make it. One that can't
    /// be watched is shut. The application knows its peer by `address`.
    pub fn establish(self: &Arc<Self>, proved: &Proved, address: SocketAddr) -> Result<()> {
        let mut open = lock(&self.0);
        let open = open.as_mut().ok_or(Errno::BADSTATE)?;
        let sentry = open.sentry.clone().ok_or(Errno::NOEQ)?;
        let peer = open.peer.insert(Arc::new(Peer::new(proved, address))).clone();
        sentry.met(peer.clone());

        let Some((identity, lease)) = proved.peer.clone() else { return Ok(()) };
        let (line, attempt) = (self.clone(), proved.attempt);
        let right = Right { key: attempt.key, peer: Some(identity.clone()) };
        let watch =
            open.domain.fabric.core.warden.watch(right, lease, move |reason: DenyReason| {
                // The application may exit as soon as it hears, so the cause is printed first.
                report::once(format_args!(
                    "the connection with {address} was cut: {reason}; {}",
                    reason.remedy()
                ));
                sentry.cut(Some(&peer), reason);
                line.cut();
                Some(Request::Cut(attempt, identity, reason))
            });
        open.watch = Some(watch.inspect_err(|_| open.core.hang_up())?);
        Ok(())
    }

    /// Notes that the core has ended the connection.
    pub fn ended(&self) {
        if let Some(watch) = lock(&self.0).as_mut().and_then(|open| open.watch.take()) {
            watch.linger();
        }
    }

    fn cut(self: Arc<Self>) {
        let Some(open) = &*lock(&self.0) else { return };
        if core::shuts_down_from_any_thread(open.domain.info.view()) {
            open.core.hang_up();
        } else {
            for tap in &open.taps {
                let line = self.clone();
                let chore = move || lock(&line.0).iter().for_each(|open| open.core.hang_up());
                // SAFETY: the promise made to `driven_by`.
                unsafe { tap.defer(Box::new(chore)) };
            }
        }
        // The core's own event may be long in coming. rxm has no use for an early one.
        if let Some(mailbox) = open.mailbox.as_ref().filter(|_| !open.domain.fabric.beneath_rxm) {
            mailbox.post(Post::Cut(open.core.id, Arc::downgrade(&self)));
        }
    }
}

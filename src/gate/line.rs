//! An endpoint's connection as other threads may touch it: to cut it.
//!
//! When rxm hears that a connection has ended it frees it, but keeps any large message that the
//! application has yet to claim, and crashes when that is claimed. So it never hears of a cut, and
//! closes the dead connection only with its endpoint, or for a new one from that address. Under a
//! shared key the peer's warden may have cut first, so there it hears of any end only once our own
//! warden has found nothing amiss.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use authkey_proto::{DenyReason, Key, Proved};

use super::core;
use super::endpoint::CoreEndpoint;
use super::mailbox::{Mailbox, Post};
use crate::abi::{Errno, Result, lock};
use crate::credentials::Credentials;
use crate::domain::Domain;
use crate::report;
use crate::sentry::{Loss, Peer, Sentry};
use crate::tap::{Tap, Taps};
use crate::warden::{Right, Watch};

/// Empty once the endpoint has closed.
pub struct Line(Mutex<Option<Open>>);

struct Open {
    core: CoreEndpoint,
    /// Of the queues and counters that it is bound to.
    taps: Taps,
    /// Its own, or beneath rxm that of rxm's endpoint.
    sentry: Option<Arc<Sentry>>,
    /// Of its event queue.
    mailbox: Option<Arc<Mailbox>>,
    peer: Option<Arc<Peer>>,
    watch: Option<Watch>,
    standing: Standing,
    domain: Arc<Domain>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Plain,
    /// Beneath rxm, under a shared key.
    Shared,
    Cut,
}

impl Line {
    pub fn new(core: CoreEndpoint, domain: &Arc<Domain>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(Open {
            core,
            taps: Taps::new(),
            sentry: None,
            mailbox: None,
            peer: None,
            watch: None,
            standing: Standing::Plain,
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
        // SAFETY: the caller's promise.
        unsafe { tap.end_idle() };
        lock(&self.0).iter_mut().for_each(|open| open.taps.push(tap.clone()));
    }

    /// Who is at the other end, until the connection ends or is cut.
    pub fn live_peer(&self) -> Option<Arc<Peer>> {
        lock(&self.0).as_ref()?.peer.clone().filter(|peer| !peer.has_left())
    }

    /// Our address and the peer's.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        let open = lock(&self.0);
        let core = open.as_ref()?.core;
        core.name().ok().zip(core.peer_name().ok())
    }

    /// Beneath rxm, prepares for [`post_marker`](Self::post_marker).
    pub fn expect_marker(&self) {
        if let Some(Open { core, taps, .. }) = lock(&self.0).as_ref()
            && let Some(tap) = taps.first()
        {
            // SAFETY: the promise made to `driven_by`.
            unsafe { tap.hide_completion(core.id) }
        }
    }

    /// Posts an empty write. The adapter completes it after all that was sent before.
    pub fn post_marker(&self) -> Result<()> {
        let open = lock(&self.0);
        let Open { core, taps, .. } = open.as_ref().ok_or(Errno::NOTCONN)?;
        let tap = taps.first().filter(|tap| tap.is_hiding(core.id)).ok_or(Errno::NOSYS)?;
        let context = core.id.as_fid().cast();
        // SAFETY: the endpoint and, by the promise made to `driven_by`, the tap's object are open.
        unsafe {
            let posted = core.write_nothing(context);
            if posted.is_err_and(|errno| errno != Errno::AGAIN) {
                tap.take_hidden(context);
            }
            posted
        }
    }

    /// Whether that write has yet to complete.
    pub fn awaits_marker(&self) -> bool {
        let open = lock(&self.0);
        open.as_ref().is_some_and(|open| open.taps.iter().any(|tap| tap.is_hiding(open.core.id)))
    }

    /// Closes the endpoint with `close`, while no cut can be using it.
    pub fn close(&self, close: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut open = lock(&self.0);
        close()?;
        if let Some(Open { sentry: Some(sentry), peer: Some(peer), standing, .. }) = open.take() {
            peer.leave();
            if standing == Standing::Cut {
                sentry.release(&peer);
            }
        }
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

        let (line, attempt) = (self.clone(), proved.attempt);
        // A peer that proved itself by another method stays for as long as our own job may.
        let lease = match proved.peer {
            Some((_, lease)) => Ok(Some(lease)),
            None => Credentials::get().and_then(|credentials| credentials.lease(attempt.key)),
        };
        let Some(lease) = lease.inspect_err(|_| open.core.hang_up())? else { return Ok(()) };
        let right = Right { key: attempt.key, peer: peer.identity.as_deref().cloned() };
        let verdict = move |reason| match reason {
            Some(reason) => line.cut(&sentry, &peer, reason),
            None => line.clear(),
        };
        let watch = open.domain.fabric.core.warden.watch(right, lease, Some(attempt), verdict);
        open.watch = Some(watch.inspect_err(|_| open.core.hang_up())?);
        if open.domain.fabric.beneath_rxm && matches!(attempt.key, Key::Shared(_)) {
            open.standing = Standing::Shared;
        }
        Ok(())
    }

    /// Notes that the core has ended the connection, and tells whether to pass that on now.
    pub fn ended(&self) -> bool {
        let Some(open) = &mut *lock(&self.0) else { return true };
        open.peer.iter().for_each(|peer| peer.leave());
        open.watch.take().into_iter().for_each(Watch::linger);
        open.standing == Standing::Plain || !open.domain.fabric.beneath_rxm
    }

    /// The connection ended, and no cut was behind it. Its watch is over, so it must be down: on
    /// verbs, a peer that says goodbye can still write until we hang up.
    fn clear(self: Arc<Self>) {
        let Some(open) = &*lock(&self.0) else { return };
        if core::shuts_down_from_any_thread(open.domain.info.view()) {
            open.core.hang_up();
        }
        if open.standing == Standing::Shared {
            self.announce_end(open);
        }
    }

    fn cut(self: Arc<Self>, sentry: &Sentry, peer: &Peer, reason: DenyReason) {
        // The application may exit as soon as it hears, so the cause is printed first.
        let (address, remedy) = (peer.address, reason.remedy());
        report::once(format_args!("the connection with {address} was cut: {reason}; {remedy}"));
        let Some(open) = &mut *lock(&self.0) else { return sentry.cut(Loss::Closed(peer), reason) };
        open.standing = Standing::Cut;
        peer.leave();
        sentry.cut(Loss::Connection(peer), reason);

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
        // The core's own event may be long in coming.
        if !open.domain.fabric.beneath_rxm {
            self.announce_end(open);
        }
    }

    fn announce_end(self: &Arc<Self>, open: &Open) {
        if let Some(mailbox) = &open.mailbox {
            mailbox.post(Post::End(open.core.id, Arc::downgrade(self)));
        }
    }
}

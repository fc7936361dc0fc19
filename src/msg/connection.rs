//! One endpoint's connection: where it is made with proof, and where it is cut.

use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use authkey_proto::{Authorized, DenyReason, Key, Proved};
use libfabric::ep::{Ep, EpHandle};
use libfabric::pep::ConnRequest;
use libfabric::{Errno, Result};

use super::mailbox::{Mailbox, Message};
use crate::cq_hook::{CompletionHook, Hooks};
use crate::domain::Domain;
use crate::ep_hook::{CutScope, EpHook, Peer};
use crate::lease_monitor::{Right, Subscriber, Subscription};
use crate::log;
use crate::sockets::Socket;
use crate::tracker::Tracker;

/// It is empty once the endpoint has closed.
pub struct Connection(Mutex<Option<State>>);

struct State {
    endpoint: Arc<EpHandle>,
    cq_hooks: Hooks,
    /// The endpoint's own hook or that of rxm's endpoint, and the mailbox of its event queue.
    reports_to: Option<(Arc<EpHook>, Arc<Mailbox>)>,
    /// It is there once rxm has enabled the endpoint.
    tracker: Option<Arc<Tracker>>,
    peer: Option<Arc<Peer>>,
    subscription: Option<Subscription>,
    /// The core's socket, where its shutdown is unsafe. Once the peer has reset it, it can't be found.
    socket: Option<Socket>,
    /// Whether the connection is known to be down.
    is_down: bool,
    domain: Arc<Domain>,
}

impl Connection {
    pub(super) fn new(endpoint: Arc<EpHandle>, domain: &Arc<Domain>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(State {
            endpoint,
            cq_hooks: Hooks::new(),
            reports_to: None,
            tracker: None,
            peer: None,
            subscription: None,
            socket: None,
            is_down: false,
            domain: domain.clone(),
        }))))
    }

    fn with_state<T>(&self, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        action(lock(&self.0).as_mut().ok_or(Errno::BADSTATE)?)
    }

    /// Runs `action` on the core's endpoint, unless that has closed.
    pub fn with_endpoint<T>(&self, action: impl FnOnce(&Ep) -> Result<T>) -> Result<T> {
        self.with_state(|state| action(&*state.endpoint.get()?))
    }

    pub(super) fn report_to(&self, hook: Arc<EpHook>, mailbox: Arc<Mailbox>) {
        if let Some(state) = &mut *lock(&self.0) {
            state.reports_to = Some((hook, mailbox));
        }
    }

    pub(super) fn track(&self, tracker: &Arc<Tracker>, endpoint: &Ep) {
        if let Some(state) = &mut *lock(&self.0) {
            tracker.add(endpoint);
            state.tracker = Some(tracker.clone());
        }
    }

    /// Notes a completion queue or counter that the endpoint has been bound to.
    pub(super) fn add_cq_hook(&self, hook: Arc<dyn CompletionHook>) {
        hook.endpoint_bound();
        if let Some(state) = &mut *lock(&self.0) {
            state.cq_hooks.push(hook);
        }
    }

    /// This and [`accept`](Self::accept) are the only ways to connect one of the application's
    /// endpoints, and only the protocol's checks can make an `Authorized`.
    pub(super) fn connect(&self, _: Authorized, to: SocketAddr, data: &[u8]) -> Result<()> {
        #[expect(clippy::disallowed_methods, reason = "the listener has been proved")]
        self.with_endpoint(|endpoint| endpoint.connect(to, data))
    }

    pub(super) fn accept(&self, _: Authorized, request: &ConnRequest, data: &[u8]) -> Result<()> {
        #[expect(clippy::disallowed_methods, reason = "the caller has been proved")]
        self.with_endpoint(|endpoint| endpoint.accept(request, data))
    }

    /// Has the lease monitor cut the connection if its right ends. One that can't be monitored is shut
    /// down.
    pub(super) fn establish(self: &Arc<Self>, proved: &Proved, peer: Peer) -> Result<()> {
        self.with_state(|state| {
            let (hook, _) = state.reports_to.clone().ok_or(Errno::NOEQ)?;
            let peer = Arc::new(peer);
            state.peer = Some(peer.clone());
            if state.has_unsafe_shutdown() {
                state.socket = Socket::of_endpoint(&*state.endpoint.get()?);
            }
            hook.connected(peer.clone());
            if let Some(tracker) = &state.tracker {
                let is_other_job = matches!(hook.key, Key::Shared(_)) && !peer.is_of_own_job();
                let is_tracked = tracker.establish(
                    &*state.endpoint.get()?,
                    &peer,
                    is_other_job || tracker.is_own_address(peer.address),
                );
                state.domain.watch_rxm_regions(hook.key, is_tracked)?;
            }
            let cutter =
                ConnectionCutter { connection: self.clone(), hook, peer, has_reported: false };
            state.subscribe(proved, cutter).inspect_err(|_| {
                let _ = state.shut_down();
            })
        })
    }

    /// Notes that the core has ended the connection.
    pub(super) fn core_ended(&self) {
        if let Some(state) = &mut *lock(&self.0) {
            state.is_down = true;
            state.leave();
        }
    }

    /// Under rxm, ends the connection and leaves its endpoint to the tracker.
    pub(super) fn hand_to_tracker(&self) {
        let Some(state) = &mut *lock(&self.0) else { return };
        if let Some(socket) = state.socket
            && !state.is_down
        {
            socket.reset();
            if let Some(hook) = state.cq_hooks.first() {
                hook.progress_core();
            }
        }
        state.hand_to_tracker();
        // One that may still be up stays monitored.
        if state.is_down {
            state.leave();
        }
    }

    /// Closes the endpoint with `close`, while no cut can be using it.
    pub(super) fn close(&self, close: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.0);
        if let Some(state) = &mut *state
            && let Some(tracker) = state.hand_to_tracker()
        {
            tracker.close_late(state.endpoint.close_late());
        }
        close()?;
        if let Some(peer) = state.take().and_then(|state| state.peer) {
            peer.leave();
        }
        Ok(())
    }

    pub(super) fn domain(&self) -> Result<Arc<Domain>> {
        self.with_state(|state| Ok(state.domain.clone()))
    }

    /// Who is or was at the other end.
    pub fn peer(&self) -> Option<Arc<Peer>> {
        lock(&self.0).as_ref()?.peer.clone()
    }

    /// Prepares for [`post_empty_write`](Self::post_empty_write), whose completion rxm must not see.
    pub fn hide_empty_write(&self) {
        if let Some(State { tracker: Some(tracker), endpoint, .. }) = &*lock(&self.0) {
            tracker.set_hidden(endpoint.id(), true);
        }
    }

    pub fn post_empty_write(&self) -> Result<()> {
        self.with_state(|state| {
            let tracker = state.tracker.as_ref().ok_or(Errno::NOSYS)?;
            let result = state.endpoint.get()?.write_nothing();
            if result.is_err_and(|errno| errno != Errno::AGAIN) {
                tracker.set_hidden(state.endpoint.id(), false);
            }
            result
        })
    }

    /// Whether that write has yet to complete.
    pub fn awaits_empty_write(&self) -> bool {
        matches!(&*lock(&self.0), Some(State { tracker: Some(tracker), endpoint, .. })
            if tracker.is_hidden(endpoint.id()))
    }
}

impl State {
    fn subscribe(&mut self, proved: &Proved, cutter: ConnectionCutter) -> Result<()> {
        let Domain { credentials, fabric, .. } = &*self.domain;
        let key = proved.attempt.key;
        // A peer that proved itself by another method than `tpm` stays for as long as our own job may.
        let lease = match proved.peer {
            Some((_, lease)) => Some(lease),
            None => credentials.lease(key)?,
        };
        let Some(lease) = lease else { return Ok(()) };
        let right = Right { key, peer: cutter.peer.identity.as_deref().cloned() };
        let subscription = fabric.core.leases.subscribe(
            credentials,
            right,
            lease,
            Some(proved.attempt),
            cutter,
        )?;
        let quirks = &fabric.core.provider.quirks;
        subscription.delegate(&*self.endpoint.get()?, quirks, proved.attempt, lease);
        self.subscription = Some(subscription);
        Ok(())
    }

    /// Notes that the connection is over.
    fn leave(&mut self) {
        if let Some(peer) = &self.peer {
            peer.leave();
        }
        if let Some(subscription) = &mut self.subscription {
            subscription.linger();
        }
    }

    /// Gives the tracker, if there is one.
    fn hand_to_tracker(&mut self) -> Option<Arc<Tracker>> {
        let tracker = self.tracker.clone()?;
        // On verbs this is also what makes the core give back everything that is posted.
        if let Some(peer) = &self.peer {
            peer.leave();
            self.is_down = self.shut_down().is_ok();
        }
        tracker.end(&*self.endpoint.get().ok()?);
        Some(tracker)
    }

    /// A failure counts only if the connection may still be up.
    fn shut_down(&self) -> Result<()> {
        match self.endpoint.get()?.shut_down(0) {
            Err(errno) if !self.is_down && errno != Errno::NOTCONN => Err(errno),
            _ => Ok(()),
        }
    }

    fn has_unsafe_shutdown(&self) -> bool {
        self.domain.fabric.core.provider.quirks.has_unsafe_shutdown
    }

    fn announce_end(&self) {
        if let (Some((_, mailbox)), Some(peer)) = (&self.reports_to, &self.peer) {
            mailbox.post(Message::Ended(self.endpoint.id(), peer.clone()));
        }
    }
}

/// Cuts one connection when the lease monitor says so.
struct ConnectionCutter {
    connection: Arc<Connection>,
    hook: Arc<EpHook>,
    peer: Arc<Peer>,
    /// Whether the application has been told, which a repeated cut must not do again.
    has_reported: bool,
}

impl ConnectionCutter {
    fn report(&self, reason: DenyReason) {
        // The application may exit as soon as it learns of the cut, so the cause is printed first.
        let (address, remedy) = (self.peer.address, reason.remedy());
        log::once(format_args!("the connection with {address} was cut: {reason}; {remedy}"));
        self.peer.leave();
        self.hook.report_cut(CutScope::Connection(&self.peer), reason);
    }

    fn shut_down(&self, state: &State) -> Result<()> {
        if !state.has_unsafe_shutdown() {
            return state.shut_down();
        }
        if let Some(socket) = state.socket {
            socket.reset();
        }
        for hook in &state.cq_hooks {
            let (connection, own_hook) = (self.connection.clone(), Arc::downgrade(hook));
            hook.defer(Box::new(move || {
                let _ = connection.with_state(|state| {
                    if let (Some(_), Some(hook)) = (state.socket, own_hook.upgrade()) {
                        hook.progress_core();
                    }
                    state.shut_down()
                });
            }));
        }
        Ok(())
    }
}

impl Subscriber for ConnectionCutter {
    fn cut(&mut self, reason: DenyReason) -> Result<()> {
        if !mem::replace(&mut self.has_reported, true) {
            self.report(reason);
        }
        let Some(state) = &*lock(&self.connection.0) else { return Ok(()) };
        let result = self.shut_down(state);
        // The core's own event may be long in coming.
        state.announce_end();
        result
    }

    /// The connection is no longer monitored, so it must be down. On verbs, a peer that has said
    /// goodbye can still write until we shut down our end too.
    fn release(&mut self) {
        let Some(state) = &*lock(&self.connection.0) else { return };
        if !state.has_unsafe_shutdown() {
            let _ = state.shut_down();
        }
    }
}

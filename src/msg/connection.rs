//! One endpoint's connection: where it is made with proof, and where it is cut.
//!
//! When rxm learns that a connection has ended it frees it (`rxm_process_shutdown`). But it keeps any
//! large message that the application has yet to claim, and crashes when that is claimed. So rxm is
//! never told of a cut, and closes the dead connection only with its endpoint or for a new one from
//! that address. Under a shared key the peer may have cut first. There rxm is told of any end only
//! once our own lease monitor has found the right intact.

use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use authkey_proto::{Authorized, DenyReason, Key, Proved};
use libfabric::ep::{Ep, EpHandle};
use libfabric::pep::ConnRequest;
use libfabric::{Errno, Result, sys};

use super::mailbox::{Mailbox, Message};
use crate::core_provider::Layer;
use crate::cq_hook::{self, ClosingEndpoint, CompletionHook, Hooks};
use crate::domain::Domain;
use crate::ep_hook::{CutScope, EpHook, Peer};
use crate::lease_monitor::{Right, Subscriber, Subscription};
use crate::log;

/// It is empty once the endpoint has closed.
pub struct Connection(Mutex<Option<State>>);

struct State {
    endpoint: Arc<EpHandle>,
    cq_hooks: Hooks,
    /// The endpoint's own hook or that of rxm's endpoint, and the mailbox of its event queue.
    reports_to: Option<(Arc<EpHook>, Arc<Mailbox>)>,
    peer: Option<Arc<Peer>>,
    subscription: Option<Subscription>,
    is_cut: bool,
    /// Whether the core has reported the connection's end.
    is_down: bool,
    /// Whether rxm must learn of that end late, because the key is a shared one.
    delays_end: bool,
    domain: Arc<Domain>,
}

impl Connection {
    pub(super) fn new(endpoint: Arc<EpHandle>, domain: &Arc<Domain>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(State {
            endpoint,
            cq_hooks: Hooks::new(),
            reports_to: None,
            peer: None,
            subscription: None,
            is_cut: false,
            is_down: false,
            delays_end: false,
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
    /// down. The application knows the peer by `address`.
    pub(super) fn establish(self: &Arc<Self>, proved: &Proved, address: SocketAddr) -> Result<()> {
        self.with_state(|state| {
            let (hook, _) = state.reports_to.clone().ok_or(Errno::NOEQ)?;
            let peer = Arc::new(Peer::new(proved, address));
            state.peer = Some(peer.clone());
            hook.connected(peer.clone());
            let cutter =
                ConnectionCutter { connection: self.clone(), hook, peer, has_reported: false };
            state.subscribe(proved, cutter).inspect_err(|_| {
                let _ = state.shut_down();
            })
        })
    }

    /// Notes that the core has ended the connection, and tells whether to pass that on now.
    pub(super) fn core_ended(&self) -> bool {
        let Some(state) = &mut *lock(&self.0) else { return true };
        state.is_down = true;
        if let Some(peer) = &state.peer {
            peer.leave();
        }
        if let Some(subscription) = &mut state.subscription {
            subscription.linger();
        }
        state.domain.layer != Layer::UnderRxm || !(state.is_cut || state.delays_end)
    }

    /// If rxm may use the endpoint after closing it, shuts it down so that nothing more arrives, and
    /// puts off its close until rxm has read what did.
    pub(super) fn put_off_close(&self) -> Option<ClosingEndpoint> {
        let state = lock(&self.0);
        let state = state.as_ref().filter(|state| state.peer.is_some())?;
        let Domain { layer, fabric, .. } = &*state.domain;
        if *layer != Layer::UnderRxm || !fabric.core.provider.quirks.needs_late_close {
            return None;
        }
        let queue = cq_hook::first_cq(&state.cq_hooks)?;
        // Even if this fails, the close follows within the same call of rxm's.
        let _ = state.shut_down();
        let endpoint = Arc::new(state.endpoint.close_late());
        queue.close_when_empty(endpoint.clone());
        Some(endpoint)
    }

    /// Closes the endpoint with `close`, while no cut can be using it.
    pub(super) fn close(&self, close: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.0);
        close()?;
        if let Some(State { reports_to: Some((hook, _)), peer: Some(peer), is_cut, .. }) =
            state.take()
        {
            peer.leave();
            if is_cut {
                hook.cut_connection_closed(&peer);
            }
        }
        Ok(())
    }

    /// Who is or was at the other end.
    pub fn peer(&self) -> Option<Arc<Peer>> {
        lock(&self.0).as_ref()?.peer.clone()
    }

    /// Prepares for [`post_empty_write`](Self::post_empty_write), whose completion rxm must not see.
    pub fn hide_empty_write(&self) {
        if let Some(state) = &*lock(&self.0)
            && let Some(queue) = cq_hook::first_cq(&state.cq_hooks)
        {
            queue.hide(state.endpoint.id());
        }
    }

    pub fn post_empty_write(&self) -> Result<()> {
        self.with_state(|state| {
            let id = state.endpoint.id();
            let queue = cq_hook::first_cq(&state.cq_hooks).filter(|queue| queue.is_hiding(id));
            let queue = queue.ok_or(Errno::NOSYS)?;
            let result = state.endpoint.get()?.write_nothing();
            if result.is_err_and(|errno| errno != Errno::AGAIN) {
                queue.take_hidden(id);
            }
            result
        })
    }

    /// Whether that write has yet to complete.
    pub fn awaits_empty_write(&self) -> bool {
        let Some(state) = &*lock(&self.0) else { return false };
        cq_hook::first_cq(&state.cq_hooks).is_some_and(|queue| queue.is_hiding(state.endpoint.id()))
    }
}

impl State {
    fn subscribe(&mut self, proved: &Proved, cutter: ConnectionCutter) -> Result<()> {
        let Domain { credentials, fabric, layer, .. } = &*self.domain;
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
        self.delays_end = *layer == Layer::UnderRxm && matches!(key, Key::Shared(_));
        Ok(())
    }

    /// A failure counts only if the connection may still be up.
    fn shut_down(&self) -> Result<()> {
        match self.endpoint.get()?.shut_down(0) {
            Err(errno) if !self.is_down && errno != Errno::NOTCONN => Err(errno),
            _ => Ok(()),
        }
    }

    fn can_shut_down_from_any_thread(&self) -> bool {
        !self.domain.fabric.core.provider.quirks.shutdown_needs_thread_safety
            || self.domain.info.view().threading() == sys::FI_THREAD_SAFE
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
        let Some(state) = &mut *lock(&self.connection.0) else {
            return self.hook.report_cut(CutScope::Closed(&self.peer), reason);
        };
        state.is_cut = true;
        self.peer.leave();
        self.hook.report_cut(CutScope::Connection(&self.peer), reason);
    }

    fn shut_down(&self, state: &State) -> Result<()> {
        if state.can_shut_down_from_any_thread() {
            return state.shut_down();
        }
        for hook in &state.cq_hooks {
            let connection = self.connection.clone();
            hook.defer(Box::new(move || _ = connection.with_state(|state| state.shut_down())));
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
        if state.domain.layer != Layer::UnderRxm {
            state.announce_end();
        }
        result
    }

    /// The connection is no longer monitored, so it must be down. On verbs, a peer that has said
    /// goodbye can still write until we shut down our end too.
    fn release(&mut self) {
        let Some(state) = &*lock(&self.connection.0) else { return };
        if state.can_shut_down_from_any_thread() {
            let _ = state.shut_down();
        }
        if state.delays_end && !state.is_cut {
            state.announce_end();
        }
    }
}

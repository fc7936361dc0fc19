//! The hook of one endpoint.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use authkey_io::lock;
use authkey_proto::{DenyReason, Key};
use libfabric::av::NO_ADDRESS;
use libfabric::ep::{DataCheck, EpHandle};
use libfabric::mr::Descriptor;
use libfabric::{Errno, Handle, Result, sys};

use super::cut_events::CutEvents;
use super::deny_list::DenyList;
use super::peers::{Peer, Peers};
use crate::cq_hook::{CompletionHook, CqHook, Hooks};
use crate::key_domain::{KeyDomains, MrRegistry};
use crate::log;

/// What a cut takes away.
#[derive(Clone, Copy)]
pub enum CutScope<'a> {
    Endpoint,
    /// The connection with this peer, which may have closed already.
    Connection(&'a Peer),
}

pub struct EpHook {
    pub key: Key,
    state: Mutex<State>,
    this: Weak<Self>,
}

#[derive(Default)]
struct State {
    /// This is there while the endpoint is open.
    attachment: Option<Attachment>,
    /// Until the endpoint is enabled, the lower provider may change its tables.
    is_enabled: bool,
    /// Whether it is an `FI_EP_MSG` endpoint that has yet to connect. The core would crash on a send,
    /// and also on a receive unless it has a queue for that.
    is_unconnected: bool,
    has_receive_queue: bool,
    /// Whether every operation fails, for good.
    is_cut: bool,
    /// The only peer of a connected endpoint.
    peer: Option<Arc<Peer>>,
    rdm: Option<Box<RdmState>>,
}

/// What only an RDM endpoint has, since it reaches many peers.
#[derive(Default)]
struct RdmState {
    address_vector: Option<Arc<Handle<sys::fid_av>>>,
    /// The queue of its receives, if their completions tell who sent each message.
    source_queue: Option<Arc<CqHook>>,
    peers: Peers,
    deny_list: DenyList,
}

/// Whether the application has read all that `peer` sent, or can't tell who sent what.
fn is_read(source_queue: Option<&Arc<CqHook>>, peer: &Peer) -> bool {
    source_queue
        .is_none_or(|queue| peer.last_message.get().is_some_and(|mark| queue.has_been_read(*mark)))
}

pub struct Attachment {
    pub endpoint: Arc<EpHandle>,
    pub cq_hooks: Hooks,
    pub domain: Arc<DomainState>,
}

/// What the hooks of one domain share.
pub struct DomainState {
    pub keys: Arc<KeyDomains>,
    pub regions: Arc<MrRegistry>,
    pub cut_events: CutEvents,
}

impl EpHook {
    /// For an endpoint with at most one peer.
    pub fn new(key: Key) -> Arc<Self> {
        Arc::new_cyclic(|this| Self { key, state: Mutex::default(), this: this.clone() })
    }

    pub fn for_rdm(key: Key) -> Arc<Self> {
        let hook = Self::new(key);
        lock(&hook.state).rdm = Some(Box::default());
        hook
    }

    pub(super) fn attach(&self, attachment: Attachment) {
        self.change(|state| state.attachment = Some(attachment));
    }

    /// Gives the endpoint its own tables back, and lets go of it.
    pub(super) fn detach(&self) -> Option<Attachment> {
        let attachment = lock(&self.state).attachment.take()?;
        if let Ok(endpoint) = attachment.endpoint.get() {
            endpoint.stop_checking_data_calls();
        }
        Some(attachment)
    }

    /// Forgets everything about an endpoint that has closed.
    pub(super) fn reset(&self) {
        *lock(&self.state) = State::default();
    }

    pub fn update_tables(&self) {
        self.change(|_| {});
    }

    /// Notes a completion queue or counter that the endpoint has been bound to.
    pub fn add_cq_hook(&self, hook: Arc<dyn CompletionHook>) {
        if let Some(Attachment { cq_hooks, .. }) = &mut lock(&self.state).attachment
            && !cq_hooks.iter().any(|known| Arc::ptr_eq(known, &hook))
        {
            cq_hooks.push(hook);
        }
    }

    pub fn set_address_vector(&self, vector: Arc<Handle<sys::fid_av>>) {
        if let Some(rdm) = &mut lock(&self.state).rdm {
            rdm.address_vector = Some(vector);
        }
    }

    pub fn set_source_queue(&self, queue: Arc<CqHook>) {
        if let Some(rdm) = &mut lock(&self.state).rdm {
            rdm.source_queue = Some(queue);
        }
    }

    /// Refuses the calls that need a connection, until there is one.
    pub fn await_connection(&self) {
        self.change(|state| state.is_unconnected = true);
    }

    pub fn receive_queue_bound(&self) {
        lock(&self.state).has_receive_queue = true;
    }

    pub fn enabled(&self) {
        self.change(|state| state.is_enabled = true);
    }

    /// Lets the lower provider do its work once, and takes nothing from the application's queues.
    /// The caller is in one of the application's calls on the endpoint.
    pub fn progress(&self) {
        let hooks = lock(&self.state).cq_hooks().to_vec();
        for hook in hooks {
            hook.progress();
        }
    }

    /// Notes who is at the other end of a new connection.
    pub fn connected(&self, peer: Arc<Peer>) {
        self.change(|state| match &mut state.rdm {
            Some(rdm) => {
                rdm.deny_list.remove(peer.address);
                rdm.peers.insert(peer, |earlier| is_read(rdm.source_queue.as_ref(), earlier));
            }
            None => {
                state.peer = Some(peer);
                state.is_unconnected = false;
            }
        });
    }

    /// Notes that `peer` has left, and that each of its messages has taken a receive.
    pub fn has_delivered_all_of(&self, peer: &Peer) {
        if let Some(queue) =
            lock(&self.state).rdm.as_ref().and_then(|rdm| rdm.source_queue.as_ref())
        {
            peer.last_message.get_or_init(|| queue.mark());
        }
    }

    /// Lets an application that is waiting to send try again. rxm may learn that a connection is
    /// ready inside the very call that returns `FI_EAGAIN` (`rxm_get_conn`).
    pub fn connections_changed(&self) {
        for hook in lock(&self.state).cq_hooks() {
            hook.interrupt();
        }
    }

    /// The peer of an RDM endpoint's newest connection with `address`.
    pub fn peer_at(&self, address: SocketAddr) -> Option<Arc<Peer>> {
        lock(&self.state).rdm.as_ref()?.peers.newest(address)
    }

    /// Who is or was at `address`, which a connected endpoint ignores.
    pub fn peer(&self, address: sys::fi_addr_t) -> Result<Arc<Peer>> {
        let vector = match &*lock(&self.state) {
            State { rdm: Some(rdm), .. } => rdm.address_vector.clone().ok_or(Errno::NOTCONN)?,
            State { peer, .. } => return peer.clone().ok_or(Errno::NOTCONN),
        };
        let address = vector.get()?.look_up(address)?;
        let state = lock(&self.state);
        let rdm = state.rdm.as_ref().ok_or(Errno::NOTCONN)?;
        rdm.peers.sender(address, |earlier| is_read(rdm.source_queue.as_ref(), earlier))
    }

    /// Fails an RDM endpoint's transmit calls to `peer`. It reports that through the endpoint's queues
    /// too, because an application that is waiting for a reply makes no more transmit calls.
    pub fn deny(&self, peer: SocketAddr) {
        let mut state = lock(&self.state);
        if let Some(rdm) = &mut state.rdm {
            rdm.deny_list.add(peer, Instant::now());
        }
        self.install_tables(&state);
        state.report_error();
    }

    /// Fails an RDM endpoint's next transmit call to `peer`, which rxm would dial again for ever.
    pub fn report_failed_dial(&self, peer: SocketAddr, errno: Errno) {
        self.change(|state| {
            if let Some(rdm) = &mut state.rdm {
                rdm.deny_list.add_failure(peer, errno, Instant::now());
            }
        });
    }

    /// Fails the operations that would have used `scope`, and reports the cut to the application.
    pub fn report_cut(&self, scope: CutScope<'_>, reason: DenyReason) {
        let mut state = lock(&self.state);
        let was_cut = state.is_cut;
        match (scope, &mut state.rdm) {
            (CutScope::Connection(peer), Some(rdm)) => {
                // Someone with a right may have taken the address since.
                if rdm.peers.newest(peer.address).is_none_or(|newest| newest.has_left()) {
                    rdm.deny_list.add(peer.address, Instant::now());
                }
            }
            _ => state.is_cut = true,
        }
        self.install_tables(&state);

        // The event comes first, so that it is there for whoever sees the error.
        if let Some(Attachment { endpoint, domain, .. }) = &state.attachment
            && let (Some(sink), Ok(endpoint)) = (domain.cut_events.sink(), endpoint.get())
        {
            let peer = match scope {
                CutScope::Connection(peer) => Some(peer),
                CutScope::Endpoint => None,
            };
            sink.announce(&endpoint, peer, reason);
        }
        // A job that outlives another which it once spoke to has done nothing wrong.
        if !was_cut && reason != DenyReason::JobEnded {
            state.report_error();
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        self.install_tables(&state);
    }

    fn install_tables(&self, state: &State) {
        let may_change = state.is_enabled || state.is_unconnected;
        let Some(attachment) = state.attachment.as_ref().filter(|_| may_change) else { return };
        let (Ok(endpoint), Some(this)) = (attachment.endpoint.get(), self.this.upgrade()) else {
            return;
        };
        let denies_any = state.rdm.as_ref().is_some_and(|rdm| !rdm.deny_list.is_empty());
        if state.is_cut
            || state.is_unconnected
            || denies_any
            || attachment.domain.keys.has_several()
        {
            endpoint.check_data_calls(&this);
        } else {
            endpoint.stop_checking_data_calls();
        }
    }
}

impl DataCheck for EpHook {
    fn check(&self, to: Option<sys::fi_addr_t>, descriptors: &[&[Descriptor]]) -> Result<()> {
        let mut state = lock(&self.state);
        if state.is_cut {
            return Err(Errno::ACCES);
        }
        let domain = &state.attachment.as_ref().ok_or(Errno::BADSTATE)?.domain;
        if domain.regions.has_foreign(descriptors, &self.key) {
            let why = "a descriptor was used on an endpoint of another auth_key; register the \
                       buffer with the endpoint's key in fi_mr_attr.auth_key";
            return Err(log::error(Errno::KEYREJECTED, why));
        }
        if state.is_unconnected && (to.is_some() || !state.has_receive_queue) {
            return Err(Errno::BADSTATE);
        }
        let Some(rdm) = state.rdm.as_mut().filter(|rdm| !rdm.deny_list.is_empty()) else {
            return Ok(());
        };
        let to = to.unwrap_or(NO_ADDRESS);
        let vector = rdm.address_vector.as_ref().filter(|_| to != NO_ADDRESS).cloned();
        rdm.deny_list.remove_expired(Instant::now);
        if rdm.deny_list.is_empty() {
            self.install_tables(&state);
            return Ok(());
        }
        // The lookup takes rxm's lock, under which rxm may be calling this hook.
        drop(state);
        let Some(Ok(peer)) = vector.map(|vector| vector.get()?.look_up(to)) else { return Ok(()) };
        let mut state = lock(&self.state);
        let result = state
            .rdm
            .as_mut()
            .map_or(Ok(()), |rdm| rdm.deny_list.check_transmit(peer, Instant::now));
        if result.is_err() {
            self.install_tables(&state);
        }
        result
    }
}

impl State {
    fn cq_hooks(&self) -> &[Arc<dyn CompletionHook>] {
        self.attachment.as_ref().map_or(&[], |attachment| &attachment.cq_hooks)
    }

    fn report_error(&self) {
        for hook in self.cq_hooks() {
            hook.report_error();
        }
    }
}

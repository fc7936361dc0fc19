//! Takes each endpoint of an event queue from its knock to its connection, and decides which of the
//! core's events the application sees.
//!
//! All of this runs inside the application's calls on the queue, so its endpoints are only ever
//! connected on its own threads.

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use authkey_proto::Denial;
use authkey_proto::caller::{ConnectParams, Connecting};
use libfabric::ep::Ep;
use libfabric::{Errno, Event, Failure, Id, Result};

use super::connection::Connection;
use super::mailbox::{Mailbox, Message};
use super::rxm_data::AcceptData;
use crate::credentials::Credentials;
use crate::domain::Domain;
use crate::ep_hook::{EpHook, Peer, Process};
use crate::handshake::{KnockHandle, KnockId, Outcome};
use crate::log;

/// How long a read waits for a repeated knock. An application that polls less often than an answer
/// lasts would otherwise never see a fresh one.
const REPEAT_TIMEOUT: Duration = Duration::from_millis(250);

enum Phase {
    Idle,
    Knocking(Box<Knocking>),
    Calling(Box<Calling>),
    /// Both ends have proved themselves, so the core's events pass.
    Open,
    /// The endpoint has had its last event.
    Over,
}

struct Knocking {
    handle: KnockHandle,
    params: ConnectParams,
    domain: Arc<Domain>,
    token: DialToken,
}

/// The core is connecting, and the listener's accept has yet to be checked.
struct Calling {
    peer: SocketAddr,
    protocol: Connecting,
    credentials: &'static Credentials,
    _token: DialToken,
}

/// Each connection that is being dialled holds a clone, so that they can be counted at no cost.
type DialToken = Arc<()>;

pub struct Connector {
    endpoints: HashMap<Id, (Arc<Connection>, Phase)>,
    /// The repeated knocks that a read waits for, and until when.
    awaited: Vec<(Id, Instant)>,
    token: DialToken,
    mailbox: Arc<Mailbox>,
    /// Under rxm, the hook of rxm's endpoint, which reports denials.
    rdm_hook: Option<Arc<EpHook>>,
}

impl Connector {
    pub fn new(mailbox: Arc<Mailbox>, rdm_hook: Option<Arc<EpHook>>) -> Self {
        Self {
            endpoints: HashMap::new(),
            awaited: Vec::new(),
            token: DialToken::default(),
            mailbox,
            rdm_hook,
        }
    }

    pub fn add(&mut self, endpoint: Id, connection: Arc<Connection>) {
        self.endpoints.insert(endpoint, (connection, Phase::Idle));
    }

    pub fn remove(&mut self, endpoint: Id) {
        self.endpoints.remove(&endpoint);
    }

    /// Starts the endpoint's knock.
    pub fn dial(
        &mut self,
        endpoint: Id,
        domain: &Arc<Domain>,
        params: ConnectParams,
    ) -> Result<()> {
        let Some((_, phase @ Phase::Idle)) = self.endpoints.get_mut(&endpoint) else {
            return Err(Errno::INVAL);
        };
        *phase = knock(&self.mailbox, endpoint, domain.clone(), params, self.token.clone())?;
        Ok(())
    }

    /// The connections whose ends have both proved themselves.
    pub fn open_connections(&self) -> Vec<Arc<Connection>> {
        let open = self.endpoints.values().filter(|(_, phase)| matches!(phase, Phase::Open));
        open.map(|(connection, _)| connection.clone()).collect()
    }

    pub fn is_dialling(&self) -> bool {
        Arc::strong_count(&self.token) > 1
    }

    /// Lets the core's events pass for an endpoint that is about to accept a proved caller.
    pub fn accepting(&mut self, endpoint: Id) {
        if let Some((_, phase)) = self.endpoints.get_mut(&endpoint) {
            *phase = Phase::Open;
        }
    }

    /// Gives the endpoint no more events, and gives its connection.
    pub fn abandon(&mut self, endpoint: Id) -> Option<Arc<Connection>> {
        let (connection, phase) = self.endpoints.get_mut(&endpoint)?;
        *phase = Phase::Over;
        Some(connection.clone())
    }

    /// Cancels the endpoint's knock, and tells whether it had one.
    pub fn cancel_knock(&mut self, endpoint: Id) -> bool {
        let Some((_, phase @ Phase::Knocking(_))) = self.endpoints.get_mut(&endpoint) else {
            return false;
        };
        *phase = Phase::Over;
        true
    }

    /// How much longer a read that found nothing should wait for a repeated knock.
    pub fn time_to_wait(&mut self) -> Option<Duration> {
        let &(_, last) = self.awaited.last()?;
        let now = Instant::now();
        let is_knocking = |id| matches!(self.endpoints.get(&id), Some((_, Phase::Knocking(_))));
        self.awaited.retain(|&(id, until)| now < until && is_knocking(id));
        (!self.awaited.is_empty()).then(|| last.saturating_duration_since(now))
    }

    /// What the application sees of a message from another thread.
    pub fn handle_message(&mut self, message: Message) -> Option<Event> {
        match message {
            Message::Event(event) => Some(event),
            Message::Knocked(endpoint, knock, outcome) => self.knocked(endpoint, knock, outcome),
            Message::Ended(endpoint, peer) => self.ended(endpoint, &peer),
        }
    }

    /// What the application sees of an event from the core.
    pub fn handle_event(&mut self, event: Event) -> Option<Event> {
        let Some((id, (connection, phase))) =
            event.subject().and_then(|id| Some((id, self.endpoints.get_mut(&id)?)))
        else {
            // The event is not an endpoint's. It may be a region's, but no listener uses this queue.
            // Under rxm a failure can only be that of an endpoint which rxm has closed and forgotten.
            let is_passed_on = match event {
                Event::Other { .. } => true,
                Event::Failed(_) => self.rdm_hook.is_none(),
                _ => false,
            };
            return is_passed_on.then_some(event);
        };
        match phase {
            Phase::Idle | Phase::Knocking(_) => {
                (!matches!(event, Event::Connected { .. })).then_some(event)
            }
            Phase::Calling(_) => self.call_ended(id, event),
            Phase::Open => {
                if matches!(event, Event::Shutdown { .. } | Event::Failed(_)) {
                    connection.core_ended();
                }
                if matches!(event, Event::Shutdown { .. }) {
                    *phase = Phase::Over;
                }
                Some(event)
            }
            Phase::Over => None,
        }
    }

    /// Connects an endpoint whose knock has proved the listener, or else reports why not.
    fn knocked(&mut self, id: Id, knock_id: KnockId, outcome: Outcome) -> Option<Event> {
        let (connection, phase) = self.endpoints.get_mut(&id)?;
        let Knocking { handle, params, domain, token } = match mem::replace(phase, Phase::Over) {
            Phase::Knocking(knocking) if knocking.handle.id() == knock_id => *knocking,
            // The knock was for an earlier endpoint at this address.
            other => {
                *phase = other;
                return None;
            }
        };
        handle.finish();
        let peer = params.listener;
        let answered = match outcome {
            Outcome::Proved(answered) => answered,
            Outcome::Failed(errno) => return failed(connection, errno),
            Outcome::Denied(denial) => {
                return failed(connection, deny(self.rdm_hook.as_deref(), peer, denial));
            }
        };
        let now = Instant::now();
        let next = match answered.connect(now) {
            Some((authorized, data, protocol)) => {
                let calling =
                    Calling { peer, protocol, credentials: domain.credentials, _token: token };
                connection
                    .connect(authorized, peer, &data)
                    .map(|()| Phase::Calling(Box::new(calling)))
            }
            // The answer has waited too long for this read.
            None => {
                self.awaited.push((id, now + REPEAT_TIMEOUT));
                knock(&self.mailbox, id, domain, params, token)
            }
        };
        match next {
            Ok(next) => {
                *phase = next;
                None
            }
            Err(errno) => failed(connection, errno),
        }
    }

    /// Checks the listener's proof in its accept or reject.
    fn call_ended(&mut self, id: Id, event: Event) -> Option<Event> {
        let (connection, phase) = self.endpoints.get_mut(&id)?;
        let Phase::Calling(calling) = mem::replace(phase, Phase::Over) else { return None };
        let Calling { peer, mut protocol, credentials, .. } = *calling;
        let denied = |denial| deny(self.rdm_hook.as_deref(), peer, denial);
        if let Ok(local) = connection.with_endpoint(Ep::name) {
            protocol.set_local_port(local.port());
        }
        let data = match event {
            Event::Connected { data, .. } => data,
            Event::Failed(failure) => {
                return match protocol.on_reject(credentials, &failure.data) {
                    Ok(data) => Some(Event::Failed(Failure {
                        data: data.unwrap_or_default().to_vec(),
                        ..failure
                    })),
                    Err(denial) => failed(connection, denied(denial)),
                };
            }
            other => return Some(other),
        };
        let (proved, data) = match protocol.on_accept(credentials, &data) {
            Ok(Some(accepted)) => accepted,
            unproved => {
                // This fails only if the connection is down already.
                let _ = connection.with_endpoint(|endpoint| endpoint.shut_down(0));
                return failed(connection, unproved.err().map_or(Errno::CONNRESET, denied));
            }
        };
        let mut peer = Peer::new(&proved, peer);
        let rxm_data = AcceptData::parse(data).filter(|_| self.rdm_hook.is_some());
        peer.process = rxm_data.map(|data| Process::Listener(data.process()));
        if let Err(errno) = connection.establish(&proved, peer) {
            return failed(connection, errno);
        }
        *phase = Phase::Open;
        Some(Event::Connected { endpoint: id, data: data.to_vec() })
    }

    /// The last event of the connection with `peer`, unless it has had one.
    fn ended(&mut self, endpoint: Id, peer: &Arc<Peer>) -> Option<Event> {
        let (connection, phase @ Phase::Open) = self.endpoints.get_mut(&endpoint)? else {
            return None;
        };
        // The message may have been for an earlier endpoint at this address.
        if !Arc::ptr_eq(&connection.peer()?, peer) {
            return None;
        }
        *phase = Phase::Over;
        Some(Event::Shutdown { endpoint })
    }
}

fn knock(
    mailbox: &Arc<Mailbox>,
    endpoint: Id,
    domain: Arc<Domain>,
    params: ConnectParams,
    token: DialToken,
) -> Result<Phase> {
    let mailbox = mailbox.clone();
    let reply = move |knock, outcome| mailbox.post(Message::Knocked(endpoint, knock, outcome));
    let handle = domain.fabric.core.handshakes.knock(
        domain.credentials,
        domain.info.clone(),
        params.clone(),
        reply,
    )?;
    Ok(Phase::Knocking(Box::new(Knocking { handle, params, domain, token })))
}

/// Reports a denial, and gives the error for the endpoint's event.
fn deny(rdm_hook: Option<&EpHook>, peer: SocketAddr, denial: Denial) -> Errno {
    log::once(format_args!("the connection to {peer} was {denial}"));
    let Some(hook) = rdm_hook else { return Errno::ACCES };
    hook.deny(peer);
    // rxm drops the connection quietly for this error, and the hook reports ours.
    Errno::CONNREFUSED
}

fn failed(connection: &Connection, errno: Errno) -> Option<Event> {
    let failure = connection
        .with_endpoint(|endpoint| Ok(Failure::new(endpoint.id(), endpoint.context(), errno)));
    failure.ok().map(Event::Failed)
}

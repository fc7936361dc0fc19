//! Where each endpoint of an event queue stands, and what its events become.
//!
//! All of this runs inside the application's calls on the queue, so its endpoints are only ever
//! connected on its own threads.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use authkey_proto::Denial;
use authkey_proto::caller::{ConnectParams, Connecting};

use super::endpoint::CoreEndpoint;
use super::line::Line;
use super::mailbox::{Mailbox, Post};
use crate::abi::object::Id;
use crate::abi::{Errno, Event, Failure, Result};
use crate::credentials::Credentials;
use crate::domain::Domain;
use crate::door::{Errand, ErrandId, Outcome};
use crate::report;
use crate::sentry::Sentry;

/// How long a read waits for a repeated knock. An application that polls less often than an answer
/// lasts would otherwise never see a fresh one.
const PATIENCE: Duration = Duration::from_millis(250);

/// How many ended connections are kept from one endpoint of rxm's. Each holds a socket or a queue pair.
const MAX_WITHHELD: usize = 256;

enum Phase {
    Idle,
    Knocking(Box<Knock>),
    Connecting(Box<Call>),
    /// Both ends have proved themselves, so the core's events pass.
    Open,
    /// It has had its last event.
    Over,
}

struct Knock {
    errand: Errand,
    dial: ConnectParams,
    domain: Arc<Domain>,
    underway: Underway,
}

struct Call {
    peer: SocketAddr,
    connecting: Connecting,
    _underway: Underway,
}

/// Each connection that is being dialled holds a clone, so that they can be counted at a glance.
type Underway = Arc<()>;

pub struct Connections {
    endpoints: HashMap<Id, (CoreEndpoint, Arc<Line>, Phase)>,
    /// The repeated knocks that a read waits for, and until when.
    awaited: Vec<(Id, Instant)>,
    /// Those whose end rxm has not been told of, oldest first.
    withheld: VecDeque<Id>,
    underway: Underway,
    mailbox: Arc<Mailbox>,
    /// Who hears of denials, beneath rxm.
    sentry: Option<Arc<Sentry>>,
}

impl Connections {
    pub fn new(mailbox: Arc<Mailbox>, sentry: Option<Arc<Sentry>>) -> Self {
        Self {
            endpoints: HashMap::new(),
            awaited: Vec::new(),
            withheld: VecDeque::new(),
            underway: Underway::default(),
            mailbox,
            sentry,
        }
    }

    pub fn add(&mut self, endpoint: CoreEndpoint, line: Arc<Line>) {
        self.endpoints.insert(endpoint.id, (endpoint, line, Phase::Idle));
    }

    pub fn remove(&mut self, endpoint: Id) {
        self.endpoints.remove(&endpoint);
        self.withheld.retain(|id| *id != endpoint);
    }

    pub fn dial(&mut self, endpoint: Id, domain: &Arc<Domain>, dial: ConnectParams) -> Result<()> {
        match self.endpoints.get_mut(&endpoint) {
            Some((.., phase @ Phase::Idle)) => {
                *phase =
                    knock(&self.mailbox, endpoint, domain.clone(), dial, self.underway.clone())?;
                Ok(())
            }
            _ => Err(Errno::INVAL),
        }
    }

    pub fn open_lines(&self) -> Vec<Arc<Line>> {
        let open = self.endpoints.values().filter(|(.., phase)| matches!(phase, Phase::Open));
        open.map(|(_, line, _)| line.clone()).collect()
    }

    pub fn is_dialling(&self) -> bool {
        Arc::strong_count(&self.underway) > 1
    }

    pub fn expect_accepted(&mut self, endpoint: Id) {
        if let Some((.., phase)) = self.endpoints.get_mut(&endpoint) {
            *phase = Phase::Open;
        }
    }

    /// Gives up the endpoint's knock, if that is where it stands.
    pub fn cancel_knock(&mut self, endpoint: Id) -> bool {
        let Some((.., phase @ Phase::Knocking(_))) = self.endpoints.get_mut(&endpoint) else {
            return false;
        };
        *phase = Phase::Over;
        true
    }

    /// How much longer a read that found nothing should wait for the door.
    pub fn patience(&mut self) -> Option<Duration> {
        let &(_, last) = self.awaited.last()?;
        let now = Instant::now();
        let knocking = |id| matches!(self.endpoints.get(&id), Some((.., Phase::Knocking(_))));
        self.awaited.retain(|&(id, until)| now < until && knocking(id));
        (!self.awaited.is_empty()).then(|| last.saturating_duration_since(now))
    }

    /// Acts on the end of a knock.
    pub fn on_knock(&mut self, id: Id, errand: ErrandId, outcome: Outcome) -> Option<Event> {
        let (endpoint, _, phase) = self.endpoints.get_mut(&id)?;
        let Knock { errand, dial, domain, underway } = match std::mem::replace(phase, Phase::Over) {
            Phase::Knocking(knock) if knock.errand.id() == errand => *knock,
            // It was for an earlier endpoint at this address.
            other => {
                *phase = other;
                return None;
            }
        };
        errand.done();
        let (endpoint, peer, now) = (*endpoint, dial.listener, Instant::now());
        let next = match outcome {
            Outcome::Proved(answered) => match answered.connect(now) {
                Some((authorized, data, connecting)) => {
                    endpoint.connect(authorized, &peer.into(), &data).map(|()| {
                        Phase::Connecting(Box::new(Call { peer, connecting, _underway: underway }))
                    })
                }
                None => {
                    self.awaited.push((id, now + PATIENCE));
                    knock(&self.mailbox, id, domain, dial, underway)
                }
            },
            Outcome::Failed(errno) => Err(errno),
            Outcome::Denied(denial) => return Some(self.denied(endpoint, peer, denial)),
        };
        match next {
            Ok(next) => {
                *phase = next;
                None
            }
            Err(errno) => Some(failed(endpoint, errno)),
        }
    }

    /// The last event of a connection that is over, unless it has had one.
    pub fn end(&mut self, endpoint: Id, ended: &Weak<Line>) -> Option<Event> {
        let (_, line, phase) = self.endpoints.get_mut(&endpoint)?;
        // It may have been for an earlier endpoint at this address.
        (Arc::as_ptr(line) == ended.as_ptr() && matches!(phase, Phase::Open)).then(|| {
            *phase = Phase::Over;
            Event::Shutdown { endpoint }
        })
    }

    /// What the application may see of an event from the core.
    pub fn translate(&mut self, event: Event) -> Option<Event> {
        let Some((endpoint, line, phase)) =
            event.subject().and_then(|id| self.endpoints.get_mut(&id))
        else {
            // Not an endpoint's, such as a region's. No listener is bound to this queue.
            return matches!(event, Event::Other { .. } | Event::Failed(_)).then_some(event);
        };
        let endpoint = *endpoint;
        let Call { peer, mut connecting, .. } = match std::mem::replace(phase, Phase::Over) {
            Phase::Connecting(call) => *call,
            Phase::Over => return None,
            Phase::Open => {
                let is_end = matches!(event, Event::Shutdown { .. } | Event::Failed(_));
                let passes = !is_end || line.ended();
                if !(passes && matches!(event, Event::Shutdown { .. })) {
                    *phase = Phase::Open;
                }
                return if passes { Some(event) } else { self.withhold(endpoint.id) };
            }
            other => {
                *phase = other;
                return (!matches!(event, Event::Connected { .. })).then_some(event);
            }
        };
        let Ok(credentials) = Credentials::get() else {
            return Some(failed(endpoint, Errno::NOKEY));
        };
        if let Ok(local) = endpoint.name() {
            connecting.set_local_port(local.port());
        }
        Some(match event {
            Event::Connected { data, .. } => match connecting.on_accept(credentials, &data) {
                Ok(Some((proved, data))) => match line.establish(&proved, peer) {
                    Ok(()) => {
                        *phase = Phase::Open;
                        Event::Connected { endpoint: endpoint.id, data: data.to_vec() }
                    }
                    Err(errno) => failed(endpoint, errno),
                },
                unproved => {
                    endpoint.hang_up();
                    match unproved {
                        Err(denial) => self.denied(endpoint, peer, denial),
                        Ok(_) => failed(endpoint, Errno::CONNRESET),
                    }
                }
            },
            Event::Failed(failure) => match connecting.on_reject(credentials, &failure.data) {
                Ok(data) => {
                    Event::Failed(Failure { data: data.unwrap_or_default().to_vec(), ..failure })
                }
                Err(denial) => self.denied(endpoint, peer, denial),
            },
            other => other,
        })
    }

    /// Keeps an endpoint's end from rxm. Gives the oldest such, if there are too many.
    fn withhold(&mut self, endpoint: Id) -> Option<Event> {
        self.withheld.push_back(endpoint);
        let excess = self.withheld.len().saturating_sub(MAX_WITHHELD);
        let oldest = self.withheld.drain(..excess).next()?;
        self.end(oldest, &Arc::downgrade(&self.endpoints.get(&oldest)?.1))
    }

    fn denied(&self, endpoint: CoreEndpoint, peer: SocketAddr, denial: Denial) -> Event {
        report::once(format_args!("the connection to {peer} was {denial}"));
        match &self.sentry {
            Some(sentry) => {
                sentry.deny(peer);
                // rxm drops the connection quietly for this error, and the facade reports ours.
                failed(endpoint, Errno::CONNREFUSED)
            }
            None => failed(endpoint, Errno::ACCES),
        }
    }
}

fn knock(
    mailbox: &Arc<Mailbox>,
    endpoint: Id,
    domain: Arc<Domain>,
    dial: ConnectParams,
    underway: Underway,
) -> Result<Phase> {
    let mailbox = mailbox.clone();
    let reply = move |errand, outcome| mailbox.post(Post::Outcome(endpoint, errand, outcome));
    let errand =
        domain.fabric.core.door.knock(domain.info.clone(), dial.clone(), Box::new(reply))?;
    Ok(Phase::Knocking(Box::new(Knock { errand, dial, domain, underway })))
}

fn failed(endpoint: CoreEndpoint, errno: Errno) -> Event {
    Event::Failed(Failure::new(endpoint.id, endpoint.context(), errno))
}

//! `FI_EP_MSG` endpoints, which connect and accept only with proof.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use authkey_io::lock;
use authkey_proto::caller::ConnectParams;
use authkey_proto::wire::MAX_PREFIX;
use authkey_proto::{Denial, ProverError};
use libfabric::ep::{self, Ep, EpHandle, EpOrigin, EpRequest, MsgEpOps};
use libfabric::{AppFid, Errno, Exported, FidOps, Id, InfoRef, Result, sys};

use super::connection::Connection;
use super::eq::EventQueue;
use super::keyed::Keyed;
use super::rxm_data::ConnectData;
use super::srx;
use crate::core_provider::Layer;
use crate::cq_hook::CqHook;
use crate::domain::Domain;
use crate::ep_hook::{EpHook, Peer, Process};
use crate::fabric::Request;
use crate::tracker::Tracker;
use crate::{auth_key, cq_hook, log};

struct Endpoint {
    id: Id,
    connection: Arc<Connection>,
    /// Under rxm there is none, because rxm's endpoint has the key and the domain has no other.
    keyed: Option<Keyed>,
    /// It is there until the endpoint connects or accepts.
    origin: Mutex<Option<Box<Origin>>>,
    is_enabled: AtomicBool,
    queue: OnceLock<Arc<EventQueue>>,
    domain: Arc<Domain>,
}

/// What an endpoint's info said.
enum Origin {
    Addresses { source: Option<SocketAddr>, destination: Option<SocketAddr> },
    Request(Arc<Request>),
}

/// `fi_endpoint`.
pub fn open(
    domain: &Arc<Domain>,
    info: InfoRef<'_>,
    arguments: EpRequest<'_>,
) -> Result<Exported<sys::fid_ep>> {
    let core = &domain.fabric.core;
    let request = info.handle().and_then(|handle| core.requests.get(handle));
    let pep = info.handle().and_then(|handle| lock(&core.peps).get(&handle).cloned());
    // An endpoint that takes over a passive one has that one's address.
    let source = pep.as_ref().and_then(|pep| pep.name().ok()).or(info.source());
    let lower_origin = match (&request, &pep) {
        (Some(request), _) => EpOrigin::Request(&request.lower),
        (_, Some(pep)) => EpOrigin::Address(pep),
        _ if info.handle().is_some() => return Err(Errno::INVAL),
        _ => EpOrigin::Nothing,
    };

    let mut key_domain = None;
    if domain.layer == Layer::Msg {
        let proved = request.as_ref().map(|request| request.admitted.proved().attempt.key);
        let key = domain.default_keys.endpoint(auth_key::of_endpoint(info)?, proved)?;
        if proved.is_none() {
            domain.credentials.check_usable(key)?;
        }
        key_domain = Some(domain.key_domain(key)?);
    }
    let lower_domain =
        key_domain.as_ref().map_or(&domain.keys.lower, |key_domain| &key_domain.lower);
    let lower = arguments.open_in(lower_domain, core.provider.info_for(info)?, lower_origin)?;
    let lower = Arc::new(EpHandle::from(lower));

    let origin = match request {
        Some(request) => Origin::Request(request),
        None => Origin::Addresses { source, destination: info.destination() },
    };
    let endpoint = Endpoint {
        id: lower.id(),
        connection: Connection::new(lower.clone(), domain),
        keyed: key_domain.map(|key_domain| Keyed::new(domain, key_domain, &lower)),
        origin: Mutex::new(Some(Box::new(origin))),
        is_enabled: AtomicBool::new(false),
        queue: OnceLock::new(),
        domain: domain.clone(),
    };
    if let Some(keyed) = &endpoint.keyed {
        keyed.hook.await_connection();
    }
    ep::export_msg(lower, Arc::new(endpoint))
}

impl Endpoint {
    /// The hook that has the endpoint's key and reports its cuts, once it is bound to `queue`.
    fn hook<'a>(&'a self, queue: &'a EventQueue) -> Result<&'a Arc<EpHook>> {
        let rdm_hook = queue.tracker.as_ref().map(|tracker| &tracker.hook);
        self.keyed.as_ref().map(|keyed| &keyed.hook).or(rdm_hook).ok_or(Errno::NOKEY)
    }

    fn bind_event_queue(&self, lower: &Ep, other: AppFid<'_>, flags: u64) -> Result<()> {
        // Any other provider's queue would report the connection unchecked.
        let queue = other.state::<EventQueue>().ok_or(Errno::INVAL)?;
        if self.queue.get().is_some() {
            return Err(Errno::INVAL);
        }
        let hook = self.hook(queue)?.clone();
        lower.bind(queue.clone(), flags)?;
        self.connection.report_to(hook, queue.mailbox.clone());
        queue.with_connector(|connector| connector.add(self.id, self.connection.clone()));
        self.queue.get_or_init(|| queue.clone());
        Ok(())
    }

    fn tracker(&self) -> Option<&Arc<Tracker>> {
        self.queue.get()?.tracker.as_ref()
    }

    fn accept_request(&self, queue: &EventQueue, request: &Request, data: &[u8]) -> Result<()> {
        let (authorized, data) = match request.admitted.accept(self.domain.credentials, data) {
            Ok(accept) => accept,
            Err(ProverError::NoSession) => return Err(Errno::CONNRESET),
            Err(ProverError::Denied(reason)) => {
                let denial = Denial::ours(reason);
                return Err(log::error(
                    Errno::ACCES,
                    format_args!("a connection request was {denial}"),
                ));
            }
        };
        queue.with_connector(|connector| connector.accepting(self.id));
        self.connection.accept(authorized, &request.lower, &data)?;
        self.domain.fabric.core.requests.remove(request.lower.id());
        *lock(&self.origin) = None;
        let mut peer = Peer::new(request.admitted.proved(), request.caller);
        let rxm_data = ConnectData::parse(&request.data).filter(|_| queue.tracker.is_some());
        peer.process = rxm_data.map(|data| Process::Caller(data.process()));
        self.connection.establish(request.admitted.proved(), peer)
    }

    /// `fi_connect` and `fi_accept` imply `fi_enable`.
    fn enable_once(&self, lower: &Ep) -> Result<()> {
        if self.is_enabled.load(Ordering::Relaxed) {
            return Ok(());
        }
        self.enable(lower, &|| lower.enable())
    }
}

impl FidOps for Endpoint {
    type Class = sys::fid_ep;

    fn close(self: &Arc<Self>, close_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        let close_connection = || self.connection.close(close_lower);
        let close = || match self.queue.get() {
            Some(queue) => queue.close_endpoint(self.id, &close_connection),
            None => close_connection(),
        };
        match &self.keyed {
            Some(keyed) => self.domain.ep_hooks.close(&keyed.hook, &close),
            None => close(),
        }
    }

    fn bind(&self, lower: &Ep, other: AppFid<'_>, flags: u64) -> Result<()> {
        if other.is_of_class(sys::FI_CLASS_EQ) {
            return self.bind_event_queue(lower, other, flags);
        }
        match &self.keyed {
            Some(keyed) => {
                srx::check_key(other, keyed.hook.key)?;
                keyed.bind(lower, other, flags)?;
                if other.is_of_class(sys::FI_CLASS_CQ) && flags & u64::from(sys::FI_RECV) != 0 {
                    keyed.hook.receive_queue_bound();
                }
            }
            None => other.bind_to(lower, flags)?,
        }
        if let (Some(tracker), Some(queue)) = (self.tracker(), other.state::<CqHook>()) {
            tracker.set_queue(queue);
        }
        if let Some(hook) = cq_hook::find(other) {
            if let Some(keyed) = &self.keyed {
                keyed.hook.add_cq_hook(hook.clone());
            }
            self.connection.add_cq_hook(hook);
        }
        Ok(())
    }

    fn enable(&self, lower: &Ep, enable_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        // verbs 2 enables an endpoint again from inside its `fi_connect`, where we hold the connection.
        if self.is_enabled.load(Ordering::Relaxed) {
            return enable_lower();
        }
        // verbs edits the table that the endpoint has now (`vrb_ep_enable`), which must be its own.
        lower.stop_checking_data_calls();
        let result = enable_lower();
        if let Some(keyed) = &self.keyed {
            keyed.hook.update_tables();
        }
        result?;
        self.is_enabled.store(true, Ordering::Relaxed);
        if let Some(keyed) = &self.keyed {
            keyed.hook.enabled();
        }
        if let Some(tracker) = self.tracker() {
            self.connection.track(tracker, lower);
        }
        Ok(())
    }
}

impl MsgEpOps for Endpoint {
    const RESERVED_CM_DATA: usize = MAX_PREFIX;

    /// This only starts a knock. The core's endpoint connects when the event queue sees the answer.
    fn connect(&self, lower: &Ep, to: Option<SocketAddr>, data: &[u8]) -> Result<()> {
        let queue = self.queue.get().ok_or(Errno::NOEQ)?;
        let mut origin = lock(&self.origin);
        let Some(&Origin::Addresses { source, destination }) = origin.as_deref() else {
            return Err(Errno::INVAL);
        };
        let to = to.or(destination).ok_or(Errno::INVAL)?;
        // The application may post receives as soon as this call returns.
        self.enable_once(lower)?;

        let chosen_port = source.map_or(0, |source| source.port());
        let (mut source, listener) = addresses_to_prove([lower.name().ok(), source], to);
        source.set_port(chosen_port);
        let params = ConnectParams {
            core: self.domain.fabric.core.provider.label(),
            source,
            listener,
            key: self.hook(queue)?.key,
            user_data: data.to_vec(),
        };
        queue.with_rxm_events(|rxm| rxm.dialling(self.id, to, data));
        queue.with_connector(|connector| connector.dial(self.id, &self.domain, params))?;
        *origin = None;
        Ok(())
    }

    fn accept(&self, lower: &Ep, data: &[u8]) -> Result<()> {
        let queue = self.queue.get().ok_or(Errno::NOEQ)?;
        let (request, peer) = match lock(&self.origin).as_deref() {
            Some(Origin::Request(request)) => (Some(request.clone()), Some(request.caller)),
            Some(Origin::Addresses { destination, .. }) => (None, *destination),
            None => return Err(Errno::INVAL),
        };
        let Some(tracker) = &queue.tracker else {
            let request = request.ok_or(Errno::INVAL)?;
            self.enable_once(lower)?;
            return self.accept_request(queue, &request, data);
        };
        let request_data = request.as_ref().map(|request| &request.data[..]);
        queue.with_rxm_events(|rxm| rxm.accepting(self.id, peer, request_data));
        let result = match &request {
            Some(request) => self.accept_request(queue, request, data),
            // The request was our own, for a peer that rxm must dial again.
            None => match queue.with_rxm_events(|rxm| rxm.requests.redial_data(data)).flatten() {
                Some(data) => self.connect(lower, None, &data.0),
                None => Err(Errno::INVAL),
            },
        };
        // After a failure of this call rxm would free its connection, which may still be in use.
        if result.is_err() {
            let requests = &self.domain.fabric.core.requests;
            if let Some(request) = request.and_then(|request| requests.remove(request.lower.id())) {
                let _ = request.reject(self.domain.credentials, &[]);
            }
            tracker.report_broken(self.id);
        }
        Ok(())
    }

    fn shut_down(&self, lower: &Ep, flags: u64) -> Result<()> {
        if self.queue.get().is_some_and(|queue| queue.cancel_knock(self.id)) {
            return Ok(());
        }
        lower.shut_down(flags)
    }
}

/// The caller's address and the listener's, for a connection to `to`. The caller's is the first of
/// `sources` that fits, or else the wildcard.
fn addresses_to_prove(
    sources: [Option<SocketAddr>; 2],
    mut to: SocketAddr,
) -> (SocketAddr, SocketAddr) {
    let (wildcard, loopback): (IpAddr, IpAddr) = if to.is_ipv4() {
        (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into())
    } else {
        (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into())
    };
    let fits =
        |source: &SocketAddr| !source.ip().is_unspecified() && source.is_ipv4() == to.is_ipv4();
    let source = sources.into_iter().flatten().find(fits);
    if to.ip().is_unspecified() {
        // The kernel sends such a connection to the caller's own address, and the proof must name that.
        to.set_ip(source.map_or(loopback, |source| source.ip()));
    }
    (source.unwrap_or((wildcard, 0).into()), to)
}

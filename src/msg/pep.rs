//! Passive endpoints. The handshake thread reads the core's, and passes on the requests that it allows.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use authkey_io::{listener_label, lock};
use authkey_proto::Key;
use authkey_proto::listener::Listener;
use authkey_proto::wire::MAX_PREFIX;
use libfabric::pep::{self, Incoming, Pep, PepOps};
use libfabric::{
    AppFid, Context, Errno, Event, Exported, FidOps, Id, Info, InfoRef, Object, Result, sys,
};

use super::eq::EventQueue;
use super::mailbox::{Mailbox, Message};
use super::rxm_data::ConnectData;
use super::rxm_requests::RxmListener;
use crate::credentials::Credentials;
use crate::fabric::{Fabric, Request, Requests};
use crate::handshake::{Authorization, ListenerEntry};
use crate::{auth_key, settings};

struct PassiveEndpoint {
    id: Id,
    lower: Arc<Pep>,
    /// Under rxm there is none, because rxm's endpoint has the key.
    key: Option<Key>,
    /// What it was opened with. Requests inherit its keys.
    info: Arc<Info>,
    queue: OnceLock<Arc<EventQueue>>,
    /// This tells `authkey run` that the port is ours, until after the core's endpoint has closed.
    label: OnceLock<OwnedFd>,
    credentials: &'static Credentials,
    fabric: Arc<Fabric>,
}

/// `fi_passive_ep`.
pub fn open(
    fabric: &Arc<Fabric>,
    info: InfoRef<'_>,
    context: Context,
) -> Result<Exported<sys::fid_pep>> {
    let credentials = Credentials::get()?;
    let key = if fabric.is_under_rxm {
        None
    } else {
        let key = auth_key::of_endpoint(info)?.unwrap_or(credentials.default_key);
        credentials.check_usable(key)?;
        Some(key)
    };
    let lower = Pep::open(&fabric.core.lower, fabric.core.provider.info_for(info)?)?;
    let info = Arc::new(info.duplicate()?);
    Ok(pep::export(lower.clone(), context, |id| {
        lock(&fabric.core.peps).insert(id, lower.clone());
        let (queue, label) = (OnceLock::new(), OnceLock::new());
        Arc::new(PassiveEndpoint {
            id,
            lower,
            key,
            info,
            queue,
            label,
            credentials,
            fabric: fabric.clone(),
        })
    }))
}

impl PassiveEndpoint {
    fn add_label(&self) -> Result<()> {
        let port = self.lower.name().map_or(0, |name| name.port());
        if port != 0 && self.label.get().is_none() {
            let label = listener_label::create(port)?;
            self.label.get_or_init(|| label);
        }
        Ok(())
    }
}

impl FidOps for PassiveEndpoint {
    type Class = sys::fid_pep;

    fn close(self: &Arc<Self>, _: &dyn Fn() -> Result<()>) -> Result<()> {
        let core = &self.fabric.core;
        core.handshakes.remove_listener(&self.lower);
        lock(&core.peps).remove(&self.id);
        // Callers whose requests the application never read must not be left waiting.
        for event in self.queue.get().map(|queue| queue.withdraw(self.id)).unwrap_or_default() {
            if let Event::Request { info, .. } = event
                && let Some(handle) = info.view().handle()
            {
                let _ = self.reject(handle, &[]);
            }
        }
        Ok(())
    }

    fn bind(&self, _: &Object<sys::fid_pep>, other: AppFid<'_>, _: u64) -> Result<()> {
        let queue = other.state::<EventQueue>().ok_or(Errno::INVAL)?;
        self.queue.set(queue.clone()).map_err(|_| Errno::INVAL)
    }
}

impl PepOps for PassiveEndpoint {
    const RESERVED_CM_DATA: usize = MAX_PREFIX;

    fn listen(&self) -> Result<()> {
        let core = &self.fabric.core;
        let queue = self.queue.get().ok_or(Errno::NOEQ)?;
        let key = self
            .key
            .or(queue.tracker.as_ref().map(|tracker| tracker.hook.key))
            .ok_or(Errno::NOKEY)?;
        // The label comes first, unless the core picks its port only as it starts to listen.
        self.add_label()?;
        self.lower.listen()?;
        self.add_label()?;

        if let Some(tracker) = &queue.tracker {
            tracker.set_address(self.lower.name()?);
            let listener = RxmListener {
                id: self.id,
                address: self.lower.name()?,
                info: self.info.clone(),
                requests: core.requests.clone(),
                credentials: self.credentials,
            };
            queue.with_rxm_events(|rxm| rxm.requests.listener = Some(listener));
        }

        let delivery = Delivery {
            listener: self.id,
            info: self.info.clone(),
            is_under_rxm: queue.tracker.is_some(),
            mailbox: queue.mailbox.clone(),
            requests: core.requests.clone(),
        };
        let entry = ListenerEntry {
            pep: self.lower.clone(),
            protocol: Listener::new(core.provider.label(), key),
            deliver: Box::new(move |authorization| delivery.deliver(authorization)),
        };
        core.handshakes.add_listener(self.credentials, entry)
    }

    fn reject(&self, handle: Id, data: &[u8]) -> Result<()> {
        self.fabric.core.requests.remove(handle).ok_or(Errno::INVAL)?.reject(self.credentials, data)
    }
}

/// Turns the requests that the handshake thread allows into the application's events.
struct Delivery {
    listener: Id,
    info: Arc<Info>,
    is_under_rxm: bool,
    mailbox: Arc<Mailbox>,
    requests: Arc<Requests>,
}

impl Delivery {
    fn deliver(&self, Authorization { admitted, incoming }: Authorization) -> Result<()> {
        let Incoming { request: lower, mut info, data } = incoming;
        let mut caller = admitted.proved().attempt.caller;
        // rxm knows a caller by the port of that one's listener.
        if let Some(data) = ConnectData::parse(&data).filter(|_| self.is_under_rxm) {
            caller.set_port(data.port());
        }
        let request = Request { admitted, caller, lower, data: data.clone() };
        info.set_provider(Some(settings::PROVIDER_NAME))?;
        info.set_keys(Some(self.info.view()))?;
        info.set_handle(Some(self.requests.insert(request)));
        self.mailbox.post(Message::Event(Event::Request { listener: self.listener, info, data }));
        Ok(())
    }
}

//! The calls of `rdma/fi_ext_authkey.h`.

#![expect(unsafe_code, reason = "C calls this table directly, and it is ours and not libfabric's")]

mod header;
mod shared_keys;

use std::ffi::{CStr, c_int, c_void};
use std::sync::{Arc, Weak};
use std::{ptr, slice};

use authkey_proto::{DenyReason, Method};
use libfabric::address::RawAddress;
use libfabric::argument::output;
use libfabric::ep::Ep;
use libfabric::{AppFid, Errno, Event, FidOps, Id, Result, entry_points, sys};

use self::header::{
    FI_AUTHKEY_CUT, FI_AUTHKEY_NO_UID, FI_AUTHKEY_OPS_1, fi_authkey_cut_entry, fi_authkey_ops,
    fi_authkey_peer, text,
};
use crate::domain::Domain;
use crate::ep_hook::{CutSink, Peer};
use crate::msg::{EventQueue, Mailbox, Message};

static OPS: fi_authkey_ops = fi_authkey_ops {
    size: size_of::<fi_authkey_ops>(),
    key_limit,
    peer,
    subscribe,
    create_key: shared_keys::create,
    allow: shared_keys::allow,
    revoke: shared_keys::revoke,
    list_keys: shared_keys::list,
};

/// The table that `fi_open_ops` gives for `name` on a domain.
pub fn named(name: &CStr) -> Option<*const c_void> {
    (name == FI_AUTHKEY_OPS_1).then_some(ptr::from_ref(&OPS).cast())
}

/// An event queue that has subscribed to cuts. The lease monitor's thread uses only its mailbox,
/// since holding the queue would keep the application from closing it.
struct CutQueue {
    queue: Weak<EventQueue>,
    mailbox: Arc<Mailbox>,
}

impl CutSink for CutQueue {
    fn is_open(&self) -> bool {
        self.queue.strong_count() > 0
    }

    fn announce(&self, endpoint: &Ep, peer: Option<&Peer>, reason: DenyReason) {
        let entry = fi_authkey_cut_entry {
            fid: endpoint.id().as_ptr(),
            context: ptr::with_exposed_provenance_mut(endpoint.context()),
            reason: text(&reason.name()),
            peer: describe(peer),
        };
        // SAFETY: the entry has no padding, as its module asserts.
        let bytes =
            unsafe { slice::from_raw_parts((&raw const entry).cast(), size_of_val(&entry)) };
        let event = Event::Other {
            kind: FI_AUTHKEY_CUT,
            subject: Some(endpoint.id()),
            bytes: bytes.to_vec(),
        };
        self.mailbox.post(Message::Event(event));
    }

    fn withdraw(&self, endpoint: Id) {
        if let Some(queue) = self.queue.upgrade() {
            queue.withdraw(endpoint);
        }
    }
}

fn describe(peer: Option<&Peer>) -> fi_authkey_peer {
    let identity = peer.and_then(|peer| peer.identity.as_ref());
    let address = peer.map(|peer| RawAddress::from(peer.address));
    let address = address.as_ref().map_or(&[][..], RawAddress::as_bytes);
    let mut described = fi_authkey_peer {
        method: text(peer.and_then(|peer| peer.method).map_or("", Method::name)),
        job: text(identity.map_or("", |identity| identity.job.as_str())),
        node: text(identity.map_or("", |identity| identity.node.as_str())),
        uid: identity.map_or(FI_AUTHKEY_NO_UID, |identity| identity.uid),
        addrlen: address.len() as u32,
        addr: Default::default(),
    };
    described.addr[..address.len()].copy_from_slice(address);
    described
}

/// # Safety
/// `object` is null or open.
unsafe fn state<'a, S: FidOps>(object: *mut S::Class) -> Result<&'a Arc<S>> {
    // SAFETY: the caller guarantees the object.
    unsafe { AppFid::new(object) }?.state().ok_or(Errno::INVAL)
}

entry_points! {
    fn key_limit(domain: *mut sys::fid_domain, limit: *mut usize) -> c_int {
        output(limit, || Ok(state::<Domain>(domain)?.keys.limit()))
    }

    fn peer(
        domain: *mut sys::fid_domain, fid: *mut sys::fid, addr: sys::fi_addr_t,
        peer: *mut fi_authkey_peer,
    ) -> c_int {
        let domain = state::<Domain>(domain)?;
        output(peer, || {
            if let Some(request) = domain.fabric.core.requests.get(Id::of(fid)) {
                return Ok(describe(Some(&Peer::new(request.admitted.proved(), request.caller))));
            }
            let hook = domain.ep_hooks.get(Id::of(fid)).ok_or(Errno::INVAL)?;
            Ok(describe(Some(&*hook.peer(addr)?)))
        })
    }

    fn subscribe(domain: *mut sys::fid_domain, eq: *mut sys::fid_eq) -> c_int {
        let (domain, queue) = (state::<Domain>(domain)?, state::<EventQueue>(eq)?);
        domain
            .ep_hooks
            .subscribe(CutQueue { queue: Arc::downgrade(queue), mailbox: queue.mailbox.clone() })
    }
}

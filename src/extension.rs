//! The calls of `rdma/fi_ext_authkey.h`.

mod header;
mod shared_keys;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use authkey_proto::{DenyReason, Method};

use self::header::{FI_AUTHKEY_CUT, FI_AUTHKEY_NO_UID, FI_AUTHKEY_OPS_1};
use self::header::{fi_authkey_cut_entry, fi_authkey_ops, fi_authkey_peer};
use crate::abi::address::Raw;
use crate::abi::object::Id;
use crate::abi::{Errno, Event, guard, output, sys};
use crate::sentry::Peer;
use crate::{domain, gate};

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

/// # Safety
/// `endpoint` is open.
pub unsafe fn cut_event(endpoint: Id, peer: Option<&Peer>, reason: DenyReason) -> Event {
    let fid = endpoint.as_fid();
    let entry = fi_authkey_cut_entry {
        fid,
        // SAFETY: the caller's promise.
        context: unsafe { (*fid).context },
        reason: text(&reason.name()),
        peer: describe(peer),
    };
    // SAFETY: the entry has no padding, as its module asserts.
    let bytes =
        unsafe { std::slice::from_raw_parts((&raw const entry).cast(), size_of_val(&entry)) };
    Event::Other { kind: FI_AUTHKEY_CUT, subject: Some(endpoint), bytes: bytes.to_vec() }
}

fn describe(peer: Option<&Peer>) -> fi_authkey_peer {
    let identity = peer.and_then(|peer| peer.identity.as_ref());
    let address = peer.map(|peer| Raw::from(peer.address));
    let address = address.as_ref().map_or(&[][..], Raw::as_bytes);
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

/// A terminated copy of `source`, for which every field has the room.
fn text<const N: usize>(source: &str) -> [c_char; N] {
    let mut field = [0; N];
    field[..N - 1].iter_mut().zip(source.bytes()).for_each(|(to, from)| *to = from as c_char);
    field
}

unsafe extern "C" fn key_limit(domain: *mut sys::fid_domain, limit: *mut usize) -> c_int {
    // SAFETY: the header asks for an open domain and a place for the answer.
    guard(|| unsafe { output(limit, || Ok(domain::of(domain)?.compartments.limit())) })
}

unsafe extern "C" fn peer(
    domain: *mut sys::fid_domain,
    fid: *mut sys::fid,
    addr: sys::fi_addr_t,
    peer: *mut fi_authkey_peer,
) -> c_int {
    // SAFETY: the header asks for an open domain and a place for the answer.
    guard(|| unsafe {
        let domain = domain::of(domain)?;
        output(peer, || match domain.fabric.core.requests.get(Id::of(fid)) {
            Some(request) => {
                Ok(describe(Some(&Peer::new(request.admitted.proved(), request.caller))))
            }
            None => {
                let sentry = domain.sentries.get(Id::of(fid)).ok_or(Errno::INVAL)?;
                Ok(describe(Some(&*sentry.peer(addr)?)))
            }
        })
    })
}

unsafe extern "C" fn subscribe(domain: *mut sys::fid_domain, eq: *mut sys::fid_eq) -> c_int {
    // SAFETY: the header asks for open objects.
    guard(|| unsafe { domain::of(domain)?.sentries.subscribe(gate::queue::of(eq)?) })
}

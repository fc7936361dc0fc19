//! What `include/rdma/fi_ext_authkey.h` declares. `make header` generates it from this file.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_int, c_void};

use authkey_proto::shared::SharedKey;
use authkey_proto::{JobId, NodeName};
use libfabric::sys::{fi_addr_t, fid, fid_domain, fid_eq};

/// cbindgen leaves strings out, so `cbindgen.toml` repeats this one.
pub const FI_AUTHKEY_OPS_1: &CStr = c"authkey ops 1";

/// The event whose entry is a struct fi_authkey_cut_entry.
pub const FI_AUTHKEY_CUT: u32 = 0x616b_0001;

/// Room for a shared key and its terminator. As an auth_key it may be given with or without that.
pub const FI_AUTHKEY_KEY_SIZE: usize = 64;

/// Room for the name of a job or a node, and its terminator.
pub const FI_AUTHKEY_NAME_SIZE: usize = 72;

/// The uid of a peer whose method proves none.
pub const FI_AUTHKEY_NO_UID: u32 = 0xffff_ffff;

/// Who is at the other end of a connection.
#[repr(C)]
pub struct fi_authkey_peer {
    /// "tpm", "key" or "none". Only "tpm" proves a job, a node and a uid.
    pub method: [c_char; 8],
    /// Its job, or "".
    pub job: [c_char; FI_AUTHKEY_NAME_SIZE],
    /// Its node, or "".
    pub node: [c_char; FI_AUTHKEY_NAME_SIZE],
    /// Its user, or FI_AUTHKEY_NO_UID.
    pub uid: u32,
    /// The length of addr.
    pub addrlen: u32,
    /// A struct sockaddr_in or sockaddr_in6. For FI_EP_RDM it is what fi_av_insert() takes.
    pub addr: [u8; 32],
}

/// Says that a connection has been cut, or that a whole FI_EP_RDM endpoint has lost its key.
#[repr(C)]
pub struct fi_authkey_cut_entry {
    /// The endpoint.
    pub fid: *mut fid,
    /// The endpoint's context.
    pub context: *mut c_void,
    /// As in the audit trail, such as "key_revoked", "job_revoked" or "grant_expired".
    pub reason: [c_char; 32],
    /// The peer. For a whole endpoint, addrlen is 0 and the texts are empty.
    pub peer: fi_authkey_peer,
}

/// Whom a shared key's list names.
#[repr(C)]
pub struct fi_authkey_member {
    /// One job; or NULL for every job of uid.
    pub job: *const c_char,
    /// Ignored unless job is NULL.
    pub uid: u32,
}

/// One member of a shared key's list, and when that membership ends.
#[repr(C)]
pub struct fi_authkey_allowance {
    pub member: fi_authkey_member,
    /// In seconds since 1970.
    pub expires: u64,
}

/// A live shared key.
#[repr(C)]
pub struct fi_authkey_listing {
    pub key: [c_char; FI_AUTHKEY_KEY_SIZE],
    /// In seconds since 1970.
    pub expires: u64,
    pub allowed: *const fi_authkey_allowance,
    pub allowed_count: usize,
}

/// Takes one key. The listing lasts until it returns.
pub type fi_authkey_visit_fn =
    Option<unsafe extern "C" fn(listing: *const fi_authkey_listing, context: *mut c_void)>;

/// Each call returns 0 or a negative error number, and any thread may make it. The calls on shared
/// keys wait for the agent, for up to 30 s. A job can change only the keys that it made.
#[repr(C)]
pub struct fi_authkey_ops {
    /// The size of this table. Later releases may add to its end.
    pub size: usize,
    /// Tells how many auth_keys the domain can use at a time.
    pub key_limit: unsafe extern "C" fn(domain: *mut fid_domain, limit: *mut usize) -> c_int,
    /// Tells who a peer is. fid is the handle of an FI_CONNREQ event, a connected endpoint, or an
    /// FI_EP_RDM endpoint with the peer's addr, which is otherwise ignored. Fails with
    /// -FI_ENOTCONN if there has been no connection with it, and with -FI_EAGAIN while a message
    /// from that address may be one that another job sent from there earlier.
    pub peer: unsafe extern "C" fn(
        domain: *mut fid_domain,
        fid: *mut fid,
        addr: fi_addr_t,
        peer: *mut fi_authkey_peer,
    ) -> c_int,
    /// Asks for an FI_AUTHKEY_CUT event on eq at each cut in the domain. A domain takes one queue
    /// at a time, until either is closed.
    pub subscribe: unsafe extern "C" fn(domain: *mut fid_domain, eq: *mut fid_eq) -> c_int,
    /// Makes a shared key that lasts for seconds, with this job on its list. key must have
    /// FI_AUTHKEY_KEY_SIZE bytes of room.
    pub create_key:
        unsafe extern "C" fn(domain: *mut fid_domain, seconds: u64, key: *mut c_char) -> c_int,
    /// Puts a member on the key's list for seconds, or with 0 for as long as the key lasts.
    pub allow: unsafe extern "C" fn(
        domain: *mut fid_domain,
        key: *const c_char,
        member: *const fi_authkey_member,
        seconds: u64,
    ) -> c_int,
    /// Revokes a member, or with NULL ends the key. Its connections are cut within 2 s.
    pub revoke: unsafe extern "C" fn(
        domain: *mut fid_domain,
        key: *const c_char,
        member: *const fi_authkey_member,
    ) -> c_int,
    /// Calls visit for each live key.
    pub list_keys: unsafe extern "C" fn(
        domain: *mut fid_domain,
        visit: fi_authkey_visit_fn,
        context: *mut c_void,
    ) -> c_int,
}

/// A terminated copy of `source`, for which every field has the room.
pub fn text<const N: usize>(source: &str) -> [c_char; N] {
    let mut field = [0; N];
    for (to, from) in field[..N - 1].iter_mut().zip(source.bytes()) {
        *to = from as c_char;
    }
    field
}

const _: () = {
    assert!(SharedKey::TEXT_LEN < FI_AUTHKEY_KEY_SIZE);
    assert!(JobId::MAX_LEN < FI_AUTHKEY_NAME_SIZE && NodeName::MAX_LEN < FI_AUTHKEY_NAME_SIZE);
    // An entry is copied as bytes, so it may have no padding.
    assert!(size_of::<fi_authkey_peer>() == 8 + 2 * FI_AUTHKEY_NAME_SIZE + 4 + 4 + 32);
    let fields = 2 * size_of::<usize>() + 32 + size_of::<fi_authkey_peer>();
    assert!(size_of::<fi_authkey_cut_entry>() == fields);
};

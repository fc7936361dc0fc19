//! The calls that make and change shared keys, through the agent.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::ptr;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use authkey_io::{AgentError, KeyClient};
use authkey_proto::DenyReason;
use authkey_proto::shared::{KeyError, KeyListing, KeyRequest, KeyResponse, Member};

use super::header::{FI_AUTHKEY_KEY_SIZE, FI_AUTHKEY_NAME_SIZE, FI_AUTHKEY_NO_UID};
use super::header::{
    fi_authkey_allowance, fi_authkey_listing, fi_authkey_member, fi_authkey_visit_fn,
};
use super::text;
use crate::abi::{Errno, Result, guard, output, sys};
use crate::credentials::{Credentials, NEEDS_AGENT};
use crate::{domain, report};

struct Desk(KeyClient);

impl Desk {
    /// # Safety
    /// `domain` is null or open.
    unsafe fn open(domain: *mut sys::fid_domain) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { domain::of(domain) }?;
        let agent = Credentials::get()?.agent();
        let agent = agent.ok_or_else(|| report::error(Errno::OPNOTSUPP, NEEDS_AGENT))?;
        KeyClient::connect(agent.path()).map(Self).map_err(turned_away)
    }

    fn ask(&self, request: KeyRequest) -> Result<KeyResponse> {
        self.0.ask(request).map_err(turned_away)?.map_err(|error| {
            let errno = match error {
                KeyError::NoSuchKey => Errno::NOKEY,
                KeyError::NoSuchMember => Errno::NOENT,
                KeyError::Lifetime => Errno::INVAL,
                KeyError::Full => Errno::NOSPC,
                KeyError::Unavailable(_) => Errno::IO,
            };
            report::error(errno, error)
        })
    }
}

fn turned_away(error: AgentError) -> Errno {
    match error {
        AgentError::Refused(_) => report::error(Errno::ACCES, error),
        AgentError::Unreachable(..) => {
            report::error(Errno::ACCES, format_args!("{error}; {}", DenyReason::NoAgent.remedy()))
        }
    }
}

/// # Safety
/// `text` is null or terminated.
unsafe fn parse<T: FromStr<Err: Display>>(text: *const c_char) -> Result<T> {
    // SAFETY: the caller's promise.
    let text = if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } };
    text.to_string_lossy().parse().map_err(|why| report::error(Errno::INVAL, why))
}

/// # Safety
/// `member` is null or valid.
unsafe fn read(member: *const fi_authkey_member) -> Result<Option<Member>> {
    // SAFETY: the caller's promise.
    unsafe {
        Ok(match member.as_ref() {
            None => None,
            Some(member) if !member.job.is_null() => Some(Member::Job(parse(member.job)?)),
            Some(member) => Some(Member::Uid(member.uid)),
        })
    }
}

pub unsafe extern "C" fn create(
    domain: *mut sys::fid_domain,
    seconds: u64,
    key: *mut c_char,
) -> c_int {
    // SAFETY: the header asks for an open domain, and this much room.
    guard(|| unsafe {
        output(key.cast::<[c_char; FI_AUTHKEY_KEY_SIZE]>(), || {
            match Desk::open(domain)?.ask(KeyRequest::Create(Duration::from_secs(seconds)))? {
                KeyResponse::Created(key) => Ok(text(&key.to_string())),
                _ => Err(Errno::OTHER),
            }
        })
    })
}

pub unsafe extern "C" fn allow(
    domain: *mut sys::fid_domain,
    key: *const c_char,
    member: *const fi_authkey_member,
    seconds: u64,
) -> c_int {
    // SAFETY: the header asks for an open domain, a string and a member.
    guard(|| unsafe {
        let member = read(member)?.ok_or(Errno::INVAL)?;
        let lifetime = (seconds > 0).then(|| Duration::from_secs(seconds));
        Desk::open(domain)?.ask(KeyRequest::Allow(parse(key)?, member, lifetime)).map(drop)
    })
}

pub unsafe extern "C" fn revoke(
    domain: *mut sys::fid_domain,
    key: *const c_char,
    member: *const fi_authkey_member,
) -> c_int {
    // SAFETY: the header asks for an open domain, a string, and a member or null.
    guard(|| unsafe {
        Desk::open(domain)?.ask(KeyRequest::Revoke(parse(key)?, read(member)?)).map(drop)
    })
}

pub unsafe extern "C" fn list(
    domain: *mut sys::fid_domain,
    visit: fi_authkey_visit_fn,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the header asks for an open domain, and a function that takes this context.
    guard(|| unsafe {
        let (visit, desk, mut last) = (visit.ok_or(Errno::INVAL)?, Desk::open(domain)?, None);
        loop {
            match desk.ask(KeyRequest::Next(last))? {
                KeyResponse::Next(None) => return Ok(()),
                KeyResponse::Next(Some(listing)) if Some(listing.key) > last => {
                    show(&listing, |listing| visit(listing, context));
                    last = Some(listing.key);
                }
                _ => return Err(Errno::OTHER),
            }
        }
    })
}

fn show(listing: &KeyListing, visit: impl FnOnce(&fi_authkey_listing)) {
    let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let name = |member: &Member| match member {
        Member::Job(job) => text::<FI_AUTHKEY_NAME_SIZE>(job.as_str()),
        Member::Uid(_) => text(""),
    };
    let names: Vec<_> = listing.members.iter().map(|(member, _)| name(member)).collect();
    let allowed = listing.members.iter().zip(&names).map(|((member, expires), name)| {
        let member = match member {
            Member::Job(_) => fi_authkey_member { job: name.as_ptr(), uid: FI_AUTHKEY_NO_UID },
            Member::Uid(uid) => fi_authkey_member { job: ptr::null(), uid: *uid },
        };
        fi_authkey_allowance { member, expires: seconds(*expires) }
    });
    let allowed: Vec<_> = allowed.collect();
    visit(&fi_authkey_listing {
        key: text(&listing.key.to_string()),
        expires: seconds(listing.expires),
        allowed: allowed.as_ptr(),
        allowed_count: allowed.len(),
    });
}

//! The calls that make and change shared keys, through the agent.

use std::ffi::{c_char, c_int, c_void};
use std::fmt::Display;
use std::ptr;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use authkey_io::{AgentError, KeyClient};
use authkey_proto::DenyReason;
use authkey_proto::shared::{KeyError, KeyListing, KeyRequest, KeyResponse, Member};
use libfabric::argument::{self, output};
use libfabric::{AppFid, Errno, Result, entry_points, sys};

use super::header::{FI_AUTHKEY_KEY_SIZE, FI_AUTHKEY_NAME_SIZE, FI_AUTHKEY_NO_UID};
use super::header::{
    fi_authkey_allowance, fi_authkey_listing, fi_authkey_member, fi_authkey_visit_fn, text,
};
use crate::credentials::NEEDS_AGENT;
use crate::domain::Domain;
use crate::log;

struct KeyCalls(KeyClient);

impl KeyCalls {
    /// # Safety
    /// `domain` is null or open.
    unsafe fn open(domain: *mut sys::fid_domain) -> Result<Self> {
        // SAFETY: the caller guarantees the domain.
        let domain = unsafe { AppFid::new(domain) }?.state::<Domain>().ok_or(Errno::INVAL)?;
        let agent = domain.credentials.agent();
        let agent = agent.ok_or_else(|| log::error(Errno::OPNOTSUPP, NEEDS_AGENT))?;
        KeyClient::connect(agent.path()).map(Self).map_err(agent_failed)
    }

    fn ask(&self, request: KeyRequest) -> Result<KeyResponse> {
        self.0.ask(request).map_err(agent_failed)?.map_err(|error| {
            let errno = match error {
                KeyError::NoSuchKey => Errno::NOKEY,
                KeyError::NoSuchMember => Errno::NOENT,
                KeyError::Lifetime => Errno::INVAL,
                KeyError::Full => Errno::NOSPC,
                KeyError::Unavailable(_) => Errno::IO,
            };
            log::error(errno, error)
        })
    }
}

fn agent_failed(error: AgentError) -> Errno {
    match error {
        AgentError::Refused(_) => log::error(Errno::ACCES, error),
        AgentError::Unreachable(..) => {
            log::error(Errno::ACCES, format_args!("{error}; {}", DenyReason::NoAgent.remedy()))
        }
    }
}

/// # Safety
/// `text` is null or terminated.
unsafe fn parse<T: FromStr<Err: Display>>(text: *const c_char) -> Result<T> {
    // SAFETY: the caller guarantees the terminator.
    let text = unsafe { argument::string(text) }.unwrap_or_default();
    text.to_string_lossy().parse().map_err(|why| log::error(Errno::INVAL, why))
}

/// # Safety
/// `member` is null or valid.
unsafe fn read_member(member: *const fi_authkey_member) -> Result<Option<Member>> {
    // SAFETY: the caller guarantees the member, and with it the job's name.
    unsafe {
        Ok(match member.as_ref() {
            None => None,
            Some(member) if !member.job.is_null() => Some(Member::Job(parse(member.job)?)),
            Some(member) => Some(Member::Uid(member.uid)),
        })
    }
}

entry_points! {
    pub fn create(domain: *mut sys::fid_domain, seconds: u64, key: *mut c_char) -> c_int {
        output(key.cast::<[c_char; FI_AUTHKEY_KEY_SIZE]>(), || {
            match KeyCalls::open(domain)?.ask(KeyRequest::Create(Duration::from_secs(seconds)))? {
                KeyResponse::Created(key) => Ok(text(&key.to_string())),
                _ => Err(Errno::OTHER),
            }
        })
    }

    pub fn allow(
        domain: *mut sys::fid_domain, key: *const c_char, member: *const fi_authkey_member,
        seconds: u64,
    ) -> c_int {
        let member = read_member(member)?.ok_or(Errno::INVAL)?;
        let lifetime = (seconds > 0).then(|| Duration::from_secs(seconds));
        KeyCalls::open(domain)?.ask(KeyRequest::Allow(parse(key)?, member, lifetime)).map(drop)
    }

    pub fn revoke(
        domain: *mut sys::fid_domain, key: *const c_char, member: *const fi_authkey_member,
    ) -> c_int {
        KeyCalls::open(domain)?
            .ask(KeyRequest::Revoke(parse(key)?, read_member(member)?))
            .map(drop)
    }

    pub fn list(
        domain: *mut sys::fid_domain, visit: fi_authkey_visit_fn, context: *mut c_void,
    ) -> c_int {
        let visit = visit.ok_or(Errno::INVAL)?;
        let calls = KeyCalls::open(domain)?;
        let mut last = None;
        loop {
            match calls.ask(KeyRequest::Next(last))? {
                KeyResponse::Next(None) => return Ok(()),
                KeyResponse::Next(Some(listing)) if Some(listing.key) > last => {
                    with_c_listing(&listing, |listing| visit(listing, context));
                    last = Some(listing.key);
                }
                _ => return Err(Errno::OTHER),
            }
        }
    }
}

fn with_c_listing(listing: &KeyListing, visit: impl FnOnce(&fi_authkey_listing)) {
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

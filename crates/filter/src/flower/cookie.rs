//! What our rules carry in their actions' cookies, for whichever process lists them later.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::drops::Counter;
use crate::tool::word_after;

/// This is "ak" and the format's version, in hex. A cookie has no room for "authkey".
const PREFIX: &str = "616b01";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cookie {
    /// A hook's first rule in software, which leads to the chains of this generation.
    Entry(u32),
    /// A drop in the chains of this generation.
    Drop(u32, Counter),
    /// A path's rule, and its end.
    Path(SystemTime),
}

impl Cookie {
    /// The cookie in the listing of one rule or action, if it is ours.
    pub(super) fn find(listing: &str) -> Option<Self> {
        let (kind, value) =
            word_after(listing, "cookie")?.strip_prefix(PREFIX)?.split_at_checked(2)?;
        let value = u64::from_str_radix(value, 16).ok()?;
        match kind {
            "01" => Some(Self::Entry(value as u32)),
            "02" => Some(Self::Drop((value >> 32) as u32, Counter(value as u32))),
            "03" => UNIX_EPOCH.checked_add(Duration::from_nanos(value)).map(Self::Path),
            _ => None,
        }
    }
}

impl fmt::Display for Cookie {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, value) = match *self {
            Self::Entry(generation) => (1, generation.into()),
            Self::Drop(generation, Counter(id)) => (2, u64::from(generation) << 32 | u64::from(id)),
            Self::Path(end) => (3, nanos(end)),
        };
        write!(f, "cookie {PREFIX}{kind:02x}{value:016x}")
    }
}

/// Nanoseconds since 1970, held well within the kernel's signed clock.
pub(super) fn nanos(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().min(1 << 62) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_back_its_own_and_no_other() {
        for cookie in
            [Cookie::Entry(7), Cookie::Drop(2, Counter(0x10106)), Cookie::Path(SystemTime::now())]
        {
            let listing = format!("index 1 ref 1\n\t{cookie}\n");
            assert_eq!(Cookie::find(&listing), Some(cookie));
            assert_eq!(Cookie::find(&listing.replace(PREFIX, "616b02")), None);
        }
    }
}

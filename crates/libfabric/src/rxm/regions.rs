//! The memory regions that rxm registers for its own large sends.
//!
//! rxm closes them when the receiver has read the message, but not if the send fails
//! (`rxm_handle_comp_error`). The buffer would stay readable, and the domain could not close.

use std::cell::Cell;
use std::ptr;

use libfabric_sys as sys;

use super::packet::MAX_PARTS;
use crate::error::Result;
use crate::fid::Exported;
use crate::mr::MrRequest;
use crate::object::{Domain, Id};
use crate::table::call;

thread_local! {
    /// The last regions that this thread has registered for rxm, with the newest first.
    static RECENT: Cell<[Option<(u64, Id)>; MAX_PARTS]> = const { Cell::new([None; MAX_PARTS]) };
}

/// A region that rxm has registered for one send. Dropping it leaves it to rxm.
pub struct Region(Id);

impl Region {
    /// The regions with these rkeys, which rxm registers just before it sends their offer.
    pub(super) fn just_registered(rkeys: &[u64]) -> Vec<Self> {
        if rkeys.is_empty() {
            return Vec::new();
        }
        let recent = RECENT.take().into_iter().take(rkeys.len()).flatten();
        recent.filter(|(rkey, _)| rkeys.contains(rkey)).map(|(_, region)| Self(region)).collect()
    }

    /// Closes it. This goes with an error entry for its send, after which rxm never uses it again.
    pub fn close(self) {
        let region = self.0.as_ptr();
        // SAFETY: the region is open, since rxm closes it only when the send succeeds.
        let _ = unsafe { call!((*region).ops, close(region)) };
    }
}

impl MrRequest<'_> {
    /// Carries out a request of rxm's in the core's `domain`.
    pub fn register_for_rxm(&self, domain: &Domain) -> Result<Exported<sys::fid_mr>> {
        let domain = domain.get()?;
        let mut region = ptr::null_mut();
        (self.register)(domain.tables.mr, domain.fid(), self.more_flags, &mut region)?;
        let mut recent = RECENT.get();
        recent.rotate_right(1);
        // SAFETY: the region is null or open.
        recent[0] = unsafe { region.as_ref() }.map(|open| (open.key, Id::of(region)));
        RECENT.set(recent);
        Ok(Exported(region))
    }
}

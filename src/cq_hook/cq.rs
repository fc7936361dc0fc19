//! The calls on a hooked completion queue.

use std::sync::{Arc, Weak};

use authkey_io::lock;
use libfabric::cq::{self, Cq, CqOps, Intercept, Read, ReadError};
use libfabric::{Deadline, Errno, Exported, Result, Waitable, sys};

use super::hook::{CompletionSource, Dispatch, Hook, Hooked, Pending};
use super::mux::Mux;
use crate::core_provider::Layer;

impl Hooked for sys::fid_cq {
    fn install_table(lower: &Cq, layer: Layer, pending: &Pending) {
        let calls = if pending.needs_all_calls() {
            Intercept::All
        } else if layer != Layer::UnderRxm || pending.has_endpoint {
            Intercept::Errors
        } else {
            // Nothing can complete yet, so a read can skip the system call that tcp would make.
            // Ranks that use only shared memory poll this queue too.
            Intercept::ErrorsWhileEmpty
        };
        lower.intercept::<Hook<Self>>(calls);
    }

    /// The error is the read's own, and not an entry. No operation was posted, and MPI libraries
    /// follow an entry's context without checking it.
    fn report_error(hook: &Hook<Self>, _: &Cq) {
        hook.change(|pending| pending.has_error = true);
    }

    fn progress_unhooked(lower: &Cq) {
        lower.progress_unhooked();
    }
}

impl Hook<sys::fid_cq> {
    pub fn export(self: Arc<Self>) -> Result<Exported<sys::fid_cq>> {
        cq::export(self.lower.clone(), self)
    }

    pub fn set_source(&self, source: Weak<dyn CompletionSource>) {
        self.source.get_or_init(|| source);
    }

    /// Chooses whether rxm reads from that source or straight from the core.
    pub fn use_source(&self, uses_source: bool) {
        self.change(|pending| pending.uses_source = uses_source);
    }

    /// Gives a number for which [`has_been_read`](Self::has_been_read) is true once the application
    /// has read every entry that is in the queue now.
    pub fn mark(&self) -> u64 {
        self.change(|pending| {
            pending.empty_wanted += 1;
            pending.empty_wanted
        })
    }

    pub fn has_been_read(&self, mark: u64) -> bool {
        lock(&self.pending).empty_seen >= mark
    }

    fn active_source(&self) -> Option<Arc<dyn CompletionSource>> {
        self.source().filter(|_| lock(&self.pending).uses_source)
    }

    fn read_lower(&self, lower: &Cq, read: &Read<'_>) -> Result<usize> {
        // An empty read is the core's own, from `fi_trywait`, and is not under rxm's lock.
        if let Some(source) = self.active_source().filter(|_| !read.is_empty()) {
            return source.read(read);
        }
        let wanted = lock(&self.pending).empty_wanted;
        let result = read.from(lower);
        if result == Err(Errno::AGAIN) && !read.is_empty() {
            self.change(|pending| pending.empty_seen = pending.empty_seen.max(wanted));
        }
        result
    }

    /// Every poll with several keys comes here. Inlining its whole path saves 3% of the poll, as
    /// `make bench BENCH_PARTS=polling` shows.
    #[inline(always)]
    fn read_mux(&self, lower: &Cq, mux: &Mux<sys::fid_cq>, read: &Read<'_>) -> Result<usize> {
        let members = mux.members(lower);
        let mut result = members.read_any(
            #[inline(always)]
            |queue| read.from(queue),
        );
        if result == Err(Errno::AGAIN) && !read.is_empty() && members.has_unused() {
            drop(members);
            // An endpoint may have come and gone since that read, and left entries behind.
            self.close_unused(mux, |queue| {
                if result == Err(Errno::AGAIN) {
                    result = read.from(queue);
                }
                result == Err(Errno::AGAIN)
            });
        }
        result
    }
}

impl CqOps for Hook<sys::fid_cq> {
    /// rxm asks the queue's first endpoint, even if it has none (`rxm_cq_strerror`). Each holds the hook.
    fn can_explain_errors(self: &Arc<Self>) -> bool {
        self.layer != Layer::Rdm || Arc::strong_count(self) > 1
    }

    #[inline(always)]
    fn read(&self, lower: &Cq, read: &Read<'_>) -> Result<usize> {
        match self.dispatch(!read.is_empty()) {
            Dispatch::Error if read.is_empty() => Ok(0),
            Dispatch::Error => Err(Errno::ACCES),
            Dispatch::Mux(mux) => self.read_mux(lower, mux, read),
            Dispatch::Lower => self.read_lower(lower, read),
        }
    }

    fn read_blocking(&self, lower: &Cq, read: &Read<'_>, deadline: Deadline) -> Result<usize> {
        loop {
            let mux = match self.dispatch(true) {
                Dispatch::Error => return Err(Errno::ACCES),
                Dispatch::Mux(mux) if Waitable::can_block(lower) => mux,
                Dispatch::Mux(_) => return Err(Errno::NOSYS),
                Dispatch::Lower => {
                    return match self.read_lower(lower, read) {
                        Err(Errno::AGAIN) => read.block(deadline),
                        result => result,
                    };
                }
            };
            let result = self.read_mux(lower, mux, read);
            if result != Err(Errno::AGAIN) || mux.take_signal() || deadline.has_passed() {
                return result;
            }
            self.sleep(lower, mux, deadline);
        }
    }

    fn read_error(&self, lower: &Cq, read: &ReadError<'_>) -> Result<usize> {
        if let Some(source) = self.active_source()
            && let result @ (Ok(_) | Err(Errno::CANCELED)) = source.read_error(read)
        {
            return result;
        }
        let count = match &self.mux {
            Some(mux) => mux.members(lower).read_any(|queue| read.from(queue))?,
            None => read.from(lower)?,
        };
        if self.layer == Layer::Rdm {
            read.restore_cause();
        }
        if let Some(source) = self.source() {
            source.look_for_ends();
        }
        // A connection that ends flushes injected and incoming writes, which have no context. rxm
        // would follow the null (`rxm_handle_comp_error`), but passes on a failure of this call.
        if self.layer == Layer::UnderRxm && read.context().is_none() {
            return Err(Errno::CANCELED);
        }
        Ok(count)
    }

    fn signal(&self, lower: &Cq) -> Result<()> {
        if let Some(mux) = &self.mux {
            mux.signal();
        }
        lower.signal()
    }
}

//! The calls on a hooked completion queue.

use std::mem;
use std::sync::Arc;

use authkey_io::lock;
use libfabric::cq::{self, Cq, CqOps, Intercept, Read, ReadError};
use libfabric::{Deadline, Errno, Exported, Fabric, Id, Result, Waitable, sys};

use super::hook::{ClosingEndpoint, Dispatch, Hook, Hooked, Pending};
use super::mux::Mux;
use crate::core_provider::Layer;

impl Hooked for sys::fid_cq {
    fn install_table(lower: &Cq, layer: Layer, pending: &Pending) {
        let calls = if pending.needs_all_calls() {
            Intercept::All
        } else if layer != Layer::UnderRxm {
            Intercept::Nothing
        } else if pending.has_endpoint {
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
}

impl Hook<sys::fid_cq> {
    pub fn export(lower: Cq, layer: Layer, fabric: &Arc<Fabric>) -> Result<Exported<sys::fid_cq>> {
        let (lower, hook) = Self::new(lower, layer, fabric);
        cq::export(lower, hook)
    }

    /// Keeps from rxm the next completion with this context, if the queue's format allows that. It
    /// takes effect once every read that is under way has returned.
    pub fn hide(&self, context: Id) {
        if self.layer == Layer::UnderRxm && self.with_lower(Cq::has_data_entries) == Ok(true) {
            self.change(|pending| pending.hidden.insert(context));
        }
    }

    pub fn is_hiding(&self, context: Id) -> bool {
        lock(&self.pending).hidden.contains(&context)
    }

    /// Stops hiding `context`, and tells whether it was hidden.
    pub fn take_hidden(&self, context: Id) -> bool {
        self.is_hiding(context) && self.change(|pending| pending.hidden.remove(&context))
    }

    /// Closes `endpoint` when a read next finds the queue empty.
    pub fn close_when_empty(&self, endpoint: ClosingEndpoint) {
        self.change(|pending| pending.closing.push(endpoint));
    }

    fn read_under_rxm(&self, lower: &Cq, read: &Read<'_>) -> Result<usize> {
        let mut result = read.from(lower);
        if result == Err(Errno::AGAIN) && !lock(&self.pending).closing.is_empty() {
            for endpoint in self.change(|pending| mem::take(&mut pending.closing)) {
                endpoint.finish();
            }
            // Closing cancels what was posted, and rxm must read that before it frees the connection.
            result = read.from(lower);
        }
        let count = result?;
        match read.retain(count, |context| !self.take_hidden(context)) {
            // rxm takes "try again" to mean that the queue is empty.
            0 if count > 0 => self.read_under_rxm(lower, read),
            kept => Ok(kept),
        }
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
            Dispatch::Lower if self.layer == Layer::UnderRxm => self.read_under_rxm(lower, read),
            Dispatch::Lower => read.from(lower),
        }
    }

    fn read_blocking(&self, lower: &Cq, read: &Read<'_>, deadline: Deadline) -> Result<usize> {
        loop {
            let mux = match self.dispatch(true) {
                Dispatch::Error => return Err(Errno::ACCES),
                Dispatch::Mux(mux) if Waitable::can_block(lower) => mux,
                Dispatch::Mux(_) => return Err(Errno::NOSYS),
                Dispatch::Lower => return read.block(deadline),
            };
            let result = self.read_mux(lower, mux, read);
            if result != Err(Errno::AGAIN) || mux.take_signal() || deadline.has_passed() {
                return result;
            }
            self.sleep(lower, mux, deadline);
        }
    }

    fn read_error(&self, lower: &Cq, read: &ReadError<'_>) -> Result<usize> {
        let count = match &self.mux {
            Some(mux) => mux.members(lower).read_any(|queue| read.from(queue))?,
            None => read.from(lower)?,
        };
        // A connection that ends flushes injected and incoming writes, which have no context. rxm
        // would follow the null (`rxm_handle_comp_error`), but passes on a failure of this call.
        if self.layer == Layer::UnderRxm
            && read.context().is_none_or(|context| self.take_hidden(context))
        {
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

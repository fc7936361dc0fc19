//! Keeps an endpoint of rxm's out of use until it is enabled.
//!
//! rxm makes an endpoint's pools and its queue in the core at each `fi_enable` (`rxm_ep_ctrl` in
//! rxm_ep.c). Before the first it follows null pointers, in the endpoint's data calls and in any read
//! of a queue or counter that the endpoint is bound to. After a second it has lost its connections.

use std::ptr;
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use libfabric_sys as sys;

use super::lower::Ep;
use crate::av::AvRequest;
use crate::error::{Errno, Result};
use crate::fid::{AppFid, FidOps, WeakFid};
use crate::object::Handle;
use crate::table;

/// The state of an endpoint, in front of the provider's own.
pub(super) struct UntilEnabled<S> {
    lower: Arc<Handle<sys::fid_ep>>,
    state: Arc<S>,
    /// This is gone once the endpoint is enabled.
    disabled: Mutex<Option<Disabled>>,
}

struct Disabled {
    /// The tables that the endpoint gets back.
    tables: Tables,
    has_vector: bool,
    /// Those of `FI_TRANSMIT` and `FI_RECV` for which it still needs a completion queue.
    missing_queues: u64,
    /// The queues and counters that it is bound to only then, each with its class and flags.
    bindings: Vec<(WeakFid, u32, u64)>,
}

#[derive(Clone, Copy)]
struct Tables {
    ops: *mut sys::fi_ops_ep,
    msg: *mut sys::fi_ops_msg,
    tagged: *mut sys::fi_ops_tagged,
    rma: *mut sys::fi_ops_rma,
    atomic: *mut sys::fi_ops_atomic,
}

// SAFETY: the tables are constant, and outlive the endpoint.
unsafe impl Send for Tables {}

impl Tables {
    fn of(endpoint: &Ep) -> Self {
        // SAFETY: the endpoint is open.
        let sys::fid_ep { ops, msg, tagged, rma, atomic, .. } = unsafe { *endpoint.as_ptr() };
        Self { ops, msg, tagged, rma, atomic }
    }

    /// Tables like these, in which every operation and `fi_cancel` fail.
    fn refusing(self) -> Self {
        // SAFETY: these are an open endpoint's tables.
        let (ops, atomic) = unsafe { (table::copy(self.ops), table::copy(self.atomic)) };
        let cancel = table::refusing::<sys::fi_ops_ep>().cancel;
        let sys::fi_ops_atomic { writevalid, readwritevalid, compwritevalid, .. } = atomic;
        Self {
            ops: table::intern(sys::fi_ops_ep { cancel, ..ops }),
            msg: table::intern(table::refusing()),
            tagged: table::intern(table::refusing()),
            rma: table::intern(table::refusing()),
            atomic: table::intern(sys::fi_ops_atomic {
                writevalid,
                readwritevalid,
                compwritevalid,
                ..table::refusing()
            }),
        }
    }

    fn install(self, endpoint: &Ep) {
        let endpoint = endpoint.as_ptr();
        // SAFETY: the endpoint is open, and the tables are its own or are interned.
        unsafe {
            table::install(&raw mut (*endpoint).ops, self.ops);
            table::install(&raw mut (*endpoint).msg, self.msg);
            table::install(&raw mut (*endpoint).tagged, self.tagged);
            table::install(&raw mut (*endpoint).rma, self.rma);
            table::install(&raw mut (*endpoint).atomic, self.atomic);
        }
    }
}

impl<S> UntilEnabled<S> {
    pub fn new(lower: Arc<Handle<sys::fid_ep>>, state: Arc<S>) -> Self {
        Self { lower, state, disabled: Mutex::default() }
    }

    /// Follows the export of the endpoint, which gives it the tables that it will use.
    pub fn disable(&self, missing_queues: u64) -> Result<()> {
        let lower = self.lower.get()?;
        let tables = Tables::of(&lower);
        tables.refusing().install(&lower);
        *lock(&self.disabled) =
            Some(Disabled { tables, has_vector: false, missing_queues, bindings: Vec::new() });
        Ok(())
    }
}

impl<S: FidOps<Class = sys::fid_ep>> FidOps for UntilEnabled<S> {
    type Class = sys::fid_ep;

    fn close(self: &Arc<Self>, close_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        // rxm 1.17 can't close an endpoint that has no vector (`rxm_freeall_conns` in rxm_conn.c).
        if let Some(Disabled { has_vector: has_vector @ false, .. }) = &mut *lock(&self.disabled) {
            let lower = self.lower.get()?;
            let request = AvRequest { attr: &mut Default::default(), context: ptr::null_mut() };
            lower.bind(Arc::new(request.open_in(&lower.domain().ok_or(Errno::BADSTATE)?)?), 0)?;
            *has_vector = true;
        }
        self.state.close(close_lower)
    }

    fn bind(&self, lower: &Ep, other: AppFid<'_>, flags: u64) -> Result<()> {
        let mut disabled = lock(&self.disabled);
        let Some(Disabled { has_vector, missing_queues, bindings, .. }) = &mut *disabled else {
            return self.state.bind(lower, other, flags);
        };
        match other.class() {
            class @ (sys::FI_CLASS_CQ | sys::FI_CLASS_CNTR) => {
                let events = flags & !sys::FI_SELECTIVE_COMPLETION;
                if bindings.iter().any(|(_, known, taken)| *known == class && taken & events != 0) {
                    return Err(Errno::INVAL);
                }
                bindings.push((other.downgrade()?, class, flags));
                if class == sys::FI_CLASS_CQ {
                    *missing_queues &= !flags;
                }
            }
            // rxm takes any vector for its own.
            sys::FI_CLASS_AV if !other.is_ours() => return Err(Errno::INVAL),
            class => {
                self.state.bind(lower, other, flags)?;
                *has_vector |= class == sys::FI_CLASS_AV;
            }
        }
        Ok(())
    }

    fn enable(&self, lower: &Ep, enable_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut disabled = lock(&self.disabled);
        let Some(Disabled { tables, has_vector, missing_queues, bindings }) = &mut *disabled else {
            return Ok(());
        };
        if !*has_vector {
            return Err(Errno::BADSTATE);
        }
        // rxm would say so too, but only once the other queues could no longer be read.
        if *missing_queues != 0 {
            return Err(Errno::NOCQ);
        }
        while !bindings.is_empty() {
            let (other, _, flags) = bindings.remove(0);
            self.state.bind(lower, other.upgrade()?, flags)?;
        }
        tables.install(lower);
        self.state.enable(lower, enable_lower).inspect_err(|_| tables.refusing().install(lower))?;
        *disabled = None;
        Ok(())
    }
}

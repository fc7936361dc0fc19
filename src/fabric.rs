//! Fabrics. One is opened before anyone knows which type of endpoint will follow.

mod requests;

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex, Weak};

use authkey_io::{lock, rank};
use libfabric::pep::Pep;
use libfabric::{Id, Result};

pub use self::requests::{Request, Requests};
use crate::core_provider::Core;
use crate::handshake::HandshakeThread;
use crate::lease_monitor::LeaseMonitor;
use crate::{log, settings};

type LowerFabric = Arc<libfabric::Fabric>;
type RxmOpener = fn(&CStr, u32) -> Result<LowerFabric>;

/// A fabric that the application or rxm has opened. Each of its objects holds it.
pub struct Fabric {
    pub core: Arc<CoreFabric>,
    pub is_under_rxm: bool,
    rxm: Mutex<Option<LowerFabric>>,
    open_rxm: RxmOpener,
}

impl Fabric {
    pub fn new(core: Arc<CoreFabric>, is_under_rxm: bool, open_rxm: RxmOpener) -> Self {
        Self { core, is_under_rxm, rxm: Mutex::default(), open_rxm }
    }

    /// rxm's fabric, which is opened on first use.
    pub fn rxm(&self) -> Result<LowerFabric> {
        let mut slot = lock(&self.rxm);
        if let Some(rxm) = &*slot {
            return Ok(rxm.clone());
        }
        Ok(slot.insert((self.open_rxm)(&self.core.name, self.core.api_version)?).clone())
    }
}

/// One fabric of the core, with the threads that serve it.
pub struct CoreFabric {
    pub handshakes: HandshakeThread,
    pub leases: LeaseMonitor,
    pub requests: Arc<Requests>,
    /// The core's passive endpoints, by the application's handle for each.
    pub peps: Mutex<HashMap<Id, Arc<Pep>>>,
    pub lower: LowerFabric,
    pub provider: &'static Core,
    pub api_version: u32,
    name: CString,
}

impl CoreFabric {
    /// A process may open a fabric many times, as rxm and Open MPI do. They all share one of these.
    pub fn open(name: &CStr, api_version: u32) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<CoreFabric>>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        open.retain(|fabric| fabric.strong_count() > 0);
        for fabric in open.iter().filter_map(Weak::upgrade) {
            if *fabric.name == *name && fabric.api_version == api_version {
                return Ok(fabric);
            }
        }

        let provider = Core::get()?;
        let lower = libfabric::fabric::open(&provider.name, name, api_version)?;
        if rank::own().is_none_or(|rank| rank == 0) {
            if let Some(notice) = settings::NOTICE.get() {
                log::once(notice.to_string_lossy());
            }
            provider.report_unused_adapter();
        }
        let fabric = Arc::new(Self {
            handshakes: HandshakeThread::new(&lower, &provider.quirks),
            leases: LeaseMonitor::default(),
            requests: Arc::default(),
            peps: Mutex::default(),
            lower,
            provider,
            api_version,
            name: name.to_owned(),
        });
        open.push(Arc::downgrade(&fabric));
        Ok(fabric)
    }
}

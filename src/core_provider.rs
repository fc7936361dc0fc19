//! Chooses the core, which is the provider that carries the data.

mod quirks;

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use authkey_io::adapters;
use libfabric::library::{self, API_1_5, CORE_ONLY, INCLUDE_HIDDEN};
use libfabric::{Errno, Info, InfoRef, Result, sys};

pub use self::quirks::{Flush, Quirks, RXM_STACK, ReplyVia};
use crate::{log, settings};

/// Where a domain, and each object in it, is in the stack of providers.
#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    /// The application's domain for `FI_EP_MSG`, which is the core's.
    Msg,
    /// The application's domain for `FI_EP_RDM`, which is rxm's.
    Rdm,
    /// The core's domain that rxm has opened for itself.
    UnderRxm,
}

pub struct Core {
    pub name: CString,
    pub quirks: Quirks,
    /// An API that it serves. That is the running library's, unless it is an older plugin.
    api: u32,
}

impl Core {
    /// This process's core, which is chosen on first use.
    pub fn get() -> Result<&'static Self> {
        static CORE: OnceLock<Result<Core>> = OnceLock::new();
        CORE.get_or_init(Self::choose).as_ref().map_err(|errno| *errno)
    }

    fn new(name: &CStr, api: u32) -> Self {
        Self { name: name.to_owned(), quirks: Quirks::of(name, library::version()), api }
    }

    fn choose() -> Result<Self> {
        let running = library::version();
        let Some(setting) = settings::CORE.get() else {
            return Ok(Self::new(
                if is_usable(c"verbs", running) { c"verbs" } else { c"tcp" },
                running,
            ));
        };
        let name = CString::new(setting.to_ascii_lowercase().into_vec()).unwrap_or_default();
        if let Some(substitute) = quirks::substitute(&name, running)? {
            return Ok(Self::new(substitute, running));
        }
        let is_plain =
            name.to_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
        if is_plain && !name.is_empty() && *name != *settings::PROVIDER_NAME {
            for api in [running, API_1_5] {
                if is_usable(&name, api) {
                    return Ok(Self::new(&name, api));
                }
            }
        }
        let why = format!(
            "FI_AUTHKEY_CORE is {setting:?}, but no such provider offers FI_EP_MSG with IP \
             addresses here; name one that `fi_info -t FI_EP_MSG` lists, add its plugin's \
             folder to FI_PROVIDER_PATH, or unset it"
        );
        Err(log::error(Errno::NODATA, why))
    }

    /// The name, as proofs cover it.
    pub fn label(&self) -> String {
        self.name.to_string_lossy().into_owned()
    }

    /// A copy of `info` that the core will take.
    pub fn info_for(&self, info: InfoRef<'_>) -> Result<Info> {
        // The address format is not checked, because verbs labels the IP addresses of a request as
        // InfiniBand ones. Each address is checked when it is used.
        if shares_connections(info) {
            return Err(Errno::INVAL);
        }
        info.addressed_to(&self.name)
    }

    /// Tells the job if it runs on a slower network than it would without us.
    pub fn report_unused_adapter(&self) {
        if settings::CORE.get().is_none()
            && let Some(adapter) =
                adapters::unused(adapters::CLASSES.as_ref(), *self.name == *c"verbs")
        {
            let (core, remedy) = (self.label(), adapter.remedy());
            log::once(format_args!(
                "warning: {adapter}, so this job uses {core} and may be much slower; {remedy}, or set \
                 FI_AUTHKEY_CORE={core} to accept that"
            ));
        }
    }

    /// Says so if the core offers a program nothing because it is too old, since libfabric doesn't.
    pub fn report_if_older_than(&self, api: u32) {
        if api > self.api && !is_usable(&self.name, api) {
            log::once(format_args!(
                "the core {:?} was built for an earlier libfabric than the {}.{} that this program \
                 asks for; get a later build of that plugin, or unset FI_AUTHKEY_CORE",
                self.name,
                api >> 16,
                api & 0xffff
            ));
        }
    }
}

fn is_usable(core: &CStr, api: u32) -> bool {
    let offers = || {
        let mut hints = Info::accepting_anything(api)?;
        hints.set_provider(Some(core))?;
        hints.set_endpoint_type(sys::FI_EP_MSG);
        hints.query(api, None, None, CORE_ONLY | INCLUDE_HIDDEN)
    };
    offers().is_ok_and(|entries| entries.iter().any(|entry| can_be_protected(entry.view())))
}

/// Whether the connections of such an endpoint can be authorized. Proofs cover IP addresses.
pub fn can_be_protected(info: InfoRef<'_>) -> bool {
    /// `FI_SOCKADDR_IP`, which is new in libfabric 2.0.
    const SOCKADDR_IP: u32 = 17;
    let ip_formats = [sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6, SOCKADDR_IP];
    ip_formats.contains(&info.address_format()) && !shares_connections(info)
}

/// XRC shares a connection between endpoints, so authorizing one would authorize others.
fn shares_connections(info: InfoRef<'_>) -> bool {
    info.protocol() == sys::FI_PROTO_RDMA_CM_IB_XRC
}

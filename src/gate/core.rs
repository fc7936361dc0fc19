//! The core provider: which one, and its fabrics.

use std::ffi::{CStr, CString, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use authkey_io::{adapters, rank};
use authkey_proto::wire::MAX_PREFIX;

use super::requests::Requests;
use crate::abi::lower::{self, MAX_CM_DATA};
use crate::abi::table::call;
use crate::abi::{API_1_5, CORE_ONLY, Errno, INCLUDE_HIDDEN, Info, InfoRef, Result, lock, sys};
use crate::door::{Door, Manner};
use crate::warden::Warden;
use crate::{provider, report, settings};

const V1_18: u32 = 1 << 16 | 18;

struct Choice {
    name: CString,
    /// An API that it serves: the running library's, unless it is a plugin built for an earlier one.
    api: u32,
}

fn choice() -> Result<&'static Choice> {
    static CHOICE: OnceLock<Result<Choice>> = OnceLock::new();
    CHOICE.get_or_init(choose).as_ref().map_err(|errno| *errno)
}

/// The name of the core provider.
pub fn name() -> Result<&'static CStr> {
    Ok(&choice()?.name)
}

/// Whether the core's connections are TCP sockets.
pub fn uses_sockets() -> bool {
    matches!(name().map(CStr::to_bytes), Ok(b"tcp" | b"net"))
}

/// Tells the job if it runs on a slower network than it would without us.
fn report_unused_adapter() {
    if settings::CORE.get().is_none()
        && let Ok(core) = name()
        && let Some(adapter) = adapters::unused(adapters::CLASSES.as_ref(), core == c"verbs")
    {
        let (core, remedy) = (core.to_string_lossy(), adapter.remedy());
        report::once(format_args!(
            "warning: {adapter}, so this job uses {core} and may be much slower; {remedy}, or set \
             FI_AUTHKEY_CORE={core} to accept that"
        ));
    }
}

/// For when the core offers a program nothing: says so if that is for its age, as libfabric doesn't.
pub fn report_if_older_than(api: u32) {
    if let Ok(Choice { name, api: served }) = choice()
        && api > *served
        && !is_usable(name, api)
    {
        report::once(format_args!(
            "the core {name:?} was built for an earlier libfabric than the {}.{} that this program \
             asks for; get a later build of that plugin, or unset FI_AUTHKEY_CORE",
            api >> 16,
            api & 0xffff
        ));
    }
}

fn choose() -> Result<Choice> {
    // SAFETY: it takes no argument.
    let running = unsafe { sys::fi_version() };
    let Some(setting) = settings::CORE.get() else {
        let name = if is_usable(c"verbs", running) { c"verbs" } else { c"tcp" };
        return Ok(Choice { name: name.to_owned(), api: running });
    };
    if setting.eq_ignore_ascii_case("sockets") {
        let why = "FI_AUTHKEY_CORE is sockets, whose endpoints listen on ports that can't be gated; use tcp";
        return Err(report::error(Errno::NODATA, why));
    }
    // libfabric 1.17's net lists a domain before it has set it up, and a read of any event queue
    // then drives all that are listed. So it crashes beside a door. From 1.18 on it is tcp.
    if setting.eq_ignore_ascii_case("net") && running < V1_18 {
        report::once("FI_AUTHKEY_CORE is net, which is not thread-safe before 1.18; using tcp");
        return Ok(Choice { name: c"tcp".to_owned(), api: running });
    }
    let plain =
        |name: &CString| name.to_bytes().iter().all(|c| c.is_ascii_alphanumeric() || *c == b'_');
    CString::new(setting.to_ascii_lowercase().into_vec())
        .ok()
        .filter(|name| plain(name) && name.as_c_str() != provider::NAME)
        .and_then(|name| {
            let api = [running, API_1_5].into_iter().find(|api| is_usable(&name, *api))?;
            Some(Choice { name, api })
        })
        .ok_or_else(|| {
            let why = format!(
                "FI_AUTHKEY_CORE is {setting:?}, but no such provider offers FI_EP_MSG with IP \
                 addresses here; name one that `fi_info -t FI_EP_MSG` lists, add its plugin's \
                 folder to FI_PROVIDER_PATH, or unset it"
            );
            report::error(Errno::NODATA, why)
        })
}

fn is_usable(core: &CStr, api: u32) -> bool {
    let offers = || {
        let mut hints = Info::accepting_anything(api)?;
        hints.set_provider(Some(core))?;
        hints.ep_attr().type_ = sys::FI_EP_MSG;
        hints.query(api, None, None, CORE_ONLY | INCLUDE_HIDDEN)
    };
    offers().is_ok_and(|entries| entries.iter().any(|entry| can_be_gated(entry.view())))
}

/// Proofs cover IP addresses, so there must be some. XRC shares a connection between endpoints, so
/// authorizing one would authorize others.
pub fn can_be_gated(info: InfoRef<'_>) -> bool {
    /// `FI_SOCKADDR_IP`, new in libfabric 2.0.
    const SOCKADDR_IP: u32 = 17;
    matches!(
        info.address_format(),
        sys::FI_SOCKADDR | sys::FI_SOCKADDR_IN | sys::FI_SOCKADDR_IN6 | SOCKADDR_IP
    ) && info.protocol() != sys::FI_PROTO_RDMA_CM_IB_XRC
}

/// A copy of `info` that the core will take: addressed to it, and without keys, which it refuses.
pub fn info_for(info: InfoRef<'_>) -> Result<Info> {
    // Not the address format: verbs labels the IP addresses of a request as InfiniBand ones. Each
    // address is checked when it is used.
    if info.protocol() == sys::FI_PROTO_RDMA_CM_IB_XRC {
        return Err(Errno::INVAL);
    }
    let mut info = info.duplicate()?;
    info.set_provider(Some(name()?))?;
    info.set_keys(None)?;
    Ok(info)
}

/// Whether another thread may shut an endpoint of a domain like `info` while it is in use.
///
/// tcp before 1.18 flushes into its completion queues, which it locks only if it must. It also
/// serves a peer only while the application reads those, so a cut loses nothing by waiting for that.
pub fn shuts_down_from_any_thread(info: InfoRef<'_>) -> bool {
    // SAFETY: it takes no argument.
    let is_old_tcp = name() == Ok(c"tcp") && unsafe { sys::fi_version() } < V1_18;
    !is_old_tcp || info.threading() == sys::FI_THREAD_SAFE
}

/// `fi_getopt` on an endpoint of the core, less the connection data that the gate takes.
///
/// # Safety
/// The arguments are valid for `ops.getopt`.
pub unsafe fn get_option(
    ops: &sys::fi_ops_ep,
    fid: *mut sys::fid,
    (level, option): (c_int, c_int),
    value: *mut c_void,
    len: *mut usize,
) -> Result<()> {
    // SAFETY: the caller's promise; this option is a `size_t`.
    unsafe {
        call!(ops.getopt, fid, level, option, value, len)?;
        if (level, option) == CM_DATA_SIZE {
            let size = value.cast::<usize>();
            size.write_unaligned(size.read_unaligned().min(MAX_CM_DATA).saturating_sub(MAX_PREFIX));
        }
    }
    Ok(())
}

const CM_DATA_SIZE: (c_int, c_int) =
    (sys::FI_OPT_ENDPOINT as c_int, sys::FI_OPT_CM_DATA_SIZE as c_int);

/// Refuses more connection data than `FI_OPT_CM_DATA_SIZE` allows.
///
/// # Safety
/// `fid` is an open endpoint of the core, and `ops` its table.
pub unsafe fn check_fits(ops: &sys::fi_ops_ep, fid: *mut sys::fid, data: &[u8]) -> Result<()> {
    let (mut room, mut len) = (0usize, size_of::<usize>());
    // SAFETY: the caller's promise, and the value is a `size_t`.
    unsafe { get_option(ops, fid, CM_DATA_SIZE, (&raw mut room).cast(), &mut len) }?;
    if data.len() > room { Err(Errno::INVAL) } else { Ok(()) }
}

/// One fabric of the core, with the threads that serve it.
pub struct Core {
    pub door: Door,
    pub warden: Warden,
    pub requests: Arc<Requests>,
    pub fabric: Arc<lower::Fabric>,
    identity: (CString, u32),
}

impl Core {
    /// A process may open a fabric many times: rxm does, and so does Open MPI. They all share one.
    pub fn shared(fabric_name: &CStr, api_version: u32) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<Core>>> = Mutex::new(Vec::new());
        let identity = (fabric_name.to_owned(), api_version);
        let mut open = lock(&OPEN);
        open.retain(|core| core.strong_count() > 0);
        if let Some(core) =
            open.iter().filter_map(Weak::upgrade).find(|core| core.identity == identity)
        {
            return Ok(core);
        }
        let fabric = lower::Fabric::new(name()?, fabric_name, api_version)?;
        let manner = if uses_sockets() { Manner::ByReject } else { Manner::ByAccept };
        if rank::own().is_none_or(|rank| rank == 0) {
            if let Some(notice) = settings::NOTICE.get() {
                report::once(notice.to_string_lossy());
            }
            report_unused_adapter();
        }
        let core = Arc::new(Self {
            door: Door::new(&fabric, manner),
            warden: Warden::default(),
            requests: Arc::default(),
            fabric,
            identity,
        });
        open.push(Arc::downgrade(&core));
        Ok(core)
    }
}

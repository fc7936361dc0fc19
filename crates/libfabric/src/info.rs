//! `fi_info`, which only the running libfabric may allocate or copy because its size varies.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};

use libfabric_sys as sys;

use crate::address::{self, RawAddress};
use crate::argument;
use crate::error::{Errno, Result, Status};
use crate::library::{API_1_5, functions};
use crate::object::Id;

/// An `fi_info` that someone else owns. Any of its attributes may be missing.
#[derive(Clone, Copy)]
pub struct InfoRef<'a>(NonNull<sys::fi_info>, PhantomData<&'a sys::fi_info>);

/// Reads a field of one of an info's attributes, or gives its zero. It makes no reference to the
/// attribute, which an older application may have allocated smaller.
macro_rules! attribute {
    ($info:expr, $attr:ident . $field:ident) => {{
        let info = $info.0.as_ptr();
        // SAFETY: the info is valid, and every field that we read is in every release.
        unsafe {
            let attr = (*info).$attr;
            if attr.is_null() { std::mem::zeroed() } else { (*attr).$field }
        }
    }};
}

/// An `auth_key` together with its `auth_key_size`.
#[derive(Clone, Copy)]
pub struct AuthKeyField<'a>(*const u8, usize, PhantomData<&'a [u8]>);

/// Why an [`AuthKeyField`] holds no key that can be read.
pub enum BadAuthKey {
    /// The size is `FI_AV_AUTH_KEY`.
    InAddressVector,
    /// There is this size, but no pointer.
    Null(usize),
    /// The size is above the limit.
    TooLong(usize),
}

impl<'a> AuthKeyField<'a> {
    /// # Safety
    /// `key` is null or points to `size` bytes.
    pub(crate) unsafe fn new(key: *const u8, size: usize) -> Self {
        Self(key, size, PhantomData)
    }

    /// The key, if the application has set one of at most `max_len` bytes.
    pub fn read(self, max_len: u16) -> std::result::Result<Option<&'a [u8]>, BadAuthKey> {
        let Self(key, size, _) = self;
        match size {
            0 if key.is_null() => Ok(None),
            usize::MAX => Err(BadAuthKey::InAddressVector),
            _ if key.is_null() => Err(BadAuthKey::Null(size)),
            _ if size > max_len.into() => Err(BadAuthKey::TooLong(size)),
            // SAFETY: the pointer is not null, so the bytes were guaranteed to `new`.
            _ => Ok(Some(unsafe { std::slice::from_raw_parts(key, size) })),
        }
    }

    fn bytes(self) -> Result<&'a [u8]> {
        self.read(u16::MAX).map(Option::unwrap_or_default).map_err(|_| Errno::INVAL)
    }
}

impl<'a> InfoRef<'a> {
    /// # Safety
    /// `info` is null, or valid and unchanged for `'a`.
    pub(crate) unsafe fn new(info: *const sys::fi_info) -> Option<Self> {
        NonNull::new(info.cast_mut()).map(|info| Self(info, PhantomData))
    }

    fn fields(self) -> &'a sys::fi_info {
        // SAFETY: the info's validity was guaranteed to `new`.
        unsafe { self.0.as_ref() }
    }

    pub fn endpoint_type(self) -> sys::fi_ep_type {
        attribute!(self, ep_attr.type_)
    }

    pub fn completes_on_delivery(self) -> bool {
        attribute!(self, tx_attr.op_flags) & u64::from(sys::FI_DELIVERY_COMPLETE) != 0
    }

    pub fn has_collectives(self) -> bool {
        self.fields().caps & u64::from(sys::FI_COLLECTIVE) != 0
    }

    /// Whether an endpoint tells its application who sent a message, or receives by sender.
    pub fn reports_sources(self) -> bool {
        self.fields().caps & (sys::FI_SOURCE | sys::FI_DIRECTED_RECV) != 0
    }

    /// Whether the application registers every buffer itself (`ofi_mr_local` in ofi_mr.h).
    pub fn needs_local_descriptors(self) -> bool {
        let mode = attribute!(self, domain_attr.mr_mode).cast_unsigned();
        let is_before_1_5 = mode & !(sys::FI_MR_BASIC | sys::FI_MR_SCALABLE) == 0;
        mode & sys::FI_MR_LOCAL != 0
            || (is_before_1_5 && self.fields().mode & sys::FI_LOCAL_MR != 0)
    }

    /// For which of `FI_TRANSMIT` and `FI_RECV` an endpoint of rxm's needs a completion queue
    /// (`rxm_ep_enable_check` in rxm_ep.c). Capabilities that name no direction have both.
    pub fn needed_queues(self) -> u64 {
        let has = |caps: u32| self.fields().caps & u64::from(caps) != 0;
        let has_messages = has(sys::FI_MSG | sys::FI_TAGGED);
        let sends = has_messages && (has(sys::FI_SEND) || !has(sys::FI_RECV));
        let receives = has_messages && (has(sys::FI_RECV) || !has(sys::FI_SEND));
        let accesses = has(sys::FI_RMA | sys::FI_ATOMIC)
            && (has(sys::FI_READ | sys::FI_WRITE)
                || !has(sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE));
        let has_data = attribute!(self, domain_attr.cq_data_size) != 0;
        let transmit = if sends || accesses { sys::FI_TRANSMIT } else { 0 };
        let receive = if receives || has_data { sys::FI_RECV } else { 0 };
        (transmit | receive).into()
    }

    pub fn protocol(self) -> u32 {
        attribute!(self, ep_attr.protocol)
    }

    pub fn threading(self) -> sys::fi_threading {
        attribute!(self, domain_attr.threading)
    }

    pub fn has_auto_progress(self) -> bool {
        let attr = self.fields().domain_attr;
        // SAFETY: `data_progress` follows `control_progress`. From 2.0 the headers hide it in a union.
        !attr.is_null()
            && unsafe { (&raw const (*attr).control_progress).add(1).read() }
                == sys::FI_PROGRESS_AUTO
    }

    pub fn address_format(self) -> u32 {
        self.fields().addr_format
    }

    pub fn provider(self) -> &'a CStr {
        self.string(attribute!(self, fabric_attr.prov_name))
    }

    pub fn domain_name(self) -> &'a CStr {
        self.string(attribute!(self, domain_attr.name))
    }

    pub fn source(self) -> Option<SocketAddr> {
        // SAFETY: an info's address has the length beside it.
        unsafe { address::read(self.fields().src_addr, self.fields().src_addrlen) }
    }

    pub fn destination(self) -> Option<SocketAddr> {
        // SAFETY: an info's address has the length beside it.
        unsafe { address::read(self.fields().dest_addr, self.fields().dest_addrlen) }
    }

    /// The connection request or passive endpoint that it refers to, which may be long gone.
    pub fn handle(self) -> Option<Id> {
        NonNull::new(self.fields().handle).map(|handle| Id::of(handle.as_ptr()))
    }

    pub fn endpoint_key(self) -> AuthKeyField<'a> {
        let size = attribute!(self, ep_attr.auth_key_size);
        AuthKeyField(attribute!(self, ep_attr.auth_key), size, PhantomData)
    }

    pub fn domain_key(self) -> AuthKeyField<'a> {
        let size = attribute!(self, domain_attr.auth_key_size);
        AuthKeyField(attribute!(self, domain_attr.auth_key), size, PhantomData)
    }

    /// A copy of this one entry.
    pub fn duplicate(self) -> Result<Info> {
        // `fi_dupinfo` would copy as many bytes as a key's size says.
        self.endpoint_key().bytes().and(self.domain_key().bytes())?;
        Info::duplicate(self.0.as_ptr())
    }

    /// A copy that `provider` will take. It has no keys, since the lower providers refuse them.
    pub fn addressed_to(self, provider: &CStr) -> Result<Info> {
        let mut info = self.duplicate()?;
        info.set_provider(Some(provider))?;
        info.set_keys(None)?;
        Ok(info)
    }

    fn string(self, text: *const c_char) -> &'a CStr {
        // SAFETY: an info's strings are terminated, and live as long as it does.
        unsafe { argument::string(text) }.unwrap_or_default()
    }
}

/// One `fi_info` of our own, with all five attributes.
pub struct Info(NonNull<sys::fi_info>);

// SAFETY: it is plain heap data, which only `&mut self` changes.
unsafe impl Send for Info {}
// SAFETY: the same reason holds.
unsafe impl Sync for Info {}

macro_rules! attributes {
    ($($name:ident: $type:ident),*) => {
        $(pub(crate) fn $name(&mut self) -> &mut sys::$type {
            // SAFETY: `adopt` has made sure that the attribute is there.
            unsafe { &mut *self.fields().$name }
        })*

        /// # Safety
        /// `info`, with any entries after it, is from libfabric's allocator and now ours alone.
        pub(crate) unsafe fn adopt(info: *mut sys::fi_info) -> Result<Self> {
            let mut info = Self(NonNull::new(info).ok_or(Errno::NOMEM)?);
            $(if info.fields().$name.is_null() {
                info.fields().$name = std::mem::take(&mut Self::empty()?.fields().$name);
            })*
            Ok(info)
        }
    };
}

impl Info {
    attributes!(
        tx_attr: fi_tx_attr, rx_attr: fi_rx_attr, ep_attr: fi_ep_attr,
        domain_attr: fi_domain_attr, fabric_attr: fi_fabric_attr
    );

    pub(crate) fn empty() -> Result<Self> {
        Self::duplicate(ptr::null_mut())
    }

    /// Hints that rule nothing out. Empty hints would: they say that we can't register memory.
    pub fn accepting_anything(api: u32) -> Result<Self> {
        /// `FI_MR_BASIC` and `FI_MR_SCALABLE`, which exclude every other bit.
        const LEGACY_MR_MODES: i32 = 3;
        /// `FI_LOCAL_MR`, which later headers deprecate.
        const LOCAL_MR: u64 = 1 << 55;
        let mut hints = Self::empty()?;
        hints.fields().mode = sys::FI_CONTEXT
            | sys::FI_CONTEXT2
            | sys::FI_RX_CQ_DATA
            | sys::FI_ASYNC_IOV
            | sys::FI_MSG_PREFIX;
        hints.domain_attr().mode = !0;
        // Before 1.5 the modes are no set of bits, and zero takes either (`ofi_check_mr_mode`).
        if api < API_1_5 {
            hints.fields().mode |= LOCAL_MR;
        } else {
            hints.domain_attr().mr_mode = !LEGACY_MR_MODES;
        }
        Ok(hints)
    }

    fn duplicate(info: *mut sys::fi_info) -> Result<Self> {
        // SAFETY: `info` is null or an `InfoRef`'s, and the copy is ours.
        unsafe { Self::adopt((functions()?.dupinfo)(info)) }
    }

    /// `fi_getinfo`, with `self` as the hints.
    pub fn query(
        &mut self,
        version: u32,
        node: Option<&CStr>,
        service: Option<&CStr>,
        flags: u64,
    ) -> Result<Vec<Self>> {
        let text = |text: Option<&CStr>| text.map_or(ptr::null(), CStr::as_ptr);
        let mut list = ptr::null_mut();
        let mut entries = Vec::new();
        self.set_handle(None);
        // SAFETY: the arguments are valid, and each entry is cut from the list that we are given.
        unsafe {
            (functions()?.getinfo)(
                version,
                text(node),
                text(service),
                flags,
                self.as_ptr(),
                &mut list,
            )
            .into_result()?;
            while !list.is_null() {
                let entry = list;
                list = std::mem::take(&mut (*entry).next);
                entries.push(Self::adopt(entry)?);
            }
        }
        Ok(entries)
    }

    /// Links `entries` into a list that the receiver will free.
    pub(crate) fn into_list(entries: Vec<Self>) -> *mut sys::fi_info {
        entries.into_iter().rfold(ptr::null_mut(), |next, entry| {
            let mut entry = ManuallyDrop::new(entry);
            entry.fields().next = next;
            entry.as_ptr()
        })
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::fi_info {
        self.0.as_ptr()
    }

    pub fn view(&self) -> InfoRef<'_> {
        InfoRef(self.0, PhantomData)
    }

    fn fields(&mut self) -> &mut sys::fi_info {
        // SAFETY: we own it.
        unsafe { self.0.as_mut() }
    }

    /// Readdresses it to `provider`, dropping what refers to another provider's objects.
    pub fn set_provider(&mut self, provider: Option<&CStr>) -> Result<()> {
        self.fields().handle = ptr::null_mut();
        self.domain_attr().domain = ptr::null_mut();
        let fabric = self.fabric_attr();
        (fabric.fabric, fabric.prov_version) = (ptr::null_mut(), 0);
        replace(&mut fabric.prov_name, provider.map_or(&[], CStr::to_bytes_with_nul)).map(drop)
    }

    pub(crate) fn set_fabric_name(&mut self, name: &CStr) -> Result<()> {
        replace(&mut self.fabric_attr().name, name.to_bytes_with_nul()).map(drop)
    }

    /// Sets the handle for the application. Each call that would follow it sets its own first.
    pub fn set_handle(&mut self, handle: Option<Id>) {
        self.fields().handle = handle.map_or(ptr::null_mut(), Id::as_ptr);
    }

    pub fn set_endpoint_type(&mut self, endpoint_type: sys::fi_ep_type) {
        self.ep_attr().type_ = endpoint_type;
    }

    /// Gives each endpoint receives of its own, and no more than `limit`.
    pub fn limit_receives(&mut self, limit: usize) {
        self.ep_attr().rx_ctx_cnt = 1;
        self.rx_attr().size = self.rx_attr().size.min(limit);
    }

    pub fn limit_inject_size(&mut self, limit: usize) {
        self.tx_attr().inject_size = self.tx_attr().inject_size.min(limit);
    }

    pub fn shares_receives(&mut self) -> bool {
        self.ep_attr().rx_ctx_cnt == usize::MAX
    }

    /// Gives it the keys of `source`, or none.
    pub fn set_keys(&mut self, source: Option<InfoRef<'_>>) -> Result<()> {
        let (endpoint, domain) = match source {
            Some(source) => (source.endpoint_key().bytes()?, source.domain_key().bytes()?),
            None => Default::default(),
        };
        self.ep_attr().auth_key_size = replace(&mut self.ep_attr().auth_key, endpoint)?;
        self.domain_attr().auth_key_size = replace(&mut self.domain_attr().auth_key, domain)?;
        Ok(())
    }

    pub fn set_addresses(
        &mut self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
    ) -> Result<()> {
        let fields = self.fields();
        fields.addr_format =
            if destination.is_ipv4() { sys::FI_SOCKADDR_IN } else { sys::FI_SOCKADDR_IN6 };
        let source = source.map(RawAddress::from);
        fields.src_addrlen =
            replace(&mut fields.src_addr, source.as_ref().map_or(&[], RawAddress::as_bytes))?;
        fields.dest_addrlen =
            replace(&mut fields.dest_addr, RawAddress::from(destination).as_bytes())?;
        Ok(())
    }

    /// Allows only `depth` plain messages each way, from any thread and with manual progress.
    pub fn restrict_to_messages(&mut self, depth: usize) {
        let send = u64::from(sys::FI_MSG | sys::FI_SEND);
        let receive = u64::from(sys::FI_MSG | sys::FI_RECV);
        self.fields().caps = send | receive;
        let tx = self.tx_attr();
        // verbs refuses an endpoint that injects more than the one for which its domain was opened.
        (tx.caps, tx.op_flags, tx.size, tx.inject_size) = (send, 0, depth, 0);
        let rx = self.rx_attr();
        (rx.caps, rx.op_flags, rx.size) = (receive, 0, depth);
        self.ep_attr().tx_ctx_cnt = 1;
        self.ep_attr().rx_ctx_cnt = 1;
        self.domain_attr().threading = sys::FI_THREAD_SAFE;
        // SAFETY: `data_progress` follows `control_progress`. From 2.0 the headers hide it in a union.
        unsafe {
            let attr = self.fields().domain_attr;
            (&raw mut (*attr).control_progress).add(1).write(sys::FI_PROGRESS_MANUAL);
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        if let Ok(functions) = functions() {
            // SAFETY: we own it.
            unsafe { (functions.freeinfo)(self.as_ptr()) };
        }
    }
}

/// Puts a `malloc`ed copy of `bytes`, or null for none, in an owned field. Gives the length.
fn replace<T>(field: &mut *mut T, bytes: &[u8]) -> Result<usize> {
    let mut copy = ptr::null_mut::<c_void>();
    // SAFETY: the copy has the room, and an info's fields are null or from `malloc`.
    unsafe {
        if !bytes.is_empty() {
            copy = NonNull::new(libc::malloc(bytes.len())).ok_or(Errno::NOMEM)?.as_ptr();
            ptr::copy_nonoverlapping(bytes.as_ptr(), copy.cast(), bytes.len());
        }
        libc::free(std::mem::replace(field, copy.cast()).cast());
    }
    Ok(bytes.len())
}

//! `fi_info`, which only the running libfabric may allocate or copy: its size varies.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};

use super::address::{self, Raw};
use super::library::library;
use super::object::Id;
use super::{API_1_5, Errno, Result, Status, sys};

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

/// An `auth_key` and `auth_key_size` pair.
#[derive(Clone, Copy)]
pub struct KeyField<'a>(*const u8, usize, PhantomData<&'a [u8]>);

impl<'a> KeyField<'a> {
    /// # Safety
    /// `key` is null or points to `size` bytes.
    pub unsafe fn new(key: *const u8, size: usize) -> Self {
        Self(key, size, PhantomData)
    }

    /// Whether there is a pointer, and the size. Check both before calling `bytes`.
    pub fn shape(self) -> (bool, usize) {
        (!self.0.is_null(), self.1)
    }

    pub fn bytes(self) -> Result<&'a [u8]> {
        // SAFETY: the promise made to `new`.
        unsafe { super::bytes(self.0, self.1) }
    }
}

impl<'a> InfoRef<'a> {
    /// # Safety
    /// `info` is null, or valid and unchanged for `'a`.
    pub unsafe fn new(info: *const sys::fi_info) -> Option<Self> {
        NonNull::new(info.cast_mut()).map(|info| Self(info, PhantomData))
    }

    fn fields(self) -> &'a sys::fi_info {
        // SAFETY: the promise made to `new`.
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

    pub fn protocol(self) -> u32 {
        attribute!(self, ep_attr.protocol)
    }

    pub fn threading(self) -> sys::fi_threading {
        attribute!(self, domain_attr.threading)
    }

    pub fn address_format(self) -> u32 {
        self.fields().addr_format
    }

    pub fn provider(self) -> &'a CStr {
        self.text(attribute!(self, fabric_attr.prov_name))
    }

    pub fn domain_name(self) -> &'a CStr {
        self.text(attribute!(self, domain_attr.name))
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

    pub fn endpoint_key(self) -> KeyField<'a> {
        KeyField(
            attribute!(self, ep_attr.auth_key),
            attribute!(self, ep_attr.auth_key_size),
            PhantomData,
        )
    }

    pub fn domain_key(self) -> KeyField<'a> {
        let size = attribute!(self, domain_attr.auth_key_size);
        KeyField(attribute!(self, domain_attr.auth_key), size, PhantomData)
    }

    /// A copy of this one entry. Its keys' sizes must have been checked.
    pub fn duplicate(self) -> Result<Info> {
        Info::duplicate(self.0.as_ptr())
    }

    fn text(self, text: *const c_char) -> &'a CStr {
        // SAFETY: an info's strings are terminated, and live as long as it does.
        if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } }
    }
}

/// One `fi_info` of our own, with all five attributes.
pub struct Info(NonNull<sys::fi_info>);

// SAFETY: it is plain heap data, which only `&mut self` changes.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

macro_rules! attributes {
    ($($name:ident: $type:ident),*) => {
        $(pub fn $name(&mut self) -> &mut sys::$type {
            // SAFETY: `adopt` saw to it that the attribute is there.
            unsafe { &mut *self.fields().$name }
        })*

        /// # Safety
        /// `info`, with any entries after it, is from libfabric's allocator and now ours alone.
        pub unsafe fn adopt(info: *mut sys::fi_info) -> Result<Self> {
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

    pub fn empty() -> Result<Self> {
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
        unsafe { Self::adopt((library()?.dupinfo)(info)) }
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
        let (mut list, mut entries) = (ptr::null_mut(), Vec::new());
        // SAFETY: the arguments are valid, and each entry is cut from the list that we are given.
        unsafe {
            (library()?.getinfo)(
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
    pub fn into_list(entries: Vec<Self>) -> *mut sys::fi_info {
        entries.into_iter().rfold(ptr::null_mut(), |next, entry| {
            let mut entry = ManuallyDrop::new(entry);
            entry.fields().next = next;
            entry.as_ptr()
        })
    }

    pub fn as_ptr(&self) -> *mut sys::fi_info {
        self.0.as_ptr()
    }

    pub fn view(&self) -> InfoRef<'_> {
        InfoRef(self.0, PhantomData)
    }

    pub fn fields(&mut self) -> &mut sys::fi_info {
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

    pub fn set_fabric_name(&mut self, name: &CStr) -> Result<()> {
        replace(&mut self.fabric_attr().name, name.to_bytes_with_nul()).map(drop)
    }

    pub fn set_handle(&mut self, handle: Option<Id>) {
        self.fields().handle = handle.map_or(ptr::null_mut(), Id::as_fid);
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
        let source = source.map(Raw::from);
        fields.src_addrlen =
            replace(&mut fields.src_addr, source.as_ref().map_or(&[], Raw::as_bytes))?;
        fields.dest_addrlen = replace(&mut fields.dest_addr, Raw::from(destination).as_bytes())?;
        Ok(())
    }

    pub fn set_data_progress(&mut self, progress: sys::fi_progress) {
        // SAFETY: the field follows `control_progress`. From 2.0 the headers hide it in a union.
        unsafe {
            let attr = self.fields().domain_attr;
            (&raw mut (*attr).control_progress).add(1).write(progress);
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        if let Ok(library) = library() {
            // SAFETY: we own it.
            unsafe { (library.freeinfo)(self.as_ptr()) };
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

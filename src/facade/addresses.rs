//! rxm's address vector, and a mirror of it for each further key.
//!
//! rxm takes its connections from a pool in the vector, and an unclaimed large message still points
//! to its connection after that is freed. With one pool for all keys, claiming it could read from
//! another key's peer.

mod calls;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

pub use self::calls::{attach, of};
use crate::abi::address::Raw;
use crate::abi::table::{self, call};
use crate::abi::{Errno, Result, lock, lower, sys};
use crate::domain::Compartment;

pub struct AddressVector {
    /// Of the application's, but for what a mirror can't have.
    attr: Attr,
    /// Held across each change, so that all the vectors number their addresses alike.
    contents: Mutex<Contents>,
}

#[derive(Clone, Copy)]
struct Attr {
    kind: sys::fi_av_type,
    count: usize,
    flags: u64,
}

#[derive(Default)]
struct Contents {
    /// By `fi_addr_t`.
    entries: Vec<Option<Entry>>,
    mirrors: Vec<Weak<Mirror>>,
}

#[derive(Clone, Copy)]
struct Entry {
    address: Raw,
    flags: u64,
    /// What `fi_addr` held, which matters with `FI_AV_USER_ID`.
    user_id: sys::fi_addr_t,
    /// An address stays until it has been removed as often.
    insertions: usize,
}

/// Held by each endpoint that is bound to it.
pub struct Mirror {
    object: lower::Owned<sys::fid_av>,
    compartment: Arc<Compartment>,
}

impl Mirror {
    pub fn fid(&self) -> *mut sys::fid {
        self.object.fid()
    }

    fn ops(&self) -> sys::fi_ops_av {
        // SAFETY: the vector is open.
        unsafe { table::copy((*self.object.as_ptr()).ops) }
    }

    /// rxm gives an address the lowest free number, which must be `index`.
    fn insert(&self, index: usize, entry: &Entry) -> Result<()> {
        let (address, mut given) = (entry.address.as_bytes().as_ptr().cast(), entry.user_id);
        // SAFETY: the vector is open, and takes one whole address.
        let count = unsafe {
            call!(
                self.ops().insert,
                self.object.as_ptr(),
                address,
                1,
                &mut given,
                entry.flags,
                ptr::null_mut()
            )
        }?;
        if (count, given) == (1, index as u64) { Ok(()) } else { Err(Errno::OTHER) }
    }

    fn remove(&self, index: usize) -> Result<()> {
        // SAFETY: the vector is open, and has this entry.
        unsafe { call!(self.ops().remove, self.object.as_ptr(), &mut (index as u64), 1, 0) }
            .map(drop)
    }

    /// Copies `entries` into a new mirror. Stand-ins keep the gaps open meanwhile.
    fn fill(&self, entries: &[Option<Entry>]) -> Result<()> {
        let Some(sample) = entries.iter().flatten().next() else { return Ok(()) };
        for (index, entry) in entries.iter().enumerate() {
            let entry = entry.unwrap_or_else(|| sample.stand_in(index));
            (0..entry.insertions).try_for_each(|_| self.insert(index, &entry))?;
        }
        (0..entries.len())
            .filter(|index| entries[*index].is_none())
            .try_for_each(|gap| self.remove(gap))
    }
}

impl Entry {
    /// One of the same family that no host has: from 240.0.0.0/4, or IPv6's discard prefix.
    fn stand_in(&self, index: usize) -> Self {
        let address = match self.address.as_bytes().len() == size_of::<libc::sockaddr_in>() {
            true => SocketAddr::from((Ipv4Addr::from_bits(0xf000_0000 | index as u32), 1)),
            false => SocketAddr::from((Ipv6Addr::from_bits(0x100 << 112 | index as u128), 1)),
        };
        Self { address: address.into(), flags: 0, user_id: 0, insertions: 1 }
    }
}

impl Contents {
    fn mirrors(&self) -> impl Iterator<Item = Arc<Mirror>> {
        self.mirrors.iter().filter_map(Weak::upgrade)
    }

    /// Follows an insertion into the application's vector.
    fn inserted(&mut self, index: usize, entry: Entry) -> Result<()> {
        if self.entries.len() <= index {
            self.entries.resize(index + 1, None);
        }
        let before = self.entries[index].map_or(0, |known| known.insertions);
        self.entries[index] = Some(Entry { insertions: before + 1, ..entry });
        self.mirrors().try_for_each(|mirror| mirror.insert(index, &entry))
    }

    /// Follows a removal from it.
    fn removed(&mut self, index: usize) -> Result<()> {
        let Some(slot) = self.entries.get_mut(index) else { return Ok(()) };
        let Some(entry) = slot.take() else { return Ok(()) };
        *slot = (entry.insertions > 1).then(|| Entry { insertions: entry.insertions - 1, ..entry });
        self.mirrors().try_for_each(|mirror| mirror.remove(index))
    }
}

impl AddressVector {
    /// What an endpoint in `compartment` must be bound to in this vector's place, if anything.
    pub fn mirror(&self, compartment: &Arc<Compartment>) -> Result<Option<Arc<Mirror>>> {
        if compartment.is_home() {
            return Ok(None);
        }
        let mut contents = lock(&self.contents);
        contents.mirrors.retain(|mirror| mirror.strong_count() > 0);
        if let found @ Some(_) =
            contents.mirrors().find(|it| Arc::ptr_eq(&it.compartment, compartment))
        {
            return Ok(found);
        }
        let (Attr { kind, count, flags }, lower) = (self.attr, &compartment.lower);
        let mut attr = sys::fi_av_attr { type_: kind, count, flags, ..Default::default() };
        // SAFETY: the mirror closes its new vector before it lets go of the compartment.
        let object = lower::Owned::open(None, |out| unsafe {
            call!(lower.ops.av_open, lower.id.as_fid().cast(), &mut attr, out, ptr::null_mut())
        })?;
        let mirror = Arc::new(Mirror { object, compartment: compartment.clone() });
        mirror.fill(&contents.entries)?;
        contents.mirrors.push(Arc::downgrade(&mirror));
        Ok(Some(mirror))
    }
}

//! rxm's address vector, and a mirror of it for each further key.
//!
//! rxm takes its connections from a pool in the vector, and an unclaimed large message still points
//! to its connection after that is freed. With one pool for all keys, claiming such a message could
//! read from another key's peer.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, Weak};

use authkey_io::lock;
use libfabric::av::{self, Av, AvEntry, AvOps};
use libfabric::{AppFid, AsFid, Errno, Exported, Fid, FidOps, Handle, Result, sys};

use crate::key_domain::KeyDomain;
use crate::msg::EventQueue;

pub struct AddressVector {
    /// The vector that the application holds.
    pub lower: Arc<Handle<sys::fid_av>>,
    /// This lock is held across each change, so that all the vectors number their addresses alike.
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// By `fi_addr_t`, each entry and how often it has been inserted. It stays until it has been
    /// removed as often.
    entries: Vec<Option<(AvEntry, usize)>>,
    mirrors: Vec<Weak<Mirror>>,
}

/// Each endpoint that is bound to a mirror holds it.
pub struct Mirror {
    lower: Av,
    domain: Arc<KeyDomain>,
}

impl AddressVector {
    pub fn export(lower: Av) -> Result<Exported<sys::fid_av>> {
        let lower = Arc::new(Handle::from(lower));
        av::export(lower.clone(), Arc::new(Self { lower, contents: Mutex::default() }))
    }

    /// What an endpoint in `domain` must be bound to in this vector's place, if anything.
    pub fn mirror_in(&self, domain: &Arc<KeyDomain>) -> Result<Option<Arc<Mirror>>> {
        if domain.is_primary() {
            return Ok(None);
        }
        let mut contents = lock(&self.contents);
        contents.mirrors.retain(|mirror| mirror.strong_count() > 0);
        if let Some(found) = contents.mirrors().find(|mirror| Arc::ptr_eq(&mirror.domain, domain)) {
            return Ok(Some(found));
        }
        let mirror = Arc::new(Mirror {
            lower: self.lower.get()?.open_like(&domain.lower)?,
            domain: domain.clone(),
        });
        mirror.fill(&contents.entries)?;
        contents.mirrors.push(Arc::downgrade(&mirror));
        Ok(Some(mirror))
    }
}

impl FidOps for AddressVector {
    type Class = sys::fid_av;

    fn close(self: &Arc<Self>, close_lower: &dyn Fn() -> Result<()>) -> Result<()> {
        let is_mirrored = lock(&self.contents).mirrors().next().is_some();
        if is_mirrored { Err(Errno::BUSY) } else { close_lower() }
    }

    fn bind(&self, lower: &Av, other: AppFid<'_>, flags: u64) -> Result<()> {
        EventQueue::bind_to_rxm(lower, other, flags)
    }
}

impl AvOps for AddressVector {
    fn insert(
        &self,
        insert: impl FnOnce() -> Result<Vec<(sys::fi_addr_t, AvEntry)>>,
    ) -> Result<()> {
        let mut contents = lock(&self.contents);
        for (number, entry) in insert()? {
            let index = number as usize;
            if contents.entries.len() <= index {
                contents.entries.resize(index + 1, None);
            }
            let insertions = contents.entries[index].map_or(0, |(_, insertions)| insertions);
            contents.entries[index] = Some((entry, insertions + 1));
            for mirror in contents.mirrors() {
                mirror.insert(number, &entry)?;
            }
        }
        Ok(())
    }

    fn remove(&self, lower: &Av, number: sys::fi_addr_t) -> Result<()> {
        let mut contents = lock(&self.contents);
        let slot = contents.entries.get_mut(number as usize).ok_or(Errno::INVAL)?;
        let (entry, insertions) = slot.ok_or(Errno::INVAL)?;
        lower.remove(number)?;
        *slot = (insertions > 1).then(|| (entry, insertions - 1));
        for mirror in contents.mirrors() {
            mirror.lower.remove(number)?;
        }
        Ok(())
    }

    fn contains(&self, number: sys::fi_addr_t) -> bool {
        matches!(lock(&self.contents).entries.get(number as usize), Some(Some(_)))
    }
}

impl Contents {
    fn mirrors(&self) -> impl Iterator<Item = Arc<Mirror>> {
        self.mirrors.iter().filter_map(Weak::upgrade)
    }
}

impl Mirror {
    /// rxm gives an address the lowest free number, which must be `number`.
    fn insert(&self, number: sys::fi_addr_t, entry: &AvEntry) -> Result<()> {
        if self.lower.insert(entry)? == number { Ok(()) } else { Err(Errno::OTHER) }
    }

    /// Copies `entries` into a new mirror. Placeholders keep the gaps open meanwhile.
    fn fill(&self, entries: &[Option<(AvEntry, usize)>]) -> Result<()> {
        let Some((sample, _)) = entries.iter().flatten().next() else { return Ok(()) };
        for (number, entry) in (0..).zip(entries) {
            let (entry, insertions) =
                entry.unwrap_or_else(|| (placeholder(sample.is_ipv4(), number), 1));
            for _ in 0..insertions {
                self.insert(number, &entry)?;
            }
        }
        for (number, entry) in (0..).zip(entries) {
            if entry.is_none() {
                self.lower.remove(number)?;
            }
        }
        Ok(())
    }
}

impl AsFid for Mirror {
    fn as_fid(&self) -> Result<Fid<'_>> {
        self.lower.as_fid()
    }
}

/// An address that no host has. It is from 240.0.0.0/4, or from IPv6's discard prefix.
fn placeholder(is_ipv4: bool, number: sys::fi_addr_t) -> AvEntry {
    let ip = if is_ipv4 {
        Ipv4Addr::from_bits(0xf000_0000 | number as u32).into()
    } else {
        Ipv6Addr::from_bits(0x100 << 112 | u128::from(number)).into()
    };
    AvEntry::new(SocketAddr::new(ip, 1))
}

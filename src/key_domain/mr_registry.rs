//! Knows which key each open memory region belongs to.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use authkey_io::lock;
use authkey_proto::Key;
use libfabric::mr::{Descriptor, MrNames, MrOps, MrRequest, Regions};
use libfabric::{Errno, Exported, Result, sys};

use super::domains::KeyDomain;

/// `FI_KEY_NOTAVAIL`.
const NO_RKEY: u64 = u64::MAX;

/// The regions of one of the application's domains.
#[derive(Default)]
pub struct MrRegistry {
    regions: Arc<Regions>,
    rkeys: Mutex<Owners>,
    descriptors: Mutex<Owners>,
}

/// The key behind each descriptor or rkey, and how many regions have it.
#[derive(Default)]
struct Owners(HashMap<u64, (Key, usize)>);

struct Region {
    registry: Arc<MrRegistry>,
    _domain: Arc<KeyDomain>,
}

impl MrRegistry {
    /// Registers a region in `domain`, under an rkey that no other key has. Two tcp domains would
    /// hand out the same ones, and a write that was meant for one would land in the other.
    pub fn register(
        self: &Arc<Self>,
        domain: &Arc<KeyDomain>,
        request: &MrRequest<'_>,
    ) -> Result<Exported<sys::fid_mr>> {
        let region = Arc::new(Region { registry: self.clone(), _domain: domain.clone() });
        let mut refused = BTreeSet::new();
        self.regions.register(request, &domain.lower, region, |MrNames { descriptor, rkey }| {
            let mut rkeys = lock(&self.rkeys);
            if rkey != NO_RKEY && rkeys.is_foreign(rkey, &domain.key) {
                // An rkey that comes twice is the application's own choice. fi_mr(3) has this error
                // for a requested key that is in use.
                return if refused.insert(rkey) { Ok(false) } else { Err(Errno::NOKEY) };
            }
            rkeys.add(rkey, domain.key);
            lock(&self.descriptors).add(descriptor as u64, domain.key);
            Ok(true)
        })
    }

    /// Whether any of these is the descriptor of a region of another key.
    pub fn has_foreign(&self, descriptors: &[&[Descriptor]], key: &Key) -> bool {
        let mut given = descriptors.iter().copied().flatten().filter(|given| !given.is_null());
        given.any(|given| lock(&self.descriptors).is_foreign(given.addr() as u64, key))
    }
}

impl MrOps for Region {
    fn closed(&self, names: MrNames) {
        lock(&self.registry.rkeys).remove(names.rkey);
        lock(&self.registry.descriptors).remove(names.descriptor as u64);
    }
}

impl Owners {
    fn is_foreign(&self, name: u64, key: &Key) -> bool {
        self.0.get(&name).is_some_and(|(owner, _)| owner != key)
    }

    fn add(&mut self, name: u64, key: Key) {
        self.0.entry(name).or_insert((key, 0)).1 += 1;
    }

    fn remove(&mut self, name: u64) {
        if let Entry::Occupied(mut entry) = self.0.entry(name) {
            entry.get_mut().1 -= 1;
            if entry.get().1 == 0 {
                entry.remove();
            }
        }
    }
}

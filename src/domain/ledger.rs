//! Which key each open region belongs to. The regions are the lower provider's own, with only
//! `close` replaced.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use authkey_proto::Key;

use super::{Compartment, Domain};
use crate::abi::object::Id;
use crate::abi::table::{self, call};
use crate::abi::{Errno, Result, guard, lock, sys};

/// `FI_KEY_NOTAVAIL`.
const NO_RKEY: u64 = u64::MAX;

#[derive(Default)]
pub struct Ledger {
    /// Held across the lower calls: verbs' cache gives one object for many registrations, so one
    /// thread may be handed the object that another is closing.
    books: Mutex<Books>,
    /// Apart, so that a slow registration doesn't hold up a send.
    descriptors: Mutex<Owners>,
}

#[derive(Default)]
struct Books {
    /// Each object's table, and how many registrations it stands for.
    regions: HashMap<Id, (Box<Hook>, usize)>,
    rkeys: Owners,
}

/// What a region's `fid.ops` points to.
#[repr(C)]
struct Hook {
    ops: sys::fi_ops,
    lower: *mut sys::fi_ops,
    compartment: Arc<Compartment>,
    domain: Arc<Domain>,
}

// SAFETY: the lower table is constant, and lives as long as its provider.
unsafe impl Send for Hook {}

/// The key behind each descriptor or rkey, and how many objects have it.
#[derive(Default)]
struct Owners(HashMap<u64, (Key, usize)>);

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

impl Ledger {
    /// Whether any of these is the descriptor of a region of another key.
    pub fn has_foreign(&self, descriptors: &[&[*mut c_void]], key: &Key) -> bool {
        let mut given = descriptors.iter().copied().flatten().filter(|given| !given.is_null());
        given.any(|given| lock(&self.descriptors).is_foreign(given.addr() as u64, key))
    }
}

/// Registers a region with `register`, under an rkey that no other key of the domain has: two tcp
/// domains would hand out the same ones, and a write meant for one would land in the other.
///
/// # Safety
/// `register` gives an open region of `compartment` each time.
pub unsafe fn enter(
    domain: &Arc<Domain>,
    compartment: &Arc<Compartment>,
    register: impl Fn() -> Result<*mut sys::fid_mr>,
) -> Result<*mut sys::fid_mr> {
    let (key, mut taken) = (compartment.key, None);
    let Books { regions, rkeys } = &mut *lock(&domain.ledger.books);
    // Each try uses up one of the other keys' rkeys.
    for _ in 0..=rkeys.0.len() {
        let region = register()?;
        if let Some((_, count)) = regions.get_mut(&Id::of(region)) {
            *count += 1;
            return Ok(region);
        }
        // SAFETY: the caller's promise; nobody else has this object.
        unsafe {
            let sys::fid_mr { fid, mem_desc, key: rkey } = *region;
            let ops = table::copy(fid.ops);
            if rkey != NO_RKEY && rkeys.is_foreign(rkey, &key) {
                call!(ops.close, region.cast())?;
                // The same one again is the application's choice.
                match taken.replace(rkey) {
                    Some(before) if before == rkey => break,
                    _ => continue,
                }
            }
            let mut hook = Box::new(Hook {
                ops: sys::fi_ops { close: Some(close), ..ops },
                lower: fid.ops,
                compartment: compartment.clone(),
                domain: domain.clone(),
            });
            (*region).fid.ops = (&raw mut *hook).cast();
            regions.insert(Id::of(region), (hook, 1));
            rkeys.add(rkey, key);
            lock(&domain.ledger.descriptors).add(mem_desc.addr() as u64, key);
        }
        return Ok(region);
    }
    // What fi_mr(3) gives for a requested key that is in use.
    Err(Errno::NOKEY)
}

unsafe extern "C" fn close(fid: *mut sys::fid) -> c_int {
    // SAFETY: only a hook has this function, and the caller's registration keeps the hook alive.
    guard(|| unsafe {
        let sys::fid_mr { fid: sys::fid { ops: ours, .. }, mem_desc, key: rkey } = *fid.cast();
        let hook = &*ours.cast::<Hook>();
        // The compartment may close with this region, which it must do outside the lock.
        let (lower, domain, _compartment) =
            (hook.lower, hook.domain.clone(), hook.compartment.clone());
        let Books { regions, rkeys } = &mut *lock(&domain.ledger.books);
        let Entry::Occupied(mut entry) = regions.entry(Id::of(fid)) else {
            return Err(Errno::INVAL);
        };
        let (_, count) = entry.get_mut();
        if *count > 1 {
            return call!((*lower).close, fid).map(|_| *count -= 1);
        }
        // The object may live on in a cache.
        (*fid).ops = lower;
        call!((*lower).close, fid).inspect_err(|_| (*fid).ops = ours)?;
        entry.remove();
        rkeys.remove(rkey);
        lock(&domain.ledger.descriptors).remove(mem_desc.addr() as u64);
        Ok(())
    })
}

//! Opens a lower domain for each key, and closes it with its last user.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use authkey_io::lock;
use authkey_proto::Key;
use libfabric::{AsFid, Errno, Result};

use crate::log;

/// The most keys that one of the application's domains uses at a time.
const MAX_KEYS: usize = 256;

type LowerDomain = Arc<libfabric::Domain>;
type Opener = Box<dyn Fn() -> Result<LowerDomain> + Send + Sync>;

/// Where the endpoints and regions of one key live. Each of them holds it.
pub struct KeyDomain {
    pub key: Key,
    pub lower: LowerDomain,
    /// This field comes after `lower`, so that the domain is counted until it has closed.
    secondary: Option<Counted>,
}

impl KeyDomain {
    /// Whether it is the domain that the application holds.
    pub fn is_primary(&self) -> bool {
        self.secondary.is_none()
    }
}

/// Counts one secondary domain, and tells when that number may have changed to or from zero.
struct Counted {
    count: Arc<AtomicUsize>,
    on_change: Box<dyn Fn() + Send + Sync>,
}

impl Counted {
    fn new(count: &Arc<AtomicUsize>, on_change: impl Fn() + Send + Sync + 'static) -> Self {
        count.fetch_add(1, Ordering::AcqRel);
        on_change();
        Self { count: count.clone(), on_change: Box::new(on_change) }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if self.count.fetch_sub(1, Ordering::AcqRel) == 1 {
            (self.on_change)();
        }
    }
}

/// The lower domains behind one of the application's.
pub struct KeyDomains {
    /// The lower domain that the application holds.
    pub lower: LowerDomain,
    /// That domain belongs for good to the first key that is used.
    primary: OnceLock<Arc<KeyDomain>>,
    secondaries: Mutex<Secondaries>,
    secondary_count: Arc<AtomicUsize>,
    /// Opens another domain like `lower`, if that is possible.
    open: Option<Opener>,
}

#[derive(Default)]
struct Secondaries {
    by_key: HashMap<Key, Weak<KeyDomain>>,
    /// The event queues that every domain is bound to, each with its flags.
    bindings: Vec<(Arc<dyn AsFid>, u64)>,
}

impl KeyDomains {
    pub fn new(lower: LowerDomain, open: Option<Opener>) -> Self {
        Self {
            lower,
            primary: OnceLock::new(),
            secondaries: Mutex::default(),
            secondary_count: Arc::default(),
            open,
        }
    }

    /// How many keys can be in use at a time.
    pub fn limit(&self) -> usize {
        if self.open.is_some() { MAX_KEYS } else { 1 }
    }

    pub fn has_several(&self) -> bool {
        self.secondary_count.load(Ordering::Acquire) > 0
    }

    /// Whether an object is open in the domain that the application holds.
    pub fn has_objects(&self) -> bool {
        // Each object but a region holds that domain, as do we, the primary and the application.
        let primary = self.primary.get();
        Arc::strong_count(&self.lower) > 2 + usize::from(primary.is_some())
            || primary.is_some_and(|primary| Arc::strong_count(primary) > 1)
    }

    /// Binds `queue` to every domain, including later ones.
    pub fn bind(&self, queue: Arc<dyn AsFid>, flags: u64) -> Result<()> {
        self.lower.get()?.bind(queue.clone(), flags)?;
        let mut secondaries = lock(&self.secondaries);
        secondaries.bindings.push((queue.clone(), flags));
        for domain in secondaries.by_key.values().filter_map(Weak::upgrade) {
            domain.lower.get()?.bind(queue.clone(), flags)?;
        }
        Ok(())
    }

    /// The domain of `key`, which is opened if need be. `on_change` follows any change in
    /// [`has_several`](Self::has_several), and does so before the new key has a descriptor.
    pub fn get(
        &self,
        key: Key,
        on_change: impl Fn() + Send + Sync + 'static,
    ) -> Result<Arc<KeyDomain>> {
        let primary = self.primary.get_or_init(|| {
            Arc::new(KeyDomain { key, lower: self.lower.clone(), secondary: None })
        });
        if primary.key == key {
            return Ok(primary.clone());
        }
        let Secondaries { by_key, bindings } = &mut *lock(&self.secondaries);
        if let Some(found) = by_key.get(&key).and_then(Weak::upgrade) {
            return Ok(found);
        }
        by_key.retain(|_, domain| domain.strong_count() > 0);
        let Some(open) = self.open.as_ref().filter(|_| 1 + by_key.len() < MAX_KEYS) else {
            let why = format!(
                "this domain already uses {} auth_keys, which is its limit; close the endpoints \
                 and regions of one, or open another domain",
                self.limit()
            );
            return Err(log::error(Errno::NOSPC, why));
        };

        let lower = open()?;
        for (queue, flags) in bindings {
            lower.get()?.bind(queue.clone(), *flags)?;
        }
        let secondary = Some(Counted::new(&self.secondary_count, on_change));
        let domain = Arc::new(KeyDomain { key, lower, secondary });
        by_key.insert(key, Arc::downgrade(&domain));
        Ok(domain)
    }
}

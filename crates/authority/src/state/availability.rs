//! Whether this instance may serve.
//!
//! One that shares its database must be in touch with it, or it could miss another's revocation.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use authkey_io::lock;
use tracing::{error, info};

/// This is longer than a stopped instance can hold the database's lock.
const CONTACT_TIMEOUT: Duration = Duration::from_secs(3);

/// It can be read without the state's lock, whose holder may be waiting for the database.
pub struct Availability {
    is_shared: bool,
    /// The moment as of which memory holds every change, or why that is not known.
    current_as_of: Mutex<Result<Instant, String>>,
}

impl Availability {
    pub fn new(is_shared: bool) -> Self {
        Self { is_shared, current_as_of: Ok(Instant::now()).into() }
    }

    pub fn check(&self) -> Result<(), String> {
        if lock(&self.current_as_of).clone()?.elapsed() > CONTACT_TIMEOUT && self.is_shared {
            return Err("it has lost touch with PostgreSQL; check that server".into());
        }
        Ok(())
    }

    /// Whether memory holds every change that was made before `moment`.
    pub fn is_current_as_of(&self, moment: Instant) -> bool {
        lock(&self.current_as_of)
            .as_ref()
            .is_ok_and(|current| !self.is_shared || moment <= *current)
    }

    pub(super) fn set(&self, new: Result<Instant, String>) {
        let old = std::mem::replace(&mut *lock(&self.current_as_of), new.clone());
        match (old, new) {
            (Err(_), Ok(_)) => info!("the authority serves again"),
            (old, Err(why)) if old.as_ref().err() != Some(&why) => error!("{why}"),
            _ => {}
        }
    }
}

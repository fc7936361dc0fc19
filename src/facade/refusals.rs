//! The peers that one RDM endpoint may not send to.
//!
//! While there are any, the endpoint's transmit calls go through [`Checked`] tables, which fail for
//! those peers before rxm can dial them again. When the last one lapses, rxm's own tables return.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::alarm::Alarm;
use super::transmit::Checked;
use crate::abi::object::Id;
use crate::abi::table::{self, call};
use crate::abi::{Errno, Result, address, lock, sys};

/// How long a denial lasts once a transmit call has returned it. It may have been forged, and the
/// peer may be restarted with the right key.
const LAPSE: Duration = Duration::from_secs(3);
/// How long it waits for that call.
const UNSEEN_LAPSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Refusals {
    state: Mutex<State>,
    /// Made at the first denial, when rxm has settled on its tables.
    checked: OnceLock<Checked>,
}

#[derive(Default)]
struct State {
    /// Set while it is open.
    endpoint: Option<Id>,
    address_vector: Option<Id>,
    alarms: Vec<Arc<Alarm>>,
    /// When each denial lapses.
    denied: HashMap<(IpAddr, u16), Instant>,
    /// No denial lapses before this.
    next_sweep: Option<Instant>,
}

impl Refusals {
    /// # Safety
    /// `endpoint` has an `Endpoint` state that holds `self`, and is open until `detach`.
    pub(super) unsafe fn attach(&self, endpoint: Id) {
        lock(&self.state).endpoint = Some(endpoint);
    }

    /// # Safety
    /// `address_vector` is open until `detach`.
    pub(super) unsafe fn look_up_in(&self, address_vector: Id) {
        lock(&self.state).address_vector = Some(address_vector);
    }

    /// # Safety
    /// The alarm's queue is open until `detach`.
    pub(super) unsafe fn report_to(&self, alarm: Arc<Alarm>) {
        lock(&self.state).alarms.push(alarm);
    }

    pub(super) fn detach(&self) {
        let mut state = lock(&self.state);
        if let Some(checked) = self.checked.get().filter(|_| state.endpoint.is_some()) {
            checked.release();
        }
        *state = State::default();
    }

    /// Fails transmit calls to `peer`, and the next read of each completion queue: an application
    /// that is waiting for a reply makes no more transmit calls.
    pub fn deny(&self, peer: SocketAddr) {
        let mut state = lock(&self.state);
        let Some(endpoint) = state.endpoint else { return };
        state.lapse_at((peer.ip(), peer.port()), Instant::now() + UNSEEN_LAPSE);
        // SAFETY: the promises made to `attach` and `report_to`.
        unsafe {
            self.checked.get_or_init(|| Checked::new(endpoint.as_fid().cast())).engage();
            state.alarms.iter().for_each(|alarm| alarm.raise());
        }
    }

    /// rxm's own tables, unless `destination` is denied.
    pub(super) fn check(&self, destination: sys::fi_addr_t) -> Result<&Checked> {
        let checked = self.checked.get().ok_or(Errno::BADSTATE)?;
        let (mut state, now) = (lock(&self.state), Instant::now());
        if state.next_sweep.is_some_and(|due| due <= now) {
            state.denied.retain(|_, lapses| now < *lapses);
            state.next_sweep = state.denied.values().min().copied();
            if state.denied.is_empty() {
                checked.release();
            }
        }
        match state.look_up(destination).filter(|peer| state.denied.contains_key(peer)) {
            Some(peer) => {
                state.lapse_at(peer, now + LAPSE);
                Err(Errno::ACCES)
            }
            None => Ok(checked),
        }
    }
}

impl State {
    /// Denies `peer` until `time` at the latest.
    fn lapse_at(&mut self, peer: (IpAddr, u16), time: Instant) {
        self.denied.entry(peer).and_modify(|lapses| *lapses = time.min(*lapses)).or_insert(time);
        self.next_sweep = Some(self.next_sweep.map_or(time, |due| due.min(time)));
    }

    fn look_up(&self, destination: sys::fi_addr_t) -> Option<(IpAddr, u16)> {
        let vector = self.address_vector?.as_fid().cast::<sys::fid_av>();
        // SAFETY: the promise made to `look_up_in`; rxm would look up the same address next.
        let peer = address::fetch(|out, len| unsafe {
            call!(table::copy((*vector).ops).lookup, vector, destination, out, len)
        });
        peer.ok().map(|peer| (peer.ip(), peer.port()))
    }
}

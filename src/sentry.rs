//! What stands between the application and one of its endpoints, when anything must.
//!
//! While a peer is refused, the endpoint is cut off or its domain has several keys, the endpoint's
//! data calls go through [`Checked`] tables. At all other times the lower provider's own are there.

mod peers;
mod refusals;
mod roll;
mod tables;

use std::ffi::c_void;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};

use authkey_proto::{DenyReason, Key};

pub use self::peers::Peer;
use self::peers::Peers;
use self::refusals::Refusals;
pub use self::roll::Sentries;
use self::tables::Checked;
use crate::abi::object::{Id, Object};
use crate::abi::table::{self, call};
use crate::abi::{Errno, Result, address, lock, sys};
use crate::domain::Domain;
use crate::tap::{self, Taps};
use crate::{extension, report};

/// `FI_ADDR_UNSPEC`.
const NO_ADDRESS: sys::fi_addr_t = sys::fi_addr_t::MAX;

/// The state of an endpoint that can have a sentry.
pub trait Guarded: Object {
    fn sentry(&self) -> Option<&Arc<Sentry>>;
}

/// What a cut takes away.
#[derive(Clone, Copy)]
pub enum Loss<'a> {
    Endpoint,
    /// The peer is refused until [`Sentry::release`].
    Connection(&'a Peer),
    /// One that had been closed already. The peer is refused as after a denial.
    Closed(&'a Peer),
}

pub struct Sentry {
    pub key: Key,
    state: Mutex<State>,
    /// Made when first needed, and never before the endpoint is armed.
    checked: OnceLock<Box<Checked>>,
}

#[derive(Default)]
struct State {
    /// While the endpoint is open.
    post: Option<Posting>,
    /// The lower provider has settled on its tables.
    armed: bool,
    /// Every operation fails, for good.
    cut_off: bool,
    /// A connected endpoint's only one.
    peer: Option<Arc<Peer>>,
    directory: Option<Box<Directory>>,
}

/// What only an RDM endpoint has, since it reaches many peers.
#[derive(Default)]
struct Directory {
    address_vector: Option<Id>,
    peers: Peers,
    refusals: Refusals,
}

struct Posting {
    endpoint: Id,
    make_tables: unsafe fn(*mut sys::fid_ep) -> Checked,
    taps: Taps,
    domain: Arc<Domain>,
}

impl Sentry {
    /// For an endpoint with one peer at most.
    pub fn new(key: Key) -> Arc<Self> {
        Arc::new(Self { key, state: Mutex::default(), checked: OnceLock::new() })
    }

    pub fn for_rdm(key: Key) -> Arc<Self> {
        let sentry = Self::new(key);
        lock(&sentry.state).directory = Some(Box::default());
        sentry
    }

    /// # Safety
    /// `endpoint` is given an `S` that holds `self` before it is armed, and is open until `close`.
    pub unsafe fn attach<S: Guarded>(self: &Arc<Self>, domain: &Arc<Domain>, endpoint: Id) {
        self.take_up(Posting {
            endpoint,
            make_tables: Checked::new::<S>,
            taps: Taps::new(),
            domain: domain.clone(),
        });
    }

    /// Notes an object that the endpoint has been bound to.
    ///
    /// # Safety
    /// `other` is open until `close`.
    pub unsafe fn bound(&self, other: *mut sys::fid) {
        let State { post: Some(post), directory, .. } = &mut *lock(&self.state) else { return };
        // SAFETY: the caller's promise.
        unsafe {
            match tap::of(other) {
                Ok(tap) if post.taps.iter().any(|known| Arc::ptr_eq(known, tap)) => {}
                Ok(tap) => post.taps.push(tap.clone()),
                Err(_) if (*other).fclass == sys::FI_CLASS_AV as usize => {
                    directory.iter_mut().for_each(|it| it.address_vector = Some(Id::of(other)));
                }
                Err(_) => {}
            }
        }
    }

    /// Lets the lower provider do its work once, and takes nothing from the application's queues.
    ///
    /// # Safety
    /// The caller is in one of the application's calls on the endpoint.
    pub unsafe fn progress(&self) {
        let taps = lock(&self.state).post.as_ref().map(|post| post.taps.clone());
        for tap in taps.iter().flatten() {
            // SAFETY: the caller's promise, and the one made to `bound`.
            unsafe { tap.progress() };
        }
    }

    /// Call it once the endpoint is enabled. A provider may change its tables until then.
    pub fn arm(&self) {
        let mut state = lock(&self.state);
        state.armed = true;
        self.choose_tables(&state);
    }

    /// Closes the endpoint with `close`. Meanwhile nothing is reported through it.
    pub fn close(self: &Arc<Self>, close: &dyn Fn() -> Result<()>) -> Result<()> {
        let post = {
            let mut state = lock(&self.state);
            self.checked.get().inspect(|checked| checked.release());
            state.post.take()
        };
        let Some(post) = post else { return close() };
        post.domain.sentries.remove(post.endpoint);
        let result = close();
        match result {
            Ok(()) => *lock(&self.state) = State::default(),
            Err(_) => self.take_up(post),
        }
        result
    }

    fn take_up(self: &Arc<Self>, post: Posting) {
        post.domain.sentries.add(post.endpoint, self.clone());
        let mut state = lock(&self.state);
        state.post = Some(post);
        self.choose_tables(&state);
    }

    /// Notes who is at the other end of a new connection.
    pub fn met(&self, peer: Arc<Peer>) {
        let mut state = lock(&self.state);
        match &mut state.directory {
            Some(directory) => {
                directory.refusals.lift(peer.address);
                directory.peers.insert(peer);
            }
            None => state.peer = Some(peer),
        }
        self.choose_tables(&state);
    }

    /// Whether `newcomer` names an address at which someone else is connected.
    pub fn is_impostor(&self, newcomer: &Peer) -> bool {
        lock(&self.state).directory.as_ref().is_some_and(|it| it.peers.is_impostor(newcomer))
    }

    /// Who made or took the newest connection with `address`. A connected endpoint needs none.
    pub fn peer(&self, address: sys::fi_addr_t) -> Result<Arc<Peer>> {
        let vector = lock(&self.state).address_vector();
        let address = vector.map(|vector| look_up(vector, address)).transpose()?;
        let peer = match &*lock(&self.state) {
            State { directory: Some(directory), .. } => {
                address.and_then(|at| directory.peers.get(at))
            }
            State { peer, .. } => peer.clone(),
        };
        peer.ok_or(Errno::NOTCONN)
    }

    /// Fails an RDM endpoint's transmit calls to `peer`, and says so through its queues too: an
    /// application that is waiting for a reply makes no more transmit calls.
    pub fn deny(&self, peer: SocketAddr) {
        let mut state = lock(&self.state);
        state.refusals().into_iter().for_each(|refusals| refusals.add(peer));
        self.choose_tables(&state);
        state.sound_alarms();
    }

    /// Lets an RDM endpoint dial `peer` again, now that a connection that was cut has been closed.
    pub fn release(&self, peer: &Peer) {
        let mut state = lock(&self.state);
        state.refusals().into_iter().for_each(|refusals| refusals.release(peer.address));
        self.choose_tables(&state);
    }

    /// Fails what would have used `loss`, and reports it.
    pub fn cut(&self, loss: Loss<'_>, reason: DenyReason) {
        let mut state = lock(&self.state);
        let was_cut_off = state.cut_off;
        match (loss, state.refusals()) {
            (Loss::Connection(peer), Some(refusals)) => refusals.hold(peer.address),
            (Loss::Closed(peer), Some(refusals)) => refusals.add(peer.address),
            _ => state.cut_off = true,
        }
        let peer = match loss {
            Loss::Connection(peer) | Loss::Closed(peer) => Some(peer),
            Loss::Endpoint => None,
        };
        self.choose_tables(&state);
        // The event comes first, so that it is there for whoever looks after the alarm.
        if let Some(Posting { endpoint, domain, .. }) = &state.post {
            // SAFETY: the promise made to `attach`.
            domain.sentries.announce(|| unsafe { extension::cut_event(*endpoint, peer, reason) });
        }
        // A job that outlives another which it once spoke to has done nothing wrong.
        if !was_cut_off && reason != DenyReason::JobEnded {
            state.sound_alarms();
        }
    }

    /// The lower provider's own tables, if an operation may go ahead.
    fn check(&self, to: sys::fi_addr_t, descriptors: &[&[*mut c_void]]) -> Result<&Checked> {
        let checked = self.checked.get().ok_or(Errno::BADSTATE)?;
        let mut state = lock(&self.state);
        if state.cut_off {
            return Err(Errno::ACCES);
        }
        let domain = &state.post.as_ref().ok_or(Errno::BADSTATE)?.domain;
        if domain.ledger.has_foreign(descriptors, &self.key) {
            let why = "a descriptor was used on an endpoint of another auth_key; register the \
                       buffer with the endpoint's key in fi_mr_attr.auth_key";
            return Err(report::error(Errno::KEYREJECTED, why));
        }
        if state.refusals().is_some_and(Refusals::sweep) {
            self.choose_tables(&state);
        }
        let Some(vector) = state.address_vector().filter(|_| state.refuses_any()) else {
            return Ok(checked);
        };
        drop(state);
        match look_up(vector, to) {
            Ok(peer) if lock(&self.state).refusals().is_some_and(|it| it.hit(peer)) => {
                Err(Errno::ACCES)
            }
            _ => Ok(checked),
        }
    }

    fn choose_tables(&self, state: &State) {
        let Some(post) = state.post.as_ref().filter(|_| state.armed) else { return };
        if state.cut_off || state.refuses_any() || post.domain.compartments.are_mixed() {
            // SAFETY: the promise made to `attach`.
            let make = || unsafe { (post.make_tables)(post.endpoint.as_fid().cast()) };
            self.checked.get_or_init(|| Box::new(make())).engage();
        } else if let Some(checked) = self.checked.get() {
            checked.release();
        }
    }
}

impl State {
    fn address_vector(&self) -> Option<Id> {
        self.directory.as_ref()?.address_vector
    }

    fn refusals(&mut self) -> Option<&mut Refusals> {
        Some(&mut self.directory.as_mut()?.refusals)
    }

    fn refuses_any(&self) -> bool {
        self.directory.as_ref().is_some_and(|it| !it.refusals.is_empty())
    }

    fn sound_alarms(&self) {
        for tap in self.post.iter().flat_map(|post| &post.taps) {
            // SAFETY: the promise made to `bound`.
            unsafe { tap.raise() };
        }
    }
}

/// Takes the address vector of an endpoint that the calling thread is using.
fn look_up(vector: Id, address: sys::fi_addr_t) -> Result<SocketAddr> {
    if address == NO_ADDRESS {
        return Err(Errno::INVAL);
    }
    let vector = vector.as_fid().cast::<sys::fid_av>();
    // SAFETY: the endpoint keeps the vector open, and the application vouches for the address.
    address::fetch(|out, len| unsafe {
        call!(table::copy((*vector).ops).lookup, vector, address, out, len)
    })
}

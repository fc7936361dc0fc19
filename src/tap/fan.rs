//! The siblings of a completion queue or counter of the core: one for each further key whose
//! endpoints are bound to it.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, epoll, eventfd, poll};

use super::member::{Attr, Member};
use crate::abi::{Errno, Result, lower, sys};
use crate::domain::Compartment;

/// How often a blocked call looks at objects that have no descriptor to sleep on.
const NAP: Duration = Duration::from_millis(1);

/// Held by its fan, and by each endpoint that is bound to it.
pub struct Sibling {
    member: Member,
    object: lower::Owned<sys::fid>,
    compartment: Arc<Compartment>,
}

impl Sibling {
    pub fn fid(&self) -> *mut sys::fid {
        self.object.fid()
    }

    fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1
    }
}

pub struct Fan {
    attr: Attr,
    siblings: RwLock<Vec<Arc<Sibling>>>,
    /// Where the next read starts, so that a busy key can't starve the others.
    turn: AtomicUsize,
    bed: OnceLock<Bed>,
    /// By `fi_cq_signal`.
    signalled: AtomicBool,
    fabric: Arc<lower::Fabric>,
}

/// One descriptor over every member's, and a bell.
struct Bed {
    epoll: OwnedFd,
    bell: OwnedFd,
}

impl Bed {
    fn watch(&self, fd: Option<RawFd>) -> Result<()> {
        let Some(fd) = fd else { return Ok(()) };
        // SAFETY: the descriptor's owner is open.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        Ok(epoll::add(&self.epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }
}

/// Every member of a fan. None joins or retires while this is held.
pub struct Members<'a> {
    home: &'a Member,
    siblings: RwLockReadGuard<'a, Vec<Arc<Sibling>>>,
    turn: &'a AtomicUsize,
}

impl Members<'_> {
    pub fn iter(&self) -> impl Iterator<Item = &Member> + Clone {
        [self.home].into_iter().chain(self.siblings.iter().map(|sibling| &sibling.member))
    }

    /// Asks each in turn until one has anything to say.
    #[inline]
    pub fn first(&self, mut ask: impl FnMut(&Member) -> Result<usize>) -> Result<usize> {
        let (siblings, mut turn) = (self.siblings.as_slice(), self.turn.load(Ordering::Relaxed));
        for _ in 0..siblings.len() + 1 {
            let member;
            (member, turn) = siblings.get(turn).map_or((self.home, 0), |at| (&at.member, turn + 1));
            match ask(member) {
                Err(Errno::AGAIN) => {}
                answer => {
                    self.turn.store(turn, Ordering::Relaxed);
                    return answer;
                }
            }
        }
        Err(Errno::AGAIN)
    }

    /// Whether a sibling has no endpoint left.
    pub fn has_idle(&self) -> bool {
        self.siblings.iter().any(Sibling::is_idle)
    }
}

impl Fan {
    pub fn new(attr: Attr, fabric: Arc<lower::Fabric>) -> Self {
        Self {
            attr,
            siblings: RwLock::default(),
            turn: AtomicUsize::new(0),
            bed: OnceLock::new(),
            signalled: AtomicBool::new(false),
            fabric,
        }
    }

    #[inline]
    pub fn members<'a>(&'a self, home: &'a Member) -> Members<'a> {
        Members { home, siblings: self.read(), turn: &self.turn }
    }

    /// Whether any sibling has an endpoint.
    pub fn is_bound(&self) -> bool {
        !self.read().iter().all(Sibling::is_idle)
    }

    /// The sibling in `compartment`. `on_first` runs if there was none at all before.
    pub fn join(
        &self,
        home: &Member,
        compartment: &Arc<Compartment>,
        on_first: impl FnOnce(),
    ) -> Result<Arc<Sibling>> {
        let mut siblings = self.write();
        let same = |sibling: &&Arc<Sibling>| Arc::ptr_eq(&sibling.compartment, compartment);
        if let Some(sibling) = siblings.iter().find(same) {
            return Ok(sibling.clone());
        }
        // SAFETY: the sibling closes its new object before it lets go of the compartment.
        let sibling = Arc::new(unsafe {
            let object = self.attr.open(&compartment.lower)?;
            let member = Member::new(object.fid(), &self.attr);
            Sibling { member, object, compartment: compartment.clone() }
        });
        if home.can_block {
            self.bed(home)?.watch(sibling.member.fd)?;
        }
        siblings.push(sibling.clone());
        if siblings.len() == 1 {
            on_first();
        }
        Ok(sibling)
    }

    /// Closes each idle sibling that `is_spent`. `on_last` runs if that leaves none.
    pub fn retire(&self, mut is_spent: impl FnMut(&Member) -> bool, on_last: impl FnOnce()) {
        let mut siblings = self.write();
        let done = |sibling: &mut Arc<Sibling>| sibling.is_idle() && is_spent(&sibling.member);
        let retired: Vec<_> = siblings.extract_if(.., done).collect();
        if siblings.is_empty() {
            on_last();
        }
        drop(siblings);
        for (bed, fd) in retired.iter().filter_map(|gone| self.bed.get().zip(gone.member.fd)) {
            // SAFETY: the sibling is still open. Closing it is not enough after a `fork`.
            let _ = epoll::delete(&bed.epoll, unsafe { BorrowedFd::borrow_raw(fd) });
        }
    }

    /// The descriptor for the application to sleep on.
    pub fn wait_fd(&self, home: &Member) -> Result<RawFd> {
        Ok(self.bed(home)?.epoll.as_raw_fd())
    }

    /// `fi_trywait` on each member that has a descriptor.
    ///
    /// # Safety
    /// `home` is open.
    pub unsafe fn try_wait(&self, home: &Member) -> Result<()> {
        // The core may read the application's object from here, so no lock is held.
        let siblings = self.read().clone();
        let members = [home].into_iter().chain(siblings.iter().map(|sibling| &sibling.member));
        members.filter(|member| member.fd.is_some()).try_for_each(|member| {
            // SAFETY: the caller's promise, and we hold the siblings.
            unsafe { self.fabric.try_wait_on(member.fid()) }
        })
    }

    /// # Safety
    /// `home` is open.
    pub unsafe fn sleep(&self, home: &Member, limit: Option<Duration>) {
        let nap = self.members(home).iter().any(|member| member.fd.is_none()).then_some(NAP);
        let limit = limit.into_iter().chain(nap).min().and_then(|limit| limit.try_into().ok());
        // SAFETY: the caller's promise.
        if let (Some(bed), Ok(())) = (self.bed.get(), unsafe { self.try_wait(home) }) {
            // After an interruption the caller looks again, as after any other wake-up.
            let _ = poll(&mut [PollFd::new(&bed.epoll, PollFlags::IN)], limit.as_ref());
        }
    }

    pub fn ring(&self) {
        if let Some(bed) = self.bed.get() {
            // It fails only when the counter is full, and then the bell is ringing anyway.
            let _ = rustix::io::write(&bed.bell, &1u64.to_ne_bytes());
        }
    }

    pub fn silence(&self) {
        if let Some(bed) = self.bed.get() {
            let _ = rustix::io::read(&bed.bell, &mut [0; 8]);
        }
    }

    pub fn signal(&self) {
        self.signalled.store(true, Ordering::SeqCst);
    }

    pub fn is_signalled(&self) -> bool {
        self.signalled.load(Ordering::SeqCst)
    }

    pub fn take_signal(&self) -> bool {
        self.signalled.swap(false, Ordering::SeqCst)
    }

    fn bed(&self, home: &Member) -> Result<&Bed> {
        if let Some(bed) = self.bed.get() {
            return Ok(bed);
        }
        let bed = Bed {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        };
        bed.watch(Some(bed.bell.as_raw_fd()))?;
        bed.watch(home.fd)?;
        Ok(self.bed.get_or_init(|| bed))
    }

    fn read(&self) -> RwLockReadGuard<'_, Vec<Arc<Sibling>>> {
        self.siblings.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Vec<Arc<Sibling>>> {
        self.siblings.write().unwrap_or_else(PoisonError::into_inner)
    }
}

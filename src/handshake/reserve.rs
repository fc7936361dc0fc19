//! Descriptors that are set aside for when the process has no other.

use std::os::fd::OwnedFd;

use crate::sockets;

pub struct Reserve<const N: usize>([Option<OwnedFd>; N]);

impl<const N: usize> Reserve<N> {
    pub fn new() -> Self {
        let mut reserve = Self([const { None }; N]);
        reserve.refill();
        reserve
    }

    /// Frees the descriptors while `work` runs. Another thread may take one meanwhile.
    pub fn lend<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.0.fill_with(|| None);
        let result = work();
        self.refill();
        result
    }

    /// Replaces those that are missing, as far as that is possible.
    pub fn refill(&mut self) {
        for slot in self.0.iter_mut().filter(|slot| slot.is_none()) {
            *slot = sockets::spare_descriptor().ok();
        }
    }
}

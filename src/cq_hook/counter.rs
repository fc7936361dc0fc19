//! The calls on a hooked counter. Its values are the sums over the counters of all keys.

use std::sync::Arc;
use std::time::Duration;

use libfabric::counter::{self, Calls, Count, Counter, CounterOps};
use libfabric::{Deadline, Errno, Exported, Result, sys};

use super::hook::{Dispatch, Hook, Hooked, Pending};
use crate::core_provider::Layer;

/// The longest sleep of a wait. Another thread's read may take the wake-up that was meant for it, and
/// nothing wakes the core's own wait when a key is added.
const MAX_SLEEP: Duration = Duration::from_millis(50);

impl Hooked for sys::fid_cntr {
    fn install_table(lower: &Counter, layer: Layer, pending: &Pending) {
        let calls = match layer {
            _ if pending.needs_all_calls() => Calls::All,
            // A second key may come during a wait.
            Layer::Msg => Calls::Wait,
            Layer::Rdm | Layer::UnderRxm => Calls::None,
        };
        lower.intercept::<Hook<Self>>(calls);
    }

    fn report_error(_: &Hook<Self>, lower: &Counter) {
        let _ = lower.add(Count::Errors, 1);
    }

    fn progress_unhooked(lower: &Counter) {
        lower.read(Count::Successes);
    }
}

impl Hook<sys::fid_cntr> {
    pub fn export(self: Arc<Self>) -> Result<Exported<sys::fid_cntr>> {
        counter::export(self.lower.clone(), self)
    }
}

impl CounterOps for Hook<sys::fid_cntr> {
    fn read(&self, lower: &Counter, count: Count) -> u64 {
        let Dispatch::Mux(mux) = self.dispatch(false) else { return lower.read(count) };
        if mux.members(lower).has_unused() {
            self.close_unused(mux, |unused| {
                let move_to_primary = |count| lower.add(count, unused.read(count)).is_ok();
                move_to_primary(Count::Successes) && move_to_primary(Count::Errors)
            });
        }
        mux.members(lower).iter().map(|counter| counter.read(count)).fold(0, u64::wrapping_add)
    }

    fn add(&self, lower: &Counter, count: Count, value: u64) -> Result<()> {
        lower.add(count, value)?;
        self.wake(lower);
        Ok(())
    }

    fn set(&self, lower: &Counter, count: Count, value: u64) -> Result<()> {
        let members = self.mux.as_ref().map(|mux| mux.members(lower));
        for per_key in members.iter().flat_map(|members| members.iter().skip(1)) {
            per_key.set(count, 0)?;
        }
        lower.set(count, value)?;
        self.wake(lower);
        Ok(())
    }

    fn wait(&self, lower: &Counter, threshold: u64, deadline: Deadline) -> Result<()> {
        let mut first_errors = None;
        loop {
            let dispatch = self.dispatch(false);
            // The core's wait comes before any read, which could count an error that it must report.
            if !matches!(dispatch, Dispatch::Mux(_)) {
                match lower.wait(threshold, deadline.within(MAX_SLEEP)) {
                    Err(Errno::TIMEDOUT) => {}
                    result => return result,
                }
            }
            if self.read(lower, Count::Successes) >= threshold {
                return Ok(());
            }
            let errors = self.read(lower, Count::Errors);
            if *first_errors.get_or_insert(errors) != errors {
                return Err(Errno::AVAIL);
            }
            if deadline.has_passed() {
                return Err(Errno::TIMEDOUT);
            }
            if let Dispatch::Mux(mux) = dispatch {
                self.sleep(lower, mux, deadline.within(MAX_SLEEP));
            }
        }
    }
}

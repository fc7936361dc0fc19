//! The calls on a counter whose tap is open. Its values are the sums over its members.

use std::ffi::c_int;
use std::time::Duration;

use super::member::{Counts, Member};
use super::{Course, Tap};
use crate::abi::table::call;
use crate::abi::{Deadline, Errno, Result, guard, sys};

/// The longest sleep. Another thread's read may take the wake-up that was meant for this one.
const DOZE: Duration = Duration::from_millis(50);

pub fn route(ops: &mut sys::fi_ops_cntr) {
    ops.read = Some(read);
    ops.readerr = Some(readerr);
    ops.add = Some(add);
    ops.adderr = Some(adderr);
    ops.set = Some(set);
    ops.seterr = Some(seterr);
    ops.wait = Some(wait);
}

/// # Safety
/// This is the application's call on the tap's counter.
unsafe fn sum(tap: &Tap) -> Result<Counts> {
    // SAFETY: the caller's promise, and a fan keeps its members open.
    unsafe {
        let home = tap.home.counter()?;
        let Course::Fan(fan) = tap.course(false) else { return Ok(home.read()) };
        if fan.members(&tap.home).has_idle() {
            let fold = |member: &Member| member.counter().and_then(|gone| home.add(gone.read()));
            tap.retire(fan, |member| fold(member).is_ok());
        }
        fan.members(&tap.home).iter().try_fold((0u64, 0u64), |total, member| {
            let (done, failed) = member.counter()?.read();
            Ok((total.0.wrapping_add(done), total.1.wrapping_add(failed)))
        })
    }
}

macro_rules! values {
    ($($read:ident, $add:ident, $set:ident => $field:tt;)*) => {$(
        unsafe extern "C" fn $read(counter: *mut sys::fid_cntr) -> u64 {
            // The call can't fail, and a count that is too low completes nothing.
            let mut value = 0;
            // SAFETY: libfabric passes an open object.
            guard(|| unsafe { sum(super::of(counter)?) }.map(|counts| value = counts.$field));
            value
        }

        unsafe extern "C" fn $add(counter: *mut sys::fid_cntr, value: u64) -> c_int {
            // SAFETY: the arguments pass unchanged to the lower provider's own call.
            guard(|| unsafe {
                let tap = super::of(counter)?;
                call!(tap.home.counter()?.ops.$add, counter, value).map(|_| tap.wake())
            })
        }

        unsafe extern "C" fn $set(counter: *mut sys::fid_cntr, value: u64) -> c_int {
            // SAFETY: libfabric passes an open object, and a fan keeps its members open.
            guard(|| unsafe {
                let tap = super::of(counter)?;
                let members = tap.fan.as_ref().map(|fan| fan.members(&tap.home));
                for sibling in members.iter().flat_map(|members| members.iter().skip(1)) {
                    let sibling = sibling.counter()?;
                    call!(sibling.ops.$set, sibling.object, 0)?;
                }
                call!(tap.home.counter()?.ops.$set, counter, value).map(|_| tap.wake())
            })
        }
    )*};
}

values! {
    read, add, set => 0;
    readerr, adderr, seterr => 1;
}

unsafe extern "C" fn wait(counter: *mut sys::fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: libfabric passes the arguments of `fi_cntr_wait`.
    guard(|| unsafe {
        let tap = super::of(counter)?;
        let (deadline, mut errors_before) = (Deadline::after(timeout), None);
        loop {
            let (done, failed) = sum(tap)?;
            match tap.course(false) {
                _ if done >= threshold => return Ok(()),
                _ if *errors_before.get_or_insert(failed) != failed => return Err(Errno::AVAIL),
                _ if deadline.has_passed() => return Err(Errno::TIMEDOUT),
                Course::Fan(fan) => {
                    tap.sleep(fan, Some(deadline.left().map_or(DOZE, |left| left.min(DOZE))))
                }
                _ => {
                    let wait = tap.home.counter()?.ops.wait;
                    return call!(wait, counter, threshold, deadline.millis()).map(drop);
                }
            }
        }
    })
}

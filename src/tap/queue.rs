//! The calls on a completion queue whose tap is open.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use super::fan::Fan;
use super::member::Member;
use super::{Course, Tap};
use crate::abi::table::call;
use crate::abi::{Deadline, Errno, Result, guard, guard_count, sys};

thread_local! {
    /// The tap whose fan this thread is reading. A provider's `read` calls its `readfrom` through
    /// the queue's table, which is ours.
    static INSIDE: Cell<*const Tap> = const { Cell::new(ptr::null()) };
}

/// One of a queue's calls, with the application's arguments.
trait Call: Fn(&sys::fi_ops_cq, *mut sys::fid_cq) -> Result<usize> {
    fn on(&self, member: &Member) -> Result<usize> {
        member.queue().and_then(|(ops, queue)| self(ops, queue))
    }
}

impl<F: Fn(&sys::fi_ops_cq, *mut sys::fid_cq) -> Result<usize>> Call for F {}

pub fn route(ops: &mut sys::fi_ops_cq) {
    ops.read = Some(read);
    ops.readfrom = Some(readfrom);
    ops.sread = Some(sread);
    ops.sreadfrom = Some(sreadfrom);
    ops.signal = Some(signal);
    route_errors(ops);
}

pub fn route_errors(ops: &mut sys::fi_ops_cq) {
    ops.readerr = Some(readerr);
}

pub fn route_idle(ops: &mut sys::fi_ops_cq) {
    ops.read = Some(read_nothing);
}

extern "C" fn read_nothing(_: *mut sys::fid_cq, _: *mut c_void, _: usize) -> isize {
    -Errno::AGAIN.0 as isize
}

/// Removes the completions of our own operations from the `count` entries that were just read, and
/// gives how many are left.
///
/// # Safety
/// `buffer` holds that many entries of the tap's queue, which is open.
unsafe fn without_hidden(tap: &Tap, buffer: *mut c_void, count: usize) -> Result<usize> {
    if !tap.can_hide || count == 0 {
        return Ok(count);
    }
    let (entries, mut kept) = (buffer.cast::<sys::fi_cq_data_entry>(), 0);
    for index in 0..count {
        // SAFETY: the caller's promise.
        unsafe {
            let entry = entries.add(index).read();
            if !tap.take_hidden(entry.op_context) {
                entries.add(kept).write(entry);
                kept += 1;
            }
        }
    }
    if kept == 0 { Err(Errno::AGAIN) } else { Ok(kept) }
}

/// Reads `count` entries with `read`. A read of none, as a poll set makes, only learns whether
/// there is anything to read.
///
/// # Safety
/// This is the application's call on the tap's queue.
unsafe fn take(tap: &Tap, count: usize, read: impl Call) -> Result<usize> {
    // SAFETY: the caller's promise.
    unsafe {
        match tap.course(count > 0) {
            Course::Alarm if count == 0 => Ok(0),
            Course::Alarm => Err(Errno::ACCES),
            Course::Fan(fan) => take_from(tap, fan, count, &read),
            Course::Plain => read.on(&tap.home),
        }
    }
}

/// # Safety
/// As [`take`].
unsafe fn take_from(tap: &Tap, fan: &Fan, count: usize, read: &impl Call) -> Result<usize> {
    struct Restore(*const Tap);
    impl Drop for Restore {
        fn drop(&mut self) {
            INSIDE.set(self.0);
        }
    }
    let _restore = Restore(INSIDE.replace(tap));
    let members = fan.members(&tap.home);
    let mut result = members.first(|member| read.on(member));
    if result == Err(Errno::AGAIN) && count > 0 && members.has_idle() {
        drop(members);
        // An endpoint may have come and gone since, and left entries behind.
        let is_spent = |member: &Member| {
            if result == Err(Errno::AGAIN) {
                result = read.on(member);
            }
            result == Err(Errno::AGAIN)
        };
        // SAFETY: the caller's promise.
        unsafe { tap.retire(fan, is_spent) };
    }
    result
}

/// A blocking read: `block` is the provider's own, for the time that it is given.
///
/// # Safety
/// As [`take`].
unsafe fn wait<B: Call>(
    tap: &Tap,
    count: usize,
    timeout: c_int,
    read: impl Call,
    block: impl Fn(c_int) -> B,
) -> Result<usize> {
    let deadline = Deadline::after(timeout);
    loop {
        // SAFETY: the caller's promise.
        unsafe {
            let fan = match tap.course(true) {
                Course::Alarm => return Err(Errno::ACCES),
                Course::Fan(fan) if tap.home.can_block => fan,
                Course::Fan(_) => return Err(Errno::NOSYS),
                Course::Plain => return block(deadline.millis()).on(&tap.home),
            };
            match take_from(tap, fan, count, &read) {
                Err(Errno::AGAIN) if !fan.take_signal() && !deadline.has_passed() => {}
                result => return result,
            }
            tap.sleep(fan, deadline.left());
        }
    }
}

macro_rules! reads {
    ($($read:ident, $blocking:ident($($argument:ident: $type:ty)?);)*) => {$(
        unsafe extern "C" fn $read(
            queue: *mut sys::fid_cq,
            buffer: *mut c_void,
            count: usize,
            $($argument: $type)?
        ) -> isize {
            // SAFETY: `take_from` borrows the tap for as long as it is set.
            if let Some(Ok((ops, home))) = unsafe { INSIDE.get().as_ref() }.map(|tap| tap.home.queue())
                && let Some(read) = ops.$read.filter(|_| home == queue)
            {
                // SAFETY: the provider is calling itself.
                return unsafe { read(queue, buffer, count $(, $argument)?) };
            }
            // SAFETY: the arguments pass unchanged to the lower provider's own call.
            guard_count(|| unsafe {
                let tap = super::of(queue)?;
                let count = take(tap, count, |ops: &sys::fi_ops_cq, queue| {
                    call!(ops.$read, queue, buffer, count $(, $argument)?)
                })?;
                without_hidden(tap, buffer, count)
            })
        }

        unsafe extern "C" fn $blocking(
            queue: *mut sys::fid_cq,
            buffer: *mut c_void,
            count: usize,
            $($argument: $type,)?
            condition: *const c_void,
            timeout: c_int,
        ) -> isize {
            // SAFETY: the arguments pass unchanged to the lower provider's own calls.
            guard_count(|| unsafe {
                let read = |ops: &sys::fi_ops_cq, queue| {
                    call!(ops.$read, queue, buffer, count $(, $argument)?)
                };
                wait(super::of(queue)?, count, timeout, read, |timeout| {
                    move |ops: &sys::fi_ops_cq, queue| {
                        call!(ops.$blocking, queue, buffer, count $(, $argument)?, condition, timeout)
                    }
                })
            })
        }
    )*};
}

reads! {
    read, sread();
    readfrom, sreadfrom(sources: *mut sys::fi_addr_t);
}

unsafe extern "C" fn readerr(
    queue: *mut sys::fid_cq,
    entry: *mut sys::fi_cq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: the arguments pass unchanged to the lower provider's own call.
    guard_count(|| unsafe {
        let tap = super::of(queue)?;
        let read = |ops: &sys::fi_ops_cq, queue| call!(ops.readerr, queue, entry, flags);
        let count = match &tap.fan {
            Some(fan) => fan.members(&tap.home).first(|member| read.on(member)),
            None => read.on(&tap.home),
        }?;
        // A connection that ends flushes injected and incoming writes, which have no context, and
        // rxm would follow the null. Told that the read failed, it passes the error on.
        let context = (*entry).op_context;
        if tap.resting.is_some() && (context.is_null() || tap.take_hidden(context)) {
            return Err(Errno::CANCELED);
        }
        Ok(count)
    })
}

unsafe extern "C" fn signal(queue: *mut sys::fid_cq) -> c_int {
    // SAFETY: libfabric passes an open object.
    guard(|| unsafe {
        let tap = super::of(queue)?;
        if let Some(fan) = &tap.fan {
            fan.signal();
            fan.ring();
        }
        call!(tap.home.queue()?.0.signal, queue).map(drop)
    })
}

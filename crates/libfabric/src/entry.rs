//! Defines the functions that C calls, so that no panic can unwind out of one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Errno, Result};

/// Defines `unsafe extern "C"` functions whose bodies give a `Result` and run under [`guard`].
///
/// Each body is an `unsafe` block. It may rely on getting valid arguments for the call whose place
/// in a table it takes, and on the object staying open during that call.
#[macro_export]
macro_rules! entry_points {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident $(<$state:ident: $ops:ident $(, const $flag:ident: bool)?>)?
        ($($argument:ident: $type:ty),* $(,)?) -> $status:ty $body:block
    )*) => {$(
        $(#[$attribute])*
        #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe)]
        $visibility unsafe extern "C" fn $name $(<$state: $ops $(, const $flag: bool)?>)?
        ($($argument: $type),*) -> $status {
            // SAFETY: C's caller keeps the rules of the call, as the macro's documentation says.
            $crate::guard(|| unsafe { $body }) as $status
        }
    )*};
}

/// What a call gives on success: nothing, which C sees as zero, or a count.
pub trait Success {
    fn into_status(self) -> isize;
}

impl Success for () {
    fn into_status(self) -> isize {
        0
    }
}

impl Success for usize {
    #[inline]
    fn into_status(self) -> isize {
        self as isize
    }
}

/// Runs the body of a function that C calls. A panic becomes an error, never an unwind or a zero.
#[inline(always)]
pub fn guard<T: Success>(body: impl FnOnce() -> Result<T>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(success)) => success.into_status(),
        Ok(Err(errno)) if errno.0 > 0 => -errno.0 as isize,
        // A failure whose number was lost must not pass for success or a count.
        _ => -Errno::OTHER.0 as isize,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_an_error_and_never_success() {
        assert_eq!(guard(|| Ok(())), 0);
        assert_eq!(guard::<()>(|| Err(Errno::ACCES)), -13);
        assert_eq!(guard::<()>(|| panic!("a bug")), -256);
        assert_eq!(guard::<usize>(|| panic!("a bug")), -256);
        assert_eq!(guard::<()>(|| Err(Errno(0))), -256);
        assert_eq!(guard::<usize>(|| Err(Errno(-5))), -256);
    }
}

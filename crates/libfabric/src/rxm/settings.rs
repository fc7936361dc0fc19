//! A setting that rxm takes only from the environment.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// The list that was made here. libc forgets it at `setenv` and at exit, and a leak checker would
/// then report it.
#[used]
static OUR_LIST: AtomicPtr<*const c_char> = AtomicPtr::new(ptr::null_mut());

/// Makes rxm's later endpoints send every message either whole or as a large one.
///
/// rxm would send the sizes between in segments. If such a message is truncated, its other segments
/// take later receives (`rxm_process_seg_data`). If its connection ends before the last segment,
/// `rxm_close_conn` loops for ever in 1.17 and crashes in 2.6.
pub fn turn_off_segments() {
    const NAME: &[u8] = b"FI_OFI_RXM_SAR_LIMIT=";
    const SETTING: &CStr = c"FI_OFI_RXM_SAR_LIMIT=0";

    // `setenv` would free the list while another thread may be reading it. So this makes a new one.
    // SAFETY: like `getenv`, which libfabric calls all the time, this relies only on no other thread
    // changing the environment meanwhile. The list ends with a null, and ours is never freed.
    unsafe {
        let list = AtomicPtr::from_ptr(&raw mut environ);
        let mut variables = vec![SETTING.as_ptr()];
        let mut next = list.load(Ordering::Acquire);
        while !next.is_null() && !(*next).is_null() {
            let variable = CStr::from_ptr(*next);
            if variable == SETTING {
                return;
            }
            if !variable.to_bytes().starts_with(NAME) {
                variables.push(*next);
            }
            next = next.add(1);
        }
        variables.push(ptr::null());
        let variables = variables.leak().as_mut_ptr();
        OUR_LIST.store(variables, Ordering::Relaxed);
        list.store(variables, Ordering::Release);
    }
}

//! The calls into the program that has loaded the plugin. See `spank(8)`.

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_long, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{io, ptr};

pub type Handle = *mut c_void;

const S_JOB_ID: c_int = 2;
const S_JOB_ENV: c_int = 10;

unsafe extern "C" {
    safe fn slurm_api_version() -> c_long;
    fn spank_get_item(handle: Handle, item: c_int, ...) -> c_int;
    fn spank_setenv(
        handle: Handle,
        name: *const c_char,
        value: *const c_char,
        overwrite: c_int,
    ) -> c_int;
    fn spank_unsetenv(handle: Handle, name: *const c_char) -> c_int;
}

pub fn api_version() -> u32 {
    ((slurm_api_version() >> 16) & 0xff) as u32
}

/// The path by which Slurm has loaded this plugin.
pub fn plugin_path() -> io::Result<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `info` has room for the answer, and is read only if there is one. The name in it lasts as
    // long as the plugin is loaded.
    unsafe {
        if libc::dladdr(plugin_path as *const c_void, info.as_mut_ptr()) == 0 {
            return Err(io::Error::other("the loader does not know the plugin's path"));
        }
        Ok(OsStr::from_bytes(CStr::from_ptr(info.assume_init().dli_fname).to_bytes()).into())
    }
}

/// The task that is about to be run.
pub struct Task(Handle);

impl Task {
    /// # Safety
    ///
    /// `handle` must be that of a call which is under way, and which outlasts the result.
    pub unsafe fn new(handle: Handle) -> Self {
        Self(handle)
    }

    pub fn job_number(&self) -> io::Result<u32> {
        let mut number = 0_u32;
        // SAFETY: This item takes a `uint32_t *`.
        check(unsafe { spank_get_item(self.0, S_JOB_ID, &raw mut number) }).map(|()| number)
    }

    pub fn environment(&self) -> io::Result<Vec<(OsString, OsString)>> {
        let mut next: *const *const c_char = ptr::null();
        // SAFETY: This item takes a `char ***`.
        check(unsafe { spank_get_item(self.0, S_JOB_ENV, &raw mut next) })?;
        let mut variables = Vec::new();
        // SAFETY: It is an array of C strings that ends with a null pointer, and only `set` changes it.
        unsafe {
            while let Some(entry) = next.as_ref().filter(|entry| !entry.is_null()) {
                let mut parts = CStr::from_ptr(*entry).to_bytes().splitn(2, |byte| *byte == b'=');
                let mut part = || parts.next().map(|part| OsStr::from_bytes(part).to_owned());
                variables.extend(part().zip(part()));
                next = next.add(1);
            }
        }
        Ok(variables)
    }

    /// Sets a variable, or with `None` removes it.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> io::Result<()> {
        let (name, value) = (CString::new(name)?, value.map(CString::new).transpose()?);
        // SAFETY: These are C strings, which Slurm copies.
        check(unsafe {
            match &value {
                Some(value) => spank_setenv(self.0, name.as_ptr(), value.as_ptr(), 1),
                None => spank_unsetenv(self.0, name.as_ptr()),
            }
        })
    }
}

fn check(status: c_int) -> io::Result<()> {
    if status != 0 {
        return Err(io::Error::other(format!(
            "Slurm refused access to the task, with error {status}"
        )));
    }
    Ok(())
}

//! A shared library that stays loaded until the process ends. Errors are the loader's messages.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::path::Path;

use libloading::os::unix;

pub struct Library(ManuallyDrop<unix::Library>);

impl Library {
    /// Loads a path or a name. `scope` is `RTLD_LOCAL` or `RTLD_GLOBAL`.
    pub fn open(path: &Path, scope: c_int) -> Result<Self, String> {
        // SAFETY: running the library's constructors is part of the test, in a process of its own.
        let library = unsafe { unix::Library::open(Some(path), unix::RTLD_NOW | scope) };
        Ok(Self(ManuallyDrop::new(library.map_err(|why| why.to_string())?)))
    }

    /// # Safety
    /// `T` is a pointer to the type of the symbol `name`.
    pub unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T, String> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.0.get::<T>(name.as_bytes()) };
        Ok(*symbol.map_err(|why| why.to_string())?)
    }
}

//! The plugin's entry points. They pass each call to the layer that it is for.

mod domain;
mod fabric;
mod getinfo;
mod interfaces;

use std::ffi::CStr;

use libfabric::provider::{ProviderOps, Query};
use libfabric::{Context, Errno, Exported, Info, Result, guard, library, sys};

use crate::{settings, thread};

struct Authkey;

impl ProviderOps for Authkey {
    const NAME: &CStr = settings::PROVIDER_NAME;

    fn init() -> Result<u32> {
        settings::define();
        let number = |digits: &str| digits.parse().map_err(|_| Errno::OTHER);
        Ok(library::api(
            number(env!("CARGO_PKG_VERSION_MAJOR"))?,
            number(env!("CARGO_PKG_VERSION_MINOR"))?,
        ))
    }

    fn get_info(query: &Query<'_>) -> Result<Vec<Info>> {
        getinfo::answer(query)
    }

    fn open_fabric(
        name: &CStr,
        api_version: u32,
        context: Context,
    ) -> Result<Exported<sys::fid_fabric>> {
        fabric::open(name, api_version, context)
    }
}

#[expect(unsafe_code, reason = "libfabric looks a plugin's entry point up by this name")]
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut sys::fi_provider {
    // SAFETY: libfabric calls this function while it loads its providers.
    unsafe { libfabric::provider::register::<Authkey>() }
}

/// This runs at exit, after the application's own handlers and before libfabric's destructor. The
/// provider's `cleanup` would be too late, because libfabric has torn down the cores by then.
#[expect(unsafe_code, reason = "only a link section gives this place in the order of exit")]
#[unsafe(link_section = ".fini_array")]
#[used]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        guard(|| {
            thread::stop_all();
            Ok(())
        });
    }
    at_exit
};

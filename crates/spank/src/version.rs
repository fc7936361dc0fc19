//! Lets one build of the plugin load in every release of Slurm.
//!
//! Slurm loads only a plugin that names its own release, so each upgrade of Slurm would stop all jobs
//! until the plugin was built again. This plugin shares no struct with Slurm, and its four functions
//! of Slurm's are the same from 22.05 to 26.05. So it names whichever release loads it.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::slurm;

#[unsafe(export_name = "plugin_version")]
static VERSION: AtomicU32 = AtomicU32::new(0);

/// Slurm reads the version before it calls anything, so the dynamic loader has to run this.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = name_running_release;

extern "C" fn name_running_release() {
    let (year, month) = release(slurm::api_version());
    VERSION.store((year << 16) | (month << 8), Ordering::Relaxed);
}

/// The API's version grows by one with each release. Since 23.11 there is one each May and November.
const fn release(api_version: u32) -> (u32, u32) {
    match api_version {
        ..=38 => (22, 5),
        39 => (23, 2),
        _ => (23 + (api_version - 39) / 2, if api_version.is_multiple_of(2) { 11 } else { 5 }),
    }
}

const _: () = assert!(matches!(
    [release(40), release(41), release(42), release(45)],
    [(23, 11), (24, 5), (24, 11), (26, 5)]
));

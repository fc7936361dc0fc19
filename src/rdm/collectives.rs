//! rxm takes its collectives from other providers, which `FI_PROVIDER` hides unless it lists them.

use std::env;

use libfabric::{Errno, library};

use crate::log;

/// Without rxm's own helper, libfabric 2 reports success but opens no domain. A program on the bare
/// stack crashes there.
pub fn missing_helper() -> Errno {
    let why = "FI_PROVIDER hides the provider that ofi_rxm needs for FI_COLLECTIVE";
    log::error(Errno::NOSYS, format_args!("{why}; {}", remedy()))
}

/// Without the offload provider, rxm does the work itself and says nothing.
pub fn report_hidden_offload() {
    if let (Some(offload), Ok(filter)) = (offload(), env::var("FI_PROVIDER"))
        && hides(&filter, &offload)
    {
        let why = "collectives are not offloaded, since FI_PROVIDER hides";
        log::once(format_args!("{why} {offload:?}; {}", remedy()));
    }
}

fn offload() -> Option<String> {
    library::offload_provider()?.into_string().ok()
}

fn remedy() -> String {
    let offload = offload().map(|name| format!(",{}", name.escape_debug())).unwrap_or_default();
    format!("set FI_PROVIDER=authkey,off_coll{offload}")
}

fn hides(filter: &str, provider: &str) -> bool {
    let lists = |names: &str| names.split(',').any(|name| name.eq_ignore_ascii_case(provider));
    filter.strip_prefix('^').map_or(!filter.is_empty() && !lists(filter), lists)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_hides_what_it_omits_or_excludes() {
        for filter in ["authkey", "authkey,off_xy", "^shm,off_x"] {
            assert!(hides(filter, "off_x"), "{filter}");
        }
        for filter in ["", "authkey,OFF_X", "^shm"] {
            assert!(!hides(filter, "off_x"), "{filter}");
        }
    }
}

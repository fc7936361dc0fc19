//! Which methods this process accepts.

use authkey_io::site;
use authkey_proto::{Method, Methods};

use super::missing;
use crate::abi::Result;
use crate::{report, settings};

/// Those that the environment lists and the site permits.
pub fn listed(has_key_file: bool) -> Result<Methods> {
    let site = site::Config::load().map_err(missing)?;
    let asked: Methods = match settings::METHODS.get() {
        Some(list) => list
            .to_string_lossy()
            .parse()
            .map_err(|why| missing(format_args!("FI_AUTHKEY_METHODS: {why}")))?,
        None if has_key_file => Method::Key.into(),
        None => Method::Tpm.into(),
    };
    let methods = site.permitted(asked).map_err(missing)?;
    if methods != asked {
        report::once(format_args!(
            "warning: FI_AUTHKEY_METHODS lists {asked}, but minimum_method in {} leaves {methods}",
            site::PATH
        ));
    }
    if methods.contains(Method::None) {
        report::once("warning: FI_AUTHKEY_METHODS lists none, so anyone can connect without proof");
    }
    Ok(methods)
}

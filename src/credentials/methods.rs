//! Which methods this process accepts.

use authkey_proto::{Method, Methods};

use super::missing;
use crate::abi::Result;
use crate::{report, settings};

pub fn listed(has_key_file: bool) -> Result<Methods> {
    let methods: Methods = match settings::METHODS.get() {
        Some(list) => list
            .to_string_lossy()
            .parse()
            .map_err(|why| missing(format_args!("FI_AUTHKEY_METHODS: {why}")))?,
        None if has_key_file => Method::Key.into(),
        None => Method::Tpm.into(),
    };
    if methods.contains(Method::None) {
        report::once("warning: FI_AUTHKEY_METHODS lists none, so anyone can connect without proof");
    }
    Ok(methods)
}

//! `fi_getinfo`, which gives what the lower providers offer under our name.

use std::env;
use std::ffi::CStr;

use libfabric::library::{CORE_ONLY, INCLUDE_HIDDEN};
use libfabric::provider::Query;
use libfabric::{Errno, Info, InfoRef, Result, sys};

use super::interfaces;
use crate::core_provider::{self, Core};
use crate::rdm::rxm;
use crate::{auth_key, settings};

pub fn answer(query: &Query<'_>) -> Result<Vec<Info>> {
    // A utility provider may run on this one only when we have asked it to. On its own it would
    // retry denials for ever.
    let is_from_utility = query.flags & CORE_ONLY != 0;
    let is_visible = if is_from_utility { rxm::is_caller() } else { selects_us(query.hints) };
    if !is_visible || query.hints.is_some_and(|hints| auth_key::of_endpoint(hints).is_err()) {
        return Err(Errno::NODATA);
    }
    let core = Core::get()?;
    let ordered = |mut entries| {
        if !is_from_utility {
            interfaces::order(&mut entries, core.quirks.needs_one_interface);
        }
        entries
    };
    let mut entries = match query.hints.map_or(sys::FI_EP_UNSPEC, InfoRef::endpoint_type) {
        sys::FI_EP_UNSPEC if is_from_utility => msg_offers(core, query)?,
        sys::FI_EP_MSG => ordered(msg_offers(core, query)?),
        sys::FI_EP_RDM => ordered(rdm_offers(core, query)?),
        sys::FI_EP_UNSPEC => {
            let mut entries = ordered(rdm_offers(core, query).unwrap_or_default());
            entries.extend(ordered(msg_offers(core, query).unwrap_or_default()));
            entries
        }
        // Datagrams have no connection to authorize.
        _ => Vec::new(),
    };
    for entry in &mut entries {
        // libfabric fills in our name.
        entry.set_provider(None)?;
        entry.set_keys(query.hints)?;
        entry.set_handle(query.hints.and_then(InfoRef::handle));
    }
    if entries.is_empty() { Err(Errno::NODATA) } else { Ok(entries) }
}

/// Merely being installed must not change which provider a program picks.
fn selects_us(hints: Option<InfoRef<'_>>) -> bool {
    let names_us = |list: &[u8], separator: u8| {
        let mut names = list.split(|byte| *byte == separator);
        !list.starts_with(b"^")
            && names.any(|name| name.eq_ignore_ascii_case(settings::PROVIDER_NAME.to_bytes()))
    };
    hints.is_some_and(|hints| names_us(hints.provider().to_bytes(), b';'))
        || env::var_os("FI_PROVIDER").is_some_and(|list| names_us(list.as_encoded_bytes(), b','))
}

fn msg_offers(core: &Core, query: &Query<'_>) -> Result<Vec<Info>> {
    let mut entries = ask(query, &core.name, sys::FI_EP_MSG, CORE_ONLY | INCLUDE_HIDDEN)
        .inspect_err(|_| core.report_if_older_than(query.version))?;
    entries.retain(|entry| core_provider::can_be_protected(entry.view()));
    if let Some(opening) = rxm::opening() {
        for entry in &mut entries {
            opening.adjust(entry, &core.quirks);
        }
    }
    Ok(entries)
}

fn rdm_offers(core: &Core, query: &Query<'_>) -> Result<Vec<Info>> {
    let mut entries =
        rxm::call(None, || ask(query, core.quirks.rxm_query_stack, sys::FI_EP_RDM, 0))?;
    // With `FI_OFI_RXM_ENABLE_PASSTHRU` rxm also offers to leave all its work to a shared context.
    entries.retain(|entry| entry.view().protocol() != sys::FI_PROTO_RXM_TCP);
    Ok(entries)
}

fn ask(
    query: &Query<'_>,
    provider: &CStr,
    endpoint_type: sys::fi_ep_type,
    flags: u64,
) -> Result<Vec<Info>> {
    let mut hints = match query.hints {
        Some(hints) => hints.addressed_to(provider)?,
        None => Info::accepting_anything(query.version)?.view().addressed_to(provider)?,
    };
    hints.set_endpoint_type(endpoint_type);
    hints.query(query.version, query.node, query.service, query.flags | flags)
}

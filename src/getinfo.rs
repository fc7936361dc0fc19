//! `fi_getinfo`: what the lower stack offers, under our name.

use std::ffi::CStr;

use crate::abi::{CORE_ONLY, Errno, INCLUDE_HIDDEN, Info, InfoRef, Result, sys};
use crate::gate::core;
use crate::{facade, interfaces, keys, provider};

/// How many buffers rxm posts for each connection on tcp, which holds further messages back until
/// one is free. rxm replaces each as soon as it is filled.
const TCP_RECEIVES: usize = 4;

/// The arguments of `fi_getinfo`.
pub struct Query<'a> {
    pub version: u32,
    pub node: Option<&'a CStr>,
    pub service: Option<&'a CStr>,
    pub flags: u64,
    pub hints: Option<InfoRef<'a>>,
}

impl Query<'_> {
    pub fn answer(&self) -> Result<Vec<Info>> {
        // A utility provider may layer on the gate only when the facade asked it to. On its own it
        // would retry denials for ever.
        let visible = match self.flags & CORE_ONLY {
            0 => self.selects_us(),
            _ => facade::beneath().is_some(),
        };
        if !visible || self.hints.is_some_and(|hints| keys::of_endpoint(hints).is_err()) {
            return Err(Errno::NODATA);
        }
        let ordered = |mut entries| {
            if self.flags & CORE_ONLY == 0 {
                interfaces::order(&mut entries);
            }
            entries
        };
        let mut entries = match self.hints.map_or(sys::FI_EP_UNSPEC, InfoRef::endpoint_type) {
            sys::FI_EP_UNSPEC | sys::FI_EP_MSG if self.flags & CORE_ONLY != 0 => {
                self.connected()?
            }
            sys::FI_EP_MSG => ordered(self.connected()?),
            sys::FI_EP_RDM => ordered(self.reliable()?),
            sys::FI_EP_UNSPEC => {
                let kinds = [self.reliable(), self.connected()];
                kinds.into_iter().flatten().flat_map(ordered).collect()
            }
            // Datagrams have no connection to authorize.
            _ => Vec::new(),
        };
        for entry in &mut entries {
            // libfabric fills in our name.
            entry.set_provider(None)?;
            entry.set_keys(self.hints)?;
            entry.set_handle(self.hints.and_then(InfoRef::handle));
        }
        if entries.is_empty() { Err(Errno::NODATA) } else { Ok(entries) }
    }

    /// Merely being installed must not change which provider a program picks.
    fn selects_us(&self) -> bool {
        let names_us = |list: &[u8], separator: u8| {
            !list.starts_with(b"^")
                && list
                    .split(|byte| *byte == separator)
                    .any(|name| name.eq_ignore_ascii_case(provider::NAME.to_bytes()))
        };
        self.hints.is_some_and(|hints| names_us(hints.provider().to_bytes(), b';'))
            || std::env::var_os("FI_PROVIDER")
                .is_some_and(|list| names_us(list.as_encoded_bytes(), b','))
    }

    fn connected(&self) -> Result<Vec<Info>> {
        let mut entries = self
            .ask(core::name()?, sys::FI_EP_MSG, CORE_ONLY | INCLUDE_HIDDEN)
            .inspect_err(|_| core::report_if_older_than(self.version))?;
        entries.retain(|entry| core::can_be_gated(entry.view()));
        if facade::beneath().is_some_and(|context| context.sentry.is_some()) && facade::is_lean() {
            for receive in entries.iter_mut().map(Info::rx_attr) {
                receive.size = receive.size.min(TCP_RECEIVES);
            }
        }
        Ok(entries)
    }

    fn reliable(&self) -> Result<Vec<Info>> {
        let stack = facade::stack()?;
        facade::call_rxm(Default::default(), || self.ask(stack, sys::FI_EP_RDM, 0))
    }

    fn ask(
        &self,
        provider: &CStr,
        endpoint_type: sys::fi_ep_type,
        flags: u64,
    ) -> Result<Vec<Info>> {
        let mut hints = match self.hints {
            Some(hints) => hints.duplicate()?,
            None => Info::accepting_anything(self.version)?,
        };
        hints.set_provider(Some(provider))?;
        hints.set_keys(None)?;
        hints.ep_attr().type_ = endpoint_type;
        hints.query(self.version, self.node, self.service, self.flags | flags)
    }
}

//! Reads the TPM's non-volatile memory.

use std::ops::RangeInclusive;

use tss_esapi::Context;
use tss_esapi::constants::CapabilityType;
use tss_esapi::handles::{NvIndexHandle, NvIndexTpmHandle, TpmHandle};
use tss_esapi::interface_types::resource_handles::NvAuth;
use tss_esapi::structures::CapabilityData;

use crate::error::{During, Error};
use crate::keys::BY_PASSWORD;

/// Every TPM can read this much at once. Asking for its limit fails in tss-esapi 7.7 on a TPM of
/// specification 1.83, whose answer has a property that the crate does not know.
const CHUNK_LEN: usize = 512;
const MAX_INDEXES: u32 = 32;

/// Those of `wanted` that exist. They are listed first, because libtss2 prints an error when asked
/// for one that is absent.
pub(crate) fn list(
    context: &mut Context,
    wanted: RangeInclusive<u32>,
) -> Result<Vec<NvIndexTpmHandle>, Error> {
    let count = MAX_INDEXES.min(wanted.end() - wanted.start() + 1);
    let (listed, _) = context
        .get_capability(CapabilityType::Handles, *wanted.start(), count)
        .during("list its certificates")?;
    let CapabilityData::Handles(handles) = listed else {
        return Err(Error::Unusable("list of handles"));
    };
    let index = |handle: &TpmHandle| match *handle {
        TpmHandle::NvIndex(index) if wanted.contains(&index.into()) => Some(index),
        _ => None,
    };
    Ok(handles.iter().filter_map(index).collect())
}

/// The first `limit` bytes of the `wanted` indexes together. One that was never written, or that only
/// the firmware may read, counts as empty.
pub(crate) fn read(
    context: &mut Context,
    wanted: RangeInclusive<u32>,
    limit: usize,
) -> Result<Vec<u8>, Error> {
    let mut all = Vec::new();
    for index in list(context, wanted)? {
        all.extend(read_index(context, index, limit - all.len()).during("read its certificates")?);
    }
    Ok(all)
}

fn read_index(
    context: &mut Context,
    index: NvIndexTpmHandle,
    limit: usize,
) -> tss_esapi::Result<Vec<u8>> {
    let handle = NvIndexHandle::from(context.tr_from_tpm_public(index.into())?);
    let (public, _) = context.nv_read_public(handle)?;
    let (attributes, mut bytes) = (public.attributes(), Vec::new());
    let auth = if attributes.owner_read() { NvAuth::Owner } else { NvAuth::NvIndex(handle) };
    let is_readable = attributes.written()
        && !attributes.read_locked()
        && (attributes.owner_read() || attributes.auth_read());
    let len = if is_readable { public.data_size().min(limit) } else { 0 };
    for offset in (0..len).step_by(CHUNK_LEN) {
        let size = CHUNK_LEN.min(len - offset);
        let read =
            |context: &mut Context| context.nv_read(auth, handle, size as u16, offset as u16);
        bytes.extend(context.execute_with_session(BY_PASSWORD, read)?.iter().take(size));
    }
    context.tr_close(&mut handle.into())?;
    Ok(bytes)
}

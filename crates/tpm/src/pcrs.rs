//! Reading the SHA-256 bank of PCRs.

use authkey_trust::boot::PcrSelection;
use tss_esapi::Context;
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::structures::{PcrSelectionList, PcrSlot};

use crate::error::{During, Error};

/// The most that `TPM2_PCR_Read` returns.
const PER_READ: usize = 8;

pub(crate) fn list(indexes: impl Iterator<Item = u8>) -> tss_esapi::Result<PcrSelectionList> {
    let slots: Vec<_> =
        indexes.map(|index| PcrSlot::try_from(1_u32 << index)).collect::<Result<_, _>>()?;
    PcrSelectionList::builder().with_selection(HashingAlgorithm::Sha256, &slots).build()
}

/// The values in ascending order of PCR. They need not all be from one moment.
pub(crate) fn read(context: &mut Context, selection: PcrSelection) -> Result<Vec<[u8; 32]>, Error> {
    let indexes: Vec<_> = selection.indexes().collect();
    let mut values = Vec::new();
    while values.len() < indexes.len() {
        let (_, _, digests) = list(indexes[values.len()..].iter().copied().take(PER_READ))
            .and_then(|list| context.pcr_read(list))
            .during("read its PCRs")?;
        if digests.is_empty() {
            return Err(Error::NoSha256Bank);
        }
        for digest in digests.value() {
            values.push(digest.value().try_into().map_err(|_| Error::Unusable("PCR value"))?);
        }
    }
    Ok(values)
}

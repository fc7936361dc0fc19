//! What a node's PCRs held.

use authkey_proto::{Format, FormatError};
use serde::{Deserialize, Serialize};

use super::PcrSelection;

/// PCR values that a node's TPM vouched for.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct PcrValues {
    selection: PcrSelection,
    values: Vec<[u8; 32]>,
}

#[derive(Deserialize)]
struct Unchecked(PcrSelection, Vec<[u8; 32]>);

impl TryFrom<Unchecked> for PcrValues {
    type Error = &'static str;

    fn try_from(Unchecked(selection, values): Unchecked) -> Result<Self, Self::Error> {
        Self::new(selection, &values).ok_or("a boot state needs one value for each PCR")
    }
}

impl PcrValues {
    const FORMAT: Format = Format { name: "boot state", tag: *b"AKBS", version: 1, max_len: 1024 };

    /// Needs one value for each PCR, in ascending order.
    pub fn new(selection: PcrSelection, values: &[[u8; 32]]) -> Option<Self> {
        (values.len() == selection.indexes().count())
            .then(|| Self { selection, values: values.into() })
    }

    pub fn selection(&self) -> PcrSelection {
        self.selection
    }

    /// Each PCR's number and value, in ascending order.
    pub fn values(&self) -> impl Iterator<Item = (u8, [u8; 32])> {
        self.selection.indexes().zip(self.values.iter().copied())
    }

    /// The PCRs that nothing has extended: all zeros, or all ones without a dynamic launch.
    pub fn unmeasured(&self) -> Vec<u8> {
        self.values()
            .filter(|(_, value)| [[0; 32], [0xff; 32]].contains(value))
            .map(|(index, _)| index)
            .collect()
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>, FormatError> {
        Self::FORMAT.encode(self)
    }

    /// Decodes a state. It is not signed: read it only from the authority's own storage.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FormatError> {
        Self::FORMAT.decode(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_state_has_one_value_for_each_pcr() {
        let stored = |mask: u8| [&b"AKBS\x01"[..], &[mask, 1], &[9; 32]].concat();
        let state = PcrValues::from_bytes(&stored(0b100)).unwrap();
        assert_eq!(state.values().collect::<Vec<_>>(), [(2, [9; 32])]);
        assert_eq!(state.to_bytes().unwrap(), stored(0b100));
        assert_eq!(PcrValues::from_bytes(&stored(0b101)), Err(PcrValues::FORMAT.malformed()));
    }
}

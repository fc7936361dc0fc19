//! Sets of PCRs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const LAST: u8 = 23;

/// A non-empty set of PCRs of the SHA-256 bank, none of which software can reset.
///
/// Anyone may reset 16 and 23, and an operating system at locality 2 may reset 20 to 22. Only a
/// dynamic launch by the processor resets 17 to 19, so those are allowed.
#[derive(Clone, Copy, Eq, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct PcrSelection(u32);

impl PcrSelection {
    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The PCRs' numbers, in ascending order.
    pub fn indexes(self) -> impl Iterator<Item = u8> {
        (0..32).filter(move |index| self.0 & (1 << index) != 0)
    }
}

/// PCRs 0 to 7, which the firmware extends.
impl Default for PcrSelection {
    fn default() -> Self {
        Self(0xff)
    }
}

/// Bit `n` stands for PCR `n`.
impl TryFrom<u32> for PcrSelection {
    type Error = BadPcrSelection;

    fn try_from(mask: u32) -> Result<Self, BadPcrSelection> {
        if mask == 0 || mask >> LAST > 1 {
            return Err(BadPcrSelection::Syntax);
        }
        match Self(mask).indexes().find(|index| matches!(index, 16 | 20..)) {
            Some(index) => Err(BadPcrSelection::Resettable(index)),
            None => Ok(Self(mask)),
        }
    }
}

impl From<PcrSelection> for u32 {
    fn from(selection: PcrSelection) -> Self {
        selection.0
    }
}

impl FromStr for PcrSelection {
    type Err = BadPcrSelection;

    fn from_str(text: &str) -> Result<Self, BadPcrSelection> {
        let index = |text: &str| text.trim().parse().ok().filter(|index: &u8| *index <= LAST);
        let mut mask = 0_u32;
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            match (index(first), index(last)) {
                (Some(first), Some(last)) if first <= last => mask |= (2 << last) - (1 << first),
                _ => return Err(BadPcrSelection::Syntax),
            }
        }
        mask.try_into()
    }
}

impl fmt::Display for PcrSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indexes: Vec<_> = self.indexes().collect();
        let runs = indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for PcrSelection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Why a list of PCRs was refused.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum BadPcrSelection {
    #[error("not a list of PCRs; give numbers up to {LAST} and ranges, such as 0,2,4-7")]
    Syntax,
    #[error("software can reset PCR {0}, so it proves nothing; choose among 0-15 and 17-19")]
    Resettable(u8),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_and_written() {
        let parse = |text: &str| text.parse::<PcrSelection>().unwrap();
        assert_eq!(parse("0,2,4-7").indexes().collect::<Vec<_>>(), [0, 2, 4, 5, 6, 7]);
        assert_eq!(parse("7, 4-6,0,5,17-19").to_string(), "0,4-7,17-19");
        assert_eq!(parse("0-3").union(parse("3-7")), PcrSelection::default());
        for text in ["", ",", "1,", "-1", "7-4", "1-2-3", "24", "0-255", "256", "seven"] {
            assert_eq!(text.parse::<PcrSelection>(), Err(BadPcrSelection::Syntax), "{text}");
        }
        for (text, index) in [("0-17", 16), ("20", 20), ("21", 21), ("22", 22), ("7,23", 23)] {
            assert_eq!(text.parse::<PcrSelection>(), Err(BadPcrSelection::Resettable(index)));
        }
    }

    #[test]
    fn decoding_checks_as_parsing_does() {
        let decode = |mask: u32| postcard::from_bytes(&postcard::to_allocvec(&mask).unwrap()).ok();
        assert_eq!(decode(0xff), Some(PcrSelection::default()));
        for mask in [0, 1 << 16, 1 << 23, 1 << 24, 1 << 31] {
            assert_eq!(decode(mask), None);
        }
    }
}

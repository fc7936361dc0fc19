//! The states that a site allows.

use std::fmt;

use super::{PcrSelection, PcrValues};

/// Named states, any one of which a node may be in. With none, every state is allowed.
#[derive(Clone, Debug, Default)]
pub struct BootPolicy {
    allowed: Vec<(String, PcrValues)>,
}

impl BootPolicy {
    /// The PCRs to ask a node for, or `None` if there is no policy.
    pub fn selection(&self) -> Option<PcrSelection> {
        self.allowed.iter().map(|(_, state)| state.selection()).reduce(PcrSelection::union)
    }

    /// Passes if `state` has all the values of one allowed state.
    pub fn check(&self, state: &PcrValues) -> Result<(), Mismatch> {
        let differences = self.allowed.iter().map(|(name, allowed)| {
            let missing = allowed.values().filter(|pcr| !state.values().any(|held| held == *pcr));
            (name, missing.map(|(index, _)| index).collect::<Vec<_>>())
        });
        match differences.min_by_key(|(_, pcrs)| pcrs.len()) {
            Some((name, pcrs)) if !pcrs.is_empty() => Err(Mismatch { closest: name.clone(), pcrs }),
            _ => Ok(()),
        }
    }
}

impl FromIterator<(String, PcrValues)> for BootPolicy {
    fn from_iter<I: IntoIterator<Item = (String, PcrValues)>>(allowed: I) -> Self {
        Self { allowed: allowed.into_iter().collect() }
    }
}

/// A node is in none of the allowed states.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Mismatch {
    /// The first of the allowed states from which the fewest PCRs differ.
    pub closest: String,
    /// Those PCRs, in ascending order.
    pub pcrs: Vec<u8>,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pcrs: Vec<_> = self.pcrs.iter().map(|index| format!("PCR {index}")).collect();
        let verb = if pcrs.len() == 1 { "differs" } else { "differ" };
        write!(f, "{} {verb} from the closest allowed state {:?}", pcrs.join(", "), self.closest)
    }
}

impl std::error::Error for Mismatch {}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(selection: &str, values: &[u8]) -> PcrValues {
        let values: Vec<_> = values.iter().map(|&byte| [byte; 32]).collect();
        PcrValues::new(selection.parse().unwrap(), &values).unwrap()
    }

    fn policy(old: PcrValues, new: PcrValues) -> BootPolicy {
        [("old".into(), old), ("new".into(), new)].into_iter().collect()
    }

    #[test]
    fn states_do_not_mix() {
        let policy = policy(state("0,4,7", &[1, 1, 1]), state("0,4,7", &[2, 2, 2]));
        let check = |values| policy.check(&state("0,4,7", values)).map_err(|why| why.to_string());
        assert_eq!(check(&[1, 1, 1]), Ok(()));
        assert_eq!(check(&[2, 2, 2]), Ok(()));
        assert_eq!(
            check(&[2, 2, 1]).unwrap_err(),
            r#"PCR 7 differs from the closest allowed state "new""#
        );
        assert_eq!(
            check(&[1, 2, 3]).unwrap_err(),
            r#"PCR 4, PCR 7 differ from the closest allowed state "old""#
        );
    }

    #[test]
    fn each_state_is_checked_on_its_own_pcrs() {
        let policy = policy(state("0,7", &[1, 1]), state("0,9", &[2, 2]));
        assert_eq!(policy.selection(), "0,7,9".parse().ok());
        assert_eq!(policy.check(&state("0,7,9", &[2, 5, 2])), Ok(()));
        assert_eq!(policy.check(&state("0,8", &[2, 2])).unwrap_err().pcrs, [9]);
    }

    #[test]
    fn no_states_is_no_policy() {
        assert_eq!(BootPolicy::default().selection(), None);
        assert_eq!(BootPolicy::default().check(&state("0", &[1])), Ok(()));
    }
}

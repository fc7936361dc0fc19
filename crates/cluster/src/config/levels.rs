//! How far authkey is rolled out in a partition, and what a step may choose.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Off,
    /// Nothing in a job changes, and its traffic is judged.
    Observe,
    /// MPI is made to use authkey, and the user is told when data goes around it.
    Protect,
    /// A step whose data goes around it is also ended.
    Require,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&authkey_audit::name_of(self))
    }
}

/// One partition's own settings. What it leaves out is the site's.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PartitionConfig {
    pub level: Option<Level>,
    pub opt_in: Option<bool>,
    pub opt_out: Option<bool>,
}

/// A job's level, and whether its steps may choose a higher or a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Levels {
    pub level: Level,
    pub opt_in: bool,
    pub opt_out: bool,
}

impl Levels {
    /// The variable in which a step names its choice.
    pub const VARIABLE: &str = "AUTHKEY_LEVEL";

    /// Reads the value of [`Self::VARIABLE`].
    pub fn parse_choice(text: &str) -> Option<Level> {
        let mut choices = [Level::Observe, Level::Protect, Level::Require].into_iter();
        choices.find(|level| level.to_string().eq_ignore_ascii_case(text.trim()))
    }

    /// A job whose level is off has no grant, so it can't opt in.
    pub fn allow(self, choice: Level) -> bool {
        choice == self.level
            || if choice < self.level {
                self.opt_out
            } else {
                self.opt_in && self.level > Level::Off
            }
    }

    /// The levels of a job that started with these, now that its partitions have `present`. It takes
    /// the more lenient of each, so that an edit of the configuration ends no running job.
    pub fn relaxed(self, present: Self) -> Self {
        Self {
            level: self.level.min(present.level),
            opt_in: self.opt_in || present.opt_in,
            opt_out: self.opt_out || present.opt_out,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_may_choose_only_in_the_direction_that_the_site_allows() {
        let allowed = |level, opt_in, opt_out| {
            let levels = Levels { level, opt_in, opt_out };
            [" Observe", "protect", "REQUIRE"]
                .map(|text| levels.allow(Levels::parse_choice(text).unwrap()))
        };
        assert_eq!(allowed(Level::Protect, false, false), [false, true, false]);
        assert_eq!(allowed(Level::Protect, true, false), [false, true, true]);
        assert_eq!(allowed(Level::Protect, false, true), [true, true, false]);
        assert_eq!(allowed(Level::Off, true, true), [false; 3]);
        assert_eq!(Levels::parse_choice("off"), None);
    }
}

//! The heads that a node has reported of its audit trail. They show if it rewrites the trail later.

use std::time::{Duration, SystemTime};

use authkey_audit::ChainHead;
use serde::{Deserialize, Serialize};

const HOUR: Duration = Duration::from_secs(60 * 60);
/// One head an hour is kept for `MAX_HOURS`, and then one a day for `MAX_DAYS`.
const MAX_HOURS: u32 = 24;
const MAX_DAYS: u32 = 90;

/// The oldest head comes first. Only the newest is ever replaced, so a node cannot push out what it
/// has reported by reporting more.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AuditHeads(Vec<(SystemTime, ChainHead)>);

impl AuditHeads {
    pub fn into_vec(self) -> Vec<ChainHead> {
        self.0.into_iter().map(|(_, head)| head).collect()
    }

    /// Adds `head`, and describes the break if it does not continue the node's trail.
    pub fn add(&mut self, head: ChainHead, now: SystemTime) -> Option<String> {
        let discontinuity = match self.0.last() {
            Some((_, last)) if last.chain != head.chain => {
                Some(format!("the node began a new trail; its last had {} records", last.seq))
            }
            Some((_, last)) if head.seq <= last.seq && head != *last => {
                Some(format!("the node's trail went back from record {} to {}", last.seq, head.seq))
            }
            _ => None,
        };
        if matches!(self.0[..], [.., (before, _), (last, _)] if last < before + HOUR) {
            self.0.pop();
        }
        self.0.push((now, head));
        let mut last_kept = None;
        self.0.retain(|&(time, _)| {
            let is_new_day = last_kept.is_none_or(|last| last + 24 * HOUR <= time);
            let hours = if is_new_day { MAX_DAYS * 24 } else { MAX_HOURS };
            let keep = now < time + hours * HOUR;
            if keep {
                last_kept = Some(time);
            }
            keep
        });
        discontinuity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(chain: &str, seq: u64) -> ChainHead {
        ChainHead { chain: chain.into(), seq, hash: seq.to_string() }
    }

    #[test]
    fn a_year_of_heads_is_thinned_and_a_flood_displaces_none() {
        let (mut heads, mut now) = (AuditHeads::default(), SystemTime::UNIX_EPOCH);
        for seq in 0..365 * 24 * 4 {
            now += HOUR / 4;
            assert_eq!(heads.add(head("a", seq), now), None);
        }
        assert!(
            (MAX_DAYS..=MAX_DAYS + MAX_HOURS + 2).contains(&(heads.0.len() as u32)),
            "{}",
            heads.0.len()
        );
        let before = heads.0[..heads.0.len() - 1].to_vec();
        for seq in 0..1000 {
            heads.add(head("b", seq), now);
        }
        assert!(heads.0.starts_with(&before) && heads.0.len() <= before.len() + 2);
    }

    #[test]
    fn a_trail_that_goes_back_or_starts_again_is_a_break() {
        let mut heads = AuditHeads::default();
        let mut is_break = |chain, seq| heads.add(head(chain, seq), SystemTime::now()).is_some();
        assert_eq!([is_break("a", 5), is_break("a", 5), is_break("a", 6)], [false; 3]);
        assert_eq!([is_break("a", 4), is_break("b", 9)], [true; 2]);
    }
}

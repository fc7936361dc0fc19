//! What nodes have reported of their audit trails, by which a rewritten trail shows.

use std::time::{Duration, SystemTime};

use authkey_audit::ChainHead;
use authkey_proto::NodeName;
use serde::{Deserialize, Serialize};

use super::Books;
use crate::Error;
use crate::store::{Batch, Stored};

const HOUR: Duration = Duration::from_secs(60 * 60);
/// For how many hours one head an hour is kept, and then for how many days one a day.
const HOURS: u32 = 24;
const DAYS: u32 = 90;

/// The oldest first. Only the last is ever replaced, so a node can't wash out what it has said.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Heads(Vec<(SystemTime, ChainHead)>);

impl Stored for Heads {
    const SHELF: &str = "audit heads";
}

impl Heads {
    /// Also says what is odd about `head`, if anything.
    fn add(&mut self, head: ChainHead, now: SystemTime) -> Option<String> {
        let odd = self.0.last().and_then(|(_, last)| {
            if last.chain != head.chain {
                return Some(format!(
                    "the node began a new trail; its last had {} records",
                    last.seq
                ));
            }
            (head.seq <= last.seq && head != *last).then(|| {
                format!("the node's trail went back from record {} to {}", last.seq, head.seq)
            })
        });
        if matches!(self.0[..], [.., (before, _), (last, _)] if last < before + HOUR) {
            self.0.pop();
        }
        self.0.push((now, head));
        let mut kept = None;
        self.0.retain(|(time, _)| {
            let is_spaced = kept.is_none_or(|kept| kept + 24 * HOUR <= *time);
            let keep = now < *time + HOURS * HOUR || (is_spaced && now < *time + DAYS * 24 * HOUR);
            kept = keep.then_some(*time).or(kept);
            keep
        });
        odd
    }
}

impl Books {
    pub(crate) fn heads(&self, node: &NodeName) -> Result<Vec<ChainHead>, Error> {
        let heads: Heads = self.store.get(node.as_str())?.unwrap_or_default();
        Ok(heads.0.into_iter().map(|(_, head)| head).collect())
    }

    /// Puts `head` in `batch`, and says what is odd about it, if anything.
    pub(crate) fn add_head(
        &self,
        node: &NodeName,
        head: ChainHead,
        now: SystemTime,
        batch: &mut Batch,
    ) -> Result<Option<String>, Error> {
        let mut heads: Heads = self.store.get(node.as_str())?.unwrap_or_default();
        let odd = heads.add(head, now);
        batch.put(node, &heads);
        Ok(odd)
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
        let (mut heads, mut now) = (Heads::default(), SystemTime::UNIX_EPOCH);
        for seq in 0..365 * 24 * 4 {
            now += HOUR / 4;
            assert_eq!(heads.add(head("a", seq), now), None);
        }
        assert!((DAYS..=DAYS + HOURS + 2).contains(&(heads.0.len() as u32)), "{}", heads.0.len());
        let before = heads.0[..heads.0.len() - 1].to_vec();
        for seq in 0..1000 {
            heads.add(head("b", seq), now);
        }
        assert!(heads.0.starts_with(&before) && heads.0.len() <= before.len() + 2);
    }

    #[test]
    fn a_trail_that_goes_back_or_starts_again_is_odd() {
        let mut heads = Heads::default();
        let mut is_odd = |chain, seq| heads.add(head(chain, seq), SystemTime::now()).is_some();
        assert_eq!([is_odd("a", 5), is_odd("a", 5), is_odd("a", 6)], [false; 3]);
        assert_eq!([is_odd("a", 4), is_odd("b", 9)], [true; 2]);
    }
}

//! Counts a job's connections from its audit trail.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use authkey_audit::{Event, Record};
use authkey_io::host;
use authkey_proto::{JobId, Role};
use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize, Serialize)]
pub struct ConnectionCounts {
    /// Whether any process opened the provider.
    pub used: bool,
    allowed: u64,
    denied: u64,
    cut: u64,
    /// The allowed connections from the same job on each other node, which counts them too.
    accepted: BTreeMap<String, u64>,
}

impl ConnectionCounts {
    /// Adds up the counts of several nodes.
    pub fn sum<'a>(all: impl Iterator<Item = (&'a str, &'a Self)> + Clone) -> Self {
        let nodes: HashSet<_> = all.clone().map(|(node, _)| node).collect();
        let mut sum = Self::default();
        for (_, counts) in all {
            let repeats = counts.accepted.iter().filter(|(node, _)| nodes.contains(node.as_str()));
            sum.used |= counts.used;
            sum.allowed += counts.allowed.saturating_sub(repeats.map(|(_, count)| count).sum());
            sum.denied += counts.denied;
            sum.cut += counts.cut;
        }
        sum
    }

    pub fn is_empty(&self) -> bool {
        self.allowed == 0 && self.denied == 0
    }

    /// Counts what `job` did on this node, from the current position of an audit file. Other jobs may
    /// be writing to the same file.
    pub fn read(mut file: &File, job: &JobId) -> io::Result<Self> {
        // Log rotation may have emptied it meanwhile.
        if file.metadata()?.len() < file.stream_position()? {
            file.rewind()?;
        }
        let node = host::node_name();
        let mut counts = Self::default();
        let mut seen = HashSet::new();
        for line in BufReader::new(file).split(b'\n') {
            let Some(record) = Record::from_line(&line?) else { continue };
            if record.job.as_ref() != Some(job) || record.node != node {
                continue;
            }
            // A connection within the job has a record from each end.
            let is_repeat = record.connection.is_some_and(|id| !seen.insert((record.event, id)));
            match record.event {
                Event::Open => counts.used = true,
                Event::Allow if !is_repeat => {
                    counts.allowed += record.count;
                    if record.role == Some(Role::Listener)
                        && record.peer_job == record.job
                        && let Some(peer) = record.peer_node.filter(|peer| *peer != node)
                    {
                        *counts.accepted.entry(peer).or_default() += record.count;
                    }
                }
                Event::Deny if !is_repeat => counts.denied += record.count,
                Event::Cut if !is_repeat => counts.cut += record.count,
                _ => {}
            }
        }
        Ok(counts)
    }
}

impl fmt::Display for ConnectionCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.allowed == 1 { "connection" } else { "connections" };
        write!(f, "{} {noun} allowed, {} denied", self.allowed, self.denied)?;
        if self.cut > 0 {
            write!(f, ", {} cut", self.cut)?;
        }
        Ok(())
    }
}

//! Counts a job's connections from its audit trail.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use authkey_audit::{Event, Record};
use authkey_io::host;
use authkey_proto::{JobId, Role};
use serde::{Deserialize, Serialize};

/// An audit file, from where it ended when the job began.
pub struct Trail {
    path: PathBuf,
    file: File,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Tally {
    /// Whether any process opened the provider.
    pub used: bool,
    allowed: u64,
    denied: u64,
    cut: u64,
    /// Of those allowed, how many came from the same job on each other node, which counts them too.
    accepted: BTreeMap<String, u64>,
}

impl Tally {
    /// Adds up those of several nodes.
    pub fn sum<'a>(all: impl Iterator<Item = (&'a str, &'a Self)> + Clone) -> Self {
        let nodes: HashSet<_> = all.clone().map(|(node, _)| node).collect();
        let mut sum = Self::default();
        for (_, tally) in all {
            let repeats = tally.accepted.iter().filter(|(node, _)| nodes.contains(node.as_str()));
            sum.used |= tally.used;
            sum.allowed += tally.allowed.saturating_sub(repeats.map(|(_, count)| count).sum());
            sum.denied += tally.denied;
            sum.cut += tally.cut;
        }
        sum
    }

    pub fn is_empty(&self) -> bool {
        self.allowed == 0 && self.denied == 0
    }
}

impl Trail {
    pub fn start(path: PathBuf) -> io::Result<Self> {
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self { path, file })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Counts what `job` did on this node. Other jobs may be writing to the same file.
    pub fn tally(&self, job: &JobId) -> io::Result<Tally> {
        let mut file = &self.file;
        // Log rotation may have emptied it meanwhile.
        if file.metadata()?.len() < file.stream_position()? {
            file.rewind()?;
        }
        let (node, mut tally, mut seen) = (host::node_name(), Tally::default(), HashSet::new());
        for line in BufReader::new(file).split(b'\n') {
            let Some(record) = Record::from_line(&line?)
                .filter(|record| record.job.as_ref() == Some(job) && record.node == node)
            else {
                continue;
            };
            // A connection within the job has a record from each end.
            let repeat = record
                .connection
                .is_some_and(|connection| !seen.insert((record.event, connection)));
            match record.event {
                Event::Open => tally.used = true,
                Event::Allow if !repeat => {
                    tally.allowed += record.count;
                    if record.role == Some(Role::Listener)
                        && record.peer_job == record.job
                        && let Some(peer) = record.peer_node.filter(|peer| *peer != node)
                    {
                        *tally.accepted.entry(peer).or_default() += record.count;
                    }
                }
                Event::Deny if !repeat => tally.denied += record.count,
                Event::Cut if !repeat => tally.cut += record.count,
                _ => {}
            }
        }
        Ok(tally)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.allowed == 1 { "connection" } else { "connections" };
        write!(f, "{} {noun} allowed, {} denied", self.allowed, self.denied)?;
        if self.cut > 0 {
            write!(f, ", {} cut", self.cut)?;
        }
        Ok(())
    }
}

//! What each host saw of a job, and how that reaches the job's first host.
//!
//! A further host ends by writing its report on its standard error. `authkey-ssh` takes the reports
//! out of that stream, and leaves them in the private folder of the run that it belongs to.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use authkey_agent::embedded::host_addresses;
use authkey_io::file_lock::FileLock;
use authkey_io::host;
use authkey_observer::Observation;
use authkey_proto::text::one_line;
use serde::{Deserialize, Serialize};

use super::counts::ConnectionCounts;
use super::supervisor::Exit;

const LINE_PREFIX: &[u8] = b"authkey-report: ";
const FILE_PREFIX: &str = "host-";
const MAX_LINE: u64 = 1 << 20;
/// How long the other hosts have to report after the launcher has succeeded.
const REPORT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long they have after it has failed, or after ssh has ended.
pub const LATE_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// How a command ended, and what was seen of it on each host, this one first.
pub struct Outcome {
    pub exit: Exit,
    pub hosts: Vec<HostReport>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct HostReport {
    pub node: String,
    pub addresses: Vec<IpAddr>,
    #[serde(rename = "findings")]
    pub observations: Observations,
    /// These are zero on a cluster, whose agents keep the audit trail.
    #[serde(rename = "tally")]
    pub counts: ConnectionCounts,
}

#[derive(Default, Deserialize, Serialize)]
pub enum Observations {
    Seen(Vec<Observation>),
    /// The kernel doesn't show its sockets, for this reason.
    Unavailable(String),
    /// The host didn't report.
    #[default]
    Missing,
}

impl HostReport {
    pub fn of_this_host(observed: io::Result<Vec<Observation>>) -> Self {
        let mut addresses = host_addresses().unwrap_or_default();
        addresses.retain(|address| !address.is_loopback());
        let observations = match observed {
            Ok(observations) => Observations::Seen(observations),
            Err(error) => Observations::Unavailable(error.to_string()),
        };
        Self { node: host::node_name(), addresses, observations, ..Self::default() }
    }
}

/// On a further host, passes on what it and the hosts behind it saw.
pub fn send(outcome: &Outcome) -> Exit {
    for host in &outcome.hosts {
        let report = serde_json::json!(host).to_string();
        // If the stream has closed, the first host misses the report and says so.
        let _ = io::stderr().write_all(&[LINE_PREFIX, report.as_bytes(), b"\n"].concat());
    }
    outcome.exit
}

/// Makes the file for the reports that come through `host`, whose name is its first line. The lock
/// shows that more reports may come.
pub fn create_file(folder: &Path, host: &OsStr) -> Result<FileLock> {
    let (file, _) = tempfile::Builder::new().prefix(FILE_PREFIX).tempfile_in(folder)?.keep()?;
    let lock = FileLock::exclusive(file, Duration::MAX)?.expect("it waits for ever");
    writeln!(lock.file(), "{}", one_line(host.display()))?;
    Ok(lock)
}

/// Copies the reports in `stream` to `file`, and the rest of it to the standard error.
pub fn extract(stream: impl Read, mut file: &File) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut line = Vec::new();
    while stream.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        // A report may follow a line that the daemon left unfinished.
        let start = line.windows(LINE_PREFIX.len()).position(|window| window == LINE_PREFIX);
        let _ = io::stderr().write_all(&line[..start.unwrap_or(line.len())]);
        if let Some(start) = start {
            file.write_all(&line[start + LINE_PREFIX.len()..])?;
        }
        line.clear();
    }
    Ok(())
}

/// Waits for the `authkey-ssh`s of a command that has ended, since a launcher may not.
pub fn wait_for_all(folder: &Path, exit: Exit) {
    let timeout = if exit == Exit::Status(0) { REPORT_TIMEOUT } else { LATE_REPORT_TIMEOUT };
    let deadline = Instant::now() + timeout;
    for file in files(folder).flat_map(File::open) {
        // After a failure, or at the deadline, the reports are read as they are.
        let _ = FileLock::shared(file, deadline.saturating_duration_since(Instant::now()));
    }
}

/// What the other hosts reported. One that was called and didn't report is listed as missing.
pub fn read_all(folder: &Path) -> Vec<HostReport> {
    let mut all = Vec::new();
    for path in files(folder) {
        let text = fs::read_to_string(path).unwrap_or_default();
        let mut lines = text.lines();
        let node = lines.next().unwrap_or("a host").into();
        let reports: Vec<_> = lines.flat_map(serde_json::from_str::<HostReport>).collect();
        if reports.is_empty() {
            all.push(HostReport { node, ..HostReport::default() });
        }
        all.extend(reports);
    }
    all
}

fn files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let reports =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(FILE_PREFIX));
    reports.map(|entry| entry.path())
}

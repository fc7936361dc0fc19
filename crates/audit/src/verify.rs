//! Checks a trail's chain, and the heads that were kept of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::Path;
use std::{fmt, io};

use serde::Serialize;

use crate::chain::{ChainHead, ChainedLine};
use crate::files::{self, CURRENT, Snapshot};
use crate::lines::{Line, Lines};

/// The most problems that a report lists, and the most notes.
const MAX_FINDINGS: usize = 100;
/// Verifying starts again if rotation removes a file before it is read.
const MAX_ATTEMPTS: usize = 5;

/// What [`verify`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct VerifyReport {
    pub files: u64,
    pub records: u64,
    /// The oldest record's sequence number.
    pub first: Option<u64>,
    pub last: Option<ChainHead>,
    /// How many of the heads match their lines.
    pub heads_matched: u64,
    /// The newest record that a head matches. A rewrite of later ones can't be seen.
    pub vouched: Option<u64>,
    /// What shows that the trail is not as it was written: the first 100.
    pub problems: Vec<Finding>,
    pub more_problems: u64,
    /// What could not be checked: the first 100.
    pub notes: Vec<Finding>,
}

/// A problem or a note.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The file's name within the folder, if it concerns one.
    pub file: Option<String>,
    /// The line in that file, from 1.
    pub line: Option<u64>,
    pub what: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let (Some(file), Some(line)) = (&self.file, self.line) {
            write!(f, "{file}, line {line}: ")?;
        }
        f.write_str(&self.what)
    }
}

impl VerifyReport {
    pub fn is_intact(&self) -> bool {
        self.problems.is_empty()
    }

    fn problem(&mut self, location: Option<Location<'_>>, what: impl Into<String>) {
        if self.problems.len() < MAX_FINDINGS {
            self.problems.push(finding(location, what.into()));
        } else {
            self.more_problems += 1;
        }
    }

    fn note(&mut self, location: Option<Location<'_>>, what: impl Into<String>) {
        if self.notes.len() < MAX_FINDINGS {
            self.notes.push(finding(location, what.into()));
        }
    }
}

/// A file and a line.
type Location<'a> = (&'a str, u64);

fn finding(location: Option<Location<'_>>, what: String) -> Finding {
    Finding {
        file: location.map(|(file, _)| file.into()),
        line: location.map(|(_, line)| line),
        what,
    }
}

/// Checks the trail in `folder`, which may be in use, against `heads`, the newest of them last.
pub fn verify(folder: &Path, heads: &[ChainHead]) -> io::Result<VerifyReport> {
    'again: for _ in 0..MAX_ATTEMPTS {
        let Snapshot { finished, current } = Snapshot::of(folder)?;
        let names: Vec<_> = finished.iter().map(|(number, _)| files::numbered(*number)).collect();
        let mut verifier = Verifier::new(heads, finished.first().map_or(1, |(number, _)| *number));
        for (name, (_, path)) in names.iter().zip(&finished) {
            let Some(file) = files::open(path)? else { continue 'again };
            verifier.check_file(name, file)?;
        }
        if let Some(file) = current {
            verifier.check_file(CURRENT, file)?;
        }
        let mut report = verifier.finish(heads.last());
        for entry in fs::read_dir(folder)? {
            let name = entry?.file_name();
            if files::is_unchained(&name.to_string_lossy()) {
                let what = format!("{name:?} is no part of the trail, and was not checked");
                report.note(None, what + ", yet `authkey audit` shows its records");
            }
        }
        return Ok(report);
    }
    Err(io::Error::other("its files are removed faster than they can be read; verify a copy"))
}

struct Verifier<'a> {
    report: VerifyReport,
    /// The heads whose lines have not come yet, by sequence number.
    awaited: BTreeMap<u64, Vec<&'a ChainHead>>,
    /// The sequence number that the oldest file's name promises.
    start: u64,
    /// Where `report.last` is.
    last_location: Option<Location<'a>>,
}

impl<'a> Verifier<'a> {
    fn new(heads: &'a [ChainHead], start: u64) -> Self {
        let mut report = VerifyReport::default();
        let mut awaited = BTreeMap::<_, Vec<_>>::new();
        for (number, head) in (1..).zip(heads) {
            if head.is_well_formed() {
                awaited.entry(head.seq).or_default().push(head);
            } else {
                report.problem(None, format!("head {number} of those given is malformed"));
            }
        }
        Self { report, awaited, start, last_location: None }
    }

    fn check_file(&mut self, name: &'a str, file: File) -> io::Result<()> {
        self.report.files += 1;
        let mut lines = Lines::new(file);
        let mut number = 0;
        while let Some(line) = lines.next()? {
            number += 1;
            let location = (name, number);
            let chained = match line {
                Line::Whole(line) => ChainedLine::of(line),
                Line::Unfinished(_) if name == CURRENT => {
                    self.report
                        .note(Some(location), "the last line is unfinished, and was left out");
                    break;
                }
                Line::Unfinished(_) | Line::TooLong => None,
            };
            match chained {
                Some(chained) => self.check_line(location, chained),
                None => {
                    self.report.problem(Some(location), "this line is damaged, or was inserted")
                }
            }
        }
        Ok(())
    }

    fn check_line(&mut self, location: Location<'a>, ChainedLine { head, prev }: ChainedLine) {
        let report = &mut self.report;
        let here = Some(location);
        let seq = head.seq;
        let last = report.last.take();
        let expected = last.as_ref().map_or(self.start, |last| last.seq + 1);
        match last {
            Some(last) if last.chain != head.chain => {
                report.problem(here, "this line is of another chain than the one before");
            }
            _ if seq > expected => {
                let missing = match seq - expected {
                    1 => format!("record {expected} is"),
                    _ => format!("records {expected} to {} are", seq - 1),
                };
                report.problem(here, format!("{missing} missing before this line"));
            }
            Some(last) if seq < expected => {
                let what = format!("record {seq} follows record {}", last.seq);
                report.problem(here, what + ": lines were moved or inserted");
            }
            Some(last) if last.hash != prev => report.problem(
                self.last_location,
                "this line was changed, or the next one was: that has another hash for it",
            ),
            _ => {}
        }
        if let Some(heads) = self.awaited.get_mut(&seq) {
            for kept in heads.extract_if(.., |kept| kept.chain == head.chain) {
                if kept.hash == head.hash {
                    report.heads_matched += 1;
                    report.vouched = report.vouched.max(Some(seq));
                } else {
                    let what = "this line is not the one in its head: the trail was rewritten";
                    report.problem(here, what);
                }
            }
        }
        report.records += 1;
        report.first.get_or_insert(seq);
        report.last = Some(head);
        self.last_location = here;
    }

    /// Accounts for every head that met no line.
    fn finish(self, newest: Option<&ChainHead>) -> VerifyReport {
        let Self { mut report, awaited, last_location, .. } = self;
        let unmet: Vec<_> = awaited.into_values().flatten().collect();
        let (Some(first), Some(last)) = (report.first, report.last.clone()) else {
            if let Some(head) = unmet.last() {
                let what = format!("the trail is empty, but a head is of record {}", head.seq);
                report.problem(None, what);
            }
            return report;
        };
        if let Some(ChainHead { chain, .. }) =
            newest.filter(|head| head.is_well_formed() && head.chain != last.chain)
        {
            let what = format!("the newest head is of another chain, {chain}");
            report.problem(None, what + ": the trail was replaced");
        }
        let (ours, others): (Vec<&ChainHead>, _) =
            unmet.iter().partition(|head| head.chain == last.chain);
        let count = |test: &dyn Fn(u64) -> bool| ours.iter().filter(|head| test(head.seq)).count();
        if let Some(ChainHead { seq, .. }) = ours.last().filter(|head| head.seq > last.seq) {
            let what = format!("the trail ends at record {}, but a head is of {seq}", last.seq);
            report.problem(last_location, what + ": its end was cut off");
        }
        if let holes @ 1.. = count(&|seq| (first..=last.seq).contains(&seq)) {
            report.problem(None, format!("heads whose records are missing: {holes}"));
        }
        if let old @ 1.. = count(&|seq| seq < first) {
            let what = format!("heads from before record {first}, the oldest one kept: {old}");
            report.note(None, what);
        }
        for chain in others.iter().map(|head| &head.chain).collect::<BTreeSet<_>>() {
            report.note(None, format!("there are heads of chain {chain}, which is not here"));
        }
        report
    }
}

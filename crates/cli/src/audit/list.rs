//! `authkey audit` itself: records as a table or as JSON.

use std::io::{self, BufWriter, Write};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use authkey_audit::{Coalescer, Record, name_of};
use authkey_proto::Role;

use super::filter::Filter;
use super::source::{Paths, Sources};
use super::times::to_the_second;
use crate::output::{has_reader, join, printable};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
/// Widths are fixed, since rows are printed as they come. A longer value pushes the rest along.
const COLUMNS: [(&str, usize); 9] = [
    ("TIME", 20),
    ("EVENT", 11),
    ("NODE", 8),
    ("JOB", 12),
    ("UID", 6),
    ("PID", 7),
    ("PEER", 23),
    ("REASON", 16),
    ("MORE", 0),
];

#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    filter: Filter,
    /// Print each record's own line of JSON
    #[arg(long)]
    json: bool,
    /// Keep printing records as they are written
    #[arg(long, short)]
    follow: bool,
}

pub fn run(ListArgs { paths, filter, json, follow }: ListArgs) -> Result<u8> {
    filter.period.show_zones();
    let mut sources = Sources::new(paths, filter.query(), follow)?;
    let mut out = BufWriter::new(io::stdout().lock());
    let mut heading = (!json).then(|| row(COLUMNS.map(|(title, _)| title.into())) + "\n");
    loop {
        while let Some(entry) = sources.next()? {
            if !filter.matches(&entry.record) {
                continue;
            }
            let line = if json { entry.json } else { row(cells(&entry.record)) };
            let written = writeln!(out, "{}{line}", heading.take().unwrap_or_default());
            // A followed pipe may keep the next record waiting.
            if !has_reader(written.and_then(|()| if follow { out.flush() } else { Ok(()) }))? {
                return Ok(0);
            }
        }
        if !has_reader(out.flush())? || !sources.follows() {
            return Ok(sources.status());
        }
        thread::sleep(FOLLOW_INTERVAL);
        sources.refresh()?;
    }
}

fn row(cells: [String; COLUMNS.len()]) -> String {
    let cell = |(text, (_, width)): (&String, (&str, usize))| {
        let text = if text.is_empty() && width > 0 { "-".into() } else { printable(text) };
        format!("{text:width$} ")
    };
    cells.iter().zip(COLUMNS).map(cell).collect::<String>().trim_end().into()
}

fn cells(record: &Record) -> [String; COLUMNS.len()] {
    let arrow = match record.role {
        Some(Role::Caller) => "> ",
        Some(Role::Listener) => "< ",
        None => "",
    };
    let more = [
        labelled("count=", Some(record.count).filter(|count| *count != 1)),
        labelled("sent=", record.sent),
        labelled("received=", record.received),
        labelled("since=", record.since.as_deref().map(to_the_second)),
        labelled("by_peer=", record.by_peer.filter(|by_peer| *by_peer)),
        labelled("step=", record.step.as_ref()),
        labelled("peer_node=", record.peer_node.as_ref()),
        labelled("peer_job=", record.peer_job.as_ref()),
        labelled("peer_uid=", record.peer_uid),
        labelled("key_id=", record.key_id.as_ref().filter(|id| *id != "default")),
        labelled("expires=", record.expires.as_ref()),
        labelled("", record.detail.as_ref()),
    ];
    [
        to_the_second(&record.time),
        name_of(record.event),
        record.node.clone(),
        labelled("", record.job.as_ref()),
        labelled("", Some(record.uid).filter(|uid| *uid != Coalescer::SEVERAL_USERS)),
        labelled("", record.pid),
        // A summary's connections have many ports.
        labelled(
            arrow,
            record.peer.map(|peer| {
                if peer.port() == 0 { peer.ip().to_string() } else { peer.to_string() }
            }),
        ),
        name_of(record.reason),
        join(more.iter().filter(|text| !text.is_empty()), " "),
    ]
}

fn labelled(label: &str, value: Option<impl ToString>) -> String {
    value.map(|value| label.to_owned() + &value.to_string()).unwrap_or_default()
}

//! `authkey audit readiness`: what would happen to jobs at the next level.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use authkey_audit::{Event, name_of};
use authkey_cluster::wire::AuditQuery;
use serde_json::json;

use super::source::{Paths, Sources};
use super::times::Period;
use crate::output::{Format, printable, say};

/// A job gets the last of these that any of its steps has.
const VERDICTS: [Event; 3] = [Event::Protectable, Event::Unprotectable, Event::Unprotected];
const MAX_JOBS: usize = 1 << 21;

#[derive(clap::Args)]
pub struct ReadinessArgs {
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    format: Format,
}

pub fn run(ReadinessArgs { paths, period, format }: ReadinessArgs) -> Result<u8> {
    period.show_zones();
    let mut sources =
        Sources::new(paths, AuditQuery { events: VERDICTS.into(), ..period.query() }, false)?;
    let mut jobs = BTreeMap::new();
    while let Some(entry) = sources.next()? {
        let record = entry.record;
        let rank = VERDICTS
            .iter()
            .position(|event| *event == record.event)
            .filter(|_| period.contains(&record));
        let (Some(rank), Some(job)) = (rank, record.job) else { continue };
        ensure!(
            jobs.len() < MAX_JOBS,
            "there are over {MAX_JOBS} jobs; narrow them down with --since"
        );
        // Numbers sort by their length first.
        let verdict = jobs
            .entry((job.as_str().len(), job, record.uid))
            .or_insert((rank, record.detail.clone()));
        if verdict.0 < rank {
            *verdict = (rank, record.detail);
        }
    }
    let [protectable, unprotectable, unprotected] =
        [0, 1, 2].map(|rank| jobs.values().filter(|(own, _)| *own == rank).count());
    let rows = jobs.into_iter().map(|((_, job, uid), (rank, why))| {
        json!({"job": job, "uid": uid, "verdict": name_of(VERDICTS[rank]), "why": why.as_deref().map(printable)})
    });
    format.print(&["job", "uid", "verdict", "why"], rows)?;
    say!(
        "jobs: {protectable} protectable, {unprotectable} unprotectable, {unprotected} unprotected"
    );
    Ok(sources.status())
}

//! Fills the cluster's audit with what a busy cluster's agents would have sent.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use authkey_audit::{Event, Origin, Record};
use authkey_proto::{Method, Role};
use authkey_simulator::{SimulatedNode, SimulatedTrail};

use crate::cluster::{UID, address};
use crate::in_parallel;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Each node of a job calls this many others, if there are so many.
const MAX_PEERS: usize = 12;
/// Every job lasts an hour, in which an agent ends a summary after so many seconds.
const SUMMARY_TIMES: [u64; 3] = [5, 305, 3600];
const USERS: u32 = 500;
const RECORDS_PER_BATCH: usize = 1000;

/// The job numbers that end in 000 have 256 nodes, those in 001 have 64, and those in 020 have 16.
fn size_of_job(number: u32) -> usize {
    match number % 1000 {
        0 => 256,
        1..20 => 64,
        20..100 => 16,
        100..300 => 4,
        _ => 1,
    }
}

pub fn fill(nodes: &[SimulatedNode], days: u32, jobs_per_day: u32) -> Result<()> {
    let (began, first_day) = (Instant::now(), SystemTime::now() - DAY * (days + 1));
    let mut trails = Vec::from_iter(nodes.iter().map(|_| SimulatedTrail::default()));
    let mut next_node = 0;
    for day in 0..days {
        // Each node's jobs, with their nodes.
        let mut jobs = vec![Vec::new(); nodes.len()];
        for number in day * jobs_per_day..(day + 1) * jobs_per_day {
            let size = size_of_job(number).min(nodes.len());
            for rank in 0..size {
                let peers = (1..size.min(MAX_PEERS + 1))
                    .map(|step| (next_node + (rank + step) % size) % nodes.len());
                jobs[(next_node + rank) % nodes.len()].push((number, Vec::from_iter(peers)));
            }
            next_node += size;
        }
        in_parallel(2, nodes.iter().zip(&mut trails).zip(jobs), |((node, trail), jobs)| {
            let records = jobs.iter().flat_map(|(number, peers)| {
                records_of_job(
                    nodes,
                    node,
                    *number,
                    peers,
                    first_day + DAY / jobs_per_day * *number,
                )
            });
            for batch in Vec::from_iter(records).chunks(RECORDS_PER_BATCH) {
                trail.send(node, batch)?;
            }
            Ok(())
        })?;
    }
    let records: u64 = trails.iter().map(|trail| trail.seq).sum();
    println!(
        "audit_records {records}\naudit_rate {}",
        records as f64 / began.elapsed().as_secs_f64()
    );
    Ok(())
}

fn records_of_job(
    nodes: &[SimulatedNode],
    node: &SimulatedNode,
    number: u32,
    peers: &[usize],
    start: SystemTime,
) -> Vec<Record> {
    let origin = Origin {
        job: number.to_string().parse().ok(),
        uid: UID + number % USERS,
        node: node.name.to_string(),
    };
    let mut records = Vec::new();
    for seconds in SUMMARY_TIMES {
        for &peer in peers {
            let bytes =
                u64::from(number).wrapping_mul(2_654_435_761) % (1 << 32) + seconds * peer as u64;
            records.push(Record {
                method: Some(Method::Tpm),
                role: Some(Role::Caller),
                peer: Some((address(peer), 0).into()),
                peer_node: Some(nodes[peer].name.to_string()),
                peer_job: origin.job.clone(),
                peer_uid: Some(origin.uid),
                sent: Some(bytes),
                received: Some(bytes / 3),
                ..Record::new(start + Duration::from_secs(seconds), Event::Traffic, &origin)
                    .beginning(start)
            });
        }
    }
    records.push(Record::new(start + Duration::from_secs(3600), Event::JobEnd, &origin));
    records
}

//! Reads version 2 of the database, whose one table holds records in postcard's encoding.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use authkey_cluster::SteadyClock;
use authkey_cluster::wire::{IdentityInfo, Revision};
use authkey_policy::Policy;
use authkey_proto::{FormatError, JobId, Label, NodeName, rpc, since_epoch};
use authkey_trust::Fingerprint;
use authkey_trust::enrol::Enrolment;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::database::{Database, sql, text};
use crate::error::Result;
use crate::model::{BootCheck, Contents, JobChange, JobRecord, Node, Revoker, Stamp, StoredToken};

#[derive(Deserialize)]
struct OldNode {
    ek: Option<Fingerprint>,
    revoked: bool,
    /// The token's digest, whether it pins, and its expiry.
    token: Option<(Vec<u8>, bool, SystemTime)>,
    enrolment: Option<Enrolment>,
    addresses: Vec<IpAddr>,
}

#[derive(Deserialize)]
struct OldJob {
    uid: u32,
    is_user_job: bool,
    runs: BTreeMap<u32, u32>,
    since: SystemTime,
    until: SystemTime,
    ended: Option<SystemTime>,
    used: bool,
    is_end_audited: bool,
}

/// The name of a record that concerns one job on one node.
struct JobOnNode(JobId, NodeName);

impl FromStr for JobOnNode {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let (job, node) = name.split_once(' ').ok_or(())?;
        Ok(Self(job.parse().map_err(drop)?, node.parse().map_err(drop)?))
    }
}

/// A backup holds the file of its clock. For another database, the caller gives the one beside it.
pub fn read(database: &mut dyn Database, clock: Option<Vec<u8>>) -> Result<Option<Contents>> {
    let Some((_, signing_keys)) = records::<String, _>(database, "key")?.pop() else {
        return Ok(None);
    };
    let own_clock =
        database.query(&sql!("SELECT record FROM records WHERE shelf = 'clock'"))?.pop();
    let own_clock = own_clock.map(|mut row| row.bytes()).transpose()?;
    let times = own_clock.as_deref().or(clock.as_deref()).and_then(SteadyClock::times_in);
    let (time, wall) = times.unwrap_or((UNIX_EPOCH, UNIX_EPOCH));
    // This version counted no changes, but its clock orders its states.
    let revision = Revision { generation: 0, serial: since_epoch(time).as_millis() as u64 };
    let mut contents = Contents::new(Stamp { revision, time, wall }, signing_keys);
    contents.clock = own_clock;

    for (name, OldNode { ek, revoked, token, enrolment, addresses }) in records(database, "node")? {
        let token = token.map(|(digest, pin, expires)| StoredToken {
            digest,
            pin,
            replace: false,
            expires,
        });
        contents
            .nodes
            .insert(name, Node { ek, revoked, revoked_ek: None, token, enrolment, addresses });
    }
    for (node, agent) in records(database, "attested agent")? {
        contents.boot_checks.insert(node, BootCheck { agent, passed: Some(contents.stamp.time) });
    }
    contents.audit_heads = records(database, "audit heads")?.into_iter().collect();
    contents.boot_states = records(database, "boot state")?.into_iter().collect();
    contents.bindings = records(database, "bindings")?.into_iter().collect();
    for (_, (name, role, key)) in records::<Fingerprint, (Label, _, _)>(database, "identity")? {
        contents.identities.insert(name.clone(), IdentityInfo { name, role, key, prefix: None });
    }
    for (name, old) in records::<_, OldJob>(database, "job")? {
        let OldJob { uid, is_user_job, runs, since, until, ended, used, is_end_audited } = old;
        let new = JobRecord::new(uid, is_user_job, since);
        let record = JobRecord { runs, until, ended, used, is_end_audited, ..new };
        contents.jobs.insert(name, JobChange::new(&record));
    }
    for (JobOnNode(job, node), allocation) in records(database, "seat")? {
        if let Some(job) = contents.jobs.get_mut(&job) {
            job.allocations.insert(node, allocation);
        }
    }
    for (JobOnNode(job, node), uses) in records(database, "key uses")? {
        contents.key_uses.insert((job, node), uses);
    }
    for (_, ledger) in records::<String, Vec<u8>>(database, "ledger")? {
        let policy = Policy::from_bytes(&ledger)?;
        contents.shared_keys = policy.keys().clone();
        // A revocation that had expired gave no refusal in this version.
        for ((uid, job), until) in policy.revoked_jobs().iter().filter(|(_, until)| time < **until)
        {
            contents.job_revocations.insert((job.clone(), Revoker::Owner(*uid)), *until);
        }
    }
    contents.remove_orphans();
    Ok(Some(contents))
}

fn records<N: FromStr, T: DeserializeOwned>(
    database: &mut dyn Database,
    shelf: &'static str,
) -> Result<Vec<(N, T)>> {
    let rows =
        database.query(&sql!("SELECT name, record FROM records WHERE shelf = $1", text(shelf)))?;
    let mut records = Vec::new();
    for mut row in rows {
        let name = row.parse()?;
        records.push((
            name,
            rpc::decode(&row.bytes()?).ok_or(FormatError::Malformed { name: shelf })?,
        ));
    }
    Ok(records)
}

//! Reads the tables.

use std::collections::BTreeMap;

use authkey_cluster::wire::{Binding, BootState, ClientRole, IdentityInfo, Revision};
use authkey_policy::{AclEntry, KeyEntry, Requester};
use authkey_proto::shared::Member;
use authkey_proto::{Label, NodeName};
use authkey_trust::boot::PcrValues;
use authkey_trust::enrol::Enrolment;

use super::database::{Database, MALFORMED, Row, sql};
use crate::error::Result;
use crate::model::{
    Allocation, AuditHeads, BootCheck, Contents, JobChange, JobRecord, KeyUseRecord, Node,
    QuoteRequest, Recovery, Revoker, SchedulerStatus, Stamp, StoredToken,
};

fn revision(row: &mut Row) -> Result<Revision> {
    Ok(Revision { generation: row.integer()?, serial: row.integer()? })
}

fn stamp_in(row: &mut Row) -> Result<Stamp> {
    Ok(Stamp { revision: revision(row)?, time: row.time()?, wall: row.time()? })
}

pub fn stamp(database: &mut dyn Database) -> Result<Stamp> {
    let query = sql!("SELECT generation, serial, changed, changed_by_wall_clock FROM cluster");
    stamp_in(&mut database.query(&query)?.pop().ok_or(MALFORMED)?)
}

pub fn all_audit_heads(database: &mut dyn Database) -> Result<BTreeMap<NodeName, AuditHeads>> {
    let rows = database.query(&sql!("SELECT * FROM audit_heads"))?;
    rows.into_iter().map(|mut row| Ok((row.parse()?, row.json()?))).collect()
}

/// Fills `contents`, apart from the audit heads and what the table `cluster` holds.
pub fn tables(database: &mut dyn Database, contents: &mut Contents) -> Result<()> {
    nodes(database, contents)?;
    administration(database, contents)?;
    jobs(database, contents)?;
    shared_keys(database, contents)?;
    recovery(database, contents)
}

fn nodes(database: &mut dyn Database, contents: &mut Contents) -> Result<()> {
    let nodes = &mut contents.nodes;
    for mut row in database.query(&sql!("SELECT * FROM nodes"))? {
        let name = row.parse()?;
        let node = Node {
            ek: row.optional(Row::parse)?,
            revoked: row.bool()?,
            revoked_ek: row.optional(Row::parse)?,
            enrolment: row.optional(|row| Ok(Enrolment::from_bytes(&row.bytes()?)?))?,
            ..Node::default()
        };
        nodes.insert(name, node);
    }
    for mut row in database.query(&sql!("SELECT node, address FROM node_addresses"))? {
        let node = nodes.get_mut(&row.parse::<NodeName>()?).ok_or(MALFORMED)?;
        node.addresses.push(row.parse()?);
        node.addresses.sort();
    }
    for mut row in database.query(&sql!("SELECT * FROM tokens"))? {
        let node = nodes.get_mut(&row.parse::<NodeName>()?).ok_or(MALFORMED)?;
        node.token = Some(StoredToken {
            digest: row.bytes()?,
            pin: row.bool()?,
            replace: row.bool()?,
            expires: row.time()?,
        });
    }
    for mut row in database.query(&sql!("SELECT * FROM boot_checks"))? {
        let (node, agent) = (row.parse()?, row.parse()?);
        contents.boot_checks.insert(node, BootCheck { agent, passed: row.optional(Row::time)? });
    }
    for mut row in database.query(&sql!("SELECT * FROM quote_requests"))? {
        let node = row.parse()?;
        let request = QuoteRequest { challenge: row.json()?, answer: row.optional(pcr_values)? };
        contents.quotes.insert(node, request);
    }
    Ok(())
}

fn pcr_values(row: &mut Row) -> Result<PcrValues> {
    Ok(PcrValues::from_bytes(&row.bytes()?)?)
}

fn administration(database: &mut dyn Database, contents: &mut Contents) -> Result<()> {
    for mut row in database.query(&sql!("SELECT * FROM boot_states"))? {
        let boot =
            BootState { name: row.parse()?, node: row.parse()?, state: pcr_values(&mut row)? };
        contents.boot_states.insert(boot.name.clone(), boot);
    }
    for mut row in database.query(&sql!("SELECT * FROM identities"))? {
        let name: Label = row.parse()?;
        let role: ClientRole =
            serde_json::from_value(row.parse::<String>()?.into()).map_err(|_| MALFORMED)?;
        let (key, prefix) = (row.parse()?, row.optional(Row::parse)?);
        contents.identities.insert(name.clone(), IdentityInfo { name, role, key, prefix });
    }
    for mut row in database.query(&sql!("SELECT * FROM bindings"))? {
        let ports = contents.bindings.entry(row.parse()?).or_default();
        let port = row.parse()?;
        let binding = Binding {
            host: row.parse()?,
            macs: row.json()?,
            addresses: row.json()?,
            vlans: row.json()?,
        };
        ports.insert(port, binding);
    }
    for mut row in database.query(&sql!("SELECT * FROM schedulers"))? {
        let prefix = row.parse::<String>()?.parse().ok();
        let heard = row.optional(Row::time)?.zip(row.optional(Row::time)?);
        let failure = row.optional(Row::parse)?;
        contents.schedulers.insert(prefix, SchedulerStatus { heard, failure });
    }
    Ok(())
}

fn jobs(database: &mut dyn Database, contents: &mut Contents) -> Result<()> {
    for mut row in database.query(&sql!("SELECT * FROM jobs"))? {
        let name = row.parse()?;
        let record = JobRecord {
            uid: row.integer()?,
            is_user_job: row.bool()?,
            runs: row.json()?,
            since: row.time()?,
            until: row.time()?,
            is_lapsed: row.bool()?,
            finishing: row.optional(Row::time)?,
            ended: row.optional(Row::time)?,
            started_at: row.integer()?,
            used: row.bool()?,
            is_end_audited: row.bool()?,
        };
        contents.jobs.insert(name, JobChange::new(&record));
    }
    for mut row in database.query(&sql!("SELECT * FROM allocations"))? {
        let job = contents.jobs.get_mut(&row.parse()?).ok_or(MALFORMED)?;
        job.allocations
            .insert(row.parse()?, Allocation { components: row.json()?, revoked: row.bool()? });
    }
    for mut row in database.query(&sql!("SELECT * FROM key_uses"))? {
        let uses = contents.key_uses.entry((row.parse()?, row.parse()?));
        let (key, since) = (row.parse()?, row.time()?);
        uses.or_insert(KeyUseRecord { since, keys: Vec::new() }).keys.push(key);
    }
    for mut row in database.query(&sql!("SELECT * FROM job_revocations"))? {
        let job = row.parse()?;
        let revoker = u32::try_from(row.integer::<i64>()?).map_or(Revoker::Admin, Revoker::Owner);
        contents.job_revocations.insert((job, revoker), row.time()?);
    }
    Ok(())
}

fn shared_keys(database: &mut dyn Database, contents: &mut Contents) -> Result<()> {
    for mut row in database.query(&sql!("SELECT * FROM shared_keys"))? {
        let key = row.parse()?;
        let creator = Requester { uid: row.integer()?, job: row.optional(Row::parse)? };
        let entry =
            KeyEntry { creator, ends: row.time()?, revoked: row.bool()?, acl: BTreeMap::new() };
        contents.shared_keys.insert(key, entry);
    }
    for mut row in database.query(&sql!("SELECT * FROM key_members"))? {
        let key = contents.shared_keys.get_mut(&row.parse()?).ok_or(MALFORMED)?;
        let member = match row.parse::<String>()?.as_str() {
            "job" => Member::Job(row.parse()?),
            _ => Member::Uid(row.parse()?),
        };
        key.acl.insert(member, row.optional(Row::time)?.map_or(AclEntry::Denied, AclEntry::Until));
    }
    Ok(())
}

fn recovery(database: &mut dyn Database, contents: &mut Contents) -> Result<()> {
    let recent =
        sql!("SELECT generation, serial, revocation FROM recent_revocations ORDER BY ordinal");
    for mut row in database.query(&recent)? {
        contents.recent_revocations.push((revision(&mut row)?, row.json()?));
    }
    for mut row in database.query(&sql!("SELECT * FROM recovery"))? {
        let _id: i64 = row.integer()?;
        contents.recovery = Some(Recovery {
            cause: row.parse()?,
            kept: stamp_in(&mut row)?,
            began: row.optional(Row::time)?,
        });
    }
    for mut row in database.query(&sql!("SELECT * FROM recovered_nodes"))? {
        contents.recovered.insert(row.parse()?);
    }
    for mut row in database.query(&sql!("SELECT * FROM recovered_revocations"))? {
        contents.recovered_revocations.push(row.json()?);
    }
    Ok(())
}

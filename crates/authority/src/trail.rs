//! Reads the revocations in the authority's own audit trail, for a database that has lost them.
//!
//! The constants are the parts of a record's `detail` that this relies on.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use authkey_audit::{Event, Reader, Record};
use authkey_proto::NodeName;
use authkey_proto::shared::Member;

use crate::model::{Revocation, Revoker};

pub const TPM: &str = "TPM ";
pub const MADE_TOKEN: &str = "made a token";
pub const CANCELLED_TOKEN: &str = "cancelled the token";
pub const REMOVED_IDENTITY: &str = "removed identity ";
pub const REMOVED_BOOT_STATE: &str = "removed boot state ";
pub const UNBOUND: &str = "unbound ";

/// The revocations after the first record that is later than `wall`, less those that were lifted.
pub fn revocations_since(folder: &Path, wall: SystemTime) -> io::Result<Vec<Revocation>> {
    let mut reader = Reader::open(folder, false)?;
    let mut found = Found::new();
    let mut is_lost = false;
    while let Some(entry) = reader.read()? {
        // The wall clock may have been set back since, so later records count whatever their times.
        is_lost =
            is_lost || humantime::parse_rfc3339(&entry.record.time).is_ok_and(|time| wall < time);
        if is_lost {
            read_record(&entry.record, &mut found);
        }
    }
    Ok(found.into_values().flatten().collect())
}

/// The revocations of each node, job, key or other subject, in the order in which they were made.
type Found = BTreeMap<String, Vec<Revocation>>;

fn read_record(record: &Record, found: &mut Found) -> Option<()> {
    let detail = record.detail.as_deref().unwrap_or_default();
    // An administrator's action follows the name of their identity.
    let action = detail.split_once(": ").map_or(detail, |(_, action)| action);
    let node = record.peer_node.as_deref().and_then(|name| name.parse::<NodeName>().ok());
    let member = record.peer_job.clone().map(Member::Job).or(record.peer_uid.map(Member::Uid));
    let revocation = match (record.event, &record.key_id, &record.peer_job) {
        (Event::NodeRevoke, ..) => Revocation::Node(node?),
        (Event::KeyRevoke, Some(id), _) => Revocation::Key(id.clone(), member),
        (Event::KeyAllow, Some(id), _) => {
            found.get_mut(id)?.retain(|old| *old != Revocation::Key(id.clone(), member.clone()));
            return None;
        }
        (Event::JobRevoke, _, Some(job)) => {
            let revoker =
                if record.detail.is_some() { Revoker::Admin } else { Revoker::Owner(record.uid) };
            Revocation::Job(
                job.clone(),
                revoker,
                humantime::parse_rfc3339(record.expires.as_ref()?).ok()?,
            )
        }
        (Event::Reinstate, None, Some(job)) => {
            let is_lifted = |old: &Revocation| {
                record.detail.is_some()
                    || matches!(old, Revocation::Job(_, Revoker::Owner(uid), _) if *uid == record.uid)
            };
            found.get_mut(&format!("job {job}"))?.retain(|old| !is_lifted(old));
            return None;
        }
        (Event::Admin | Event::Enrol | Event::Reinstate, None, None) => read_action(action, node)?,
        _ => return None,
    };
    let earlier = found.entry(subject(&revocation)).or_default();
    // A node that has enrolled was no longer revoked, and only its last TPM counts.
    earlier.retain(|old| match old {
        Revocation::Node(_) => record.event != Event::Enrol,
        Revocation::OtherTpms(..) => !matches!(revocation, Revocation::OtherTpms(..)),
        _ => *old != revocation,
    });
    earlier.push(revocation);
    Some(())
}

fn read_action(action: &str, node: Option<NodeName>) -> Option<Revocation> {
    if let Some(name) = action.strip_prefix(REMOVED_IDENTITY) {
        return name.parse().ok().map(Revocation::Identity);
    }
    if let Some(name) = action.strip_prefix(REMOVED_BOOT_STATE) {
        return name.parse().ok().map(Revocation::BootState);
    }
    if let Some(rest) = action.strip_prefix(UNBOUND) {
        return Some(Revocation::Port(node?, rest.split(' ').next()?.parse().ok()?));
    }
    if action.starts_with(MADE_TOKEN) || action == CANCELLED_TOKEN {
        return node.map(Revocation::Token);
    }
    let ek = action.split("; ").find_map(|part| part.strip_prefix(TPM))?;
    Some(Revocation::OtherTpms(node?, ek.parse().ok()?))
}

fn subject(revocation: &Revocation) -> String {
    match revocation {
        Revocation::Node(name) | Revocation::OtherTpms(name, _) | Revocation::Token(name) => {
            format!("node {name}")
        }
        Revocation::Key(id, _) => id.clone(),
        Revocation::Job(name, ..) => format!("job {name}"),
        other => other.to_string(),
    }
}

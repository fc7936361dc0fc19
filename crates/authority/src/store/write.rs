//! The statements that store each kind of change.

use std::collections::BTreeMap;

use authkey_audit::name_of;
use authkey_cluster::wire::{Binding, Bindings};
use authkey_policy::{AclEntry, KeyEntry};
use authkey_proto::shared::{Member, SharedKey};
use authkey_proto::{JobId, JobPrefix, NodeName};

use super::database::{Statement, Value, json, sql, text};
use crate::error::Result;
use crate::model::{AuditHeads, Change, JobChange, Node, Recovery, Revoker, Stamp};

/// These empty every table but `cluster`, in an order that the foreign keys allow.
pub const CLEAR: [&str; 18] = [
    "DELETE FROM jobs",
    "DELETE FROM shared_keys",
    "DELETE FROM job_revocations",
    "DELETE FROM bindings",
    "DELETE FROM node_addresses",
    "DELETE FROM tokens",
    "DELETE FROM boot_checks",
    "DELETE FROM audit_heads",
    "DELETE FROM quote_requests",
    "DELETE FROM nodes",
    "DELETE FROM boot_states",
    "DELETE FROM identities",
    "DELETE FROM schedulers",
    "DELETE FROM recent_revocations",
    "DELETE FROM recovery",
    "DELETE FROM recovered_nodes",
    "DELETE FROM recovered_revocations",
    "DELETE FROM changes",
];

pub fn stamp(Stamp { revision, time, wall }: Stamp) -> Statement {
    sql!(
        "UPDATE cluster SET generation = $1, serial = $2, changed = $3, changed_by_wall_clock = $4",
        revision.generation,
        revision.serial,
        time,
        wall
    )
}

pub fn audit_heads(node: &NodeName, heads: &AuditHeads) -> Statement {
    sql!(
        "INSERT INTO audit_heads VALUES ($1, $2) ON CONFLICT (node) DO UPDATE SET heads = excluded.heads",
        text(node),
        json(heads)
    )
}

/// Adds the statements for `change` to `out`. The caller stores signing keys, which may need to be
/// encrypted.
pub fn change(out: &mut Vec<Statement>, change: &Change) -> Result<()> {
    match change {
        Change::SigningKeys(_) => {}
        Change::Nodes(changed) => nodes(out, changed)?,
        Change::BootCheck(node, check) => {
            out.push(sql!("DELETE FROM boot_checks WHERE node = $1", text(node)));
            out.push(sql!(
                "INSERT INTO boot_checks VALUES ($1, $2, $3)",
                text(node),
                text(check.agent),
                check.passed
            ));
        }
        Change::Quote(node, request) => {
            out.push(sql!("DELETE FROM quote_requests WHERE node = $1", text(node)));
            if let Some(request) = request {
                let answer = request.answer.as_ref().map(|values| values.to_bytes()).transpose()?;
                let insert = "INSERT INTO quote_requests VALUES ($1, $2, $3)";
                out.push(sql!(insert, text(node), json(&request.challenge), answer));
            }
        }
        Change::BootState(name, boot) => {
            out.push(sql!("DELETE FROM boot_states WHERE name = $1", text(name)));
            if let Some(boot) = boot {
                let insert = "INSERT INTO boot_states VALUES ($1, $2, $3)";
                out.push(sql!(insert, text(name), text(&boot.node), boot.state.to_bytes()?));
            }
        }
        Change::Identity(name, identity) => {
            out.push(sql!("DELETE FROM identities WHERE name = $1", text(name)));
            if let Some(identity) = identity {
                let insert = "INSERT INTO identities VALUES ($1, $2, $3, $4)";
                out.push(sql!(
                    insert,
                    text(name),
                    text(name_of(identity.role)),
                    text(identity.key),
                    identity.prefix.as_ref().map(text)
                ));
            }
        }
        Change::Bindings(changed) => bindings(out, changed),
        Change::Job(name, None) => out.push(sql!("DELETE FROM jobs WHERE name = $1", text(name))),
        Change::Job(name, Some(changed)) => job(out, name, changed),
        Change::KeyUses(job, node, uses) => {
            let delete = "DELETE FROM key_uses WHERE job = $1 AND node = $2";
            out.push(sql!(delete, text(job), text(node)));
            for key in &uses.keys {
                let insert = "INSERT INTO key_uses VALUES ($1, $2, $3, $4)";
                out.push(sql!(insert, text(job), text(node), text(key), uses.since));
            }
        }
        Change::SharedKey(key, entry) => shared_key(out, key, entry.as_ref()),
        Change::JobRevocation(job, revoker, until) => {
            let revoker = match *revoker {
                Revoker::Admin => -1,
                Revoker::Owner(uid) => i64::from(uid),
            };
            let delete = "DELETE FROM job_revocations WHERE job = $1 AND revoker = $2";
            out.push(sql!(delete, text(job), revoker));
            let insert = "INSERT INTO job_revocations VALUES ($1, $2, $3)";
            out.extend(until.map(|until| sql!(insert, text(job), revoker, until)));
        }
        Change::RecentRevocations(recent) => {
            out.push(sql!("DELETE FROM recent_revocations"));
            for (ordinal, (revision, revocation)) in (0_i64..).zip(recent) {
                let insert = "INSERT INTO recent_revocations VALUES ($1, $2, $3, $4)";
                out.push(sql!(
                    insert,
                    ordinal,
                    revision.generation,
                    revision.serial,
                    json(revocation)
                ));
            }
        }
        Change::Scheduler(prefix, status) => {
            let (heard, due) = status.heard.unzip();
            let prefix = prefix.as_ref().map_or("", JobPrefix::as_str);
            out.push(sql!("DELETE FROM schedulers WHERE prefix = $1", text(prefix)));
            let insert = "INSERT INTO schedulers VALUES ($1, $2, $3, $4)";
            out.push(sql!(insert, text(prefix), heard, due, status.failure.as_ref().map(text)));
        }
        Change::Recovery(Recovery { cause, kept, began }) => {
            out.extend([
                sql!("DELETE FROM recovery"),
                sql!("DELETE FROM recovered_nodes"),
                sql!("DELETE FROM recovered_revocations"),
            ]);
            out.push(sql!(
                "INSERT INTO recovery VALUES (1, $1, $2, $3, $4, $5, $6)",
                text(cause),
                kept.revision.generation,
                kept.revision.serial,
                kept.time,
                kept.wall,
                *began
            ));
        }
        Change::RecoveredRevocations(all) => {
            let insert = "INSERT INTO recovered_revocations VALUES ($1) ON CONFLICT DO NOTHING";
            out.extend(all.iter().map(|revocation| sql!(insert, json(revocation))));
        }
        Change::Recovered(node) => {
            out.push(sql!(
                "INSERT INTO recovered_nodes VALUES ($1) ON CONFLICT DO NOTHING",
                text(node)
            ));
        }
    }
    Ok(())
}

/// All the old rows go before any new one comes, so that no TPM or address is there twice.
fn nodes(out: &mut Vec<Statement>, changed: &BTreeMap<NodeName, Option<Node>>) -> Result<()> {
    for (name, node) in changed {
        out.push(sql!("DELETE FROM node_addresses WHERE node = $1", text(name)));
        out.push(sql!("DELETE FROM tokens WHERE node = $1", text(name)));
        out.push(sql!("DELETE FROM nodes WHERE name = $1", text(name)));
        if node.is_none() {
            out.push(sql!("DELETE FROM boot_checks WHERE node = $1", text(name)));
            out.push(sql!("DELETE FROM audit_heads WHERE node = $1", text(name)));
            out.push(sql!("DELETE FROM quote_requests WHERE node = $1", text(name)));
        }
    }
    for (name, node) in changed {
        let Some(node) = node else { continue };
        out.push(sql!(
            "INSERT INTO nodes VALUES ($1, $2, $3, $4, $5)",
            text(name),
            node.ek.map(text),
            node.revoked,
            node.revoked_ek.map(text),
            node.enrolment.as_ref().map(|enrolment| enrolment.to_bytes()).transpose()?
        ));
        for address in &node.addresses {
            out.push(sql!("INSERT INTO node_addresses VALUES ($1, $2)", text(address), text(name)));
        }
        if let Some(token) = &node.token {
            let insert = "INSERT INTO tokens VALUES ($1, $2, $3, $4, $5)";
            let digest = token.digest.clone();
            out.push(sql!(insert, text(name), digest, token.pin, token.replace, token.expires));
        }
    }
    Ok(())
}

fn bindings(out: &mut Vec<Statement>, changed: &BTreeMap<NodeName, Bindings>) {
    for (enforcer, ports) in changed {
        out.push(sql!("DELETE FROM bindings WHERE enforcer = $1", text(enforcer)));
        for (port, Binding { host, macs, addresses, vlans }) in ports {
            out.push(sql!(
                "INSERT INTO bindings VALUES ($1, $2, $3, $4, $5, $6)",
                text(enforcer),
                text(port),
                text(host),
                json(macs),
                json(addresses),
                json(vlans)
            ));
        }
    }
}

fn job(out: &mut Vec<Statement>, name: &JobId, JobChange { record, allocations }: &JobChange) {
    out.push(sql!(
        "INSERT INTO jobs VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)
         ON CONFLICT (name) DO UPDATE SET uid = $2, is_user_job = $3, runs = $4, since = $5,
             expires = $6, is_lapsed = $7, finishing = $8, ended = $9, started_at = $10,
             is_used = $11, is_end_audited = $12",
        text(name),
        record.uid,
        record.is_user_job,
        json(&record.runs),
        record.since,
        record.until,
        record.is_lapsed,
        record.finishing,
        record.ended,
        record.started_at,
        record.used,
        record.is_end_audited
    ));
    for (node, allocation) in allocations {
        out.push(sql!(
            "INSERT INTO allocations VALUES ($1, $2, $3, $4)
             ON CONFLICT (job, node) DO UPDATE SET components = $3, is_revoked = $4",
            text(name),
            text(node),
            json(&allocation.components),
            allocation.revoked
        ));
    }
}

fn shared_key(out: &mut Vec<Statement>, key: &SharedKey, entry: Option<&KeyEntry>) {
    out.push(sql!("DELETE FROM shared_keys WHERE shared_key = $1", text(key)));
    let Some(KeyEntry { creator, ends, revoked, acl }) = entry else { return };
    let insert = "INSERT INTO shared_keys VALUES ($1, $2, $3, $4, $5)";
    out.push(sql!(insert, text(key), creator.uid, creator.job.as_ref().map(text), *ends, *revoked));
    for (member, entry) in acl {
        let (kind, member) = match member {
            Member::Job(job) => ("job", text(job)),
            Member::Uid(uid) => ("uid", text(uid)),
        };
        let expires = match *entry {
            AclEntry::Until(until) => until.into(),
            AclEntry::Denied => Value::Null,
        };
        let insert = "INSERT INTO key_members VALUES ($1, $2, $3, $4)";
        out.push(sql!(insert, text(key), text(kind), member, expires));
    }
}

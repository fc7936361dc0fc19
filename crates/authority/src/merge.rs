//! What a restore keeps of the database that it replaces.

use crate::error::Result;
use crate::model::{Contents, add_recent};

/// Gives `backup` with the revocations in `replaced`, and whether that is the same authority's.
pub fn merge(backup: Contents, replaced: Contents) -> Result<(Contents, bool)> {
    let has_newer_key = replaced.signing_keys.succeed(&backup.signing_keys)?;
    if !has_newer_key && !backup.signing_keys.succeed(&replaced.signing_keys)? {
        return Ok((backup, false));
    }
    let ours = backup.stamp.revision;
    let restored_from = replaced.recovery.as_ref().map(|recovery| recovery.kept.revision);
    let mut ancestors = restored_from.into_iter().chain([replaced.stamp.revision]);
    let is_later = ancestors.any(|theirs| theirs.generation == ours.generation && ours <= theirs);
    let mut merged = if is_later && has_newer_key {
        undo_additions(replaced, backup)
    } else {
        add_revocations(backup, replaced, has_newer_key)
    };
    merged.remove_orphans();
    Ok((merged, true))
}

/// `later` has had every change that `backup` has, so whatever it lacks was taken away. Of what it
/// has gained, it keeps only what a running job may rest on.
fn undo_additions(mut later: Contents, backup: Contents) -> Contents {
    later.identities.retain(|name, identity| backup.identities.get(name) == Some(identity));
    let mut common = later.boot_states.clone();
    common.retain(|name, boot| backup.boot_states.get(name) == Some(boot));
    // Without any boot state, every state would be allowed.
    if !common.is_empty() {
        later.boot_states = common;
    }
    later.nodes.retain(|name, node| {
        let old = backup.nodes.get(name);
        node.token.take_if(|token| old.and_then(|old| old.token.as_ref()) != Some(token));
        old.is_some() || node.revoked || node.revoked_ek.is_some() || node.enrolment.is_some()
    });
    later
}

/// The two may have gone separate ways, so only what `other` says in so many words is kept.
pub fn add_revocations(mut backup: Contents, other: Contents, has_newer_key: bool) -> Contents {
    if has_newer_key && !backup.signing_keys.succeed(&other.signing_keys).unwrap_or_default() {
        backup.signing_keys = other.signing_keys;
    }
    for (name, theirs) in other.nodes {
        if theirs.revoked {
            backup.nodes.entry(name.clone()).or_default().revoke();
            for allocation in
                backup.jobs.values_mut().filter_map(|job| job.allocations.get_mut(&name))
            {
                allocation.revoked = true;
            }
        } else if let Some(node) = backup.nodes.get_mut(&name) {
            let is_spent = theirs.enrolment.is_some() && theirs.ek != node.ek;
            node.token.take_if(|_| is_spent);
        }
    }
    for (key, theirs) in other.shared_keys {
        backup.shared_keys.entry(key).and_modify(|ours| ours.merge(&theirs)).or_insert(theirs);
    }
    backup.job_revocations.extend(other.job_revocations);
    // The authority applies these when it starts.
    let lost =
        other.recent_revocations.into_iter().filter(|(before, _)| backup.stamp.revision <= *before);
    add_recent(&mut backup.recent_revocations, lost);
    backup
}

//! What lasts: through a restart, and through a backup.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use authkey_authority::{Error, backup, restore};
use authkey_cluster::wire::{AdminRequest, NodeState};

use crate::cluster::{ALICE, TestCluster, retry_while_locked};
use crate::contents::Contents;

#[test]
fn everything_survives_a_restart() {
    let mut cluster = TestCluster::running();
    let contents = Contents::create(&cluster);
    cluster.start().unwrap();
    contents.check(&cluster);
}

#[test]
fn a_backup_of_a_running_authority_restores_it_elsewhere() {
    let (cluster, mut other) = (TestCluster::running(), TestCluster::stopped());
    let (contents, file) = (Contents::create(&cluster), cluster.path("backup"));
    backup(&cluster.config.authority.state, &file).unwrap();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    let again = backup(&cluster.config.authority.state, &file);
    assert!(again.unwrap_err().to_string().contains("name a new file"));

    assert_eq!(restore(&other.config.authority.state, &file, false).unwrap(), None);
    other.start().unwrap();
    contents.check(&other);
}

#[test]
fn a_restore_replaces_state_only_when_told_and_keeps_it() {
    let mut cluster = TestCluster::running();
    let (state, file) = (cluster.config.authority.state.clone(), cluster.path("backup"));
    let mut scheduler = cluster.scheduler();
    backup(&state, &file).unwrap();
    cluster.enrol("n1");
    assert!(matches!(restore(&state, &file, true), Err(Error::Running(_))));
    cluster.stop();
    let unasked = retry_while_locked(|| restore(&state, &file, false));
    assert!(unasked.unwrap_err().to_string().contains("--replace"));

    let kept = retry_while_locked(|| restore(&state, &file, true)).unwrap().unwrap();
    cluster.start().unwrap();
    assert_eq!(cluster.state_of("n1"), None);
    scheduler.address = cluster.admin().address;
    scheduler.start(7, ALICE, "n1").unwrap();

    cluster.stop();
    retry_while_locked(|| restore(&state, &kept.join("authority.db"), true)).unwrap();
    cluster.start().unwrap();
    assert_eq!(cluster.state_of("n1"), Some(NodeState::Offline));
}

#[test]
fn what_is_not_a_whole_backup_replaces_nothing() {
    let mut cluster = TestCluster::running();
    let (state, file) = (cluster.config.authority.state.clone(), cluster.path("backup"));
    backup(&state, &file).unwrap();
    cluster.enrol("n1");
    cluster.stop();
    let whole = fs::read(&file).unwrap();
    for bad in [&[][..], b"not a database", &whole[..whole.len() / 2]] {
        fs::write(&file, bad).unwrap();
        retry_while_locked(|| restore(&state, &file, true)).unwrap_err();
    }
    cluster.start().unwrap();
    assert_eq!(cluster.state_of("n1"), Some(NodeState::Offline));

    cluster.stop();
    fs::write(&file, whole).unwrap();
    retry_while_locked(|| restore(&state, &file, true)).unwrap();
}

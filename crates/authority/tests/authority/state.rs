//! What lasts: through a restart, and through a backup.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use authkey_authority::{Error, backup, restore};
use authkey_cluster::wire::{AdminRequest, NodeState};

use crate::contents::Contents;
use crate::site::{ALICE, Site, unlocked};

#[test]
fn everything_survives_a_restart() {
    let mut site = Site::running();
    let contents = Contents::create(&site);
    site.start().unwrap();
    contents.check(&site);
}

#[test]
fn a_backup_of_a_running_authority_restores_it_elsewhere() {
    let (site, mut other) = (Site::running(), Site::stopped());
    let (contents, file) = (Contents::create(&site), site.path("backup"));
    backup(&site.config.authority.state, &file).unwrap();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    site.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    let again = backup(&site.config.authority.state, &file);
    assert!(again.unwrap_err().to_string().contains("name a new file"));

    assert_eq!(restore(&other.config.authority.state, &file, false).unwrap(), None);
    other.start().unwrap();
    contents.check(&other);
}

#[test]
fn a_restore_replaces_state_only_when_told_and_keeps_it() {
    let mut site = Site::running();
    let (state, file) = (site.config.authority.state.clone(), site.path("backup"));
    let mut scheduler = site.scheduler();
    backup(&state, &file).unwrap();
    site.enrol("n1");
    assert!(matches!(restore(&state, &file, true), Err(Error::Running(_))));
    site.stop();
    let unasked = unlocked(|| restore(&state, &file, false));
    assert!(unasked.unwrap_err().to_string().contains("--replace"));

    let kept = unlocked(|| restore(&state, &file, true)).unwrap().unwrap();
    site.start().unwrap();
    assert_eq!(site.state_of("n1"), None);
    scheduler.address = site.admin().address;
    scheduler.start(7, ALICE, "n1").unwrap();

    site.stop();
    unlocked(|| restore(&state, &kept.join("authority.db"), true)).unwrap();
    site.start().unwrap();
    assert_eq!(site.state_of("n1"), Some(NodeState::Offline));
}

#[test]
fn what_is_not_a_whole_backup_replaces_nothing() {
    let mut site = Site::running();
    let (state, file) = (site.config.authority.state.clone(), site.path("backup"));
    backup(&state, &file).unwrap();
    site.enrol("n1");
    site.stop();
    let whole = fs::read(&file).unwrap();
    for bad in [&[][..], b"not a database", &whole[..whole.len() / 2]] {
        fs::write(&file, bad).unwrap();
        unlocked(|| restore(&state, &file, true)).unwrap_err();
    }
    site.start().unwrap();
    assert_eq!(site.state_of("n1"), Some(NodeState::Offline));

    site.stop();
    fs::write(&file, whole).unwrap();
    unlocked(|| restore(&state, &file, true)).unwrap();
}

//! What lasts through a restart, a backup and a restore.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use authkey_audit::Event;
use authkey_authority::{Error, backup, create, restore};
use authkey_cluster::wire::{
    AdminRequest, Admission, ClientRole, JoinRequest, JoinToken, NodeRequest, NodeState,
    NodeUpdate, Request, Response,
};
use authkey_policy::Policy;
use authkey_proto::DenyReason::{
    JobRevoked, KeyRevoked, NoGrant, NodeRevoked, NotAdmitted, NotPermitted,
};
use authkey_proto::shared::{KeyRequest, Member, SharedKey};
use authkey_proto::{DenyReason, Identity, JobId, Key};
use authkey_simulator::{IdentityClient, SimulatedTpm};

use crate::cluster::{ALICE, BOB, LEASE, TestCluster, refusal, retry_while_locked};
use crate::contents::{Contents, manage};
use crate::enforcers::create_key;
use crate::rights::{records, register_user_job};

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
    let (contents, file) = (Contents::create(&cluster), cluster.backup());
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    assert!(
        backup(&cluster.config, &file, false).unwrap_err().to_string().contains("name a new file")
    );

    assert_eq!(restore(&other.config, &file, false).unwrap().unwrap().set_aside, None);
    assert_eq!(restore(&other.config, &file, false).unwrap(), None);
    other.start().unwrap();
    contents.check(&other);
}

#[test]
fn a_restore_replaces_state_only_when_told_and_keeps_it() {
    let mut cluster = TestCluster::running();
    let (mut scheduler, file) = (cluster.scheduler(), cluster.backup());
    let mut deputy = cluster.admin().add_identity("deputy", ClientRole::Admin).unwrap();
    cluster.token("n1", true);
    assert!(matches!(restore(&cluster.config, &file, true), Err(Error::Running(_))));
    cluster.stop();
    let unasked = retry_while_locked(|| restore(&cluster.config, &file, false));
    assert!(unasked.unwrap_err().to_string().contains("--replace"));

    let kept = cluster.restore(&file).set_aside.unwrap();
    (scheduler.address, deputy.address) = (cluster.address(), cluster.address());
    assert_eq!(cluster.state_of("n1"), None);
    assert_eq!(refusal(deputy.call(AdminRequest::Nodes)), NotPermitted);
    scheduler.start(7, ALICE, "n1").unwrap();

    let mut other = TestCluster::stopped();
    other.restore(&kept.join("authority.db"));
    assert_eq!(other.state_of("n1"), Some(NodeState::Admitted));
}

#[test]
fn what_is_not_a_whole_backup_replaces_nothing() {
    let mut cluster = TestCluster::running();
    let file = cluster.backup();
    cluster.token("n1", true);
    cluster.stop();
    let whole = fs::read(&file).unwrap();
    for bad in [&[][..], b"not a database", &whole[..whole.len() / 2]] {
        fs::write(&file, bad).unwrap();
        retry_while_locked(|| restore(&cluster.config, &file, true)).unwrap_err();
    }
    cluster.start().unwrap();
    assert_eq!(cluster.state_of("n1"), Some(NodeState::Admitted));

    fs::write(&file, whole).unwrap();
    cluster.restore(&file);
    assert_eq!(cluster.state_of("n1"), None);
}

/// What happens after a backup: n3 is revoked, n4 spends its token, an identity is removed, jobs 7, 8
/// and `own` begin, job 8 is revoked, one key is revoked and Bob is revoked from another.
struct LostHistory {
    deputy: IdentityClient,
    token: JoinToken,
    keys: [SharedKey; 2],
    /// What n1, n2 and n4 were last told.
    updates: [(&'static str, NodeUpdate); 3],
}

impl LostHistory {
    fn after_backup(cluster: &TestCluster) -> Self {
        let [n1, ..] = ["n1", "n2", "n3"].map(|name| cluster.enrol(name));
        let (admin, scheduler, token) =
            (cluster.admin(), cluster.scheduler(), cluster.token("n4", true));
        let deputy = admin.add_identity("deputy", ClientRole::Admin).unwrap();
        let keys = [create_key(&n1), create_key(&n1)];
        for (key, uid) in keys.into_iter().flat_map(|key| [(key, ALICE), (key, BOB)]) {
            manage(&n1, KeyRequest::Allow(key, Member::Uid(uid), None));
        }
        cluster.backup();

        cluster.apply("n4", SimulatedTpm::new("n4"), Some(&token)).unwrap();
        scheduler.start(7, BOB, "n[1-4]").unwrap();
        let revoked = scheduler.start(8, ALICE, "n1").unwrap();
        register_user_job(&n1, ALICE, "own", "n2").unwrap();
        admin.call(AdminRequest::Revoke("n3".into())).unwrap();
        admin.call(AdminRequest::RemoveIdentity("deputy".parse().unwrap())).unwrap();
        admin.call(AdminRequest::RevokeJob(revoked, LEASE)).unwrap();
        manage(&n1, KeyRequest::Revoke(keys[0], None));
        manage(&n1, KeyRequest::Revoke(keys[1], Some(Member::Uid(BOB))));
        let updates = ["n1", "n2", "n4"].map(|name| (name, cluster.node(name).update().unwrap()));
        Self { deputy, token, keys, updates }
    }

    /// Which revocations are in force: of the node, the token, the identity, the job, the key and the
    /// member.
    fn in_force(&self, cluster: &TestCluster) -> [bool; 6] {
        let mut deputy = self.deputy.clone();
        deputy.address = cluster.address();
        let running = [(7, BOB, "n[1-4]"), (8, ALICE, "n1")]
            .map(|(job, uid, on)| IdentityClient::running(job, uid, on));
        cluster.scheduler().reconcile(running.into(), Vec::new()).unwrap();
        let update = cluster.node("n1").update().unwrap();
        let denial = |job, key| denial(cluster, &update, job, key);
        [
            cluster.node("n3").certificate().is_err(),
            cluster.apply("n4", SimulatedTpm::new("thief"), Some(&self.token)).is_err(),
            deputy.call(AdminRequest::Nodes).is_err(),
            denial("8", Key::Default) == Some(JobRevoked),
            denial("7", Key::Shared(self.keys[0])) == Some(KeyRevoked),
            denial("7", Key::Shared(self.keys[1])) == Some(KeyRevoked),
        ]
    }

    fn hand_back(&self, cluster: &TestCluster) {
        for (name, last) in &self.updates {
            cluster.node(name).hand_back(last).unwrap();
        }
    }

    /// Each node has the same runs of the same jobs as before, at a later revision.
    fn assert_jobs_run_on(&self, cluster: &TestCluster) {
        for (name, last) in &self.updates {
            let (node, new) = (cluster.node(name), cluster.node(name).reconnect(last).unwrap());
            assert!(new.receipt.revision > last.receipt.revision);
            assert_eq!(new.snapshot.jobs.len(), last.snapshot.jobs.len());
            for (new, old) in new.snapshot.jobs.iter().zip(&last.snapshot.jobs) {
                assert_eq!(
                    (&new.job, new.since, &new.attempts),
                    (&old.job, old.since, &old.attempts)
                );
                node.grant(&new.job).unwrap().check_live(cluster.now()).unwrap();
            }
        }
    }
}

/// Why the agent that has `update` would deny `job` the use of `key`.
pub fn denial(
    cluster: &TestCluster,
    update: &NodeUpdate,
    job: &str,
    key: Key,
) -> Option<DenyReason> {
    let assignment =
        update.snapshot.jobs.iter().find(|assignment| assignment.job.as_str() == job).unwrap();
    let us =
        Identity { job: assignment.job.clone(), uid: assignment.uid, node: "n1".parse().unwrap() };
    Policy::from(assignment.job_policy.clone())
        .authorize((&us, cluster.now() + LEASE), &key, None, cluster.now())
        .err()
}

#[test]
fn with_nothing_but_the_backup_every_right_returns() {
    let mut cluster = TestCluster::running();
    let history = LostHistory::after_backup(&cluster);
    cluster.lose_database();
    cluster.lose_trail();
    cluster.restore(&cluster.path("backup"));
    assert_eq!(history.in_force(&cluster), [false; 6]);
}

#[test]
fn a_restore_keeps_the_revocations_and_jobs_of_the_replaced_database() {
    let mut cluster = TestCluster::running();
    let history = LostHistory::after_backup(&cluster);
    cluster.lose_trail();
    // The second restore replaces what the first has made.
    for _ in 0..2 {
        assert!(cluster.restore(&cluster.path("backup")).is_merged);
    }
    assert_eq!(cluster.overview().jobs, 3);
    assert_eq!(history.in_force(&cluster), [true; 6]);
    history.assert_jobs_run_on(&cluster);
}

#[test]
fn a_restore_keeps_the_revocations_in_the_trail_and_is_audited() {
    let mut cluster = TestCluster::running();
    let history = LostHistory::after_backup(&cluster);
    cluster.lose_database();
    assert!(!cluster.restore(&cluster.path("backup")).is_merged);
    assert_eq!(history.in_force(&cluster), [true; 6]);

    cluster.start().unwrap();
    let audited = records(&cluster).into_iter().filter(|record| record.event == Event::Restore);
    let details: Vec<_> = audited.map(|record| record.detail.unwrap()).collect();
    assert!(details[0].starts_with("the database was restored from a backup"), "{details:?}");
    assert!(
        details[1..].iter().all(|detail| detail.ends_with("from the audit trail")),
        "{details:?}"
    );
    assert!(details.contains(&"kept the revocation of node n3, from the audit trail".into()));
}

#[test]
fn a_restore_keeps_the_revocations_and_jobs_that_agents_know() {
    let mut cluster = TestCluster::running();
    let history = LostHistory::after_backup(&cluster);
    cluster.lose_database();
    cluster.lose_trail();
    cluster.restore(&cluster.path("backup"));
    let watch = NodeRequest::Watch(history.updates[0].1.receipt.revision);
    assert!(matches!(cluster.node("n1").call(watch), Ok(Response::ReceiptWanted)));
    history.hand_back(&cluster);
    history.assert_jobs_run_on(&cluster);
    assert_eq!(history.in_force(&cluster), [true; 6]);
    history.assert_jobs_run_on(&cluster);
}

#[test]
fn a_job_that_the_scheduler_lists_before_its_nodes_return_is_the_same_run() {
    let mut cluster = TestCluster::running();
    let history = LostHistory::after_backup(&cluster);
    cluster.lose_database();
    cluster.advance(LEASE / 4);
    cluster.restore(&cluster.path("backup"));
    cluster
        .scheduler()
        .reconcile(vec![IdentityClient::running(7, BOB, "n[1-4]")], Vec::new())
        .unwrap();
    history.hand_back(&cluster);
    history.assert_jobs_run_on(&cluster);
}

#[test]
fn a_node_can_hand_back_only_what_it_was_told_and_only_once() {
    let mut cluster = TestCluster::running();
    let history = LostHistory::after_backup(&cluster);
    cluster.lose_database();
    cluster.lose_trail();
    cluster.restore(&cluster.path("backup"));
    let [(_, first), (_, second), (_, fourth)] = &history.updates;
    let own: JobId = "u1000.own".parse().unwrap();

    // n3 shows another node's receipt, and n2 a snapshot that it has changed.
    cluster.node("n3").hand_back(first).unwrap();
    assert_eq!(cluster.state_of("n3"), Some(NodeState::Offline));
    let mut forged = second.clone();
    forged.snapshot.jobs[0].uid = 0;
    cluster.node("n2").hand_back(&forged).unwrap();
    assert_eq!(refusal(cluster.node("n2").grant(&own)), NoGrant);
    let mut forged = fourth.receipt.clone();
    forged.revision.serial += 1;
    cluster.node("n4").call(Request::Recover(forged, None)).unwrap_err();
    assert_eq!(refusal(cluster.node("n4").certificate()), NotAdmitted);

    cluster.node("n1").hand_back(first).unwrap();
    cluster.node("n1").grant(&own).unwrap();
    assert_eq!(refusal(cluster.node("n3").certificate()), NodeRevoked);
    let n3 = Admission { name: "n3".parse().unwrap(), ek: None, addresses: Vec::new() };
    cluster.admin().call(AdminRequest::Reinstate(n3)).unwrap();
    cluster.node("n1").hand_back(first).unwrap();
    assert_eq!(cluster.state_of("n3"), Some(NodeState::Admitted));

    // A node that has been revoked and forgotten since the restore can't enrol itself again.
    for request in [AdminRequest::Revoke("n4".into()), AdminRequest::Forget("n4".into())] {
        cluster.admin().call(request).unwrap();
    }
    cluster.node("n4").hand_back(fourth).unwrap_err();
    assert_eq!(cluster.state_of("n4"), None);
}

#[test]
fn a_database_that_goes_back_behind_the_authoritys_back_is_noticed() {
    for keeps_own_files in [true, false] {
        let mut cluster = TestCluster::running();
        let history = LostHistory::after_backup(&cluster);
        let state = cluster.config.authority.state.clone();
        // A backup is an SQLite database as it was then, and a move puts that in PostgreSQL.
        cluster.stop();
        let revision = fs::read(state.join("revision")).unwrap();
        cluster.lose_database();
        cluster.put_in_state_folder("authority.db", &fs::read(cluster.path("backup")).unwrap());
        if crate::USES_POSTGRESQL {
            authkey_authority::move_to_postgresql(&cluster.config).unwrap();
        }
        if keeps_own_files {
            cluster.put_in_state_folder("revision", &revision);
            cluster.start().unwrap();
        } else {
            cluster.lose_trail();
            cluster.start().unwrap();
            history.hand_back(&cluster);
        }
        assert_eq!(history.in_force(&cluster), [true; 6]);
        assert!(records(&cluster).iter().any(|record| record.event == Event::Restore));
    }
}

#[test]
fn a_restore_does_not_bring_back_a_replaced_signing_key() {
    let mut cluster = TestCluster::running();
    let (file, old) = (cluster.backup(), cluster.overview().key);
    cluster.admin().call(AdminRequest::Rotate { now: true }).unwrap();
    let new = cluster.overview().key;
    cluster.restore(&file);
    assert!(cluster.overview().key == new && new != old);
}

#[test]
fn a_host_that_has_had_an_authority_starts_no_new_one_unless_told() {
    let mut cluster = TestCluster::running();
    let (old, roots) = (cluster.overview().key, cluster.roots().to_pem());
    cluster.lose_database();
    let assert_refused = |cluster: &mut TestCluster, trace: &str| {
        let error = cluster.start().unwrap_err().to_string();
        assert!(error.contains(trace) && error.contains("--abandon-previous"), "{error}");
    };
    assert_refused(&mut cluster, "audit.jsonl");
    cluster.lose_trail();
    fs::write(&cluster.config.cluster.root, roots).unwrap();
    assert_refused(&mut cluster, "root.pem");

    retry_while_locked(|| create(&cluster.config)).unwrap();
    cluster.start().unwrap();
    let new = cluster.overview().key;
    assert_ne!(new, old);
    cluster.stop();
    assert!(!retry_while_locked(|| create(&cluster.config)).unwrap());
    cluster.start().unwrap();
    assert_eq!(cluster.overview().key, new);
}

#[test]
fn an_old_receipt_brings_back_no_key_or_tpm_that_the_trail_shows_to_be_gone() {
    for has_trail in [true, false] {
        let mut cluster = TestCluster::running();
        let (n1, admin, scheduler) = (cluster.enrol("n1"), cluster.admin(), cluster.scheduler());
        let file = cluster.backup();
        scheduler.start(7, ALICE, "n1").unwrap();
        let key = create_key(&n1);
        manage(&n1, KeyRequest::Allow(key, Member::Uid(ALICE), None));
        let old = [n1.update().unwrap(), cluster.enrol("n2").update().unwrap()];

        manage(&n1, KeyRequest::Revoke(key, None));
        admin.call(AdminRequest::Revoke("n2".into())).unwrap();
        let ek = Some(SimulatedTpm::new("spare").ek());
        admin
            .call(AdminRequest::Reinstate(Admission {
                name: "n2".parse().unwrap(),
                ek,
                addresses: Vec::new(),
            }))
            .unwrap();
        cluster.apply("n2", SimulatedTpm::new("spare"), None).unwrap();
        cluster.lose_database();
        if !has_trail {
            cluster.lose_trail();
        }
        cluster.restore(&file);

        assert_eq!(cluster.node("n2").hand_back(&old[1]).is_err(), has_trail);
        let update = cluster.node("n1").reconnect(&old[0]).unwrap();
        assert_eq!(
            denial(&cluster, &update, "7", Key::Shared(key)),
            has_trail.then_some(KeyRevoked)
        );
    }
}

#[test]
fn a_late_receipt_does_not_repeat_a_revocation_that_has_been_lifted() {
    let mut cluster = TestCluster::running();
    let history = LostHistory::after_backup(&cluster);
    cluster.lose_database();
    cluster.restore(&cluster.path("backup"));
    let n3 = Admission { name: "n3".parse().unwrap(), ek: None, addresses: Vec::new() };
    cluster.admin().call(AdminRequest::Reinstate(n3)).unwrap();
    cluster.admin().call(AdminRequest::ReinstateJob("8".parse().unwrap())).unwrap();
    let deputy = cluster.admin().add_identity("deputy", ClientRole::Admin).unwrap();

    history.hand_back(&cluster);
    assert_eq!(cluster.state_of("n3"), Some(NodeState::Admitted));
    assert_eq!(denial(&cluster, &cluster.node("n1").update().unwrap(), "8", Key::Default), None);
    deputy.call(AdminRequest::Nodes).unwrap();
}

#[test]
fn an_enrolment_is_audited_under_its_own_name_whatever_the_client_claims() {
    let cluster = TestCluster::running();
    let (tpm, token) = (SimulatedTpm::new("n1"), cluster.token("n1", true));
    let mut connection = cluster.node("n2").connect().unwrap();
    let join = JoinRequest {
        name: "n1".parse().unwrap(),
        addresses: Vec::new(),
        token: Some(token),
        request: tpm.request(),
    };
    let Ok(Response::Challenge(challenge)) = connection.call(Request::Enrol(join.into())) else {
        panic!("no challenge")
    };
    connection.call(Request::Activate(tpm.activate(&challenge).unwrap())).unwrap();
    let enrolled = records(&cluster).into_iter().find(|record| record.event == Event::Enrol);
    assert_eq!(enrolled.unwrap().peer_node.as_deref(), Some("n1"));
}

//! Several instances that share PostgreSQL.

use std::fs;
use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use authkey_authority::Error;
use authkey_authority_client::{CallError, Instances, ask};
use authkey_cluster::config::AuthorityList;
use authkey_cluster::wire::{
    AdminRequest, EnforcerRequest, NodeRequest, NodeState, Response, Revision,
};
use authkey_proto::DenyReason::{NodeRevoked, NotAdmitted};
use authkey_simulator::SimulatedTpm;
use authkey_trust::boot::PcrSelection;
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::cluster::{ALICE, LEASE, TestCluster, eventually, refusal};
use crate::contents::Contents;
use crate::enforcers::{enforcers, enrol_enforcer};

const TIMEOUT: Duration = Duration::from_secs(30);

fn two_instances() -> (TestCluster, TestCluster) {
    let first = TestCluster::running();
    let mut second = first.second_instance();
    second.start().unwrap();
    (first, second)
}

fn pem(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", BASE64_STANDARD.encode(der))
}

fn sql(cluster: &TestCluster, statement: &str) -> String {
    cluster.postgres.as_ref().unwrap().sql("authkey", statement).unwrap()
}

#[test]
fn each_instance_has_every_change_that_another_has_acknowledged() {
    let (first, second) = two_instances();
    let contents = Contents::create(&first);
    // The second instance's own administrator must first get the new roots.
    eventually(|| second.admin().roots == first.roots());
    contents.check(&second);
}

#[test]
fn a_watcher_at_one_instance_hears_of_changes_at_another() {
    let (first, second) = two_instances();
    let _nodes = ["n1", "n2"].map(|name| first.enrol(name));
    let mut watcher = second.node("n1").connect().unwrap();
    let mut watch = || ask!(watcher, NodeRequest::Watch(Revision::default()), Response::NodeUpdate(update, _) => update.snapshot.jobs.len());
    assert_eq!(watch().unwrap(), 0);
    first.scheduler().start(7, ALICE, "n[1-2]").unwrap();
    assert_eq!(watch().unwrap(), 1);
    first.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    assert_eq!(refusal(watch()), NodeRevoked);
}

#[test]
fn of_two_tpms_that_race_with_one_token_one_is_admitted() {
    let (first, second) = two_instances();
    for name in ["n1", "n2", "n3", "n4", "n5", "n6"] {
        let token = first.token(name, true);
        let apply = |cluster: &TestCluster, serial: &str| {
            cluster.apply(name, SimulatedTpm::new(&format!("{name}{serial}")), Some(&token)).is_ok()
        };
        let outcomes = thread::scope(|scope| {
            [scope.spawn(|| apply(&first, "a")), scope.spawn(|| apply(&second, "b"))]
                .map(|racer| racer.join().unwrap())
        });
        assert_ne!(outcomes[0], outcomes[1]);
    }
}

#[test]
fn an_administrator_sees_the_clients_of_every_instance() {
    let (first, second) = two_instances();
    let n1 = second.enrol("n1");
    let mut connections =
        [n1.connect().unwrap(), enrol_enforcer(&second, "d1", "n1").connect().unwrap()];
    connections[0].call(NodeRequest::Watch(Revision::default())).unwrap();
    connections[1].call(EnforcerRequest::Watch(Revision::default())).unwrap();
    connections[1].call(EnforcerRequest::ReportError(Some("no rules".into()))).unwrap();
    assert_eq!(refusal(second.apply("n2", SimulatedTpm::new("n2"), None)), NotAdmitted);

    eventually(|| first.state_of("n2") == Some(NodeState::Uncertified));
    assert_eq!(first.state_of("n1"), Some(NodeState::Online));
    assert_eq!(enforcers(&first)[0].last_error.as_deref(), Some("no rules"));
    assert_eq!(first.overview().instances.len(), 2);
    first.admin().call(AdminRequest::Approve { nodes: "n2".into(), pin: true }).unwrap();
    second.apply("n2", SimulatedTpm::new("n2"), None).unwrap();

    let request = AdminRequest::RecordBoot {
        name: "good".parse().unwrap(),
        node: n1.name.clone(),
        selection: PcrSelection::default(),
    };
    let admin = first.admin();
    let recording = thread::spawn(move || admin.call(request));
    eventually(|| n1.snapshot().unwrap().quote_challenge.is_some());
    n1.call(NodeRequest::Attest(n1.tpm.quote(n1.snapshot().unwrap().quote_challenge.unwrap())))
        .unwrap();
    recording.join().unwrap().unwrap();

    drop(connections);
    eventually(|| first.state_of("n1") == Some(NodeState::Offline));
}

#[test]
fn a_client_passes_over_instances_that_are_gone_or_silent() {
    let (first, mut second) = two_instances();
    let n1 = first.enrol("n1");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let list = AuthorityList::from(second.address())
        .and(&[silent.local_addr().unwrap().into(), first.address().into()]);
    let instances = Instances::new(list, 0);
    let connector = n1.connector(instances.clone()).unwrap();
    let certify = || connector.connect(TIMEOUT)?.call(NodeRequest::Certify);
    certify().unwrap();
    assert_eq!(*instances.preferred(), second.address().into());
    second.stop();
    certify().unwrap();
    assert_eq!(*instances.preferred(), first.address().into());
}

#[test]
fn without_its_database_an_instance_sends_clients_away_and_then_serves_again() {
    let mut cluster = TestCluster::running();
    let (n1, job) = (cluster.enrol("n1"), cluster.scheduler().start(7, ALICE, "n1").unwrap());
    let mut watcher = n1.connect().unwrap();
    let watch = || NodeRequest::Watch(Revision::default());
    watcher.call(watch()).unwrap();
    cluster.postgres.as_mut().unwrap().stop();
    assert!(matches!(watcher.call(watch()), Err(CallError::Unavailable(..))));
    let error = cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap_err();
    assert!(error.is_outage() && error.to_string().contains("PostgreSQL"), "{error}");

    cluster.postgres.as_mut().unwrap().resume().unwrap();
    eventually(|| n1.grant(&job).is_ok());
    cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
}

#[test]
fn an_instance_that_has_missed_changes_reads_everything_again() {
    let (first, second) = two_instances();
    first.enrol("n1");
    second.node("n1").certificate().unwrap();
    sql(
        &first,
        "UPDATE nodes SET is_revoked = true, enrolment = NULL; UPDATE cluster SET serial = serial + 5",
    );
    assert_eq!(refusal(second.node("n1").certificate()), NodeRevoked);
}

#[test]
fn running_instances_notice_that_the_database_has_gone_back() {
    let (mut first, second) = two_instances();
    let _nodes = ["n1", "n2"].map(|name| first.enrol(name));
    let data = first.path("pg");
    let copy = |postgres: &mut authkey_simulator::Postgres, from: &str, to: &str| {
        postgres.stop();
        let mut command = std::process::Command::new("sh");
        command
            .args(["-c", "rm -rf \"$1\" && cp -a \"$0\" \"$1\""])
            .args([from, to].map(|name| data.with_file_name(name)));
        assert!(command.status().unwrap().success());
        postgres.resume().unwrap();
    };
    copy(first.postgres.as_mut().unwrap(), "pg", "pg-then");
    first.advance(Duration::from_secs(1));
    eventually(|| second.admin().call(AdminRequest::Revoke("n1".into())).is_ok());
    copy(first.postgres.as_mut().unwrap(), "pg-then", "pg");
    eventually(|| sql(&first, "SELECT name FROM nodes WHERE is_revoked") == "n1\n");
    for instance in [&first, &second] {
        eventually(|| instance.node("n2").certificate().is_ok());
        assert_eq!(refusal(instance.node("n1").certificate()), NodeRevoked);
    }
}

#[test]
fn a_lost_change_is_noticed_although_another_has_taken_its_serial() {
    let cluster = TestCluster::running();
    cluster.enrol("n1");
    cluster.advance(Duration::from_secs(1));
    cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    sql(
        &cluster,
        "UPDATE nodes SET is_revoked = false; DELETE FROM recent_revocations; UPDATE cluster SET changed = changed + 1",
    );
    eventually(|| sql(&cluster, "SELECT name FROM nodes WHERE is_revoked") == "n1\n");
}

#[test]
fn a_restore_replaces_a_lost_database_key_and_keeps_the_revocations() {
    let mut cluster = TestCluster::running();
    let _nodes = ["n1", "n2"].map(|name| cluster.enrol(name));
    let file = cluster.backup();
    cluster.admin().call(AdminRequest::Revoke("n1".into())).unwrap();
    cluster.lose_trail();
    fs::remove_dir_all(&cluster.config.authority.state).unwrap();
    assert!(cluster.restore(&file).set_aside.is_some());
    assert_eq!(refusal(cluster.node("n1").certificate()), NodeRevoked);
    cluster.node("n2").certificate().unwrap();
}

#[test]
fn an_instance_with_a_wrong_clock_takes_the_time_of_the_others() {
    let first = TestCluster::running();
    first.enrol("n1");
    let job = first.scheduler().start(7, ALICE, "n1").unwrap();
    eventually(|| sql(&first, "SELECT name FROM instances") == "first\n");
    let mut second = first.second_instance().with_own_clock();
    second.step_to(first.now() + 100 * LEASE);
    second.start().unwrap();
    for instance in [&second, &first] {
        assert!(instance.node("n1").grant(&job).unwrap().issued() < first.now() + LEASE / 2);
    }
}

#[test]
fn whoever_reads_the_database_does_not_get_the_signing_key() {
    let first = TestCluster::running();
    first.admin().call(AdminRequest::Rotate { now: false }).unwrap();
    // Every stored signing key begins with the tag of its format.
    let (tag, backup) = (hex::encode("AKAU"), hex::encode(fs::read(first.backup()).unwrap()));
    let stored = sql(&first, "SELECT signing_keys FROM cluster UNION SELECT changes FROM changes");
    assert!(backup.contains(&tag) && stored.lines().count() > 2 && !stored.contains(&tag));

    let mut second = first.second_instance();
    let key = fs::read(second.config.authority.state.join("database.key")).unwrap();
    second.put_in_state_folder("database.key", "ab".repeat(32).as_bytes());
    assert!(second.start().unwrap_err().to_string().contains("it is not this database's key"));
    fs::remove_file(second.config.authority.state.join("database.key")).unwrap();
    assert!(second.start().unwrap_err().to_string().contains("copy it from another instance"));
    second.put_in_state_folder(
        "database.key",
        &[b"\xef\xbb\xbf", key.trim_ascii(), b"\r\n"].concat(),
    );
    second.start().unwrap();
}

#[test]
fn a_later_version_of_the_tables_is_refused() {
    let mut cluster = TestCluster::running();
    cluster.stop();
    sql(&cluster, "UPDATE cluster SET version = version + 1");
    assert!(matches!(cluster.start(), Err(Error::Version(..))));
    sql(&cluster, "UPDATE cluster SET version = version - 1");
    cluster.start().unwrap();
}

#[test]
fn another_host_is_reached_only_over_tls_and_with_a_password_from_a_private_file() {
    let new_ca = || {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    };
    let (mut cluster, ca, key) =
        (TestCluster::without_database(), new_ca(), KeyPair::generate().unwrap());
    let certificate =
        CertificateParams::new(["db".to_owned()]).unwrap().signed_by(&key, &ca).unwrap();
    let rules = "local all all trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n".to_owned();
    let mut settings = vec!["ssl=on".to_owned(), "listen_addresses=127.0.0.1".into()];
    for (name, contents) in [
        ("ssl_cert_file", pem("CERTIFICATE", certificate.der())),
        ("ssl_key_file", pem("PRIVATE KEY", key.serialized_der())),
        ("hba_file", rules),
    ] {
        authkey_io::file::replace(&cluster.path(name), contents.as_bytes()).unwrap();
        settings.push(format!("{name}={}", cluster.path(name).display()));
    }
    // No other test's server listens on TCP, so PostgreSQL's usual port is free.
    cluster.use_postgresql(&Vec::from_iter(settings.iter().map(String::as_str)));
    sql(&cluster, "ALTER USER authkey PASSWORD 'secret'");
    let failure = |cluster: &mut TestCluster, host: &str| {
        cluster.config.authority.database = Some(format!("hostaddr=127.0.0.1 user=authkey {host}"));
        cluster.start().err().map(|error| error.to_string()).unwrap_or_default()
    };

    assert!(failure(&mut cluster, "host=db").contains("database-ca.pem"));
    cluster.put_in_state_folder("database-ca.pem", pem("CERTIFICATE", new_ca().der()).as_bytes());
    assert!(failure(&mut cluster, "host=db").contains("invalid peer certificate"));
    cluster.put_in_state_folder("database-ca.pem", pem("CERTIFICATE", ca.der()).as_bytes());
    assert!(failure(&mut cluster, "host=other").contains("not valid for name"));
    assert!(failure(&mut cluster, "host=db").contains("password"));
    let in_setting = failure(&mut cluster, "host=db password=secret");
    assert!(in_setting.contains("database.password") && !in_setting.contains("secret"));
    cluster.put_in_state_folder("database.password", b"secret \r\n \r\n");
    assert_eq!(failure(&mut cluster, "host=db"), "");
}

//! The stored format. `fixtures/version-N.sql` is a backup from the release that began version N,
//! and is never written again. For a new version, run these tests with `AUTHKEY_WRITE_FIXTURE=1`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use authkey_authority::{backup, move_to_postgresql};
use authkey_cluster::wire::{AdminRequest, NodeState};
use authkey_proto::DenyReason::NotPermitted;
use authkey_simulator::IdentityClient;
use authkey_trust::Root;
use authkey_trust::mtls::ClientIdentity;
use rusqlite::Connection;

use crate::cluster::{ALICE, TestCluster, refusal};
use crate::contents::Contents;

pub const VERSIONS: [u32; 2] = [2, 3];

fn fixture(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/version-{version}.sql"))
}

/// Makes the database of that version's fixture.
pub fn load(version: u32, path: &Path) -> (Connection, Contents) {
    let sql = fs::read_to_string(fixture(version)).expect("every version has a fixture");
    let note = |name| sql.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let first_root = Root::from_der(&hex::decode(note("-- first root: ")).unwrap()).unwrap();
    let database = Connection::open(path).unwrap();
    database.execute_batch(&sql).unwrap();
    let token = note("-- token: ").parse().unwrap();
    (database, Contents { first_root, token })
}

pub fn column(database: &Connection, query: &str) -> Vec<String> {
    let mut query = database.prepare(query).unwrap();
    query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

pub fn version(database: &Connection) -> u32 {
    database.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
}

fn tables(database: &Connection) -> Vec<String> {
    column(database, "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY rowid")
}

fn rows(database: &Connection, table: &str) -> Vec<String> {
    let columns = column(
        database,
        &format!("SELECT 'quote(' || name || ')' FROM pragma_table_info('{table}')"),
    );
    column(
        database,
        &format!(
            "SELECT 'INSERT INTO {table} VALUES (' || {} || ');' FROM {table}",
            columns.join(" || ', ' || ")
        ),
    )
}

fn dump(database: &Connection, contents: &Contents) -> String {
    let mut lines = vec![
        "-- A test's authority. Its keys and its token are public, and guard nothing.".into(),
        format!("-- first root: {}", hex::encode(contents.first_root.der())),
        format!("-- token: {}", contents.token.reveal()),
        "BEGIN;".into(),
    ];
    for query in [
        "SELECT format('PRAGMA application_id = %d;', application_id) FROM pragma_application_id",
        "SELECT format('PRAGMA user_version = %d;', user_version) FROM pragma_user_version",
        "SELECT sql || ';' FROM sqlite_schema WHERE sql IS NOT NULL",
    ] {
        lines.extend(column(database, query));
    }
    lines.extend(tables(database).iter().flat_map(|table| rows(database, table)));
    lines.join("\n") + "\nCOMMIT;\n"
}

/// Where a stopped cluster's SQLite database is to be.
pub fn database_of(cluster: &TestCluster) -> PathBuf {
    cluster.put_in_state_folder("authority.db", b"");
    cluster.config.authority.state.join("authority.db")
}

/// Starts the authority on the SQLite database in its state folder, which it may have to move first.
fn start_on_file(cluster: &mut TestCluster) {
    if crate::USES_POSTGRESQL {
        assert!(cluster.start().unwrap_err().to_string().contains("authkey authority move"));
        assert!(
            move_to_postgresql(&cluster.config).unwrap().unwrap().join("authority.db").exists()
        );
        assert_eq!(move_to_postgresql(&cluster.config).unwrap(), None);
    }
    cluster.start().unwrap();
}

#[test]
fn every_stored_version_opens_whole() {
    for stored in VERSIONS {
        let mut cluster = TestCluster::stopped();
        let (_, contents) = load(stored, &database_of(&cluster));
        start_on_file(&mut cluster);
        // The second start reads what the first has written.
        cluster.start().unwrap();
        contents.check(&cluster);
    }
}

#[test]
fn every_stored_backup_restores_whole() {
    for stored in VERSIONS {
        let mut cluster = TestCluster::stopped();
        let (database, contents) = load(stored, &cluster.path("backup"));
        cluster.restore(&cluster.path("backup"));
        contents.check(&cluster);
        assert_eq!(version(&database), stored, "the backup is left as it was");
    }
}

#[test]
fn a_stored_identity_keeps_its_role() {
    let mut cluster = TestCluster::stopped();
    let database = Connection::open(database_of(&cluster)).unwrap();
    database.execute_batch(include_str!("../fixtures/scheduler.sql")).unwrap();
    drop(database);
    start_on_file(&mut cluster);
    let identity = ClientIdentity::from_pem(include_bytes!("../fixtures/scheduler.pem")).unwrap();
    let scheduler = IdentityClient::of(cluster.admin().address, &identity);
    scheduler.start(7, ALICE, "n2").unwrap();
    assert_eq!(refusal(scheduler.call(AdminRequest::Nodes)), NotPermitted);
    assert_eq!(cluster.state_of("n1"), Some(NodeState::Revoked));
}

#[test]
fn todays_version_has_a_fixture_with_every_kind_of_record() {
    let mut cluster = TestCluster::running();
    let contents = Contents::create(&cluster);
    // This adds the records that the authority of version 2 did not have.
    let scheduler = cluster.scheduler();
    scheduler
        .reconcile(vec![IdentityClient::running(7, crate::cluster::BOB, "n[1-3]")], Vec::new())
        .unwrap();
    let revoke_job = |job: &str| {
        let request = AdminRequest::RevokeJob(job.parse().unwrap(), crate::cluster::LEASE);
        cluster.admin().call(request).unwrap();
    };
    revoke_job("9");
    let (n1, older) = (cluster.node("n1").update().unwrap(), cluster.path("older"));
    backup(&cluster.config, &older, false).unwrap();
    revoke_job("10");
    let n2 = cluster.node("n2").update().unwrap();
    cluster.lose_database();
    cluster.restore(&older);
    for (name, last) in [("n1", n1), ("n2", n2)] {
        cluster.node(name).reconnect(&last).unwrap();
    }

    backup(&cluster.config, &cluster.path("today"), false).unwrap();
    let today = Connection::open(cluster.path("today")).unwrap();
    let path = fixture(version(&today));
    if env::var_os("AUTHKEY_WRITE_FIXTURE").is_some() && !path.exists() {
        fs::write(&path, dump(&today, &contents)).unwrap();
    }
    let (stored, _) = load(version(&today), &cluster.path("stored"));
    let schema = "SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL";
    assert_eq!(column(&today, schema), column(&stored, schema));
    for database in [&today, &stored] {
        let mut empty = tables(database);
        empty.retain(|table| rows(database, table).is_empty());
        assert_eq!(empty, ["quote_requests", "changes", "instances"]);
    }
}

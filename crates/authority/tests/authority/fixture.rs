//! The stored format. `fixtures/version-N.sql` is a backup from the release that began version N,
//! and is never written again. For a new version, run these tests with `AUTHKEY_WRITE_FIXTURE=1`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use authkey_authority::{Error, backup, restore};
use authkey_cluster::wire::{AdminRequest, NodeState};
use authkey_io::file::{self, Access};
use authkey_proto::DenyReason::NotPermitted;
use authkey_simulator::IdentityClient;
use authkey_trust::Root;
use authkey_trust::mtls::ClientIdentity;
use rusqlite::Connection;

use crate::cluster::{ALICE, TestCluster, refusal, retry_while_locked};
use crate::contents::Contents;

fn fixture(version: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/version-{version}.sql"))
}

/// Makes the database of that version's fixture.
fn load(version: u32, path: &Path) -> (Connection, Contents) {
    let sql = fs::read_to_string(fixture(version)).expect("every version has a fixture");
    let note = |name| sql.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let first_root = Root::from_der(&hex::decode(note("-- first root: ")).unwrap()).unwrap();
    let database = Connection::open(path).unwrap();
    database.execute_batch(&sql).unwrap();
    let token = note("-- token: ").parse().unwrap();
    (database, Contents { first_root, token })
}

fn column(database: &Connection, query: &str) -> Vec<String> {
    let mut query = database.prepare(query).unwrap();
    query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

fn version(database: &Connection) -> u32 {
    database.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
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
        "SELECT sql || ';' FROM sqlite_schema",
        "SELECT format('INSERT INTO records VALUES (%Q, %Q, %s);', shelf, name, quote(record))
         FROM records",
    ] {
        lines.extend(column(database, query));
    }
    lines.join("\n") + "\nCOMMIT;\n"
}

/// Where a stopped cluster's database is to be.
fn database_of(cluster: &TestCluster) -> PathBuf {
    file::create_folder(&cluster.config.authority.state, Access::PrivateOrRoot).unwrap();
    cluster.config.authority.state.join("authority.db")
}

#[test]
fn the_stored_version_opens_whole() {
    let mut cluster = TestCluster::stopped();
    let (database, contents) = load(2, &database_of(&cluster));
    cluster.start().unwrap();
    contents.check(&cluster);
    assert_eq!(version(&database), 2);
}

#[test]
fn a_stored_backup_restores_whole() {
    let mut cluster = TestCluster::stopped();
    let (_, contents) = load(2, &cluster.path("backup"));
    restore(&cluster.config.authority.state, &cluster.path("backup"), false).unwrap();
    cluster.start().unwrap();
    contents.check(&cluster);
}

#[test]
fn a_stored_identity_keeps_its_role() {
    let mut cluster = TestCluster::stopped();
    let database = Connection::open(database_of(&cluster)).unwrap();
    database.execute_batch(include_str!("../fixtures/scheduler.sql")).unwrap();
    cluster.start().unwrap();
    let identity = ClientIdentity::from_pem(include_bytes!("../fixtures/scheduler.pem")).unwrap();
    let scheduler = IdentityClient::of(cluster.admin().address, &identity);
    scheduler.start(7, ALICE, "n2").unwrap();
    assert_eq!(refusal(scheduler.call(AdminRequest::Nodes)), NotPermitted);
    assert_eq!(cluster.state_of("n1"), Some(NodeState::Revoked));
}

#[test]
fn another_version_is_refused_and_left_alone() {
    let mut cluster = TestCluster::stopped();
    let (path, elsewhere) = (database_of(&cluster), cluster.path("elsewhere"));
    let (database, _) = load(2, &path);
    let rows = || column(&database, "SELECT shelf || name || hex(record) FROM records");
    let before = rows();
    for other in [1, 1000] {
        database.pragma_update(None, "user_version", other).unwrap();
        for error in [cluster.start().unwrap_err(), restore(&elsewhere, &path, false).unwrap_err()]
        {
            assert!(matches!(error, Error::Version(_, found) if found == other), "{error}");
            assert!(error.to_string().contains("use the release that wrote it"), "{error}");
        }
        assert_eq!((version(&database), &rows()), (other, &before));
    }

    database.pragma_update(None, "user_version", 2).unwrap();
    retry_while_locked(|| restore(&elsewhere, &path, false)).unwrap();
    cluster.start().unwrap();
}

#[test]
fn a_damaged_record_stops_the_start() {
    // The other tables are read only when they are needed.
    for table in
        ["key", "node", "job", "seat", "ledger", "identity", "boot state", "bindings", "key uses"]
    {
        let mut cluster = TestCluster::stopped();
        let (database, _) = load(2, &database_of(&cluster));
        let cut =
            "UPDATE records SET record = substr(record, 1, length(record) - 1) WHERE shelf = ?";
        assert_ne!(database.execute(cut, [table]).unwrap(), 0);
        assert!(matches!(cluster.start(), Err(Error::Damaged(_))), "{table}");
    }
}

#[test]
fn todays_version_has_a_fixture_with_every_kind_of_record() {
    let cluster = TestCluster::running();
    let contents = Contents::create(&cluster);
    backup(&cluster.config.authority.state, &cluster.path("today")).unwrap();
    let today = Connection::open(cluster.path("today")).unwrap();
    let path = fixture(version(&today));
    if env::var_os("AUTHKEY_WRITE_FIXTURE").is_some() && !path.exists() {
        fs::write(&path, dump(&today, &contents)).unwrap();
    }
    let (stored, _) = load(version(&today), &cluster.path("stored"));
    // A backup also carries the clock's file, which has a format of its own.
    let tables = "SELECT DISTINCT shelf FROM records WHERE shelf != 'clock' ORDER BY 1";
    for query in ["SELECT sql FROM sqlite_schema", tables] {
        assert_eq!(column(&today, query), column(&stored, query));
    }
}

//! The stored format. `fixtures/version-N.sql` is a backup from the release that began version N,
//! and is never written again. For a new version, run these tests with `AUTHKEY_WRITE_FIXTURE=1`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use authkey_authority::{Error, backup, restore};
use authkey_io::file::{self, Access};
use authkey_trust::Root;
use rusqlite::Connection;

use crate::contents::Contents;
use crate::site::{Site, unlocked};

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

/// Where a stopped site's database is to be.
fn database_of(site: &Site) -> PathBuf {
    file::create_folder(&site.config.authority.state, Access::PrivateOrRoot).unwrap();
    site.config.authority.state.join("authority.db")
}

#[test]
fn the_stored_version_opens_whole() {
    let mut site = Site::stopped();
    let (database, contents) = load(2, &database_of(&site));
    site.start().unwrap();
    contents.check(&site);
    assert_eq!(version(&database), 2);
}

#[test]
fn another_version_is_refused_and_left_alone() {
    let mut site = Site::stopped();
    let (path, elsewhere) = (database_of(&site), site.path("elsewhere"));
    let (database, _) = load(2, &path);
    let rows = || column(&database, "SELECT shelf || name || hex(record) FROM records");
    let before = rows();
    for other in [1, 1000] {
        database.pragma_update(None, "user_version", other).unwrap();
        for error in [site.start().unwrap_err(), restore(&elsewhere, &path, false).unwrap_err()] {
            assert!(matches!(error, Error::Version(_, found) if found == other), "{error}");
            assert!(error.to_string().contains("use the release that wrote it"), "{error}");
        }
        assert_eq!((version(&database), &rows()), (other, &before));
    }

    database.pragma_update(None, "user_version", 2).unwrap();
    unlocked(|| restore(&elsewhere, &path, false)).unwrap();
    site.start().unwrap();
}

#[test]
fn a_damaged_record_stops_the_start() {
    // The other shelves are read only when they are needed.
    for shelf in
        ["key", "node", "job", "seat", "ledger", "identity", "boot state", "bindings", "key uses"]
    {
        let mut site = Site::stopped();
        let (database, _) = load(2, &database_of(&site));
        let cut =
            "UPDATE records SET record = substr(record, 1, length(record) - 1) WHERE shelf = ?";
        assert_ne!(database.execute(cut, [shelf]).unwrap(), 0);
        assert!(matches!(site.start(), Err(Error::Damaged(_))), "{shelf}");
    }
}

#[test]
fn todays_version_has_a_fixture_with_every_kind_of_record() {
    let site = Site::running();
    let contents = Contents::create(&site);
    backup(&site.config.authority.state, &site.path("today")).unwrap();
    let today = Connection::open(site.path("today")).unwrap();
    let path = fixture(version(&today));
    if env::var_os("AUTHKEY_WRITE_FIXTURE").is_some() && !path.exists() {
        fs::write(&path, dump(&today, &contents)).unwrap();
    }
    let (stored, _) = load(version(&today), &site.path("stored"));
    // A backup also carries the clock's file, which has a format of its own.
    let shelves = "SELECT DISTINCT shelf FROM records WHERE shelf != 'clock' ORDER BY 1";
    for query in ["SELECT sql FROM sqlite_schema", shelves] {
        assert_eq!(column(&today, query), column(&stored, query));
    }
}

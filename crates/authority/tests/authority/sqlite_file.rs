//! What only a database in a file can suffer.

use authkey_authority::{Error, restore};

use crate::cluster::{TestCluster, retry_while_locked};
use crate::fixture::{column, database_of, load, version};

#[test]
fn another_version_is_refused_and_left_alone() {
    let mut cluster = TestCluster::stopped();
    let (path, elsewhere) = (database_of(&cluster), TestCluster::stopped());
    let (database, _) = load(2, &path);
    let rows = || column(&database, "SELECT shelf || name || hex(record) FROM records");
    let before = rows();
    for other in [1, 1000] {
        database.pragma_update(None, "user_version", other).unwrap();
        for error in
            [cluster.start().unwrap_err(), restore(&elsewhere.config, &path, false).unwrap_err()]
        {
            assert!(
                matches!(error, Error::Version(_, found) if found == i64::from(other)),
                "{error}"
            );
            assert!(error.to_string().contains("use the release that wrote it"), "{error}");
        }
        assert_eq!((version(&database), &rows()), (other, &before));
    }

    database.pragma_update(None, "user_version", 2).unwrap();
    retry_while_locked(|| restore(&elsewhere.config, &path, false)).unwrap();
    cluster.start().unwrap();
}

#[test]
fn a_damaged_record_stops_the_upgrade_and_leaves_the_database_alone() {
    for table in
        ["key", "node", "job", "seat", "ledger", "identity", "boot state", "bindings", "key uses"]
    {
        let mut cluster = TestCluster::stopped();
        let (database, _) = load(2, &database_of(&cluster));
        let cut =
            "UPDATE records SET record = substr(record, 1, length(record) - 1) WHERE shelf = ?";
        assert_ne!(database.execute(cut, [table]).unwrap(), 0);
        assert!(matches!(cluster.start(), Err(Error::Damaged(_))), "{table}");
        assert_eq!(version(&database), 2);
    }
}

#[test]
fn a_damaged_row_stops_the_start() {
    for damage in [
        "UPDATE cluster SET signing_keys = substr(signing_keys, 2)",
        "UPDATE nodes SET ek = substr(ek, 2)",
        "UPDATE node_addresses SET address = address || 'x'",
        "UPDATE jobs SET runs = '{'",
        "UPDATE allocations SET is_revoked = 2",
        "UPDATE key_members SET member = 'a b'",
        "UPDATE bindings SET macs = '[1]'",
    ] {
        let mut cluster = TestCluster::stopped();
        let (database, _) = load(3, &database_of(&cluster));
        database.execute_batch("PRAGMA ignore_check_constraints = ON").unwrap();
        // Two members of one key may not have the same name.
        assert_ne!(database.execute(&damage.replace("UPDATE", "UPDATE OR IGNORE"), []).unwrap(), 0);
        assert!(matches!(cluster.start(), Err(Error::Damaged(_))), "{damage}");
    }
}

//! Embedded mode while the disk of its state folder is full.

use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use authkey_audit::Event;
use authkey_proto::DenyReason;

use crate::support::*;

/// A small file system, which exists in the mount namespace of a process that holds it.
struct SmallDisk {
    holder: Child,
    path: PathBuf,
}

impl SmallDisk {
    /// Moves the state folder of `site` to a new one.
    fn under(site: &Site) -> Self {
        let mount_point = site.path("disk");
        fs::create_dir(&mount_point).unwrap();
        let script = r#"mount -t tmpfs -o size=1m,mode=700 none "$0" && echo mounted && exec cat"#;
        let mut holder = Command::new("unshare");
        holder.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(&mount_point);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(first_line(&mut holder).trim_end(), "mounted");
        let path = PathBuf::from(format!("/proc/{}/root{}", holder.id(), mount_point.display()));
        run(Command::new("mv").arg(site.home()).arg(&path)).succeeded();
        symlink(path.join("home"), site.home()).unwrap();
        Self { holder, path }
    }

    /// Takes whatever room there is, as a runaway log would.
    fn fill(&self) {
        let filler = OpenOptions::new().append(true).create(true).open(self.path.join("filler"));
        let error = filler.unwrap().write_all(&vec![1; 2 << 20]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
    }

    fn make_room(&self) {
        fs::remove_file(self.path.join("filler")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.holder.stdin = None;
        let _ = self.holder.wait();
    }
}

#[test]
fn a_job_that_cannot_start_is_told_why_and_starts_once_there_is_room() {
    let site = Site::new();
    let disk = SmallDisk::under(&site);
    let start = || run(&mut site.run(&["--allow-unused"]).command("true"));
    start().succeeded();
    disk.fill();
    let ran = start();
    assert!(ran.code == Some(125) && ran.stderr.contains("is full"), "{ran:?}");
    assert!(!ran.stderr.contains("damaged"), "{ran:?}");
    disk.make_room();
    start().succeeded();
}

#[test]
fn rights_can_be_taken_again_and_again_but_not_given() {
    let site = Site::new();
    let disk = SmallDisk::under(&site);
    let key = site.shared_key(&["server", "client"]);
    let [mut server, mut client] =
        ["server", "client"].map(|job| site.sharing(job, &key).peer(Stack::MSG));
    client.assert_reaches(&mut server);
    // With the audit file on another disk, only the ledger can stand in the way.
    let authkey = |arguments: &[&str]| {
        run(site.authkey(arguments).env("FI_AUTHKEY_AUDIT", site.path("commands.jsonl")))
    };

    let revoked = ["a", "b", "c", "d"];
    for job in revoked {
        disk.fill();
        authkey(&["revoke", "--job", job]).succeeded();
    }
    disk.fill();
    let allow = || authkey(&["key", "allow", &key, "--job", "other"]);
    let ran = allow();
    assert!(ran.code != Some(0) && ran.stderr.contains("is full"), "{ran:?}");
    server.assert_uncut();
    disk.fill();
    authkey(&["key", "revoke", &key, "--job", "client"]).succeeded();
    server.await_cut(DenyReason::KeyRevoked);

    disk.make_room();
    allow().succeeded();
    let start = |job| run(&mut site.run(&["--allow-unused", "--job", job]).command("true"));
    for job in revoked {
        assert!(start(job).stderr.contains(DenyReason::JobRevoked.cause()), "{job}");
    }
    start("e").succeeded();
}

#[test]
fn a_revocation_does_not_write_over_a_backup_made_of_links() {
    let site = Site::new();
    let disk = SmallDisk::under(&site);
    let key = site.shared_key(&["a", "b"]);
    let backup = disk.path.join("backup");
    fs::hard_link(site.home().join("ledger"), &backup).unwrap();
    let saved = fs::read(&backup).unwrap();
    disk.fill();
    for job in ["a", "b"] {
        run(&mut site.authkey(&["key", "revoke", &key, "--job", job])).succeeded();
    }
    assert_eq!(fs::read(&backup).unwrap(), saved);
}

/// A server with its audit file on `disk`, its client, and how often that was refused on a full disk.
fn refuse_on_a_full_disk(site: &Site, disk: &SmallDisk) -> (Job, Peer, Peer, usize) {
    let key = site.shared_key(&["server", "client"]);
    let job = site.sharing("server", &key);
    fs::write(disk.path.join("audit"), "").unwrap();
    symlink(disk.path.join("audit"), &job.audit).unwrap();
    let server = job.peer(Stack::MSG);
    let mut client = site.sharing("client", &key).peer(Stack::MSG);

    disk.fill();
    // The file's last page has room for a few more records.
    let refused = (0..60).filter(|_| client.connect(server.address, b"").word == "refused").count();
    assert!(refused > 0 && refused < 60, "{refused}");
    (job, server, client, refused)
}

#[test]
fn a_job_that_ends_first_says_that_its_audit_file_is_incomplete() {
    let site = Site::new();
    let disk = SmallDisk::under(&site);
    let (_, server, ..) = refuse_on_a_full_disk(&site, &disk);
    let summary = server.finish();
    assert!(summary.contains("are incomplete"), "{summary}");
}

#[test]
fn a_running_job_records_what_it_denied_meanwhile() {
    let site = Site::new();
    let disk = SmallDisk::under(&site);
    let (job, mut server, mut client, refused) = refuse_on_a_full_disk(&site, &disk);
    disk.make_room();
    eventually("the gap is recorded", || !job.records(Event::AuditGap).is_empty());
    assert_eq!(
        job.records(Event::Deny).iter().map(|denial| denial.count).sum::<u64>(),
        refused as u64
    );
    client.connect(server.address, b"").is("connected");
    client.assert_reaches(&mut server);
    let summary = server.finish();
    assert!(summary.contains(&format!(" {refused} denied")), "{summary}");
    assert!(!summary.contains("incomplete"), "{summary}");
}

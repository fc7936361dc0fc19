//! `authkey audit`, on trails and files that the tests write.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use authkey_audit::{AuditSink, AuditTrail, Event, Origin, Record, TrailSettings};
use authkey_proto::Denial;
use authkey_proto::DenyReason::{self, BadProof, JobRevoked, OtherJob, UnknownTicket};
use authkey_proto::Role::{self, Caller, Listener};
use serde_json::{Value, json};
use tempfile::TempDir;

const AUTHKEY: &str = env!("CARGO_BIN_EXE_authkey");

struct Finished {
    code: i32,
    out: String,
    err: String,
}

fn audit(folder: &TempDir, args: &str) -> Command {
    let mut command = Command::new(AUTHKEY);
    command.current_dir(folder).arg("audit").args(args.split_whitespace());
    command
}

fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Finished {
        code: output.status.code().unwrap(),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

fn run(folder: &TempDir, args: &str) -> Finished {
    finish(&mut audit(folder, args))
}

fn pids(lines: &str) -> Vec<u32> {
    lines.lines().map(|line| Record::from_line(line.as_bytes()).unwrap().pid.unwrap()).collect()
}

fn origin(node: u8) -> Origin {
    Origin { job: "j".parse().ok(), uid: 1000, node: format!("n{node}") }
}

/// Process `pid` has its record at noon on day `pid` of 2020.
fn record(pid: u32) -> Record {
    let time = humantime::parse_rfc3339("2019-12-31T12:00:00Z").unwrap();
    let time = time + Duration::from_secs(86_400) * pid;
    Record { pid: Some(pid), ..Record::new(time, Event::Allow, &origin(1)) }
}

/// One end's record of connection `id` from node 1 to node 2.
fn end(role: Role, pid: u32, id: u16) -> Record {
    let mut ends = [(1, 40_000 + id), (2, 7000)];
    ends.rotate_left((role == Listener).into());
    let [local, peer] = ends.map(|(node, port)| Some(([10, 0, 0, node], port).into()));
    let [node, peer_node] = ends.map(|(node, _)| format!("n{node}"));
    Record {
        role: Some(role),
        local,
        peer,
        node,
        peer_node: Some(peer_node),
        peer_job: "j".parse().ok(),
        connection: Some(format!("{id:016x}")),
        ..record(pid)
    }
}

fn denied(record: Record, reason: DenyReason) -> Record {
    Record { event: Event::Deny, ..record }.because(Denial::ours(reason))
}

fn save(path: impl AsRef<Path>, records: &[Record]) {
    fs::write(path, records.iter().map(Record::to_line).collect::<String>()).unwrap();
}

fn with_file(records: &[Record]) -> TempDir {
    let folder = TempDir::new().unwrap();
    save(folder.path().join("file"), records);
    folder
}

fn trail(folder: &TempDir) -> AuditTrail {
    let settings = TrailSettings { file_size: 2000, files: 100, syslog: None };
    AuditTrail::open(&folder.path().join("trail"), origin(1), settings).unwrap()
}

#[test]
fn filters_pick_records() {
    let folder = with_file(&[
        end(Caller, 1, 1),
        Record { job: "k".parse().ok(), uid: 0, ..denied(end(Listener, 2, 2), OtherJob) },
        Record { event: Event::Cut, peer_uid: Some(0), ..denied(record(3), JobRevoked) },
        Record { event: Event::JobStart, job: "k".parse().ok(), ..record(4) },
        Record { peer: "[::ffff:10.0.0.2]:9".parse().ok(), ..record(5) },
        Record { pid: Some(6), ..Record::new(SystemTime::now(), Event::Open, &origin(1)) },
    ]);
    for (filter, expected) in [
        ("--job j", &[1, 2, 3, 5, 6][..]),
        ("--job k", &[2, 4]),
        ("--user root", &[2, 3]),
        ("--user 1000 --job k", &[4]),
        ("--peer 10.0.0.2", &[1, 5]),
        ("--peer 10.0.0.2:7000", &[1]),
        ("--peer n1", &[2]),
        ("--peer j", &[1, 2]),
        ("--outcome allow", &[1, 5]),
        ("--outcome deny,cut", &[2, 3]),
        ("--event job_start --event open", &[4, 6]),
        ("--reason job_revoked", &[3]),
        ("--since 2020-01-02 --until 2020-01-03", &[2, 3]),
        ("--until 2020-01-02T13:00:00+01:00", &[1, 2]),
        ("--until 2020-01-02T12:59:59+01:00", &[1]),
        ("--since 2days", &[6]),
        ("--since 500000000000y --job none", &[]),
    ] {
        let output = run(&folder, &format!("file --json {filter}"));
        assert_eq!(pids(&output.out), expected, "{filter}: {}", output.err);
    }
    for (bad, remedy) in [
        ("--user no-such-user", "give the uid"),
        ("--peer 10.0.0.0/8", "give an IP"),
        ("--since 2020-13-01", "give a time"),
        ("--event nothing", "job_start"),
        ("--reason nothing", "other_job"),
        ("missing", "check the path"),
    ] {
        let output = run(&folder, &format!("file {bad}"));
        assert!(output.code != 0 && output.err.contains(remedy), "{bad}: {}", output.err);
    }
}

#[test]
fn no_output_holds_a_control_character() {
    let text = "\x1b[2J\n\u{9b}\u{202e}\"it's\\";
    let odd = Record { step: Some(text.into()), count: 3, ..denied(end(Caller, 1, 1), BadProof) };
    let folder = with_file(&[odd]);
    let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(
        run(&folder, "file").out.lines().map(words).collect::<Vec<_>>(),
        [
            "TIME EVENT NODE JOB UID PID PEER REASON MORE",
            "2020-01-01T12:00:00Z deny n1 j 1000 1 > 10.0.0.2:7000 bad_proof count=3 \
             step=\\u{1b}[2J\\n\\u{9b}\\u{202e}\"it's\\\\ peer_node=n2 peer_job=j",
        ]
    );
    for args in ["--json", "graph --job j", "graph --job j --json", "graph --job j --dot"] {
        let out = run(&folder, &format!("{args} file")).out;
        let is_plain = out.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n'));
        assert!(is_plain && out.contains("202e"), "{out}");
    }
    let dot = run(&folder, "graph --job j --dot file").out;
    assert!(dot.contains(r#"\"it's\\\\"];"#), "{dot}");
}

#[test]
fn trails_files_and_syslog_lines_are_merged_and_damage_is_counted() {
    let folder = with_file(&[record(2), record(9)]);
    let trail = trail(&folder);
    for pid in [1, 3, 4, 6, 7, 8, 10] {
        trail.write(record(pid)).unwrap();
    }
    let collected = [
        &b"\xff\0{\"v\":1,\n\n"[..],
        &[b'x'; 200_000],
        record(99).to_line().as_bytes(),
        b"Jan  5 12:00:00 n1 authkey[7]: ",
        record(5).to_line().trim_end().as_bytes(),
    ]
    .concat();
    let syslog = folder.path().join("syslog");
    fs::write(&syslog, collected).unwrap();
    for (name, stdin) in [("syslog", Stdio::null()), ("-", File::open(syslog).unwrap().into())] {
        let output = finish(audit(&folder, &format!("--json file trail {name}")).stdin(stdin));
        assert_eq!((output.code, pids(&output.out)), (0, Vec::from_iter(1..=10)));
        assert!(output.err.ends_with(": 2\n") && output.err.lines().count() == 1, "{}", output.err);
        assert!(output.out.contains(r#""seq":7,"#));
    }
    let many = run(&folder, &format!("--json {}", "file ".repeat(600)));
    assert_eq!(pids(&many.out).len(), 1200);
}

#[test]
fn a_file_that_is_gone_from_a_trail_is_reported() {
    let folder = TempDir::new().unwrap();
    let trail = trail(&folder);
    for pid in 1..=20 {
        trail.write(record(pid)).unwrap();
    }
    assert_eq!(run(&folder, "trail").err, "");

    let files =
        fs::read_dir(folder.path().join("trail")).unwrap().map(|entry| entry.unwrap().path());
    let holds_tenth = |path: &PathBuf| pids(&fs::read_to_string(path).unwrap()).contains(&10);
    for path in files.filter(holds_tenth) {
        fs::remove_file(path).unwrap();
    }
    let output = run(&folder, "--json trail");
    let missed = 20 - pids(&output.out).len();
    assert!(output.err.contains(&format!("could be read: {missed};")), "{}", output.err);
}

#[test]
fn following_crosses_rotations_and_ends_quietly_with_its_reader() {
    let folder = TempDir::new().unwrap();
    let trail = trail(&folder);
    let mut follower = audit(&folder, "--follow --json trail");
    let mut follower = follower.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    for batch in [1..3, 3..20, 20..21] {
        for pid in batch.clone() {
            trail.write(record(pid)).unwrap();
        }
        let printed: Vec<_> = lines.by_ref().take(batch.len()).map(Result::unwrap).collect();
        assert_eq!(pids(&printed.join("\n")), Vec::from_iter(batch));
    }
    drop(lines);
    // The follower notices the closed pipe only when it has a record to print.
    while follower.try_wait().unwrap().is_none() {
        trail.write(record(21)).unwrap();
        std::thread::sleep(Duration::from_millis(50));
    }
    let output = follower.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn the_default_is_the_sites_trail_else_the_users_own() {
    let folder = TempDir::new().unwrap();
    save(folder.path().join("site"), &[record(1)]);
    save(folder.path().join("own"), &[record(2)]);
    // With an empty /var/log and /etc of its own, and without the right to read what is closed to it.
    let after = |setup: &str| {
        let script = format!(
            "mount -t tmpfs tmpfs /var/log && mount -t tmpfs tmpfs /etc && {setup} && \
             exec setpriv --bounding-set=-all --inh-caps=-all \"$0\" audit --json"
        );
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script, AUTHKEY]);
        finish(command.current_dir(&folder).env("AUTHKEY_HOME", "/var/log/home"))
    };
    let site = "install -D site /var/log/authkey/audit.jsonl";
    let own = "install -D own /var/log/home/audit/job.jsonl";
    let close = "chmod 0 /var/log/authkey";
    let moved = "install -D site /var/log/moved/audit.jsonl";
    let configure =
        |text| format!("mkdir /etc/authkey && printf '{text}' >/etc/authkey/authkey.toml");
    let agents = configure(r#"[agent]\naudit = "/var/log/moved""#);
    let authoritys = configure(r#"[authority]\naudit = "/var/log/moved""#);
    for (setup, expected, message) in [
        (&[site, own][..], &[1][..], ""),
        (&[moved, own], &[2], ""),
        (&[moved, own, &agents], &[1], ""),
        (&[moved, own, &authoritys], &[1], ""),
        (&[site, own, &configure("broken")], &[1], "looking in the default folders"),
        (&[own, "mkdir /var/log/authkey"], &[2], ""),
        (&[site, own, close], &[2], "needs root"),
        (&[site, close], &[], "use sudo"),
        (&["true"], &[], "there is no audit trail"),
    ] {
        let output = after(&setup.join(" && "));
        assert!(output.err.contains(message), "{setup:?}: {}", output.err);
        assert_eq!((pids(&output.out), output.code), (expected.into(), expected.is_empty().into()));
    }
}

#[test]
fn a_graph_counts_each_connection_once() {
    let stranger = |id| Record { peer_node: None, peer_job: None, ..end(Listener, 20, id) };
    let folder = with_file(&[
        end(Caller, 10, 1),
        end(Listener, 20, 1),
        end(Listener, 20, 2),
        end(Caller, 10, 2),
        Record { event: Event::Close, ..end(Caller, 10, 2) },
        denied(stranger(2), UnknownTicket),
        Record { step: Some("0".into()), ..end(Caller, 11, 3) },
        Record { job: "k".parse().ok(), ..denied(end(Caller, 12, 4), OtherJob) },
        Record { peer_job: "k".parse().ok(), ..denied(end(Listener, 20, 4), OtherJob) },
        Record { job: "k".parse().ok(), peer_job: None, ..end(Caller, 13, 5) },
    ]);
    assert_eq!(
        run(&folder, "graph --job j file").out,
        "10.0.0.1 -> n2 pid 20: 1 DENIED, unknown_ticket\n\
         n1 pid 10 -> n2 pid 20: 2 allowed\n\
         n1 pid 11 step 0 -> n2 10.0.0.2:7000: 1 allowed\n\
         n1 pid 12 (job k) -> n2 pid 20: 1 DENIED, other_job\n"
    );
    let graph: Value = run(&folder, "graph --job j --json file").out.parse().unwrap();
    let edge = json!({ "from": 1, "to": 5, "outcome": "allow", "reason": null, "count": 2,
        "sent": null, "received": null, "first": null, "last": null, "detail": null });
    assert_eq!(graph["edges"][1], edge);
    assert_eq!(
        (&graph["vertices"][1]["pid"], &graph["vertices"][5]["pid"]),
        (&json!(10), &json!(20))
    );
    let dot = run(&folder, "graph --job j --dot file").out;
    assert!(dot.contains("v1 -> v5 [label=\"2 allowed\"];"), "{dot}");
    assert_eq!(dot.matches("color=red").count(), 2);
    assert!(run(&folder, "graph --job none file").err.contains("no connections"));
}

#[test]
fn a_graph_counts_coalesced_connections_once() {
    let coalesced = |role, count| Record { connection: None, pid: None, count, ..end(role, 1, 0) };
    let folder = with_file(&[end(Caller, 10, 1), coalesced(Caller, 99), coalesced(Listener, 100)]);
    assert_eq!(
        run(&folder, "graph --job j file").out,
        "n1 10.0.0.1 -> n2 10.0.0.2: 99 allowed\nn1 pid 10 -> n2 10.0.0.2:7000: 1 allowed\n"
    );
}

#[test]
fn verify_says_what_it_can_and_cannot_see() {
    let folder = TempDir::new().unwrap();
    let trail = trail(&folder);
    let heads = folder.path().join("heads");
    for pid in 1..=3 {
        trail.write(record(pid)).unwrap();
    }
    fs::write(&heads, json!([trail.head()]).to_string()).unwrap();
    drop(trail);
    let expect = |args: &str, code, text: &str| {
        let output = finish(audit(&folder, args).stdin(File::open(&heads).unwrap()));
        let printed = output.out + &output.err;
        assert!(output.code == code && printed.contains(text), "{args}: {printed}");
    };
    expect("verify trail --heads heads", 0, "heads that match: 1 of 1, the newest at record 3");
    expect("verify trail --heads - --json", 0, r#""intact":true"#);

    let file = folder.path().join("trail/audit.jsonl");
    let text = fs::read_to_string(&file).unwrap();
    fs::write(&file, text.split_inclusive('\n').take(2).collect::<String>()).unwrap();
    expect("verify trail", 0, "warning: no heads");
    expect("verify trail --heads -", 1, "its end was cut off");
    fs::write(&file, text.replace(r#""pid":2"#, r#""pid":7"#)).unwrap();
    expect("verify trail", 1, "problem: audit.jsonl, line 2: this line was changed");
    expect("verify trail --json", 1, r#""intact":false"#);

    expect("verify .", 1, "holds no chained trail");
    expect("verify heads", 1, "is a file");
    expect("verify trail --heads trail/audit.jsonl", 1, "give a JSON array");
    expect("verify trail --heads /dev/zero", 1, "larger than 64 MiB");
}

//! `authkey key`, `authkey jobs`, `authkey revoke` and `authkey run --key` as commands.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use authkey_audit::{Event, Record};
use authkey_io::{AgentClient, host};
use authkey_proto::rpc::{Request, Response};
use authkey_proto::shared::SharedKey;
use authkey_proto::{Attempt, DenyReason, Identity, Key, Method, Role};
use serde_json::Value;

use crate::support::*;

/// `authkey WORDS`, outside any job and with no way to start a software TPM.
fn command(site: &Site, words: &str) -> Command {
    let mut command = Command::new(built("authkey"));
    command.env_clear().env("PATH", "/nowhere").env("AUTHKEY_HOME", site.home());
    command.args(words.split(' '));
    command
}

fn authkey(site: &Site, words: &str) -> Ran {
    run(&mut command(site, words))
}

#[track_caller]
fn created(ran: Ran) -> SharedKey {
    ran.succeeded().stdout.strip_suffix('\n').unwrap().parse().unwrap()
}

/// `authkey key list` without the times.
fn list(site: &Site) -> Vec<String> {
    let text = authkey(site, "key list").succeeded().stdout;
    text.lines().map(|line| line.split_once(" until ").unwrap().0.to_owned()).collect()
}

#[track_caller]
fn assert_fails(ran: Ran, code: i32, remedy: &str) {
    assert!(
        ran.code == Some(code) && ran.stdout.is_empty() && ran.stderr.contains(remedy),
        "{ran:?}"
    );
}

/// A job that does nothing until its input ends.
struct Idle {
    child: Child,
    socket: PathBuf,
}

impl Idle {
    fn start(job: &Job) -> Self {
        let mut command = job.command("sh");
        command.args(["-c", r#"echo "$FI_AUTHKEY_AGENT"; cat"#]).stderr(Stdio::piped());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { socket: first_line(&mut child).into(), child }
    }

    fn ask(&self, request: Request) -> Response {
        AgentClient::connect(&self.socket).unwrap().call(&request).unwrap()
    }

    fn finish(self) -> Ran {
        await_output(self.child).into()
    }
}

#[test]
fn a_key_is_made_listed_and_revoked_outside_any_job() {
    let site = Site::new();
    assert_eq!(authkey(&site, "key list --json").succeeded().stdout, "[]\n");
    let before = SystemTime::now();
    let key = created(authkey(&site, "key create --job a --job b --uid 7"));
    authkey(&site, &format!("key allow {key} --job c --expires 90s")).succeeded();
    authkey(&site, &format!("key revoke {key} --job b")).succeeded();
    assert_eq!(list(&site), [&key.to_string(), "  job a", "  job c", "  uid 7"]);

    let json: Value = authkey(&site, "key list --json").succeeded().stdout.parse().unwrap();
    let (listed, members) = (&json[0], &json[0]["members"]);
    assert!(listed["key"] == key.to_string() && listed["id"] == key.id(), "{json}");
    assert!(members[1]["job"] == "c" && members[2]["uid"] == 7, "{json}");
    for (entry, seconds) in [(listed, 86_400), (&members[0], 86_400), (&members[1], 90)] {
        let expires = humantime::parse_rfc3339(entry["expires"].as_str().unwrap()).unwrap();
        let made = expires - Duration::from_secs(seconds);
        assert!(before < made + Duration::from_secs(1) && made <= SystemTime::now(), "{json}");
    }

    let revoked = authkey(&site, &format!("key revoke {key}")).succeeded();
    assert_eq!(list(&site), [""; 0]);
    assert_fails(authkey(&site, &format!("key allow {key} --job a")), 1, "no such key");

    let trail = site.home().join(format!("audit/{}.jsonl", host::node_name()));
    let trail = fs::read_to_string(trail).unwrap();
    let records = trail.lines().map(|line| Record::from_line(line.as_bytes()).unwrap());
    let told = records.map(|record| {
        assert_eq!((record.key_id, record.job), (Some(key.id()), None));
        let whom =
            record.peer_job.map(|job| job.to_string()).or(record.peer_uid.map(|n| n.to_string()));
        format!("{:?} {} {}", record.event, whom.unwrap_or("-".into()), record.expires.is_some())
    });
    assert_eq!(
        told.collect::<Vec<_>>().join(", "),
        "KeyCreate - true, KeyAllow a true, KeyAllow b true, KeyAllow 7 true, KeyAllow c true, \
         KeyRevoke b false, KeyRevoke - false"
    );
    assert!(!(trail + &revoked.stderr).contains(&key.to_string()));
}

#[test]
fn inside_a_job_the_commands_go_through_its_agent_and_protect_nothing() {
    let site = Site::new();
    let script = r#"export AUTHKEY_HOME=/dev/null/none; key=$("$0" key create --job friend) &&
        "$0" key allow "$key" --uid 7 && "$0" key list >&2 && echo "$key" &&
        "$0" revoke --job maker && ! "$0" key revoke "$key""#;
    let job = site.job("maker");
    let ran = run(job.command("sh").args(["-c", script]).arg(built("authkey")));
    assert_eq!(ran.code, Some(123), "{ran:?}");
    for said in ["  job friend until ", DenyReason::JobRevoked.cause()] {
        assert!(ran.stderr.contains(said), "{ran:?}");
    }
    assert_eq!(list(&site), [ran.stdout.trim_end(), "  job friend", "  job maker", "  uid 7"]);
    let counts =
        [Event::KeyCreate, Event::KeyAllow, Event::JobRevoke].map(|event| job.records(event).len());
    assert_eq!(counts, [1, 3, 1]);
}

#[test]
fn a_job_gets_a_default_key_only_when_it_asks_and_is_listed() {
    let site = Site::new();
    let key = created(authkey(&site, "key create --job listed")).to_string();
    let start = |options: &[&str]| {
        let job = site.run(&[options, &["--allow-unused"]].concat());
        let mut command = job.command("sh");
        command.args(["-c", "echo ${FI_AUTHKEY_DEFAULT_KEY-unset}"]);
        run(command.env("FI_AUTHKEY_DEFAULT_KEY", "inherited"))
    };
    assert_eq!(start(&["--job", "listed", "--key", &key]).succeeded().stdout, format!("{key}\n"));
    assert_eq!(start(&["--job", "listed"]).succeeded().stdout, "unset\n");
    assert_fails(start(&["--job", "other", "--key", &key]), 125, "authkey key allow");
    assert_fails(start(&["--method", "key", "--key", &key]), 125, "--method tpm");
    authkey(&site, &format!("key revoke {key}")).succeeded();
    assert_fails(start(&["--job", "listed", "--key", &key]), 125, DenyReason::KeyRevoked.cause());
}

#[test]
fn a_running_job_is_listed_can_be_revoked_and_counts_its_cuts() {
    let site = Site::new();
    let jobs = || authkey(&site, "jobs").succeeded().stdout;
    let idle = Idle::start(&site.run(&["--job", "j", "--grant-lifetime", "90s"]));
    assert_eq!(jobs(), format!("j {} running\n", host::node_name()));
    let Response::Lease(lease) = idle.ask(Request::Use(Key::Default)) else { panic!() };
    assert!(lease.until <= SystemTime::now() + Duration::from_secs(90));

    for (name, warned) in [("typo", true), ("j", false)] {
        let ran = authkey(&site, &format!("revoke --job {name}")).succeeded();
        assert_eq!(ran.stderr.contains("is on record as running"), warned, "{ran:?}");
    }
    assert_eq!(jobs(), format!("j {} revoked\n", host::node_name()));
    eventually("the agent knows", || {
        idle.ask(Request::Renew(Key::Default, None)) == DenyReason::JobRevoked.into()
    });
    // Both ends of one connection, and one end of another.
    for (role, nonce) in [(Role::Caller, 1), (Role::Listener, 1), (Role::Caller, 2)] {
        let (address, method) = (([127, 0, 0, 1], 1).into(), Some(Method::Tpm));
        let (key, nonce) = (Key::Default, Some([nonce; 16]));
        let attempt = Attempt { role, caller: address, listener: address, key, method, nonce };
        let peer = Identity { job: "j".parse().unwrap(), uid: 1, node: "n".parse().unwrap() };
        idle.ask(Request::Cut(attempt, Some(peer), DenyReason::JobRevoked));
    }
    let ran = idle.finish();
    assert!(ran.stderr.contains("0 connections allowed, 0 denied, 2 cut;"), "{ran:?}");
    assert_eq!(jobs(), "");

    let start = |name| run(&mut site.run(&["--allow-unused", "--job", name]).command("true"));
    for name in ["j", "typo"] {
        assert_fails(start(name), 125, DenyReason::JobRevoked.remedy());
    }
    start("k").succeeded();
}

#[test]
fn a_job_is_sent_outside_to_change_what_is_not_its_own() {
    let site = Site::new();
    let key = created(authkey(&site, "key create --job a"));
    let idle = Idle::start(&site.job("b"));
    for words in
        [format!("key allow {key} --job b"), format!("key revoke {key}"), "revoke --job a".into()]
    {
        let inside = run(command(&site, &words).env("FI_AUTHKEY_AGENT", &idle.socket));
        assert_fails(inside, 1, "run the command outside any job");
        authkey(&site, &words).succeeded();
    }
    idle.finish();
}

#[test]
fn an_unusable_audit_file_stops_only_the_giving_of_rights() {
    let site = Site::new();
    let key = created(authkey(&site, "key create --job a --job b"));
    assert_eq!(authkey(&site, "key list").succeeded().stderr, "");
    let folder = site.home().join("audit");
    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "").unwrap();
    for file in ["", "/dev/null"] {
        let ask = |words: &str| run(command(&site, words).env("FI_AUTHKEY_AUDIT", file));
        for words in ["key create", &format!("key allow {key} --job c")] {
            assert_fails(ask(words), 1, "cannot use");
        }
        for words in ["key list", &format!("key revoke {key} --job b"), "revoke --job c"] {
            let ran = ask(words).succeeded();
            assert!(ran.stderr.contains("without an audit trail: cannot use"), "{ran:?}");
        }
    }
    assert_eq!(list(&site), [&key.to_string(), "  job a"]);
}

#[test]
fn commands_at_once_lose_no_change() {
    let site = Site::new();
    let key = created(authkey(&site, "key create"));
    at_once(0..8, |uid| drop(authkey(&site, &format!("key allow {key} --uid {uid}")).succeeded()));
    assert_eq!(list(&site).len(), 1 + 8);
}

#[test]
fn bad_input_changes_nothing_and_names_the_remedy() {
    let site = Site::new();
    let key = created(authkey(&site, "key create --job a"));
    let crowd: String = (0..129).map(|uid| format!(" --uid {uid}")).collect();
    for (words, code, remedy) in [
        ("key create --expires 0s".into(), 2, "1 second to 366 days"),
        ("key create --expires 367d".into(), 2, "1 second to 366 days"),
        ("key create --expires soon".into(), 2, "such as 90s"),
        ("key create --job a/b".into(), 2, "a job name is"),
        ("key create --uid root".into(), 2, "--uid"),
        (format!("key create{crowd}"), 1, "at most 128 members"),
        (format!("key allow {key}"), 2, "--job"),
        (format!("key allow {key} --job b --uid 1"), 2, "cannot be used with"),
        (format!("key allow {key}0 --job b"), 2, "32 hex digits"),
        (format!("key allow {} --job b", SharedKey::new([0; 16])), 1, "authkey key list"),
        (format!("key revoke {key} --job a --uid 1"), 2, "cannot be used with"),
        (format!("key revoke {key} --job b"), 1, "doesn't cover"),
        ("revoke".into(), 2, "--job"),
    ] {
        assert_fails(authkey(&site, &words), code, remedy);
    }
    let create = || command(&site, "key create");
    assert_fails(
        run(create().env("FI_AUTHKEY_AGENT", site.path("gone"))),
        1,
        "unset FI_AUTHKEY_AGENT",
    );
    assert_fails(run(create().env("FI_AUTHKEY_AUDIT", "/dev/null")), 1, "name another");
    // A key that could not be printed is taken back.
    let full = fs::File::create("/dev/full").unwrap();
    let child = create().stdout(full).stderr(Stdio::piped()).spawn().unwrap();
    assert_fails(await_output(child).into(), 1, "stdout");
    assert_eq!(list(&site), [&key.to_string(), "  job a"]);

    fs::write(site.home().join("ledger"), "damaged").unwrap();
    for words in ["key list", "key create", "jobs", "revoke --job a"] {
        assert_fails(authkey(&site, words), 1, "restore that file, or remove it");
    }
    assert_fails(run(&mut site.job("a").command("true")), 125, "restore that file, or remove it");
}

//! `authkey run` and `authkey keygen` as commands.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};

use authkey_audit::Event;
use authkey_io::host;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

fn shell(job: &Job, script: &str) -> Command {
    let mut command = job.command("sh");
    command.args(["-c", script]);
    command
}

/// The processes that have `marker` in their environment.
fn survivors(marker: &Path) -> Vec<String> {
    let marked = |entry: &fs::DirEntry| {
        let environment = fs::read(entry.path().join("environ")).unwrap_or_default();
        String::from_utf8_lossy(&environment).contains(marker.to_str().unwrap())
    };
    let command =
        |entry: fs::DirEntry| fs::read_to_string(entry.path().join("cmdline")).unwrap_or_default();
    fs::read_dir("/proc").unwrap().flatten().filter(marked).map(command).collect()
}

#[test]
fn the_exit_status_is_the_commands_and_stdout_is_left_alone() {
    let site = Site::new();
    let job = site.run(&["--allow-unused"]);
    for (script, code) in [("echo out", 0), ("echo out; exit 7", 7), ("echo out; kill -9 $$", 137)]
    {
        let ran = run(&mut shell(&job, script));
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(code), "out\n"));
        assert!(ran.stderr.lines().next().unwrap().contains("software TPM"), "{ran:?}");
        assert!(
            ran.stderr.lines().last().unwrap().contains(": 0 connections allowed, 0 denied"),
            "{ran:?}"
        );
    }
    assert_eq!(run(&mut job.command("/no/such/program")).code, Some(127));
    assert_eq!(run(&mut job.command("/dev/null")).code, Some(126));
}

#[test]
fn a_job_that_never_used_the_provider_fails_loudly() {
    let site = Site::new();
    for method in ["tpm", "key"] {
        let job = site.run(&["--method", method]);
        // An earlier job in the same audit file doesn't count.
        assert!(!job.peer(Stack::MSG).finish().contains("WARNING"));
        for (script, code) in [("true", 123), ("exit 9", 9)] {
            let ran = run(&mut shell(&job, script));
            assert!(
                ran.code == Some(code)
                    && ran.stderr.contains("NO PROCESS OF THIS JOB USED AUTHKEY"),
                "{ran:?}"
            );
        }
    }
}

#[test]
fn an_mpi_job_that_bypasses_the_provider_fails_loudly() {
    let _turn = take_turn();
    let site = Site::new();
    let mut command = launcher(&site.run(&[]), "openmpi4");
    let ran = run(command
        .args("--mca pml ob1 --mca btl self,vader -n 2".split(' '))
        .arg(program("openmpi4/alltoall")));
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(123), "alltoall ok ranks=2\n"), "{ran:?}");
    assert!(ran.stderr.contains("NO PROCESS OF THIS JOB USED AUTHKEY"), "{ran:?}");
}

#[test]
fn the_last_line_counts_allowed_and_denied_connections() {
    let site = Site::new();
    let mut target = site.job("job").peer(Stack::MSG);
    site.job("job").peer(Stack::MSG).assert_reaches(&mut target);
    for _ in 0..2 {
        site.job("other").peer(Stack::MSG).send(target.address, "x").is("failed");
    }
    let stderr = target.finish();
    assert!(
        stderr
            .lines()
            .last()
            .unwrap()
            .starts_with("authkey: job job: 1 connection allowed, 2 denied"),
        "{stderr}"
    );
}

#[test]
fn signals_are_forwarded() {
    let site = Site::new();
    for (name, signal) in
        [("TERM", Signal::TERM), ("INT", Signal::INT), ("HUP", Signal::HUP), ("USR1", Signal::USR1)]
    {
        let script = format!("trap 'exit 42' {name}; echo ready; sleep 60 & wait");
        // Whatever this test inherited, as from `nohup`, the signals start at their defaults.
        let job = shell(&site.run(&[]), &script);
        let mut command = Command::new("env");
        command
            .arg("--default-signal")
            .arg(job.get_program())
            .args(job.get_args())
            .env("AUTHKEY_HOME", site.home());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        assert_eq!(first_line(&mut child), "ready");
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(await_output(child).status.code(), Some(42), "{name}");
    }
}

#[test]
fn nothing_is_left_running_or_lying_about() {
    let site = Site::new();
    for method in ["tpm", "key"] {
        let job = site.run(&["--allow-unused", "--method", method]);
        let script = r#"setsid sh -c 'trap "" TERM; sleep 300 & wait' <&- >&- 2>&- &
            sleep 300 >&- 2>&- &
            echo "$FI_AUTHKEY_AGENT$FI_AUTHKEY_KEY_FILE"; read -r _; true"#;
        let mut child = shell(&job, script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let secret = first_line(&mut child);
        let folder = Path::new(&secret).parent().unwrap();
        assert_eq!(fs::metadata(folder).unwrap().mode() & 0o777, 0o700);
        eventually("both sleeps start", || {
            survivors(&site.home()).iter().filter(|command| command.starts_with("sleep")).count()
                == 2
        });

        assert!(await_output(child).status.success());
        assert_eq!(survivors(&site.home()), [""; 0]);
        assert!(!folder.exists());
    }
}

#[test]
fn the_shells_other_children_are_not_the_jobs() {
    let site = Site::new();
    let (job, sorted) =
        (site.run(&["--allow-unused", "--method", "key"]).command("echo"), site.path("sorted"));
    let mut bash = Command::new("bash");
    bash.args(["-c", r#"exec "$@" kept > >(sleep 0.5; sort > "$0")"#])
        .arg(&sorted)
        .arg(job.get_program())
        .args(job.get_args());
    run(&mut bash).succeeded();
    assert_eq!(fs::read_to_string(sorted).unwrap(), "kept\n");
}

/// A script goes on to its next command unless this one died of the interrupt.
#[test]
fn an_interrupt_ends_the_run_itself_even_during_start_up() {
    let site = Site::new();
    let job = site.run(&["--allow-unused"]);
    let interrupted = output_of(&mut shell(&job, "exec env --default-signal kill -INT $$"));
    assert_eq!(interrupted.status.signal(), Some(libc::SIGINT));

    let lock =
        fs::File::open(site.home().join("nodes").join(host::node_name()).join("lock")).unwrap();
    rustix::fs::flock(&lock, rustix::fs::FlockOperation::LockExclusive).unwrap();
    let temporary = tempfile::tempdir_in("/tmp").unwrap();
    let waiting = shell(&job, "echo ran")
        .env("TMPDIR", temporary.path())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("the run has begun", || fs::read_dir(&temporary).unwrap().count() == 1);
    kill_process(Pid::from_child(&waiting), Signal::TERM).unwrap();
    let ran = Ran::from(await_output(waiting));
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(143), ""));
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[test]
fn a_state_folder_that_others_can_reach_is_refused() {
    let site = Site::new();
    let swtpm = site.home().join("nodes").join(host::node_name()).join("swtpm");
    for (folder, mode, method) in [(site.home(), 0o777, "key"), (swtpm, 0o755, "tpm")] {
        for (mode, code) in [(mode, 125), (0o700, 0)] {
            fs::set_permissions(&folder, fs::Permissions::from_mode(mode)).unwrap();
            let mut command = Command::new(built("authkey"));
            command.env("AUTHKEY_HOME", site.home()).args([
                "run",
                "--allow-unused",
                "--method",
                method,
            ]);
            let ran = run(command
                .args(if method == "tpm" { &["--tpm", "software"][..] } else { &[] })
                .arg("true"));
            assert!(
                ran.code == Some(code) && ran.stderr.contains("chmod") == (code != 0),
                "{ran:?}"
            );
        }
    }
}

#[test]
fn each_job_under_the_key_method_has_its_own_secret() {
    let site = Site::new();
    let secret = || {
        run(&mut shell(
            &site.run(&["--allow-unused", "--method", "key"]),
            r#"cat "$FI_AUTHKEY_KEY_FILE""#,
        ))
        .succeeded()
        .stdout
    };
    let (first, second) = (secret(), secret());
    assert!(first.len() > 64 && first != second);
}

/// From a copy of the two files, with no state yet: both runs race to enrol.
#[test]
fn two_first_jobs_at_once_work_for_a_user_who_is_not_root() {
    const NOBODY: u32 = 65534;
    let _turn = take_turn();
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let (bin, home) = (folder.path(), folder.path().join("home"));
    run(Command::new("install").args([
        built("authkey"),
        built("libauthkey_fi.so"),
        program("openmpi4/alltoall"),
        bin.into(),
    ]))
    .succeeded();
    fs::create_dir(&home).unwrap();
    let uid = if host::uid() == 0 { NOBODY } else { host::uid() };
    std::os::unix::fs::chown(&home, Some(uid), None).unwrap();

    at_once(["first", "second"], |name| {
        let mut command = Command::new(bin.join("authkey"));
        command.args([
            "run",
            "--core",
            "tcp",
            "--tpm",
            "software",
            "--no-shm",
            "--",
            "mpirun.openmpi",
            "--oversubscribe",
            "-n",
            "2",
        ]);
        // Two new mpiruns of one user can race to make the same session folder.
        command.args(["--mca", "orte_tmpdir_base"]).arg(home.join(name)).arg(bin.join("alltoall"));
        for name in
            ["AUTHKEY_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "TMPDIR", "LD_LIBRARY_PATH"]
        {
            command.env_remove(name);
        }
        if uid != host::uid() {
            command.uid(uid).gid(uid);
        }
        let ran = run(command.env("HOME", &home).current_dir(&home)).succeeded();
        assert_eq!(ran.stdout, "alltoall ok ranks=2\n");
        let audit = ran.stderr.trim_end().rsplit_once("audit trail in ").unwrap().1;
        assert!(Path::new(audit).starts_with(home.join(".local/state/authkey")));
        let allow = r#""event":"allow","reason":null,"by_peer":null,"method":"tpm""#;
        assert!(
            fs::read_to_string(audit)
                .unwrap()
                .lines()
                .any(|line| line.contains(allow) && line.contains(&format!(r#""uid":{uid},"#)))
        );
    });
}

#[test]
fn bad_usage_starts_nothing_and_names_the_remedy() {
    let site = Site::new();
    for (options, code, remedy) in [
        (&["--method", "key", "--job", "j"][..], 125, "authkey keygen"),
        (&["--method", "key", "--grant-lifetime", "5s"], 125, "--method tpm"),
        (&["--grant-lifetime", "5"], 2, "such as 90s"),
        (&["--grant-lifetime", "999ms"], 125, "1 second to 24 hours"),
        (&["--grant-lifetime", "25h"], 125, "1 second to 24 hours"),
        (&["--key", "mine"], 2, "authkey key create"),
        (&["--job", "../up"], 2, "a job name is"),
        (&["--audit", "/dev/null"], 125, "--audit"),
        (&["--tpm", "swtpm:port=2321"], 2, "/dev/tpmrm0"),
        (&["--tpm", "/dev/no-such-tpm"], 125, "/dev/no-such-tpm"),
    ] {
        let ran = run(Command::new(built("authkey"))
            .env("AUTHKEY_HOME", site.home())
            .arg("run")
            .args(options)
            .args(["--", "echo", "ran"]));
        assert!(
            ran.code == Some(code) && ran.stdout.is_empty() && ran.stderr.contains(remedy),
            "{ran:?}"
        );
    }
}

#[test]
fn keygen_makes_a_private_key_and_replaces_none() {
    let site = Site::new();
    let path = site.key_file("key");
    let key = fs::read(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    let again = run(Command::new(built("authkey")).arg("keygen").arg(&path));
    assert!(again.code == Some(1) && again.stderr.contains("exists"), "{again:?}");
    assert_eq!(fs::read(&path).unwrap(), key);
}

#[test]
fn a_record_names_both_ends() {
    let site = Site::new();
    let (caller, listener) = (site.job("job"), site.job("job"));
    let mut target = listener.peer(Stack::MSG);
    let local =
        caller.peer(Stack::MSG).connect(target.address, b"").is("connected")["local"].parse().ok();
    target.ask("status");

    let ([ours], [theirs]) =
        (&caller.records(Event::Allow)[..], &listener.records(Event::Allow)[..])
    else {
        panic!()
    };
    assert_eq!((ours.local, ours.peer), (local, Some(target.address)));
    assert_eq!((theirs.local, theirs.peer), (Some(target.address), local));
    assert!(ours.connection.is_some() && ours.connection == theirs.connection);
    assert_eq!((theirs.job.as_ref().unwrap().as_str(), theirs.uid), ("job", host::uid()));
    assert_eq!((&theirs.node, &theirs.peer_node), (&host::node_name(), &Some(host::node_name())));
    assert_eq!(theirs.key_id.as_deref(), Some("default"));
}

//! Hosts as people have them: with containers, other adapters, tight limits and a terminal.

use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use authkey_audit::{Event, Record};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::*;

/// `job`, on the host `a` once the shell commands `script` have run there.
fn after(script: &str, job: Job) -> Job {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; set -e; {script}; exec \"$@\"");
    job.inside(["sh", "-c", &script, "sh"])
}

#[test]
fn every_api_version_of_the_lower_stack_is_answered() {
    let site = Site::new();
    for library in Library::ALL {
        let versions = |job: Job| {
            run(library.select(&mut job.command(program("api-versions")))).succeeded().stdout
        };
        let bare = versions(Job::bare().env("FI_PROVIDER", "tcp;ofi_rxm"));
        assert!(bare.starts_with("0.0\n1.0\n"), "{bare}");
        assert_eq!(versions(site.provider()), bare, "{library:?}");
    }
}

#[test]
fn a_container_bridge_is_offered_last_and_no_rank_uses_it() {
    const HOST_A: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
    // libfabric puts first the interface that is listed last. The second bridge has no telling name.
    const DOCKER: &str = r#"
        for n in 17 18; do
            [ $n = 17 ] && bridge=docker0 || bridge=backend
            ip link add $bridge up type bridge
            ip link add veth$n master $bridge up type veth peer name inside$n
            ip link set inside$n up
            ip address add 172.$n.0.1/16 dev $bridge
            nft "add table nat; add chain nat out { type nat hook postrouting priority 100; }
                add rule nat out ip saddr 172.$n.0.0/16 oifname != $bridge masquerade"
        done
        until [ "$(cat /sys/class/net/docker0/operstate /sys/class/net/backend/operstate | uniq)" = up ]; do
            sleep 0.05
        done"#;
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let domains = |job: Job| {
        let mut command = after(DOCKER, job).inside([TWO_HOSTS]).command("fi_info");
        let listing = run(command.args(["-t", "FI_EP_RDM", "-a", "FI_SOCKADDR_IN"])).succeeded();
        let lines = listing.stdout.lines().filter_map(|line| line.trim().strip_prefix("domain: "));
        let mut names: Vec<_> = lines.map(String::from).collect();
        names.dedup();
        names
    };
    assert_ne!(domains(Job::bare().env("FI_PROVIDER", "tcp;ofi_rxm"))[0], "eth0");
    let ours = domains(site.provider());
    let place = |name| ours.iter().position(|domain| domain == name).unwrap();
    assert!(place("eth0") == 0 && place("lo") < place("backend").min(place("docker0")), "{ours:?}");

    at_once(["openmpi4", "openmpi5", "mpich"], |library| {
        let job = after(DOCKER, site.run(&["--no-shm"]));
        run(&mut across(&job, library, "a,a,a,b", "mesh")).succeeded();
        let allowed = job.records(Event::Allow);
        let is_real = |record: &Record| record.local.is_some_and(|at| at.ip() == HOST_A);
        assert!(allowed.len() >= 9 && allowed.iter().all(is_real), "{allowed:?}");
    });
}

/// There is no such adapter here, so its entry in sysfs is made up.
#[test]
fn a_job_is_told_once_of_a_fast_fabric_that_it_cannot_use() {
    const SLINGSHOT: &str = "mkdir -p /dev/shm/class/cxi/cxi0; cp -a /sys/class/net /dev/shm/class; \
                             mount --bind /dev/shm/class /sys/class";
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let told = |script: &str, core: &str| {
        let job = after(script, site.run(&[]).through(["env", &format!("FI_AUTHKEY_CORE={core}")]));
        let ran = run(&mut across(&job, "mpich", "a,a", "mesh")).succeeded();
        ran.stderr.matches("Slingshot adapter \"cxi0\", so this job uses tcp").count()
    };
    assert_eq!([told(SLINGSHOT, ""), told(SLINGSHOT, "tcp"), told("true", "")], [1, 0, 0]);
}

#[test]
fn a_host_with_another_state_folder_is_named() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let hide =
        format!("ssh b mount -t tmpfs -o mode=700 none {} </dev/null", site.home().display());
    let ran = run(&mut across(&after(&hide, site.run(&[])), "openmpi4", "a,b", "mesh"));
    assert!(!matches!(ran.code, Some(0 | 124)), "{ran:?}");
    assert!(ran.stderr.contains("authkey: b doesn't share the state folder"), "{ran:?}");
}

#[test]
fn the_users_own_ssh_is_used() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let (ssh, home) = (site.path("my-ssh"), site.path("user"));
    let write = r#"printf '#!/bin/sh\necho my ssh >&2; exec ssh "$@"\n' >"$0" && chmod +x "$0""#;
    run(Command::new("sh").args(["-c", write]).arg(&ssh)).succeeded();
    fs::create_dir_all(home.join(".openmpi")).unwrap();
    let line = format!("plm_rsh_agent = {}\n", ssh.display());
    fs::write(home.join(".openmpi/mca-params.conf"), line).unwrap();
    at_once(["openmpi4", "openmpi5", "mpich", "intel"], |library| {
        let (name, value) = match library {
            "openmpi4" => ("HOME", &home),
            "openmpi5" => ("PRTE_MCA_plm_ssh_agent", &ssh),
            "mpich" => ("HYDRA_LAUNCHER_EXEC", &ssh),
            _ => ("AUTHKEY_SSH", &ssh),
        };
        let job = site.run(&[]).env(name, value);
        let ran = run(&mut across(&job, library, "a,b", "mesh")).succeeded();
        assert!(ran.stderr.contains("my ssh\n"), "{library}: {ran:?}");
        assert!(site.connections_between_hosts(&job) >= 1);
    });
}

#[test]
fn a_job_outlives_ctrl_z_for_longer_than_its_grant() {
    const LIFETIME: Duration = Duration::from_secs(3);
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    at_once(["openmpi4", "mpich"], |library| {
        let job = site.run(&["--grant-lifetime", &format!("{}s", LIFETIME.as_secs())]);
        let rounds = site.fresh("rounds");
        fs::write(&rounds, "").unwrap();
        // Not under `timeout`, which would take the launcher out of the terminal's process group.
        let mut command = job.clone().inside([TWO_HOSTS]).command(MPIRUN);
        command.args([library, "a,b"]).arg(program(&format!("{library}/traffic"))).arg(&rounds);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn().unwrap();
        let group = Pid::from_child(&child);
        let count = || fs::metadata(&rounds).unwrap().len();
        eventually("traffic flows", || count() > 0 || child.try_wait().unwrap().is_some());

        kill_process_group(group, Signal::TSTP).unwrap();
        thread::sleep(LIFETIME);
        let halfway = count();
        thread::sleep(LIFETIME);
        let was_stopped = count() == halfway;
        kill_process_group(group, Signal::CONT).unwrap();
        let wanted = count() + 2;
        eventually("traffic flows again", || {
            count() >= wanted || child.try_wait().unwrap().is_some()
        });
        fs::remove_file(&rounds).unwrap();
        let ran = Ran::from(await_output(child)).succeeded();
        assert_eq!(
            (ran.stdout.as_str(), job.records(Event::Cut)),
            ("traffic ok ranks=2\n", vec![])
        );
        // MPICH's ranks run on while their launcher is stopped.
        assert!(was_stopped || library == "mpich", "the ranks ran on");
        assert!(site.connections_between_hosts(&job) >= 1);
    });
}

#[test]
fn an_agent_that_is_out_of_descriptors_says_so() {
    const CLIENTS: &str = r#"
import os, socket, time
clients = [socket.socket(socket.AF_UNIX) for _ in range(55)]
for client in clients:
    client.connect(os.environ["FI_AUTHKEY_AGENT"])
time.sleep(1)
"#;
    let site = Site::new();
    let says_so = |limit: u32| {
        let job = after(&format!("ulimit -n {limit}"), site.run(&["--allow-unused"]));
        let ran = run(job.command("/usr/bin/python3").args(["-c", CLIENTS])).succeeded();
        ran.stderr.contains("Too many open files") && ran.stderr.contains("ulimit -Hn")
    };
    assert_eq!([60, 200].map(says_so), [true, false]);
}

#[test]
fn a_library_that_the_plugin_lacks_is_named() {
    let site = Site::new();
    let authkey = site.fresh("authkey");
    run(Command::new("cp").arg(built("authkey")).arg(&authkey)).succeeded();
    let with_plugin = |edit: &str| {
        let mut sed = Command::new("sed");
        let plugin = output_of(sed.env("LC_ALL", "C").arg(edit).arg(built("libauthkey_fi.so")));
        fs::write(authkey.with_file_name("libauthkey_fi.so"), plugin.stdout).unwrap();
        let mut command = Job::bare().env("AUTHKEY_HOME", site.home()).command(&authkey);
        run(command.args("run --method key -- fi_info -p authkey".split(' ')))
    };
    let whole = with_plugin("");
    assert!(whole.stdout.contains("provider: authkey"), "{whole:?}");
    assert!(!whole.stderr.contains("can't load"), "{whole:?}");
    let stderr = with_plugin(r"s/libgcc_s\.so\.1/libgone_.so.1/").stderr;
    assert!(stderr.contains("libfabric can't load the plugin: libgone_.so.1"), "{stderr}");
}

#[test]
fn an_unusable_state_folder_is_named_with_its_cause() {
    let site = Site::new();
    let (file, folder) = (site.path("file"), site.path("folder"));
    fs::write(&file, "").unwrap();
    fs::create_dir(&folder).unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).unwrap();
    let mount = |options| format!("mount -t tmpfs -o mode=700,{options} none {}", folder.display());
    for (home, script, cause) in [
        (&file, "true".into(), "not a folder"),
        (&file.join("below"), "true".into(), "Not a directory"),
        (&folder, mount("ro"), "Read-only file system"),
        (&folder, mount("nr_inodes=2"), "No space left on device"),
        (&folder, mount("size=4k"), "No space left on device"),
    ] {
        let job = after(&script, Job::bare().env("AUTHKEY_HOME", home)).inside([TWO_HOSTS]);
        let ran = run(job.command(built("authkey")).args(["run", "--tpm", "software", "true"]));
        let says = |text| ran.stderr.contains(text);
        assert!(ran.code == Some(125) && says(cause) && says("AUTHKEY_HOME"), "{script}: {ran:?}");
    }
}

#[test]
fn a_shells_startup_file_does_not_undo_the_jobs_settings() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let home = site.path("user");
    fs::create_dir(&home).unwrap();
    fs::write(home.join(".bashrc"), "export FI_PROVIDER=tcp\n").unwrap();
    // bash reads that file for a command that came by ssh.
    let job = site.run(&["--allow-unused"]).env("HOME", &home);
    let mut command = limited(&job.inside([TWO_HOSTS]));
    let script = r#""$HYDRA_LAUNCHER_EXEC" b printenv FI_PROVIDER"#;
    let ssh = r#"#!/bin/sh
shift; exec ssh b "SSH_CLIENT=x SHELL=/bin/bash HOME=$HOME SHLVL=0; export SSH_CLIENT SHELL HOME SHLVL; $*"
"#;
    fs::write(home.join("ssh"), ssh).unwrap();
    command.env("AUTHKEY_SSH", format!("sh {}/ssh", home.display())).args(["sh", "-c", script]);
    assert_eq!(run(&mut command).succeeded().stdout, "authkey\n");
}

#[test]
fn our_ssh_follows_no_plan_that_another_user_could_have_written() {
    let site = Site::new();
    let plan = r#"{"prefix": [], "open_mpi_agent": null, "hydra_agent": "echo"}"#;
    let folder = site.fresh("ssh.json").parent().unwrap().to_owned();
    fs::write(folder.join("ssh.json"), plan).unwrap();
    let output = |mode, named: &std::path::Path| {
        fs::set_permissions(&folder, fs::Permissions::from_mode(mode)).unwrap();
        let mut ssh = Command::new(built("authkey-ssh"));
        run(ssh.arg("b").current_dir(&folder).env("AUTHKEY_RUN_FOLDER", named)).stdout
    };
    assert_eq!(output(0o700, &folder), "b\n");
    assert_eq!([output(0o777, &folder), output(0o700, "".as_ref())], ["", ""]);
}

//! A job whose data goes around the provider fails, and is told which process used what.

use std::process::Command;

use authkey_audit::Event;

use crate::support::*;

/// Runs `command`, which succeeds by itself, and checks that `job` is told of `program` and `transport`.
#[track_caller]
fn assert_unprotected(job: &Job, command: &mut Command, program: &str, transport: &str) -> Ran {
    let ran = run(command);
    assert!(ran.code == Some(123) && ran.stdout.contains(" ok"), "{command:?}: {ran:?}");
    let names_both =
        |text: &str| text.contains(&format!("{program} (")) && text.contains(transport);
    let mut lines = ran.stderr.lines().filter(|line| line.starts_with("authkey: UNPROTECTED: "));
    assert!(lines.any(names_both), "{ran:?}");
    let records = job.records(Event::Unprotected);
    assert!(
        records.iter().any(|record| names_both(record.detail.as_ref().unwrap())),
        "{records:?}"
    );
    ran
}

fn with_options(job: &Job, library: &str, options: &str) -> Command {
    let mut command = on_hosts(job, library, "a,b");
    command.args(options.split(' ')).arg(program(&format!("{library}/mesh")));
    command
}

#[test]
fn open_mpis_other_transports_are_named() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let ucx = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";
    // In the last case every rank opens the provider too.
    let beside = "--mca btl self,tcp,ofi --mca btl_ofi_mode 0";
    at_once(["openmpi4", "openmpi5"], |library| {
        for (options, transport) in
            [(ucx, "UCX"), ("--mca btl self,tcp", "btl/tcp"), (beside, "btl/tcp")]
        {
            let job = site.run(&["--allow-unused"]);
            assert_unprotected(&job, &mut with_options(&job, library, options), "mesh", transport);
            assert!(options != beside || !job.records(Event::Open).is_empty());
        }
    });
}

#[test]
fn openshmem_over_ucx_is_named() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let job = site.run(&[]);
    let mut command = on_hosts(&job, "openmpi4", "a,b");
    assert_unprotected(&job, command.arg(program("shmem-put")), "shmem-put", "UCX");
}

#[test]
fn a_second_launch_in_a_script_is_judged_too() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let script = |job: &Job, setting: &str| {
        let script = r#""$1" mpich a,b "$2" && sleep 1 && env $4 "$1" mpich a,b "$3""#;
        let mut command = limited(&job.clone().inside([TWO_HOSTS]));
        command.args(["sh", "-c", script, "sh", MPIRUN]);
        command.args([program("mpich/mesh"), program("mpich/alltoall")]).arg(setting);
        command
    };
    let cases = [
        ("MPIR_CVAR_CH4_NETMOD=ucx", Some("UCX")),
        ("FI_PROVIDER=tcp", Some("FI_PROVIDER=tcp")),
        ("CONTROL=1", None),
    ];
    at_once(0..cases.len(), |case| {
        let (setting, transport) = cases[case];
        let job = site.run(&[]);
        let mut command = script(&job, setting);
        if let Some(transport) = transport {
            let ran = assert_unprotected(&job, &mut command, "alltoall", transport);
            assert!(!ran.stderr.contains("mesh ("), "{ran:?}");
            assert!(site.connections_between_hosts(&job) >= 1, "{ran:?}");
        } else {
            let ran = run(&mut command).succeeded();
            assert!(!ran.stderr.contains("UNPROTECTED"), "{ran:?}");
            assert!(site.connections_between_hosts(&job) >= 2, "{ran:?}");
        }
    });
}

#[test]
fn unprotected_traffic_can_be_allowed_and_is_still_reported() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let job = site.run(&["--allow-unprotected"]);
    let ran = run(&mut with_options(&job, "openmpi4", "--mca btl self,tcp")).succeeded();
    assert!(ran.stderr.contains("UNPROTECTED: mesh"), "{ran:?}");
    assert_ne!(job.records(Event::Unprotected), []);
}

#[test]
fn a_port_that_carried_nothing_is_only_a_warning() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let job = site.run(&[]);
    let ran = run(&mut with_options(&job, "openmpi4", "--mca btl ^openib,uct")).succeeded();
    assert!(ran.stderr.contains("open to anyone for Open MPI's btl/tcp"), "{ran:?}");
    assert!(site.connections_between_hosts(&job) >= 1);
}

/// The same program serves one short connection in both cases. Only the caller's host differs.
#[test]
fn a_programs_own_socket_counts_only_between_the_jobs_hosts() {
    const PROGRAM: &str = r#"
import os, socket, sys, time
if os.environ["PMI_RANK"] == "0":
    server = socket.create_server(("", 4000))
    time.sleep(1)
    server.accept()[0].close()
    print("served ok")
else:
    while socket.socket().connect_ex(("192.0.2.1", 4000)):
        time.sleep(0.05)
"#;
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let command = |job: &Job, hosts| {
        let mut command = on_hosts(job, "mpich", hosts);
        command.args(["/usr/bin/python3", "-c", PROGRAM]);
        command
    };
    let job = site.run(&["--allow-unused"]);
    assert_unprotected(
        &job,
        &mut command(&job, "a,b"),
        "",
        "TCP sockets of its own, with 192.0.2.2",
    );
    let control = run(&mut command(&site.run(&["--allow-unused"]), "a,a")).succeeded();
    assert_eq!(control.stdout, "served ok\n");
}

#[test]
fn a_launcher_that_reaches_its_hosts_without_our_ssh_is_judged_by_its_first_host() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let job = site.run(&["--allow-unused"]);
    let mut command = on_hosts(&job, "mpich", "b,a,b");
    command.args("-launcher-exec ssh -genv FI_PROVIDER tcp".split(' ')).arg(program("mpich/mesh"));
    assert_unprotected(&job, &mut command, "mesh", "FI_PROVIDER=tcp, with 192.0.2.2");
}

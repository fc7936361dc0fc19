//! Unmodified MPI libraries under `authkey run`. The audit trail shows that authkey carried them.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::{env, fs, thread};

use authkey_audit::Event;
use authkey_proto::{DenyReason, Method, Role};

use crate::support::*;

/// Small socket buffers leave more of a burst with the provider when its sender finalizes.
const SHRINK: &str = r#"ssh b 'echo 4096 16384 65536 >/proc/sys/net/ipv4/tcp_wmem' && exec "$@""#;

/// Runs a test program, and gives how many connections were allowed at both ends.
fn connections(job: &Job, library: &str, name: &str, ranks: usize) -> usize {
    let ran = run(launcher(job, library)
        .args(["-n", &ranks.to_string()])
        .arg(program(&format!("{library}/{name}"))))
    .succeeded();
    assert_eq!(ran.stdout, format!("{name} ok ranks={ranks}\n"));
    assert_eq!(job.records(Event::Open).len(), ranks);
    assert_eq!(job.records(Event::Deny), []);
    let allowed = job.records(Event::Allow);
    let by = |role| {
        allowed
            .iter()
            .filter(|record| record.role == Some(role))
            .map(|record| &record.connection)
            .collect::<HashSet<_>>()
    };
    assert!(
        ran.stderr
            .lines()
            .last()
            .unwrap()
            .contains(&format!(": {} connection", by(Role::Listener).len())),
        "{}",
        ran.stderr
    );
    by(Role::Caller).intersection(&by(Role::Listener)).count()
}

/// Gives how many connections crossed between the hosts, and how many stayed on the first.
fn on_two_hosts(site: &Site, library: &str, hosts: &str, name: &str) -> (usize, usize) {
    let job = site.run(&[]).inside(["sh", "-c", SHRINK, "sh"]);
    let ran = run(across(&job, library, hosts, name).arg(site.fresh("file"))).succeeded();
    assert_eq!(ran.stdout, format!("{name} ok ranks={}\n", hosts.split(',').count()));
    assert!(!ran.stderr.contains("warning") && job.records(Event::Deny).is_empty(), "{ran:?}");
    let allowed = job.records(Event::Allow);
    assert_eq!(ran.stderr.contains("talk through shared memory"), allowed.is_empty(), "{ran:?}");
    assert_eq!(job.records(Event::Open).len(), hosts.matches('a').count());
    let local = allowed.iter().filter(|record| record.peer_node.as_deref() == Some("a"));
    (site.connections_between_hosts(&job), local.count())
}

fn is_carried_between_hosts(library: &str) {
    let site = Site::with_two_hosts();
    let alltoall = || {
        let (between, within) = on_two_hosts(&site, library, "a,a,b,b", "alltoall");
        assert!(between >= 4 && within == 0, "{between} {within}");
        assert_eq!(on_two_hosts(&site, library, "a,a", "alltoall"), (0, 0));
    };
    let crosses = |hosts, name| assert!(on_two_hosts(&site, library, hosts, name).0 >= 1, "{name}");
    // These small jobs mostly wait for their launchers, so three run at a time.
    thread::scope(|scope| {
        scope.spawn(alltoall);
        scope.spawn(|| {
            assert_eq!(on_two_hosts(&site, library, "a,a", "answers").0, 0);
            crosses("a,a,b", "answers");
            crosses("a,b", "flushed");
        });
        crosses("a,a,b", "onesided");
        crosses("a,b,a", "lastsend");
        crosses("a,b", "lastburst");
    });
}

fn is_carried_without_shared_memory(library: &str, ranks: usize) {
    let (site, pairs) = (Site::new(), ranks * (ranks - 1) / 2);
    let job = site.run(&["--no-shm"]);
    // Every pair, though all share one node.
    assert!(connections(&job, library, "alltoall", ranks) >= pairs);
    assert!(job.records(Event::Allow).iter().all(|record| record.method == Some(Method::Tpm)));
    // One rank makes the handshake for all. A second handshake may have crossed it.
    assert!(matches!(job.records(Event::Session).len(), 1 | 2));
    let job = |options| site.run(options).env("AUTHKEY_SHM", "0");
    assert!(connections(&job(&[]), library, "onesided", ranks) >= pairs);
    assert!(connections(&job(&[]), library, "lastsend", ranks) >= ranks - 1);
    assert!(connections(&job(&["--method", "key"]), library, "sharedwin", 3) >= 2);
}

macro_rules! libraries {
    ($($library:ident: $ranks:expr),*) => {$(
        mod $library {
            #[test]
            fn is_carried_between_hosts() {
                super::is_carried_between_hosts(stringify!($library));
            }

            #[test]
            fn is_carried_without_shared_memory() {
                super::is_carried_without_shared_memory(stringify!($library), $ranks);
            }
        }
    )*};
}

libraries!(openmpi4: 12, openmpi5: 12, mpich: 12, mpich4: 3, mvapich: 3, intel: 3);

#[test]
fn a_last_burst_arrives_though_its_sender_is_slow_to_close() {
    let site = Site::with_two_hosts();
    let job = site.run(&[]).inside(["sh", "-c", SHRINK, "sh"]);
    let preload = format!("LD_PRELOAD={}", program("slow-ioctl.so").display());
    let mut command = on_hosts(&job, "mpich4", "a,b");
    let ran = run(command.args(["env", &preload]).arg(program("mpich4/lastburst"))).succeeded();
    assert_eq!(ran.stdout, "lastburst ok ranks=2\n");
    assert_eq!(site.connections_between_hosts(&job), 1);
}

#[test]
fn mpich_uses_no_atomics_of_rxms() {
    let site = Site::new();
    at_once(["mpich4", "mpich", "mvapich"], |library| {
        let job = site.run(&[]).env("MPIR_CVAR_DEBUG_SUMMARY", "2");
        let mesh = program(&format!("{library}/mesh"));
        let ran = run(launcher(&job, library).args(["-n", "1"]).arg(mesh)).succeeded();
        assert!(ran.stdout.contains("MPIDI_OFI_ENABLE_ATOMICS: 0"), "{ran:?}");
        assert_eq!(job.records(Event::Open).len(), 1);
    });
}

#[test]
fn hpcc_passes() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let (job, input) = (site.run(&[]), site.fresh("hpccinf.txt"));
    fs::copy("/usr/share/doc/hpcc/examples/_hpccinf.txt", &input).unwrap();
    run(on_hosts(&job, "openmpi4", "a,a,b,b").arg("hpcc").current_dir(input.parent().unwrap()))
        .succeeded();
    let report = fs::read_to_string(input.with_file_name("hpccoutf.txt")).unwrap();
    assert!(
        report.contains("\nSuccess=1\n") && report.contains("PASSED") && !report.contains("FAILED"),
        "{report}"
    );
    assert!(site.connections_between_hosts(&job) >= 4);
}

#[test]
fn a_denied_rank_aborts_the_job() {
    // The launchers spend most of an abort asleep.
    at_once(["openmpi4", "openmpi5", "mpich"], |library| {
        let site = Site::new();
        for (name, second_key) in
            [("ialltoall", "ours"), ("ialltoall", "theirs"), ("alltoall", "theirs")]
        {
            let job = site.run(&["--method", "key", "--no-shm"]);
            let stderr = site.fresh("stderr");
            let half = |key| {
                let key = format!("FI_AUTHKEY_KEY_FILE={}", site.key_file(key).display());
                [
                    "-n".into(),
                    "2".into(),
                    KEEP_STDERR.into(),
                    stderr.display().to_string(),
                    "env".into(),
                    key,
                    program(&format!("{library}/{name}")).display().to_string(),
                ]
            };
            let ran =
                run(launcher(&job, library).args(half("ours")).arg(":").args(half(second_key)));
            let said = fs::read_to_string(stderr).unwrap_or_default();
            if second_key == "ours" {
                assert_eq!(ran.code, Some(0), "{library} {name}: {ran:?}\n{said}");
                assert_ne!(job.records(Event::Allow), []);
                continue;
            }
            // `timeout` exits with 124.
            assert!(
                !matches!(ran.code, Some(0 | 124)) && !ran.stdout.contains(" ok "),
                "{library} {name}: {ran:?}\n{said}"
            );
            assert!(said.contains(DenyReason::BadProof.cause()), "{library} {name}: {said}");
            job.await_denial(DenyReason::BadProof);
        }
    });
}

/// Counted twice: from the audit trail, and from the commands that swtpm itself logs.
#[test]
fn the_tpm_signs_once_for_a_job_of_any_size() {
    let site = Site::new();
    run(&mut site.run(&["--allow-unused"]).command("true")).succeeded();

    let work = [2, 8].map(|ranks| {
        let (wrapper, path) = (site.fresh("swtpm"), env::var("PATH").unwrap());
        let log = wrapper.with_file_name("log");
        fs::write(
            &wrapper,
            format!(
                "#!/bin/sh\nPATH='{path}' exec swtpm \"$@\" --log 'file={},level=2'\n",
                log.display()
            ),
        )
        .unwrap();
        fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o700)).unwrap();
        let job = site
            .run(&["--no-shm"])
            .env("PATH", format!("{}:{path}", wrapper.parent().unwrap().display()));

        assert!(connections(&job, "mpich", "alltoall", ranks) >= ranks * (ranks - 1) / 2);
        assert_eq!(job.records(Event::TpmSign).len(), 1);
        let log = fs::read_to_string(log).unwrap();
        let command_code = |entry: &str| {
            entry.lines().nth(1).unwrap().split_whitespace().skip(6).take(4).collect::<String>()
        };
        log.split("SWTPM_IO_Read").skip(1).map(command_code).collect::<Vec<_>>()
    });
    const TPM2_SIGN: &str = "0000015D";
    assert_eq!(work[0].iter().filter(|code| *code == TPM2_SIGN).count(), 1, "{work:?}");
    assert_eq!(work[0], work[1]);
}

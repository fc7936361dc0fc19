//! The one plugin that was built, on each release of libfabric that it supports.

use std::fmt;
use std::process::Command;

use authkey_audit::Event;

use crate::support::*;

/// The cases of `features` that make the smoke test. `threads` asks for `FI_THREAD_SAFE`.
const SMOKE: [&str; 11] = [
    "msg-large",
    "tagged",
    "rma",
    "connected-msg",
    "reject-data",
    "threads",
    "auto-progress",
    "cq-sread",
    "cq-wait-fd",
    "eq-sread",
    "eq-wait-fd",
];

#[derive(Clone, Copy)]
struct Release {
    version: &'static str,
    /// What `scripts/setup` installs it in, unless it is Debian's.
    folder: Option<&'static str>,
    mpi: &'static [&'static str],
}

const RELEASES: [Release; 4] = [
    Release { version: "1.17", folder: None, mpi: &["openmpi4"] },
    Release { version: "1.22", folder: Some("libfabric-1.22"), mpi: &["openmpi4"] },
    Release { version: "2.0", folder: Some("libfabric-2.0"), mpi: &["openmpi4"] },
    Release { version: "2.6", folder: Some("mpich"), mpi: &["openmpi5", "mpich"] },
];

impl Release {
    fn select(self, command: &mut Command) -> &mut Command {
        command.envs(self.folder.map(|name| ("LD_LIBRARY_PATH", dependency(name).join("lib"))))
    }

    fn run(self, job: &Job, program: &str, case: &str, stack: Stack) -> Ran {
        run(self.select(&mut job.test_program(program, &[case], stack)))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "libfabric {}", self.version)
    }
}

#[test]
fn each_release_passes_the_smoke_test_on_ipv4_and_ipv6() {
    at_once(RELEASES, |release| {
        let site = Site::new();
        let (_agent, ranks) = site.agent();
        for (job, ip) in [(ranks, "127.0.0.1"), (site.member("key"), "::1")] {
            let job = job.option("--addr", ip);
            let loaded = release.run(&job, "stress", "library", Stack::RDM).succeeded().stdout;
            assert_eq!(loaded.trim_end(), release.version);
            for case in SMOKE {
                let before = job.records(Event::Allow).len();
                let ran = release.run(&job, "features", case, Stack::RDM);
                assert_eq!(ran.code, Some(0), "{case} on {ip}: {ran:?}");
                let connected = job.records(Event::Allow).len() > before;
                assert!(connected || case.starts_with("eq-"), "{case} on {ip}");
            }
            assert_eq!(job.records(Event::Deny), []);
        }
    });
}

#[test]
fn each_release_carries_mpi_thread_multiple() {
    let site = Site::new();
    for release in RELEASES {
        for library in release.mpi {
            let job = site.run(&["--no-shm"]);
            let mut command = launcher(&job, library);
            // Open MPI 5 brings the same release, among libraries that MPICH's must not replace.
            if *library != "openmpi5" {
                release.select(&mut command);
            }
            let ran = run(command.args(["-n", "3"]).arg(program(&format!("{library}/threads"))));
            let ran = ran.succeeded();
            assert_eq!(ran.stdout, "threads ok ranks=3\n");
            assert_eq!(ran.stderr.matches(&format!("{release}\n")).count(), 3, "{ran:?}");
            assert!(job.records(Event::Allow).len() >= 6, "{library} on {release}");
        }
    }
}

#[test]
fn installed_but_not_selected_it_changes_nothing() {
    let plugin = built("libauthkey_fi.so");
    at_once(RELEASES, |release| {
        let site = Site::new();
        for stack in [Stack::RDM, Stack::MSG] {
            let choice = |with_plugin: bool| {
                let mut command = site.member("key").test_program("stress", &["choice"], stack);
                let folder = if with_plugin { plugin.parent().unwrap() } else { &site.home() };
                command.env_remove("FI_PROVIDER").env("FI_PROVIDER_PATH", folder);
                let ran = run(release.select(&mut command)).succeeded();
                let loaded = format!("plugin={}\n", u8::from(with_plugin));
                (ran.stdout.strip_suffix(&loaded).expect(&ran.stdout).to_owned(), ran.stderr)
            };
            let without = choice(false);
            assert!(without.0.contains("offer provider=tcp"), "{without:?}");
            assert_eq!(choice(true), without);
        }
    });
}

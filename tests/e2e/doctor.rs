//! `authkey doctor` finds real faults, and is content without them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// The findings of one run, whose exit status agrees with them.
struct Report(Vec<Value>);

impl Report {
    #[track_caller]
    fn of(command: &mut Command) -> Self {
        let ran = run(command.arg("--json"));
        let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
        let findings = Self(report["findings"].as_array().unwrap().clone());
        for finding in &findings.0 {
            assert_eq!(finding["fix"].is_string(), finding["level"] != "ok", "{finding}");
        }
        let is_healthy = findings.problems().is_empty();
        assert_eq!(
            (ran.code, &report["ok"]),
            (Some((!is_healthy).into()), &is_healthy.into()),
            "{ran:?}"
        );
        findings
    }

    fn problems(&self) -> Vec<&Value> {
        self.0.iter().filter(|finding| finding["level"] == "problem").collect()
    }

    /// A finding of this check and level has `text` in its detail or its fix.
    #[track_caller]
    fn has(&self, level: &str, check: &str, text: &str) -> &Self {
        let has_text = |field: &Value| field.as_str().is_some_and(|field| field.contains(text));
        let matches = |finding: &Value| {
            finding["level"] == level
                && finding["check"] == check
                && (has_text(&finding["detail"]) || has_text(&finding["fix"]))
        };
        assert!(self.0.iter().any(matches), "no {level} of {check} with {text:?} in {:#?}", self.0);
        self
    }

    #[track_caller]
    fn is_healthy(&self) -> &Self {
        assert!(self.problems().is_empty(), "{:#?}", self.0);
        self
    }

    #[track_caller]
    fn only(&self, check: &str, text: &str) {
        assert_eq!(self.has("problem", check, text).problems().len(), 1, "{:#?}", self.0);
    }
}

fn doctor(job: &Job, program: impl AsRef<Path>) -> Command {
    let mut command = job.command(built("authkey"));
    command.arg("doctor").arg(program.as_ref()).env_remove("LD_LIBRARY_PATH");
    command
}

/// Runs the doctor on a program that uses no MPI.
fn examine(job: &Job) -> Report {
    Report::of(&mut doctor(job, program("peer")))
}

/// Under `authkey run`, and then these changes to the environment.
fn in_job(site: &Site, changes: &[&str]) -> Job {
    site.run(&["--method", "key", "--allow-unused"]).through(["env"]).through(changes)
}

/// Builds C `source` as `path`.
fn compile(path: &Path, source: &str, options: &[&str]) {
    let file = path.with_extension("c");
    fs::write(&file, source).unwrap();
    run(Command::new("cc").arg(file).arg("-o").arg(path).args(options)).succeeded();
}

fn script(path: &Path, text: &str) {
    // Were this process to write it, another test's child might hold it open as it is run.
    let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
    run(Command::new("sh").args(["-c", write]).arg(path).arg(text)).succeeded();
}

fn folder(site: &Site) -> PathBuf {
    site.fresh("file").parent().unwrap().into()
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().next().is_none()
}

#[test]
fn a_healthy_host_passes_and_is_left_as_it_was() {
    let site = Site::new();
    let scratch = folder(&site);
    // `authkey run` would override the last two.
    let mut command = doctor(&Job::bare(), "mpirun.openmpi");
    command.current_dir(&scratch).env("HOME", &scratch).env("TMPDIR", &scratch);
    command.env_remove("XDG_STATE_HOME").env("OMPI_MCA_pml", "ucx").env("FI_PROVIDER", "tcp");
    Report::of(command.env("FI_AUTHKEY_CORE", core()))
        .is_healthy()
        .has("ok", "libfabric", "version 1.17")
        .has("ok", "plugin", built("libauthkey_fi.so").to_str().unwrap())
        .has("ok", "core", &core())
        .has("ok", "mpi", "Open MPI 4")
        .has("ok", "ranks", "two ranks of Open MPI 4")
        .has("ok", "state", "will create");
    assert!(is_empty(&scratch));
}

#[test]
fn a_bare_host_is_told_all_that_it_lacks() {
    let site = Site::new();
    let (alone, config) = (site.fresh("authkey"), site.path("authkey.toml"));
    run(Command::new("cp").arg(built("authkey")).arg(&alone)).succeeded();
    fs::write(&config, "[agent]\nsokcet = 1\n").unwrap();
    fs::set_permissions(site.home(), Permissions::from_mode(0o777)).unwrap();
    let command = || {
        let mut command = Command::new(&alone);
        command.env_clear().env("AUTHKEY_HOME", site.home()).env("PATH", folder(&site));
        command.args(["doctor", "--config"]).arg(&config);
        command
    };
    let report = Report::of(&mut command());
    report
        .has("problem", "config", r#"line 2, key "sokcet""#)
        .has("problem", "plugin", "libauthkey_fi.so is in none of")
        .has("warning", "mpi", "no mpirun")
        .has("problem", "state", "chmod go=");
    if !Path::new("/dev/tpmrm0").exists() {
        report.has("problem", "tpm", "install the swtpm package");
    }
    let text = run(&mut command()).stdout;
    assert!(text.contains("PROBLEM  plugin") && text.contains("fix: "), "{text}");
    assert!(text.contains(&format!("\n{} problems, ", report.problems().len())), "{text}");
}

#[test]
fn an_enforcers_machine_is_told_from_a_host_with_its_configuration() {
    let site = Site::new();
    let guarding = |port: &str| {
        let (config, socket) = (site.path("authkey.toml"), site.path("agent.sock"));
        let text = format!("agent.socket = {socket:?}\nenforcer.ports = ['{port}']\n");
        fs::write(&config, text).unwrap();
        Report::of(
            doctor(&Job::bare().env("AUTHKEY_HOME", site.home()), program("peer"))
                .arg("--config")
                .arg(config),
        )
    };
    assert_eq!(guarding("lo").has("warning", "enforcer", "authkey enforcer list").0.len(), 1);
    guarding("pf0hpf").has("ok", "plugin", "libauthkey_fi.so");
}

#[test]
fn a_plugin_that_cannot_be_used_is_a_finding() {
    let site = Site::new();
    let (job, scratch) = (site.key("key"), folder(&site));
    examine(&job).is_healthy().has("ok", "plugin", "libauthkey_fi.so");

    let plugin = site.fresh("libauthkey_fi.so");
    let job = job.env("FI_PROVIDER_PATH", plugin.parent().unwrap());
    let ours = built("libauthkey_fi.so");
    examine(&job).only("plugin", &format!("add {} to", ours.parent().unwrap().display()));
    fs::write(&plugin, "This is no library, though it is long enough to hold the header of one.")
        .unwrap();
    examine(&job).only("plugin", "invalid ELF header");

    let build = |source: &str| compile(&plugin, source, &["-shared", "-fPIC"]);
    build("int other;");
    examine(&job).only("plugin", "undefined symbol: fi_prov_ini");
    build("void *fi_prov_ini(void) { return 0; }");
    examine(&job).only("plugin", "does not take up");
    build("void *fi_prov_ini(void) { return *(void *volatile *)0; }");
    Report::of(doctor(&job, program("peer")).current_dir(&scratch)).only("plugin", "SIGSEGV");
    assert!(is_empty(&scratch));
    build("int pause(void); void *fi_prov_ini(void) { for (;;) pause(); }");
    let hung = Report::of(doctor(&job, program("peer")).args(["--time-limit", "1s"]));
    // On a busy machine the time may run out a step earlier.
    assert!(hung.problems()[0]["detail"].as_str().unwrap().ends_with("gave no answer in 1s"));
}

#[test]
fn a_jobs_settings_are_checked() {
    let site = Site::new();
    let job = site.key("key");
    let with = |name, value: &str| examine(&job.clone().env(name, value));
    examine(&job).is_healthy().has("ok", "core", &core()).has("ok", "methods", "key");
    assert!(!job.audit.exists());
    with("FI_AUTHKEY_CORE", "nonesuch").only("core", "no such provider");
    with("FI_PROVIDER", "authkey,tcp").only("settings", "export FI_PROVIDER=authkey");
    with("FI_AUTHKEY_METHODS", "password").only("methods", "FI_AUTHKEY_METHODS");
    with("FI_AUTHKEY_METHODS", "key,none").is_healthy().has("warning", "methods", "anyone");
    with("FI_AUTHKEY_AUDIT", "/dev/null/audit").only("audit", "can't be written");
    fs::set_permissions(site.key_file("key"), Permissions::from_mode(0o644)).unwrap();
    examine(&job).only("key", "chmod 600");
}

#[test]
fn an_agent_that_is_gone_or_silent_is_a_finding() {
    let site = Site::new();
    let member = site.run(&["--job", "sim", "--allow-unused"]);
    examine(&member).is_healthy().has("ok", "job", "serves job sim");
    assert_eq!(member.records(authkey_audit::Event::Open), []);

    examine(&site.provider()).only("agent", "no agent answers");
    let _silent = UnixListener::bind(site.path("no-agent")).unwrap();
    let mut command = doctor(&site.provider(), program("peer"));
    Report::of(command.args(["--time-limit", "100ms"])).has("problem", "agent", "no answer in");
}

#[test]
fn settings_that_lead_mpi_elsewhere_are_findings() {
    let site = Site::new();
    let cases = [
        (PathBuf::from("mpirun.openmpi"), "1.17", "OMPI_MCA_pml=ucx", "export OMPI_MCA_pml=ob1"),
        (program("openmpi4/alltoall"), "1.17", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl=^tcp,"),
        (dependency("openmpi5/bin/mpirun"), "2.6", "OMPI_MCA_osc=ucx", "OMPI_MCA_osc=^ucx"),
        (program("openmpi5/alltoall"), "2.6", "-uOMPI_MCA_pml", "OMPI_MCA_pml is not set"),
        (dependency("mpich/bin/mpiexec"), "2.6", "MPIR_CVAR_CH4_NETMOD=ucx", "NETMOD=ofi"),
        (program("mpich/alltoall"), "2.6", "-uMPIR_CVAR_CH4_NETMOD", "NETMOD is not set"),
        (dependency("mvapich/bin/mpiexec"), "2.", "MPIR_CVAR_CH4_NETMOD=ucx", "MVAPICH 4"),
        (dependency("intel/bin/mpiexec"), "1.17", "I_MPI_OFI_PROVIDER=tcp", "Intel MPI may"),
    ];
    for (program, libfabric, change, fix) in cases {
        Report::of(&mut doctor(&in_job(&site, &[]), &program))
            .is_healthy()
            .has("ok", "mpi", "is held to the provider")
            .has("ok", "ranks", "talked through the provider")
            .has("ok", "libfabric", &format!("version {libfabric}"));
        Report::of(&mut doctor(&in_job(&site, &[change]), &program)).only("mpi", fix);
    }

    // A site's file beats the environment.
    let etc = folder(&site);
    fs::write(etc.join("openmpi-mca-params-override.conf"), "pml = cm\n").unwrap();
    let job = in_job(&site, &[]).env("OPAL_SYSCONFDIR", etc);
    Report::of(&mut doctor(&job, "mpirun.openmpi")).only("mpi", "params-override.conf");
}

#[test]
fn a_fault_that_only_a_job_would_meet_is_a_finding() {
    let _turn = take_turn();
    let site = Site::new();
    // MPICH refuses this value in MPI_Init, and nothing else looks at it.
    let job = Job::bare().env("AUTHKEY_HOME", site.home());
    let examine = |job: &Job| Report::of(&mut doctor(job, dependency("mpich4/bin/mpiexec")));
    examine(&job).is_healthy().has("ok", "ranks", "two ranks of MPICH 4");
    examine(&job.env("MPIR_CVAR_CH4_OFI_MINOR_VERSION", "x")).only("ranks", "a job of two ranks");

    run(&mut site.run(&["--allow-unused"]).command("true")).succeeded();
    let node = site.home().join("nodes").join(authkey_io::host::node_name());
    fs::write(node.join("software.enrolment"), "damaged").unwrap();
    examine(&Job::bare().env("AUTHKEY_HOME", site.home())).only("ranks", "enrolment");
}

/// No such build is installed, so its tool is played by a small program.
#[test]
fn an_mpi_that_cannot_load_the_plugin_is_a_finding() {
    let site = Site::new();
    let (job, launcher) = (in_job(&site, &[]), site.fresh("mpiexec"));
    script(&launcher, "exit 1");
    let examine = || Report::of(&mut doctor(&job, &launcher));
    examine().is_healthy().has("warning", "mpi", "none of ompi_info, mpichversion");

    let mpich = |device: &str, options: &[&str]| {
        let text = format!(r"MPICH Version:\t4.0.2\nMPICH Device:\t{device}");
        let source = format!("#include <stdio.h>\nint main(void) {{ puts(\"{text}\"); }}");
        compile(&launcher.with_file_name("mpichversion"), &source, options);
        examine()
    };
    let shared = ["-Wl,--no-as-needed", "-lfabric"];
    mpich("ch4:ofi", &shared).is_healthy().has("ok", "mpi", "MPICH 4.0.2");
    mpich("ch4:ofi", &[]).only("mpi", "libfabric built in");
    mpich("ch4:ucx", &shared).only("mpi", "has the device ch4:ucx");
    mpich("ch3:nemesis", &shared).only("mpi", "has the device ch3:nemesis");

    let ompi_info = launcher.with_file_name("ompi_info");
    script(&ompi_info, r#"ompi_info "$@""#);
    examine().is_healthy().has("ok", "mpi", "Open MPI 4");
    script(&ompi_info, r#"ompi_info "$@" | grep -v ^mca:btl:ofi:"#);
    examine().only("mpi", "has no btl/ofi");
}

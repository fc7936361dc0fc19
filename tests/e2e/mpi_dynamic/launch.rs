//! MPI jobs in the background, started as `docs/mpi.md` says.

use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use authkey_proto::DenyReason;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::*;

/// One library's way to start jobs of two ranks.
pub struct Mpi {
    library: String,
    /// Open MPI's server, through which separate jobs find each other, and `file:ITS_ADDRESS`.
    server: Option<(Running, String)>,
}

impl Mpi {
    pub fn alone(library: &str) -> Self {
        Self { library: library.into(), server: None }
    }

    /// For jobs that call `MPI_Comm_connect`. The server belongs to neither.
    pub fn with_server(site: &Site, library: &str) -> Self {
        let (mut command, file) = (limited(&Job::bare()), site.fresh("server"));
        match library {
            "openmpi4" => command.args(["ompi-server", "--no-daemonize"]),
            "openmpi5" => command.arg(dependency("openmpi5/bin/prte")).arg("--allow-run-as-root"),
            _ => return Self::alone(library),
        };
        let mut server =
            Running::start(command.arg("--report-uri").arg(&file), TempDir::new().unwrap());
        let stdout = server.output.path().join("stdout");
        server.until("the server is ready", || {
            fs::read_to_string(&file).is_ok_and(|address| address.ends_with('\n'))
                && (library != "openmpi5" || fs::metadata(&stdout).unwrap().len() > 0)
        });
        Self { server: Some((server, format!("file:{}", file.display()))), ..Self::alone(library) }
    }

    pub fn start(&self, job: &Job, name: &str, arguments: &[&str]) -> Running {
        self.start_with(job, &[], name, arguments)
    }

    /// With `settings`, each `NAME=VALUE`, in the ranks' environment.
    pub fn start_with(&self, job: &Job, settings: &[&str], name: &str, words: &[&str]) -> Running {
        let by_prun = self.library == "openmpi5" && self.server.is_some();
        let mut command = if by_prun { limited(job) } else { launcher(job, &self.library) };
        match &self.server {
            Some((_, address)) if by_prun => command
                .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mpi/prun-job"))
                .arg(dependency("openmpi5/bin/prun"))
                .args(["--allow-run-as-root", "--map-by", ":OVERSUBSCRIBE", "--bind-to", "none"])
                .args(["--dvm-uri", address]),
            Some((_, address)) => command.args(["--ompi-server", address]),
            None => &mut command,
        };
        let output = TempDir::new().unwrap();
        command.args(["-n", "2", KEEP_STDERR]).arg(output.path().join("stderr"));
        command.arg("env").args(settings);
        command.arg(program(&format!("{}/{name}", self.library))).args(words);
        Running::start(&mut command, output)
    }
}

/// A command that is stopped when dropped.
pub struct Running {
    child: Child,
    output: TempDir,
}

impl Running {
    fn start(command: &mut Command, output: TempDir) -> Self {
        let file = |name| {
            File::options().append(true).create(true).open(output.path().join(name)).unwrap()
        };
        command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
        // Open MPI 4's launchers race to make a session folder that they share.
        let child = command.env("TMPDIR", output.path()).spawn().unwrap();
        Self { child, output }
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for `condition`, which must come true while this still runs.
    #[track_caller]
    pub fn until(&mut self, what: &str, condition: impl Fn() -> bool) {
        eventually(what, || {
            assert!(self.is_running(), "the command ended before {what}: {:?}", self.ran());
            condition()
        });
    }

    /// Waits for the command to end by itself, well before its time limit. Tells whether it failed.
    #[track_caller]
    fn end(mut self) -> (Ran, bool) {
        eventually("the job ends", || !self.is_running());
        let ran = self.ran();
        // `prun` exits with 0 whatever its ranks do.
        let reported = ["prte detected that", "prte has exited due to", "prte noticed that"];
        let failed = ran.code != Some(0) || reported.iter().any(|line| ran.stderr.contains(line));
        (ran, failed)
    }

    /// Gives the command's stdout.
    #[track_caller]
    pub fn succeeds(self) -> String {
        let (ran, failed) = self.end();
        assert!(!failed, "{ran:?}");
        ran.stdout
    }

    /// Gives the command's stderr.
    #[track_caller]
    pub fn aborts(self) -> String {
        let (ran, failed) = self.end();
        assert!(failed && !ran.stdout.contains(" ok "), "{ran:?}");
        ran.stderr
    }

    #[track_caller]
    pub fn aborts_for(self, reason: DenyReason) {
        let stderr = self.aborts();
        assert!(stderr.contains(reason.cause()), "{stderr}");
    }

    fn ran(&mut self) -> Ran {
        let read = |name| fs::read(self.output.path().join(name)).unwrap();
        let status = self.child.wait().unwrap();
        std::process::Output { status, stdout: read("stdout"), stderr: read("stderr") }.into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
            reap(&mut self.child);
        }
        if std::thread::panicking() {
            eprintln!("{:?}", self.ran());
        }
    }
}

/// The file in which a job counts its rounds of traffic.
pub struct Rounds {
    pub path: String,
}

impl Rounds {
    pub fn new(site: &Site) -> Self {
        let path = site.fresh("rounds").display().to_string();
        File::create(&path).unwrap();
        Self { path }
    }

    pub fn count(&self) -> u64 {
        fs::metadata(&self.path).unwrap().len()
    }

    /// Waits for a whole round that began after this call.
    #[track_caller]
    pub fn await_more(&self, ranks: &mut Running) {
        let wanted = self.count() + 2;
        ranks.until("more rounds are done", || self.count() >= wanted);
    }

    #[track_caller]
    pub fn await_more_after(&self, time: Instant, ranks: &mut Running) {
        std::thread::sleep(time.saturating_duration_since(Instant::now()));
        self.await_more(ranks);
    }

    /// Has the ranks finish after their next round.
    pub fn stop(&self) {
        fs::remove_file(&self.path).unwrap();
    }
}

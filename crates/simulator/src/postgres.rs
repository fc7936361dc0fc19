//! A PostgreSQL server of one test's own, from Debian's package.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use authkey_io::file_lock::FileLock;
use rustix::process::{Pid, Signal, kill_process};

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// It listens only on a socket in its folder, unless told otherwise, and stops when dropped.
#[derive(Debug)]
pub struct Postgres {
    folder: PathBuf,
    settings: Vec<String>,
    server: Option<Child>,
}

impl Postgres {
    /// Starts a server in the new `folder`, with an empty database `authkey`. Making its files takes
    /// seconds, so they are made once in `cache` and then copied.
    pub fn start(folder: &Path, cache: &Path, settings: &[&str]) -> Result<Self> {
        let template = cache.join("postgresql");
        let lock = FileLock::exclusive(File::open(cache)?, START_TIMEOUT)?;
        if !template.exists() {
            let draft = cache.join("postgresql.new");
            let _ = fs::remove_dir_all(&draft);
            run(program("initdb")?
                .args([
                    "--no-sync",
                    "--no-locale",
                    "--wal-segsize=1",
                    "--auth=trust",
                    "--username=authkey",
                ])
                .arg(&draft))?;
            fs::rename(draft, &template)?;
        }
        drop(lock);
        run(Command::new("cp").arg("-a").args([&template, folder]))?;
        let settings =
            ["listen_addresses="].iter().chain(settings).map(|setting| format!("--{setting}"));
        let mut postgres =
            Self { folder: folder.into(), settings: settings.collect(), server: None };
        postgres.resume()?;
        postgres.sql("postgres", "CREATE DATABASE authkey")?;
        Ok(postgres)
    }

    /// The value for `database` under `[authority]`.
    pub fn url(&self) -> String {
        format!("host={} user=authkey dbname=authkey", self.folder.display())
    }

    /// Runs `statement` in `database`, and gives its rows.
    pub fn sql(&self, database: &str, statement: &str) -> Result<String> {
        let options = [
            "--no-psqlrc",
            "--tuples-only",
            "--no-align",
            "--username=authkey",
            "--command",
            statement,
        ];
        run(program("psql")?.args(options).arg("--host").arg(&self.folder).arg(database))
    }

    /// Starts the server again after a [`stop`](Self::stop).
    pub fn resume(&mut self) -> Result<()> {
        let log = File::create(self.folder.join("log"))?;
        let mut command = program("postgres")?;
        command.arg("-D").arg(&self.folder).arg("-k").arg(&self.folder).args(&self.settings);
        self.server = Some(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn()?);
        let deadline = Instant::now() + START_TIMEOUT;
        while let Err(why) = self.sql("postgres", "SELECT") {
            ensure!(
                Instant::now() < deadline,
                "{why}: {}",
                fs::read_to_string(self.folder.join("log"))?
            );
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Stops the server as a crash would.
    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = kill_process(Pid::from_child(&server), Signal::QUIT);
            let _ = server.wait();
        }
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

/// PostgreSQL refuses to run as root, so in a user namespace root goes by another number.
fn program(name: &str) -> Result<Command> {
    let releases = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let path = releases
        .map(|release| release.path().join("bin").join(name))
        .filter(|path| path.exists())
        .max();
    let path = path.context("PostgreSQL is missing; run `scripts/setup test`")?;
    if authkey_io::host::uid() != 0 {
        return Ok(Command::new(path));
    }
    let mut command = Command::new("unshare");
    command.args(["--map-user=65534", "--map-group=65534"]).arg(path);
    Ok(command)
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

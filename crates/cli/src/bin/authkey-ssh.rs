//! Runs `authkey ssh`, for launchers that take a program's path and no arguments in place of ssh.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let authkey = env::current_exe().unwrap_or_default().with_file_name("authkey");
    let error = Command::new(&authkey).args(["ssh", "--"]).args(env::args_os().skip(1)).exec();
    eprintln!("authkey: cannot run {authkey:?}: {error}; install authkey again");
    // As ssh does for its own failures.
    ExitCode::from(255)
}

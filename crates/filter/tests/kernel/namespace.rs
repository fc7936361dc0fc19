//! Network namespaces, and programs run in them.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

/// Names a folder at the head of the `PATH`, which each test has to itself.
const TOOLS: &str = "AUTHKEY_TEST_TOOLS";

/// Runs this program again with `arguments`, as root or the root of a user namespace. It must come
/// back here, and then runs `work`.
pub fn as_root(arguments: &[&str], work: impl FnOnce()) {
    if env::var_os(TOOLS).is_some() {
        return work();
    }
    let tools = tempfile::tempdir().unwrap();
    let path = format!("{}:{}:/usr/sbin:/sbin", tools.path().display(), env::var("PATH").unwrap());
    let mut again = Command::new("unshare");
    again.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    again.arg("--net").arg(env::current_exe().unwrap()).args(arguments);
    let output = again.env("PATH", path).env(TOOLS, tools.path()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// Runs the shell's `commands` before each call of `program` whose input has these words.
pub fn intercept(program: &str, words: &str, commands: &str) {
    let script = format!(
        r#"script=$(cat)
        case $script in *'{words}'*) {commands};; esac
        echo "$script" | {program} "$@""#
    );
    wrap(program, &script);
}

/// Puts a shell script in the place of a program. In the script, that name is the real one.
pub fn wrap(program: &str, script: &str) {
    let file = Path::new(&env::var_os(TOOLS).unwrap()).join(program);
    fs::write(&file, format!("#!/bin/sh\nPATH=${{PATH#*:}}\n{script}\n")).unwrap();
    fs::set_permissions(file, Permissions::from_mode(0o755)).unwrap();
}

/// Runs a program in this thread's namespace.
pub fn feed(program: &str, arguments: &[&str], input: &str) {
    let mut child = Command::new(program).args(arguments).stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    assert!(child.wait().unwrap().success(), "{program} failed on:\n{input}");
}

pub fn ip(commands: &str) {
    feed("ip", &["-batch", "-"], commands);
}

/// A network namespace, held by a process that ends when its input does.
pub struct Namespace(Child);

impl Namespace {
    pub fn new() -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.as_ref().unwrap().write_all(b".").unwrap();
        child
            .stdout
            .take()
            .unwrap()
            .read_exact(&mut [0])
            .expect("unshare could not make a network namespace");
        Self(child)
    }

    /// What names it to `ip link`.
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn enter(&self) {
        let file = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        rustix::thread::move_into_link_name_space(file.as_fd(), None).unwrap();
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            self.enter();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

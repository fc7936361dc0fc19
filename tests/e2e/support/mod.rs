//! What the tests share.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `AUTHKEY_TEST_CORE` | the core provider | `tcp` |
//! | `AUTHKEY_TEST_ADDR` | the IP to use | `127.0.0.1` |
//! | `AUTHKEY_TEST_STACKS` | which stacks, such as `rdm on V1_17,msg on V2_6` | all four |
//! | `AUTHKEY_TEST_TPM` | the members' TPM device | a software TPM |
//! | `AUTHKEY_TEST_SWTPM` | a software TPM's state to copy, where making one is slow | a new one |

mod frozen;
mod impostor;
mod lock;
mod mpi;
mod peer;
pub mod raw;
mod site;
mod wait;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, thread};

pub use self::frozen::Frozen;
pub use self::impostor::Impostor;
pub use self::mpi::*;
pub use self::peer::{Answer, Peer};
pub use self::site::{Job, Site};
pub use self::wait::*;

pub const EACCES: &str = "13";

pub fn core() -> String {
    env::var("AUTHKEY_TEST_CORE").unwrap_or("tcp".into())
}

pub fn answers_by_reject() -> bool {
    core() == "tcp"
}

pub fn address() -> String {
    env::var("AUTHKEY_TEST_ADDR").unwrap_or("127.0.0.1".into())
}

/// A file of the build that this test belongs to.
pub fn built(name: &str) -> PathBuf {
    existing(env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name))
}

pub fn program(name: &str) -> PathBuf {
    existing(Path::new(env!("CARGO_MANIFEST_DIR")).join("target/test-programs").join(name))
}

/// A file that `scripts/setup test` installs.
pub fn dependency(name: &str) -> PathBuf {
    let var = |name| env::var_os(name).map(PathBuf::from);
    let cache = || var("XDG_CACHE_HOME").unwrap_or_else(|| var("HOME").unwrap().join(".cache"));
    existing(var("AUTHKEY_DEPS").unwrap_or_else(|| cache().join("authkey")).join(name))
}

fn existing(path: PathBuf) -> PathBuf {
    assert!(path.exists(), "{path:?} is missing; run `make test`");
    path
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Library {
    /// Debian's.
    V1_17,
    /// conda-forge's.
    V2_6,
}

impl Library {
    pub const ALL: [Self; 2] = [Self::V1_17, Self::V2_6];

    pub fn select(self, command: &mut Command) -> &mut Command {
        match self {
            Self::V1_17 => command.env_remove("LD_LIBRARY_PATH"),
            Self::V2_6 => command.env("LD_LIBRARY_PATH", dependency("mpich/lib")),
        }
    }
}

/// A libfabric and an endpoint type.
#[derive(Clone, Copy)]
pub struct Stack {
    pub library: Library,
    pub kind: &'static str,
}

impl Stack {
    pub const RDM: Self = Self { library: Library::V1_17, kind: "rdm" };
    pub const MSG: Self = Self { library: Library::V1_17, kind: "msg" };

    /// The stacks that `AUTHKEY_TEST_STACKS` chooses. There is at least one.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        let chosen = env::var("AUTHKEY_TEST_STACKS").ok().filter(|list| !list.is_empty());
        let stacks: Vec<_> = Library::ALL
            .into_iter()
            .flat_map(|library| ["rdm", "msg"].map(|kind| Self { library, kind }))
            .filter(|stack| chosen.as_ref().is_none_or(|list| list.contains(&stack.to_string())))
            .collect();
        assert!(
            chosen.is_none_or(|list| list.split(',').count() == stacks.len()),
            "a stack is unknown"
        );
        stacks.into_iter()
    }

    /// An RDM stack for each chosen libfabric, even if only its MSG stack was chosen. A test of RDM
    /// would otherwise pass without having run.
    pub fn all_rdm() -> impl Iterator<Item = Self> {
        let chosen = |library: &Library| Self::all().any(|stack| stack.library == *library);
        Library::ALL.into_iter().filter(chosen).map(|library| Self { library, kind: "rdm" })
    }

    pub fn is_rdm(self) -> bool {
        self.kind == "rdm"
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {:?}", self.kind, self.library)
    }
}

/// Runs `test` on each stack in turn, in a thread whose name tells which one failed.
pub fn each_stack(test: impl Fn(Stack) + Sync) {
    for stack in Stack::all() {
        at_once([stack], &test);
    }
}

/// Runs `test` on all `cases` at the same time.
pub fn at_once<T: fmt::Display + Send>(
    cases: impl IntoIterator<Item = T>,
    test: impl Fn(T) + Sync,
) {
    let cases = Vec::from_iter(cases);
    assert!(!cases.is_empty(), "the test has no case to run");
    thread::scope(|scope| {
        for case in cases {
            let test = &test;
            thread::Builder::new()
                .name(case.to_string())
                .spawn_scoped(scope, move || test(case))
                .unwrap();
        }
    });
}

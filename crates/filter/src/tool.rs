//! Runs `nft`, `tc` and `ip`, with no shell and for a bounded time.

use std::io;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use authkey_process::{Limits, Outcome};

use crate::Error;

/// How much of a program's error message goes into an error.
const MAX_STDERR_CHARS: usize = 400;

/// Listing a million paths takes minutes of real work, so a total limit alone would keep a
/// revocation waiting as long behind a program that has hung.
const LIMITS: Limits = Limits {
    total: Duration::from_secs(600),
    idle: Some(Duration::from_secs(10)),
    output: 4 << 30,
};

/// Runs `program` with `input` as its standard input, and returns its output.
pub(crate) fn run(program: &'static str, arguments: &[&str], input: &str) -> Result<String, Error> {
    run_within(LIMITS, program, arguments, input)
}

/// Calls `start` with the program's name, or else with its path, since not every user's `PATH` has it.
pub(crate) fn find<T>(
    program: &'static str,
    start: impl Fn(&str) -> io::Result<T>,
) -> Result<T, Error> {
    let started = match start(program) {
        Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => {
            start(&format!("/usr/sbin/{program}"))
        }
        started => started,
    };
    started.map_err(|error| Error::Run(program, error))
}

fn run_within(
    limits: Limits,
    program: &'static str,
    arguments: &[&str],
    input: &str,
) -> Result<String, Error> {
    if killed().iter().any(|(name, _)| *name == program) {
        return Err(Error::Hung(program));
    }
    let run = |path: &str| {
        authkey_process::run(Command::new(path).args(arguments), input.as_bytes(), limits, || false)
    };
    let output = find(program, run)?;
    match output.outcome {
        Outcome::Exited(status) if status.success() => Ok(output.stdout),
        Outcome::Exited(status) => {
            let words = output.stderr.split_whitespace().filter(|word| !word.starts_with('^'));
            let line: String =
                words.flat_map(|word| word.chars().chain([' '])).take(MAX_STDERR_CHARS).collect();
            Err(Error::Refused(program, format!("{line}({status})")))
        }
        Outcome::TimedOut | Outcome::TooMuchOutput => {
            killed().extend(output.survivor.map(|child| (program, child)));
            Err(Error::Hung(program))
        }
    }
}

/// The programs that were killed and have yet to end. One that waits for a lock in the kernel still
/// makes its change when it gets it, and so no other of its name may run before that.
fn killed() -> MutexGuard<'static, Vec<(&'static str, Child)>> {
    static KILLED: Mutex<Vec<(&str, Child)>> = Mutex::new(Vec::new());
    let mut killed = KILLED.lock().unwrap_or_else(PoisonError::into_inner);
    killed.retain_mut(|(_, child)| matches!(child.try_wait(), Ok(None)));
    killed
}

/// The word after the first `key` in `text`.
pub(crate) fn word_after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.split_whitespace().skip_while(|word| *word != key).nth(1)
}

/// Appends one formatted line to a `String`.
macro_rules! emit {
    ($script:expr, $($format:tt)*) => {{
        $script.push_str(&format!($($format)*));
        $script.push('\n');
    }};
}

pub(crate) use emit;

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Instant;

    use super::*;

    const SHORT_TIMEOUT: Duration = Duration::from_millis(500);

    #[test]
    fn passes_on_more_than_a_pipe_holds_and_reports_errors() {
        let input = "a line\n".repeat(100_000);
        assert_eq!(run("cat", &[], &input).unwrap(), input);
        let error = run("cat", &["/no/such/file"], &input).unwrap_err().to_string();
        assert!(error.starts_with("cat failed: cat: /no/such/file"), "{error}");
    }

    #[test]
    fn kills_a_program_that_does_nothing() {
        let limits = Limits { idle: Some(SHORT_TIMEOUT), ..LIMITS };
        assert!(matches!(run_within(limits, "sleep", &["60"], ""), Err(Error::Hung("sleep"))));
        // The next can run only when that one is gone.
        let started = Instant::now();
        while run("sleep", &["0"], "").is_err() {
            assert!(started.elapsed() < Duration::from_secs(10));
            thread::sleep(SHORT_TIMEOUT / 50);
        }
    }

    #[test]
    fn gives_a_busy_program_longer_but_not_for_ever() {
        let limits = Limits { idle: Some(2 * SHORT_TIMEOUT), total: 4 * SHORT_TIMEOUT, ..LIMITS };
        let started = Instant::now();
        let outcome = run_within(limits, "bash", &["-c", "while ((SECONDS < 60)); do :; done"], "");
        assert!(matches!(outcome, Err(Error::Hung("bash"))), "{outcome:?}");
        assert!(started.elapsed() >= limits.total);
    }

    #[test]
    fn runs_no_program_beside_one_that_outlives_its_killing() {
        run("true", &[], "").unwrap();
        let mut lingering = Command::new("cat");
        killed().push(("true", lingering.stdin(std::process::Stdio::piped()).spawn().unwrap()));
        assert!(matches!(run("true", &[], ""), Err(Error::Hung("true"))));
        // Waiting closes its input, which ends it.
        killed().iter_mut().find(|(name, _)| *name == "true").unwrap().1.wait().unwrap();
        run("true", &[], "").unwrap();
    }
}

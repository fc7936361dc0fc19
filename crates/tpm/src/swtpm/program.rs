//! The programs that a software TPM needs.

use std::env;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use crate::Error;

const MAX_LOG: u64 = 64 * 1024;

pub(super) struct Program {
    pub(super) name: &'static str,
    package: &'static str,
}

pub(super) const SETSID: Program = Program { name: "setsid", package: "util-linux" };
pub(super) const SWTPM: Program = Program { name: "swtpm", package: "swtpm" };
pub(super) const SWTPM_SETUP: Program = Program { name: "swtpm_setup", package: "swtpm-tools" };
pub(super) const SWTPM_LOCALCA: Program = Program { name: "swtpm_localca", package: "swtpm-tools" };

impl Program {
    pub(super) fn check_installed(&self) -> Result<(), Error> {
        let path = env::var_os("PATH").unwrap_or_default();
        if env::split_paths(&path).any(|dir| dir.join(self.name).is_file()) {
            return Ok(());
        }
        Err(Error::NotInstalled { program: self.name, package: self.package })
    }

    /// The error for a run that failed after printing to `log`.
    pub(super) fn failure(&self, state: &Path, mut log: File) -> Error {
        let mut printed = Vec::new();
        // The failure is worth reporting even without its explanation.
        let _ = log.rewind().and_then(|()| log.take(MAX_LOG).read_to_end(&mut printed));
        let printed = String::from_utf8_lossy(&printed);
        let lines: Vec<_> = printed.lines().map(str::trim).collect();
        let output = match &lines[lines.len().saturating_sub(4)..] {
            [] => "no answer".into(),
            last => last.join(" / "),
        };
        Error::Swtpm { program: self.name, state: state.into(), output }
    }
}

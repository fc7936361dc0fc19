//! Software TPMs for tests. Manufacturing takes seconds, so it is done once and copied.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use authkey_io::file_lock::FileLock;
use authkey_tpm::{Swtpm, SwtpmState, Tpm};
use tempfile::TempDir;

/// A running copy of a manufactured TPM.
pub struct TestTpm {
    pub swtpm: Swtpm,
    pub state: SwtpmState,
    _dir: TempDir,
}

impl TestTpm {
    /// TPMs with the same `serial` are identical; others have other seeds and another CA.
    pub fn start(serial: u8) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let original = folder.join(format!("swtpm-{serial}"));
        // The tests of every crate lock this folder, since only one may manufacture in it at a time.
        let lock = File::open(folder).unwrap();
        let lock = FileLock::exclusive(lock, Duration::from_secs(300)).unwrap().unwrap();
        SwtpmState::open(&original).unwrap();
        drop(lock);
        let dir = TempDir::new().unwrap();
        let copy = dir.path().join("tpm");
        assert!(Command::new("cp").arg("-a").args([&original, &copy]).status().unwrap().success());
        let state = SwtpmState::open(&copy).unwrap();
        Self { swtpm: Swtpm::start(&state).unwrap(), state, _dir: dir }
    }

    pub fn open(&self) -> Tpm {
        Tpm::open(self.swtpm.device()).unwrap()
    }
}

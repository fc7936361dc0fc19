//! Software TPMs for tests. Manufacturing takes seconds, so it is done once and copied.

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use authkey_tpm::{Swtpm, SwtpmState, Tpm};
use tempfile::TempDir;

/// A running copy of a manufactured TPM.
pub struct Chip {
    pub swtpm: Swtpm,
    pub state: SwtpmState,
    _dir: TempDir,
}

impl Chip {
    /// Chips with the same `serial` are identical; others have other seeds and another CA.
    pub fn start(serial: u8) -> Self {
        static FACTORY: Mutex<()> = Mutex::new(());
        let original = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("swtpm-{serial}"));
        {
            let _alone = FACTORY.lock().unwrap();
            SwtpmState::open(&original).unwrap();
        }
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

//! A private software TPM.
//!
//! swtpm's TCP port would be open to every local user, and tss-esapi can't name a unix socket.
//! So swtpm serves the master side of a raw pseudo-terminal, and libtss2 opens the other side as
//! it would a TPM device. When that side's last descriptor closes, as it does however this
//! process dies, swtpm exits.

mod program;
mod state;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, SpecialCodeIndex};

use self::program::{SETSID, SWTPM};
pub use self::state::SwtpmState;
use crate::Error;

/// `TPM2_Startup(TPM_SU_CLEAR)`. It and its counterpart bypass libtss2, which has no timeout.
const STARTUP: [u8; 12] = [0x80, 0x01, 0, 0, 0, 12, 0, 0, 0x01, 0x44, 0, 0];
/// `TPM2_Shutdown(TPM_SU_CLEAR)`.
const SHUTDOWN: [u8; 12] = [0x80, 0x01, 0, 0, 0, 12, 0, 0, 0x01, 0x45, 0, 0];
/// The response `TPM_RC_SUCCESS`.
const SUCCESS: [u8; 10] = [0x80, 0x01, 0, 0, 0, 10, 0, 0, 0, 0];
/// This is in tenths of a second, as `VTIME` is.
const RESPONSE_TIMEOUT: u8 = 250;
/// std can hand a child only its standard streams, and swtpm wants some other descriptor.
const STDIN_AS_FD_3: &str = r#"exec "$@" 3<&0 </dev/null"#;

/// A running swtpm, which stops when this is dropped. It serves one [`Tpm`](crate::Tpm) at a time.
#[derive(Debug)]
pub struct Swtpm {
    child: Child,
    terminal: File,
    device: PathBuf,
}

impl Swtpm {
    /// Starts the TPM in `state`, which no other swtpm may be using.
    pub fn start(state: &SwtpmState) -> Result<Self, Error> {
        for program in [SETSID, SWTPM] {
            program.check_installed()?;
        }
        let io_error = |error| state.io_error(error);
        let log = tempfile::tempfile_in(&state.dir).map_err(io_error)?;
        let (master, terminal, device) = private_terminal().map_err(Error::NoTerminal)?;
        let child = spawn(&state.dir, master, &log).map_err(io_error)?;
        let mut swtpm = Self { child, terminal, device };
        if swtpm.execute(&STARTUP).is_ok() {
            return Ok(swtpm);
        }
        swtpm.kill();
        Err(SWTPM.failure(&state.dir, log))
    }

    /// The device to give to [`Tpm::open`](crate::Tpm::open). Only this user can open it.
    pub fn device(&self) -> &Path {
        &self.device
    }

    /// swtpm's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    fn execute(&mut self, command: &[u8]) -> io::Result<()> {
        let mut response = [0; SUCCESS.len()];
        self.terminal.write_all(command)?;
        self.terminal.read_exact(&mut response)?;
        match response {
            SUCCESS => Ok(()),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// swtpm saves its state before it answers a command, so there is nothing to wait for.
    fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Swtpm {
    fn drop(&mut self) {
        // An unclean stop counts towards the TPM's lockout, but is otherwise harmless.
        let _ = self.execute(&SHUTDOWN);
        self.kill();
    }
}

fn spawn(state: &Path, master: OwnedFd, log: &File) -> io::Result<Child> {
    // libtss2 opens devices without O_NOCTTY. Were this process a session leader without a
    // terminal, it would adopt this one and get SIGHUP when swtpm stops; so swtpm adopts it
    // first. That also keeps swtpm from seeing a Ctrl-C meant for us.
    Command::new(SETSID.name)
        .args(["--ctty", "/bin/sh", "-c", STDIN_AS_FD_3, "sh"])
        .args([SWTPM.name, "chardev", "--tpm2", "--fd", "3"])
        .args(["--tpmstate", "dir=.,mode=0600", "--flags", "not-need-init"])
        .current_dir(state)
        .stdin(master)
        .stdout(Stdio::null())
        .stderr(log.try_clone()?)
        .spawn()
}

/// A raw pseudo-terminal: its master side, its other side, and that side's path.
fn private_terminal() -> io::Result<(OwnedFd, File, PathBuf)> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    let device = PathBuf::from(OsString::from_vec(pty::ptsname(&master, [])?.into_bytes()));
    // Nobody can open it until it is unlocked, by which time its group has lost write access.
    fs::set_permissions(&device, fs::Permissions::from_mode(0o600))?;
    pty::unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let terminal = rustix::fs::open(&device, flags, Mode::empty())?;

    let mut settings = termios::tcgetattr(&terminal)?;
    settings.make_raw();
    settings.special_codes[SpecialCodeIndex::VMIN] = 0;
    settings.special_codes[SpecialCodeIndex::VTIME] = RESPONSE_TIMEOUT;
    termios::tcsetattr(&terminal, OptionalActions::Now, &settings)?;
    Ok((master, terminal.into(), device))
}

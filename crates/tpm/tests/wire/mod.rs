//! Raw TPM commands, and a terminal that shows them to a test on their way to swtpm.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions};
use tss_esapi::constants::tss::{TPM2_CC_PCR_Extend, TPM2_RS_PW, TPM2_ST_SESSIONS};

use crate::common::TestTpm;

pub fn command(tag: u16, code: u32, body: &[u8]) -> Vec<u8> {
    let len = 10 + body.len() as u32;
    [&tag.to_be_bytes()[..], &len.to_be_bytes(), &code.to_be_bytes(), body].concat()
}

/// The code of a command or a response.
pub fn code(message: &[u8]) -> u32 {
    u32::from_be_bytes(message[6..10].try_into().unwrap())
}

/// One end of a terminal.
pub struct Terminal(pub File);

impl Terminal {
    pub fn open(device: &Path) -> Self {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        Self(rustix::fs::open(device, flags, Mode::empty()).unwrap().into())
    }

    pub fn exchange(&mut self, command: &[u8]) -> Vec<u8> {
        self.0.write_all(command).unwrap();
        self.receive().unwrap()
    }

    /// Runs a command on `handle` with the empty password.
    pub fn authorized(&mut self, command_code: u32, handle: u32, parameters: &[u8]) {
        let start = [handle, 9, TPM2_RS_PW].map(u32::to_be_bytes);
        let body = [start.as_flattened(), &[0; 5], parameters].concat();
        assert_eq!(code(&self.exchange(&command(TPM2_ST_SESSIONS, command_code, &body))), 0);
    }

    /// Extends a SHA-256 PCR with 32 bytes that each are its number.
    pub fn extend(&mut self, index: u8) {
        let digests = [&[0, 0, 0, 1, 0, 0x0b][..], &[index; 32]].concat();
        self.authorized(TPM2_CC_PCR_Extend, index.into(), &digests);
    }

    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut message = vec![0; 6];
        self.0.read_exact(&mut message)?;
        message.resize(u32::from_be_bytes(message[2..].try_into().unwrap()) as usize, 0);
        self.0.read_exact(&mut message[6..])?;
        Ok(message)
    }
}

/// A TPM device whose answers a test gives, from each command's code and bytes and the real TPM.
pub struct Interceptor {
    device: PathBuf,
    codes: Receiver<u32>,
    _terminal: Terminal,
}

impl Interceptor {
    pub fn new(
        instance: &TestTpm,
        mut answer: impl FnMut(u32, &[u8], &mut Terminal) -> Vec<u8> + Send + 'static,
    ) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let device = PathBuf::from(pty::ptsname(&master, []).unwrap().into_string().unwrap());
        let terminal = Terminal::open(&device);
        let mut settings = termios::tcgetattr(&terminal.0).unwrap();
        settings.make_raw();
        termios::tcsetattr(&terminal.0, OptionalActions::Now, &settings).unwrap();

        let (mut master, mut tpm) =
            (Terminal(master.into()), Terminal::open(instance.swtpm.device()));
        let (seen, codes) = mpsc::channel();
        thread::spawn(move || {
            while let Ok(command) = master.receive() {
                seen.send(code(&command)).unwrap();
                master.0.write_all(&answer(code(&command), &command, &mut tpm)).unwrap();
            }
        });
        Self { device, codes, _terminal: terminal }
    }

    pub fn device(&self) -> &Path {
        &self.device
    }

    /// The codes of the commands since the last call.
    pub fn take(&self) -> Vec<u32> {
        self.codes.try_iter().collect()
    }
}

//! The state folder, which several hosts may share.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use authkey_cluster::SteadyClock;
use authkey_io::file::{self, Access, FileError};
use authkey_io::file_lock::{self, FileLock};
use authkey_io::host::{self, SystemClock};
use authkey_proto::{CLOCK_JITTER, Clock, FormatError, NodeName};
use authkey_trust::SigningAuthority;

use super::{Error, ledger};

/// This is more than the format of any stored secret allows.
const MAX_SECRET_LEN: usize = 4096;
/// This is more than a software TPM needs to be made and to save its state.
const PROBE_LEN: usize = 64 << 10;

/// A state folder that only its user can change.
#[derive(Clone, Debug)]
pub struct Home {
    path: PathBuf,
    clock: Arc<OnceLock<Arc<SteadyClock>>>,
}

impl Home {
    /// Opens the folder at `path`. If there is none, it is created for this user alone.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let path = std::path::absolute(path).map_err(Error::at(path))?;
        Ok(Self { path: private_folder(path)?, clock: Arc::default() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder's authority, which the first process on any host creates.
    pub fn authority(&self) -> Result<SigningAuthority, Error> {
        let path = self.path.join("authority");
        if let Some(authority) = load_secret(&path, SigningAuthority::from_bytes)? {
            return Ok(authority);
        }
        create_secret(&path, &SigningAuthority::generate(SystemTime::now())?.to_bytes()?)?;
        // Another process may have won the race to create the file, so it is read back.
        load_secret(&path, SigningAuthority::from_bytes)?
            .ok_or(Error::Io(path, io::ErrorKind::NotFound.into()))
    }

    /// The folder for audit files that have no other place.
    pub fn audit_folder(&self) -> Result<PathBuf, Error> {
        private_folder(self.path.join("audit"))
    }

    pub(super) fn node_folder(&self, name: &NodeName) -> Result<PathBuf, Error> {
        private_folder(private_folder(self.path.join("nodes"))?.join(name.as_str()))
    }

    /// Gives the true cause of `error` if that is a full disk. swtpm can't tell us so, because its
    /// log is on the same disk.
    pub(super) fn explain(&self, error: Error) -> Error {
        use authkey_tpm::Error::{Command, Swtpm, SwtpmIo};
        if !matches!(error, Error::Tpm(Swtpm { .. } | SwtpmIo { .. } | Command { .. })) {
            return error;
        }
        let probe = || {
            let draft = file::draft(&self.path.join("probe"), Some(host::uid()))?;
            draft.as_file().write_all(&host::random::<PROBE_LEN>()?)?;
            draft.as_file().sync_all()
        };
        match probe().map_err(FileError::at(&self.path)) {
            Err(cause) if cause.is_disk_full() => cause.into(),
            _ => error,
        }
    }

    /// The clock by which the folder's grants, keys and runs are dated.
    ///
    /// Each host counts it by its own uptime. Every change of the ledger publishes it, and a host
    /// that finds itself behind moves forward. So it never goes back, and hosts come to agree.
    pub fn clock(&self) -> &Arc<SteadyClock> {
        self.clock.get_or_init(|| Arc::new(self.open_clock()))
    }

    pub(super) fn shared_clock_path(&self) -> PathBuf {
        self.path.join("clock")
    }

    fn open_clock(&self) -> SteadyClock {
        let node = host::node_name();
        if let Ok(name) = node.parse() {
            // If this fails the clock is not stored, and a job's start reports the cause.
            let _ = self.node_folder(&name);
        }
        let own = self.path.join("nodes").join(node).join("clock");
        let clock = SteadyClock::open(Arc::new(SystemClock), own, Some(&self.shared_clock_path()));
        clock.catch_up(&self.shared_clock_path());
        // A forward step of the wall clock may make up for time that the kernel didn't count, as in
        // a paused virtual machine. The clock follows it once that can end no job.
        if clock.now() + CLOCK_JITTER < clock.wall()
            && ledger::read(&self.path).is_ok_and(|policy| policy.running(clock.now()).count() == 0)
        {
            clock.advance_to_wall();
        }
        clock
    }
}

pub(super) fn load_secret<T>(
    path: &Path,
    decode: impl FnOnce(&[u8]) -> Result<T, FormatError>,
) -> Result<Option<T>, Error> {
    let Some(bytes) = file::read_optional(path, Access::Private, MAX_SECRET_LEN)? else {
        return Ok(None);
    };
    decode(&bytes).map(Some).map_err(|error| Error::Unreadable(path.into(), error))
}

/// Makes a private file appear whole at `path`, unless one is there already.
pub(super) fn create_secret(path: &Path, contents: &[u8]) -> Result<(), Error> {
    match file::create(path, contents) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created.map_err(Error::at(path)),
    }
}

pub(super) fn lock(path: &Path, timeout: Duration) -> Result<FileLock, Error> {
    let lock = file_lock::open(path).and_then(|file| FileLock::exclusive(file, timeout));
    lock.map_err(Error::at(path))?.ok_or_else(|| Error::Busy(path.into()))
}

fn private_folder(path: PathBuf) -> Result<PathBuf, Error> {
    file::create_folder(&path, Access::OwnerWrites)?;
    Ok(path)
}

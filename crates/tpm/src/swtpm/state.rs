//! Manufacturing a software TPM.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use authkey_io::file_lock::FileLock;
use authkey_trust::enrol::EkPolicy;
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;

use super::program::{SWTPM, SWTPM_LOCALCA, SWTPM_SETUP};
use crate::Error;

// The tools run inside the folder and get relative paths, so its name may be of any length and
// hold characters that their option parsers would trip on.
const SETUP_CONFIG: &str = "\
create_certs_tool = swtpm_localca
create_certs_tool_config = localca.conf
create_certs_tool_options = /dev/null
";
const LOCALCA_CONFIG: &str = "\
statedir = ca
signingkey = ca/issuer-key.pem
issuercert = ca/issuer.pem
certserial = ca/serial
";
const ROOT_CERTIFICATE: &str = "ca/swtpm-localca-rootca-cert.pem";
const ISSUER_CERTIFICATE: &str = "ca/issuer.pem";
const BUSY: &str = "setup.lock";
const UNFINISHED_PREFIX: &str = ".unfinished-swtpm-";

/// The folder that holds a software TPM and the CA that certified its endorsement keys.
#[derive(Clone, Debug)]
pub struct SwtpmState {
    pub(super) dir: PathBuf,
}

impl SwtpmState {
    /// Uses the TPM in `dir`, manufacturing it first if `dir` does not exist.
    ///
    /// `dir` appears complete or not at all. Calls that may manufacture within one parent folder
    /// must not overlap, because each clears away what an interrupted one left there.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let state = Self { dir: dir.into() };
        if !dir.try_exists().map_err(|error| state.io_error(error))? {
            state.manufacture()?;
        }
        Ok(state)
    }

    /// The policy that admits this TPM by its own CA.
    pub fn ek_policy(&self) -> Result<EkPolicy, Error> {
        let read = |name| {
            CertificateDer::from_pem_file(self.dir.join(name))
                .map_err(|error| self.io_error(io::Error::other(format!("{name}: {error}"))))
        };
        Ok(EkPolicy::Certified {
            roots: vec![read(ROOT_CERTIFICATE)?],
            intermediates: vec![read(ISSUER_CERTIFICATE)?],
            revocation_lists: Vec::new(),
        })
    }

    fn manufacture(&self) -> Result<(), Error> {
        for program in [SWTPM, SWTPM_SETUP, SWTPM_LOCALCA] {
            program.check_installed()?;
        }
        let io_error = |error| self.io_error(error);
        let work = self.prepare().map_err(io_error)?;
        // Not a pipe: if we were killed, SIGPIPE would end the tool before it stopped its own swtpm.
        let log = tempfile::tempfile_in(work.path()).map_err(io_error)?;
        // The tool inherits the lock, and so holds it for as long as it runs, even as an orphan.
        let busy = File::create_new(work.path().join(BUSY)).map_err(io_error)?;
        let busy = FileLock::exclusive(busy, Duration::ZERO).map_err(io_error)?;
        let busy = busy.ok_or_else(|| io_error(io::ErrorKind::ResourceBusy.into()))?;
        let status = Command::new(SWTPM_SETUP.name)
            .args(["--tpm2", "--tpm-state", ".", "--config", "setup.conf"])
            .args(["--create-ek-cert", "--lock-nvram"])
            .current_dir(work.path())
            .stdin(busy.file().try_clone().map_err(io_error)?)
            .stdout(log.try_clone().map_err(io_error)?)
            .stderr(log.try_clone().map_err(io_error)?)
            .status()
            .map_err(io_error)?;
        if !status.success() {
            return Err(SWTPM_SETUP.failure(&self.dir, log));
        }
        sync_tree(work.path()).map_err(io_error)?;
        fs::rename(work.path(), &self.dir).map_err(io_error)
    }

    fn prepare(&self) -> io::Result<tempfile::TempDir> {
        let dir = std::path::absolute(&self.dir)?;
        let parent = dir.parent().ok_or(io::ErrorKind::InvalidInput)?;
        for entry in fs::read_dir(parent)?.flatten() {
            // An orphaned swtpm_setup whose folder is taken away waits for its swtpm for ever.
            let in_use = || {
                File::open(entry.path().join(BUSY)).is_ok_and(|busy| {
                    !matches!(FileLock::shared(busy, Duration::ZERO), Ok(Some(_)))
                })
            };
            if entry.file_name().to_string_lossy().starts_with(UNFINISHED_PREFIX) && !in_use() {
                // A leftover does no harm.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let work = tempfile::Builder::new()
            .prefix(UNFINISHED_PREFIX)
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        fs::DirBuilder::new().mode(0o700).create(work.path().join("ca"))?;
        fs::write(work.path().join("setup.conf"), SETUP_CONFIG)?;
        fs::write(work.path().join("localca.conf"), LOCALCA_CONFIG)?;
        Ok(work)
    }

    pub(super) fn io_error(&self, source: io::Error) -> Error {
        Error::SwtpmIo { state: self.dir.clone(), source }
    }
}

fn sync_tree(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            sync_tree(&entry?.path())?;
        }
    }
    File::open(path)?.sync_all()
}

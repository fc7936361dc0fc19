//! What can go wrong with a TPM.

use std::io;
use std::path::PathBuf;

use authkey_trust::boot::PcrSelection;

/// Why the TPM could not be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The device could not be opened.
    #[error(
        "cannot open the TPM {device}: {source}; \
         check that it exists and that this user is in its group, usually tss"
    )]
    Open {
        /// The device's path.
        device: PathBuf,
        /// The system's error.
        source: io::Error,
    },
    /// The path names something else.
    #[error("{0} is not a TPM; name a character device such as /dev/tpmrm0")]
    NotADevice(PathBuf),
    /// The device serves one user at a time, and has one.
    #[error("the TPM {0} is in use; stop the process that has it, or share it through /dev/tpmrm0")]
    InUse(PathBuf),
    /// The device did not answer its first commands.
    #[error("{device} does not answer as a TPM 2.0 ({source}); name one such as /dev/tpmrm0")]
    NoAnswer {
        /// The device's path.
        device: PathBuf,
        /// What happened instead.
        source: io::Error,
    },
    /// There are no PCRs to quote.
    #[error("the TPM has no SHA-256 bank of PCRs; enable it in the firmware's settings and reboot")]
    NoSha256Bank,
    /// No reading of these PCRs agreed with a quote of them.
    #[error("PCRs {0} keep changing; leave out those that the running system extends, such as 10")]
    UnsteadyPcrs(PcrSelection),
    /// A command failed.
    #[error(
        "the TPM failed to {action}: {source}; it must be a TPM 2.0 \
         whose owner and endorsement hierarchies are enabled and have no password"
    )]
    Command {
        /// What it was asked to do.
        action: &'static str,
        /// libtss2's error.
        source: tss_esapi::Error,
    },
    /// The TPM could not open an enrolment challenge.
    #[error("the TPM refused the enrolment challenge ({0}): it was made for other keys")]
    Activation(#[source] tss_esapi::Error),
    /// The TPM answered with the wrong kind of the named thing.
    #[error("the TPM returned an unusable {0}")]
    Unusable(&'static str),
    /// The system has no randomness to give.
    #[error("the system's random number generator failed")]
    Random,
    /// One of the software TPM's programs is not on the `PATH`.
    #[error("{program} is not installed; install the {package} package")]
    NotInstalled {
        /// The program.
        program: &'static str,
        /// Debian's package for it.
        package: &'static str,
    },
    /// The software TPM could not be made or started.
    #[error(
        "{program} failed for {state}: {output}; \
         if that folder is damaged, remove it and the enrolment made with it"
    )]
    Swtpm {
        /// The program that failed.
        program: &'static str,
        /// The TPM's state folder.
        state: PathBuf,
        /// The end of what the program printed.
        output: String,
    },
    /// The pseudo-terminal that leads to the software TPM could not be made.
    #[error("cannot open a pseudo-terminal for the software TPM: {0}; mount devpts on /dev/pts")]
    NoTerminal(#[source] io::Error),
    /// A file for the software TPM could not be used.
    #[error("cannot set up the software TPM in {state}: {source}")]
    SwtpmIo {
        /// The TPM's state folder.
        state: PathBuf,
        /// The system's error.
        source: io::Error,
    },
}

/// Names the action that a libtss2 error interrupted.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T> During<T> for tss_esapi::Result<T> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Command { action, source })
    }
}

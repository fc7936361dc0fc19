//! What can go wrong with a TPM.

use std::io;
use std::path::PathBuf;

use authkey_trust::boot::PcrSelection;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot open the TPM {device}: {source}; \
         check that it exists and that this user is in its group, usually tss"
    )]
    Open { device: PathBuf, source: io::Error },
    #[error("{0} is not a TPM; name a character device such as /dev/tpmrm0")]
    NotADevice(PathBuf),
    #[error("the TPM {0} is in use; stop the process that has it, or share it through /dev/tpmrm0")]
    InUse(PathBuf),
    #[error("{device} does not answer as a TPM 2.0 ({source}); name one such as /dev/tpmrm0")]
    NoAnswer { device: PathBuf, source: io::Error },
    #[error("the TPM has no SHA-256 bank of PCRs; enable it in the firmware's settings and reboot")]
    NoSha256Bank,
    #[error("PCRs {0} keep changing; leave out those that the running system extends, such as 10")]
    UnsteadyPcrs(PcrSelection),
    #[error("the TPM's {0} hierarchy is disabled; enable it in the firmware's settings and reboot")]
    Disabled(&'static str),
    #[error("the TPM has an {0} password, which only a node's agent or an enforcer can be given")]
    HasPassword(&'static str),
    #[error(
        "the TPM has an {hierarchy} password, and {path} can't be used: {why}; put the password there, for this service's user alone"
    )]
    Password { hierarchy: &'static str, path: PathBuf, why: String },
    #[error(
        "the TPM failed to {action}: {source}; check that it is a TPM 2.0, and any passwords that you gave"
    )]
    Command { action: &'static str, source: tss_esapi::Error },
    #[error("the TPM refused the enrolment challenge ({0}): it was made for other keys")]
    Activation(#[source] tss_esapi::Error),
    #[error("the TPM returned an unusable {0}")]
    Unusable(&'static str),
    #[error("the system's random number generator failed")]
    Random,
    #[error("{program} is not installed; install the {package} package")]
    NotInstalled { program: &'static str, package: &'static str },
    #[error(
        "{program} failed for {state}: {output}; \
         if that folder is damaged, remove it and the enrolment made with it"
    )]
    Swtpm { program: &'static str, state: PathBuf, output: String },
    #[error("cannot open a pseudo-terminal for the software TPM: {0}; mount devpts on /dev/pts")]
    NoTerminal(#[source] io::Error),
    #[error("cannot set up the software TPM in {state}: {source}")]
    SwtpmIo { state: PathBuf, source: io::Error },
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

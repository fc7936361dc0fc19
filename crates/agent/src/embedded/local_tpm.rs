//! A host's TPM and its stored enrolment.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use authkey_io::file::{self, Access};
use authkey_io::file_lock::FileLock;
use authkey_proto::{JobId, NodeName};
use authkey_tpm::{KeySeed, StoredEnrolment, Swtpm, SwtpmState, Tpm};
use authkey_trust::enrol::{EkPolicy, Enrolment, PendingEnrolment};
use authkey_trust::{JobCredential, NodeCertificate};

use super::{Error, Home, home};

const DEFAULT_DEVICE: &str = "/dev/tpmrm0";
/// This is long enough for another job to enrol a slow TPM, or to manufacture one in an emulator.
const TPM_LOCK_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub enum TpmChoice {
    /// `/dev/tpmrm0` if it can be used, and otherwise the software TPM.
    #[default]
    Auto,
    Device(PathBuf),
    /// The software TPM in the state folder.
    Software,
}

/// The TPM that was used. It displays as a phrase for the user.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum TpmKind {
    Device(PathBuf),
    Software,
    /// The software TPM, because the host's own can't be used for this reason.
    SoftwareInstead(String),
}

impl fmt::Display for TpmKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(path) => write!(f, "the TPM at {}", path.display()),
            Self::Software => f.write_str("a software TPM (swtpm)"),
            Self::SoftwareInstead(_) => Self::Software.fmt(f),
        }
    }
}

/// A host's TPM. That host's other jobs wait for it until this is dropped.
#[derive(Debug)]
pub struct LocalTpm {
    name: NodeName,
    kind: TpmKind,
    enrolment_path: PathBuf,
    // Fields are dropped in order, so the TPM is closed and stopped before its lock is released.
    tpm: Tpm,
    software: Option<(Swtpm, SwtpmState)>,
    _lock: FileLock,
}

impl LocalTpm {
    /// Takes the lock of the host called `name`, and opens its TPM.
    pub fn open(home: &Home, name: NodeName, choice: &TpmChoice) -> Result<Self, Error> {
        let folder = home.node_folder(&name)?;
        let _lock = home::lock(&folder.join("lock"), TPM_LOCK_TIMEOUT)?;
        let open = |path: &Path| -> Result<_, authkey_tpm::Error> {
            let mut tpm = Tpm::open(path)?;
            tpm.unlock(None)?;
            Ok((tpm, TpmKind::Device(path.into())))
        };
        let device = match choice {
            TpmChoice::Auto if Path::new(DEFAULT_DEVICE).exists() => open(DEFAULT_DEVICE.as_ref())
                .map_err(|why| TpmKind::SoftwareInstead(why.to_string())),
            TpmChoice::Device(path) => Ok(open(path).map_err(Error::Device)?),
            TpmChoice::Auto | TpmChoice::Software => Err(TpmKind::Software),
        };
        let (tpm, kind, software, enrolment) = match device {
            Ok((tpm, kind)) => (tpm, kind, None, "device.enrolment"),
            Err(kind) => {
                let (tpm, swtpm, state) =
                    start_software(&folder.join("swtpm")).map_err(|error| match &kind {
                        TpmKind::SoftwareInstead(why) => {
                            Error::NeitherTpm(why.clone(), error.into())
                        }
                        _ => error,
                    })?;
                (tpm, kind, Some((swtpm, state)), "software.enrolment")
            }
        };
        Ok(Self { name, kind, enrolment_path: folder.join(enrolment), tpm, software, _lock })
    }

    pub fn tpm(&self) -> &TpmKind {
        &self.kind
    }

    /// How many signatures the TPM has made since it was opened.
    pub fn signatures(&self) -> usize {
        self.tpm.signatures()
    }

    /// Gives the stored enrolment, and first makes one if there is none.
    pub fn enrol(&mut self) -> Result<StoredEnrolment, Error> {
        if let Some(stored) = home::load_secret(&self.enrolment_path, StoredEnrolment::from_bytes)?
        {
            if *stored.record.name() != self.name {
                return Err(Error::TpmChanged(self.enrolment_path.clone()));
            }
            return Ok(stored);
        }
        let seed = KeySeed::generate()?;
        let enrolled = StoredEnrolment { record: self.enrol_new_key(&seed)?, seed, is_new: true };
        let bytes = enrolled.to_bytes().map_err(authkey_trust::Error::from)?;
        home::create_secret(&self.enrolment_path, &bytes)?;
        Ok(enrolled)
    }

    /// Has the TPM sign a new job key, to be presented with `certificate`.
    pub fn credential(
        &mut self,
        enrolled: &StoredEnrolment,
        certificate: NodeCertificate,
        job: JobId,
        uid: u32,
        now: SystemTime,
    ) -> Result<JobCredential, Error> {
        let mut key = self.tpm.node_key(&enrolled.seed)?;
        if key.public() != enrolled.record.node_key() {
            return Err(Error::TpmChanged(self.enrolment_path.clone()));
        }
        Ok(JobCredential::new(certificate, &mut key, job, uid, now)?)
    }

    /// Carries out both the node's and the authority's side of an enrolment.
    fn enrol_new_key(&mut self, seed: &KeySeed) -> Result<Enrolment, Error> {
        let ek = self.tpm.preferred_ek()?;
        let mut enrolling = self.tpm.enrol(ek, seed)?;
        let request = enrolling.request()?;
        let policy = match &self.software {
            Some((_, state)) => state.ek_policy()?,
            None => EkPolicy::Pinned(request.ek_fingerprint()?),
        };
        let (pending, challenge) =
            PendingEnrolment::begin(self.name.clone(), &request, &policy, SystemTime::now())?;
        Ok(pending.finish(&enrolling.activate(&challenge)?)?)
    }
}

fn start_software(folder: &Path) -> Result<(Tpm, Swtpm, SwtpmState), Error> {
    let state = SwtpmState::open(folder)?;
    file::check_folder(folder, Access::Private)?;
    let swtpm = Swtpm::start(&state)?;
    Ok((Tpm::open(swtpm.device())?, swtpm, state))
}

//! The environment that puts a job's processes on the provider, and keeps them there.

pub mod mpi;
pub mod open_mpi;
pub mod providers;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use authkey_proto::JobId;
use authkey_proto::text::one_line;

use self::providers::Allowed;

const SHM: &str = "AUTHKEY_SHM";

/// What a user may choose about a job's transports.
#[derive(Clone)]
pub struct Choices {
    /// Whether ranks on one node talk through shared memory.
    pub shm: bool,
    pub allowed: Allowed,
}

impl Choices {
    /// As this process's environment has them.
    pub fn from_environment() -> Result<Self> {
        let shm = match var(SHM).map(|value| value.trim().to_ascii_lowercase()).as_deref() {
            None | Some("1" | "yes" | "true" | "on") => true,
            Some("0" | "no" | "false" | "off") => false,
            Some(other) => bail!("{SHM} is {other:?}; set it to 0 or 1"),
        };
        Ok(Self { shm, allowed: Allowed::from_environment()? })
    }

    /// Those under which the most goes through the provider.
    pub fn strictest() -> Self {
        Self { shm: false, allowed: Allowed::default() }
    }
}

/// Where the job's processes get their proofs.
pub enum Secret {
    Agent(PathBuf),
    KeyFile(PathBuf),
}

/// Variables to set, or with `None` to remove.
pub struct Environment(BTreeMap<&'static str, Option<OsString>>);

impl Environment {
    pub fn new(secret: &Secret, choices: &Choices) -> Self {
        let mut all = Self(BTreeMap::new());
        for (name, value) in mpi::pins(choices.shm) {
            all.set(name, Some(value));
        }
        for (name, value) in mpi::defaults().filter(|(name, _)| var(name).is_none()) {
            all.set(name, Some(value));
        }
        if !choices.shm {
            all.set(SHM, Some("0"));
        }
        all.set("FI_PROVIDER", Some(providers::list(&choices.allowed)));
        let (method, agent, key_file) = match secret {
            Secret::Agent(socket) => ("tpm", Some(socket), None),
            Secret::KeyFile(file) => ("key", None, Some(file)),
        };
        all.set("FI_AUTHKEY_METHODS", Some(method));
        all.set("FI_AUTHKEY_AGENT", agent);
        all.remove("FI_AUTHKEY_HOST_AGENT");
        all.set("FI_AUTHKEY_KEY_FILE", key_file);
        all
    }

    pub fn set(&mut self, name: &'static str, value: Option<impl Into<OsString>>) {
        self.0.insert(name, value.map(Into::into));
    }

    pub fn remove(&mut self, name: &'static str) {
        self.0.insert(name, None);
    }

    pub fn name_job(&mut self, job: &JobId) {
        self.set("FI_AUTHKEY_JOB", Some(job.as_str()));
    }

    /// Has the job's first rank print these lines, for a hook whose stderr Slurm closes. Those that
    /// a batch script's own hook left are kept.
    pub fn add_notices(&mut self, mut notices: Vec<String>) {
        const NAME: &str = "FI_AUTHKEY_NOTICE";
        if let Some(inherited) = var(NAME) {
            notices.retain(|notice| !inherited.contains(notice));
            notices.insert(0, inherited);
        }
        if !notices.is_empty() {
            self.set(NAME, Some(notices.join(". Also, ")));
        }
    }

    pub fn add_plugin(&mut self, folder: &Path) -> Result<()> {
        let path = providers::path(folder, &env::var_os("FI_PROVIDER_PATH").unwrap_or_default())?;
        self.set("FI_PROVIDER_PATH", Some(path));
        Ok(())
    }

    /// Names the user's own choices of transport that this replaces, if there are any.
    pub fn overrides(&self) -> Option<String> {
        let in_file = open_mpi::user_parameters();
        let replaced = |(name, ours): (&&str, &Option<OsString>)| {
            let is_choice = *name == "FI_PROVIDER" || mpi::pins(false).any(|(pin, _)| pin == *name);
            let from_file = || in_file.get(name.strip_prefix("OMPI_MCA_")?).cloned();
            let (theirs, ours) = (var(name).or_else(from_file)?, ours.as_ref()?.to_str()?);
            // An outer job's settings are no choice of the user's.
            let is_pin =
                [true, false].into_iter().flat_map(mpi::pins).any(|it| it == (name, &theirs));
            let is_ours = theirs == ours || theirs == "authkey" || is_pin;
            (is_choice && !is_ours).then(|| format!("{name}={theirs} with {ours}"))
        };
        let all: Vec<_> = self.0.iter().filter_map(replaced).collect();
        (!all.is_empty()).then(|| format!("to protect this job, replaced {}", all.join("; ")))
    }

    /// Has Open MPI pass libfabric's variables on over ssh, as MPICH does unasked.
    pub fn forward(&mut self) {
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let inherited = inherited.filter(|name| !self.0.contains_key(name.as_str()));
        let ours =
            self.0.iter().filter(|(_, value)| value.is_some()).map(|(name, _)| name.to_string());
        let mut names: Vec<_> =
            inherited.chain(ours).filter(|name| name.starts_with("FI_")).collect();
        // Version 4 refuses its public list beside `-x`, and either beside the other.
        let list = match env::var("OMPI_MCA_mca_base_env_list").map(|theirs| names.push(theirs)) {
            Ok(()) => "OMPI_MCA_mca_base_env_list",
            Err(_) => "OMPI_MCA_mca_base_env_list_internal",
        };
        self.set(list, Some(names.join(";")));
        self.set("PMIX_MCA_pmdl_ompi_include_envars", Some("OMPI_*,OPAL_*,FI_*"));
    }

    pub fn apply(&self, command: &mut Command) {
        for (name, value) in &self.0 {
            command.env_remove(name).envs(value.as_ref().map(|value| (name, value)));
        }
    }

    /// The lines that Slurm takes from a TaskProlog.
    pub fn for_task_prolog(&self) -> String {
        let line = |(name, value): (&&str, &Option<OsString>)| match value {
            Some(value) => format!("export {name}={}\n", one_line(value.display())),
            None => format!("unset {name}\n"),
        };
        self.0.iter().map(line).collect()
    }
}

/// An empty variable counts as none.
pub fn var(name: &str) -> Option<String> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|it| it.to_string_lossy().into_owned())
}

//! The environment that makes a job's processes use the provider, and no other transport.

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

use self::providers::AllowedProviders;
use crate::input::var;

const SHM: &str = "AUTHKEY_SHM";
const NOTICE: &str = "FI_AUTHKEY_NOTICE";

/// What a user may choose about a job's transports.
#[derive(Clone)]
pub struct Transports {
    /// Whether ranks on one node talk through shared memory.
    pub shm: bool,
    pub allowed: AllowedProviders,
}

impl Transports {
    pub fn from_environment() -> Result<Self> {
        let shm = match var(SHM).map(|value| value.trim().to_ascii_lowercase()).as_deref() {
            None | Some("1" | "yes" | "true" | "on") => true,
            Some("0" | "no" | "false" | "off") => false,
            Some(other) => bail!("{SHM} is {other:?}; set it to 0 or 1"),
        };
        Ok(Self { shm, allowed: AllowedProviders::from_environment()? })
    }

    /// The options under which the most traffic goes through the provider.
    pub fn strictest() -> Self {
        Self { shm: false, allowed: AllowedProviders::default() }
    }
}

/// Where the job's processes get their proofs.
pub enum Credentials {
    Agent(PathBuf),
    KeyFile(PathBuf),
}

/// Variables to set, or with `None` to remove.
pub struct Environment(BTreeMap<String, Option<OsString>>);

impl Environment {
    pub fn new(credentials: &Credentials, transports: &Transports) -> Self {
        let mut all = Self(BTreeMap::new());
        for (name, value) in mpi::forced(transports.shm) {
            all.set(name, Some(value));
        }
        for (name, value) in mpi::defaults().filter(|(name, _)| var(name).is_none()) {
            all.set(name, Some(value));
        }
        if !transports.shm {
            all.set(SHM, Some("0"));
        }
        all.set("FI_PROVIDER", Some(providers::list(&transports.allowed)));
        let (method, agent, key_file) = match credentials {
            Credentials::Agent(socket) => ("tpm", Some(socket), None),
            Credentials::KeyFile(file) => ("key", None, Some(file)),
        };
        all.set("FI_AUTHKEY_METHODS", Some(method));
        all.set("FI_AUTHKEY_AGENT", agent);
        all.set("FI_AUTHKEY_HOST_AGENT", None::<&str>);
        all.set("FI_AUTHKEY_KEY_FILE", key_file);
        all
    }

    pub fn set(&mut self, name: &str, value: Option<impl Into<OsString>>) {
        self.0.insert(name.into(), value.map(Into::into));
    }

    pub fn set_job(&mut self, job: &JobId) {
        self.set("FI_AUTHKEY_JOB", Some(job.as_str()));
    }

    /// Has the job's first rank print these lines, for a hook whose stderr Slurm closes. Those that
    /// a batch script's own hook left are kept.
    pub fn add_notices(&mut self, mut notices: Vec<String>) {
        if let Some(inherited) = var(NOTICE) {
            notices.retain(|notice| !inherited.contains(notice));
            notices.insert(0, inherited);
        }
        if !notices.is_empty() {
            self.set(NOTICE, Some(notices.join(". Also, ")));
        }
    }

    pub fn add_plugin(&mut self, folder: &Path) -> Result<()> {
        let path = providers::path(folder, &env::var_os("FI_PROVIDER_PATH").unwrap_or_default())?;
        self.set("FI_PROVIDER_PATH", Some(path));
        Ok(())
    }

    /// Names the user's own choices of transport that this replaces, if there are any.
    pub fn replacement_notice(&self) -> Option<String> {
        let in_files = open_mpi::user_parameters();
        let mut replaced = Vec::new();
        for (name, ours) in &self.0 {
            let name = name.as_str();
            let in_file = || in_files.get(name.strip_prefix("OMPI_MCA_")?).cloned();
            let (Some(theirs), Some(ours)) = (var(name).or_else(in_file), ours) else { continue };
            let is_choice = name == "FI_PROVIDER" || mpi::forced(false).any(|(key, _)| key == name);
            // An outer job's settings are not a choice of the user's.
            let is_from_authkey = theirs == "authkey"
                || mpi::forced(true).chain(mpi::forced(false)).any(|pair| pair == (name, &theirs));
            if is_choice && !is_from_authkey && *ours != *theirs {
                replaced.push(format!("{name}={theirs} with {}", ours.display()));
            }
        }
        (!replaced.is_empty())
            .then(|| format!("to protect this job, replaced {}", replaced.join("; ")))
    }

    /// Has Open MPI pass libfabric's variables on over ssh, as MPICH does unasked.
    pub fn forward_over_ssh(&mut self) {
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let mut names: Vec<_> = inherited.filter(|name| !self.0.contains_key(name)).collect();
        let ours = self.0.iter().filter(|(_, value)| value.is_some());
        names.extend(ours.map(|(name, _)| name.to_string()));
        names.retain(|name| name.starts_with("FI_"));
        // Version 4 refuses its public list beside `-x`, and either list beside the other.
        let mut list = "OMPI_MCA_mca_base_env_list";
        match env::var(list) {
            Ok(theirs) => names.push(theirs),
            Err(_) => list = "OMPI_MCA_mca_base_env_list_internal",
        }
        self.set(list, Some(names.join(";")));
        self.set("PMIX_MCA_pmdl_ompi_include_envars", Some("OMPI_*,OPAL_*,FI_*"));
    }

    /// Repeats what selects the transport in the form that Apptainer prefers to an image's own settings.
    /// That form also survives `--cleanenv`.
    pub fn with_apptainer(mut self) -> Self {
        let is_needed = |name: &str| {
            ["FI_PROVIDER", "FI_PROVIDER_PATH"].contains(&name)
                // Apptainer would run the commands that a notice quotes.
                || (name.starts_with("FI_AUTHKEY_") && name != NOTICE)
                || mpi::forced(false).any(|(key, _)| key == name)
        };
        let needed = self.0.iter().filter(|(name, _)| is_needed(name));
        let copies: Vec<_> =
            needed.map(|(name, value)| (format!("APPTAINERENV_{name}"), value.clone())).collect();
        self.0.extend(copies);
        self
    }

    /// What removes these variables again from an environment that has inherited them.
    pub fn undone(self) -> Self {
        let is_inherited = |(name, value): &(String, Option<OsString>)| {
            value.is_some() && env::var_os(name) == *value
        };
        Self(self.0.into_iter().filter(is_inherited).map(|(name, _)| (name, None)).collect())
    }

    pub fn apply(&self, command: &mut Command) {
        for (name, value) in &self.0 {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }

    /// The lines that Slurm takes from a TaskProlog.
    pub fn for_task_prolog(&self) -> String {
        let line = |(name, value): (&String, &Option<OsString>)| match value {
            Some(value) => format!("export {name}={}\n", one_line(value.display())),
            None => format!("unset {name}\n"),
        };
        self.0.iter().map(line).collect()
    }
}

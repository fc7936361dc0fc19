//! The environment that puts a job's processes on the provider, and keeps them there.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use authkey_proto::JobId;
use authkey_proto::shared::SharedKey;

/// With only `FI_PROVIDER` set, MPI libraries quietly use shared memory, UCX or their own TCP.
/// Each library ignores the others' variables. `docs/mpi.md` explains them.
const MPI_PINS: &[(&str, &str)] = &[
    // Open MPI 4 and 5
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_btl", "self,ofi"),
    ("OMPI_MCA_opal_common_ofi_provider_include", "authkey"),
    ("OMPI_MCA_osc", "^ucx"),
    // Lowered, not excluded: nothing else can serve MPI_Win_allocate_shared.
    ("OMPI_MCA_osc_sm_priority", "1"),
    ("OMPI_MCA_coll_hcoll_enable", "0"),
    ("OMPI_MCA_coll_ucc_enable", "0"),
    // MPICH
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

/// Where the job's processes get their proofs.
pub enum Secret {
    Agent(PathBuf),
    KeyFile(PathBuf),
}

pub fn apply(
    command: &mut Command,
    job: &JobId,
    plugin: &Path,
    core: Option<&str>,
    secret: &Secret,
    audit: &Path,
) -> Result<()> {
    command
        .env("FI_PROVIDER", providers(&env::var("FI_PROVIDER").unwrap_or_default()))
        .env(
            "FI_PROVIDER_PATH",
            provider_path(plugin, env::var_os("FI_PROVIDER_PATH").unwrap_or_default())?,
        )
        .env("FI_AUTHKEY_JOB", job.as_str())
        .env("FI_AUTHKEY_AUDIT", audit)
        .envs(core.map(|core| ("FI_AUTHKEY_CORE", core)))
        .envs(MPI_PINS.iter().copied());
    let (method, set, path, unset) = match secret {
        Secret::Agent(socket) => ("tpm", "FI_AUTHKEY_AGENT", socket, "FI_AUTHKEY_KEY_FILE"),
        Secret::KeyFile(file) => ("key", "FI_AUTHKEY_KEY_FILE", file, "FI_AUTHKEY_AGENT"),
    };
    command.env("FI_AUTHKEY_METHODS", method).env(set, path).env_remove(unset);
    Ok(())
}

/// A key that an outer job was given must not open this one to other jobs unasked.
pub fn set_default_key(command: &mut Command, key: Option<SharedKey>) {
    const NAME: &str = "FI_AUTHKEY_DEFAULT_KEY";
    command.env_remove(NAME).envs(key.map(|key| (NAME, key.to_string())));
}

/// Ours, and of those `listed` only the offload providers: rxm's helpers for collectives, which no
/// application can pick in our place.
fn providers(listed: &str) -> String {
    let helpers =
        listed.split(',').filter(|name| name.starts_with("off_") && !listed.starts_with('^'));
    ["authkey"].into_iter().chain(helpers).collect::<Vec<_>>().join(",")
}

/// `plugin` ahead of the folders `listed`, after the mark that asks libfabric to keep their order.
fn provider_path(plugin: &Path, listed: OsString) -> Result<OsString> {
    let folder = plugin.as_os_str().as_bytes();
    ensure!(
        !folder.contains(&b':'),
        "libfabric can't load {plugin:?}; move it to a path with no ':'"
    );
    let listed = listed.as_bytes();
    let (mark, listed) = listed.split_at(usize::from(matches!(listed.first(), Some(b'@' | b'+'))));
    let others =
        listed.split(|byte| *byte == b':').filter(|other| !other.is_empty() && *other != folder);
    let folders = [folder].into_iter().chain(others).collect::<Vec<_>>().join(&b':');
    Ok(OsString::from_vec([mark, &folders].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_data_path_stays_listed() {
        assert_eq!(providers(""), "authkey");
        assert_eq!(providers("tcp,verbs;ofi_rxm"), "authkey");
        assert_eq!(providers("tcp,off_coll"), "authkey,off_coll");
        assert_eq!(providers("^shm,off_coll"), "authkey");
    }

    #[test]
    fn other_plugin_folders_are_kept() {
        let path = |listed: &str| provider_path(Path::new("/ours"), listed.into()).unwrap();
        assert_eq!(path(""), "/ours");
        assert_eq!(path("/vendor:/ours"), "/ours:/vendor");
        assert_eq!(path("@/vendor"), "@/ours:/vendor");
        assert!(provider_path(Path::new("/a:b"), "".into()).is_err());
    }
}

//! Which providers libfabric shows a job, and where it looks for them.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::input::var;
use crate::output::join;

pub const ALLOW_VARIABLE: &str = "AUTHKEY_ALLOW_PROVIDERS";

/// The other providers that the user lets through, for a storage client that asks for one by name.
#[derive(Clone, Default)]
pub struct AllowedProviders(Vec<String>);

impl AllowedProviders {
    pub fn from_environment() -> Result<Self> {
        Self::parse(&var(ALLOW_VARIABLE).unwrap_or_default())
    }

    fn parse(list: &str) -> Result<Self> {
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        let names: Vec<_> = names.map(str::to_ascii_lowercase).collect();
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_;".contains(&byte);
        ensure!(
            list.len() <= 200 && names.iter().all(|name| name.bytes().all(is_plain)),
            "{ALLOW_VARIABLE} is {list:?}; list providers as `fi_info` names them, \
             such as tcp,verbs;ofi_rxm"
        );
        Ok(Self(names))
    }

    /// What the user and the audit trail are told, if any is let through.
    pub fn notice(&self) -> Option<String> {
        let names = self.0.join(",");
        (!names.is_empty()).then(|| {
            format!(
                "{ALLOW_VARIABLE} lets {names} through, and traffic on that is unprotected; MPICH and \
                 MVAPICH take it for their own traffic too"
            )
        })
    }
}

/// The value of `FI_PROVIDER`.
pub fn list(allowed: &AllowedProviders) -> String {
    let [listed, offload] =
        ["FI_PROVIDER", "FI_OFFLOAD_COLL_PROVIDER"].map(|name| var(name).unwrap_or_default());
    join([required(&listed, &offload)].iter().chain(&allowed.0), ",")
}

/// Gives authkey, and of those `listed` only the offload providers: rxm's helpers for collectives,
/// which no application can pick instead of authkey. The chosen `offload` is added, with the helper
/// that rxm needs beside it, since the list would hide them.
fn required(listed: &str, offload: &str) -> String {
    let listed = if listed.starts_with('^') { "" } else { listed };
    let needed = if offload.is_empty() { "" } else { "off_coll" };
    let names = [listed, needed, offload].into_iter().flat_map(|list| list.split(','));
    let helpers: BTreeSet<_> = names.filter(|name| name.starts_with("off_")).collect();
    join(["authkey"].into_iter().chain(helpers), ",")
}

/// Splits `FI_PROVIDER_PATH` into the mark that asks libfabric to keep its order, and its entries.
/// An entry is a folder, or `+` and a library.
pub fn split_order_mark(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(usize::from(path.starts_with(b"@")))
}

/// The value of `FI_PROVIDER_PATH`: `plugin` ahead of the entries `listed`, after their mark.
pub fn path(plugin: &Path, listed: &OsStr) -> Result<OsString> {
    let folder = plugin.as_os_str().as_bytes();
    ensure!(
        !folder.contains(&b':'),
        "libfabric can't load {plugin:?}; move it to a path with no ':'"
    );
    let (mark, listed) = split_order_mark(listed.as_bytes());
    let is_kept = |other: &&[u8]| !other.is_empty() && *other != folder && !is_intel_folder(other);
    let others = listed.split(|byte| *byte == b':').filter(is_kept);
    let entries = [folder].into_iter().chain(others).collect::<Vec<_>>().join(&b':');
    Ok(OsString::from_vec([mark, &entries].concat()))
}

/// Intel MPI's scripts list the plugins of its own libfabric, which would replace tcp and ofi_rxm in
/// any other. Only Intel ships the mlx provider. A folder in a container's image is known only by its name.
fn is_intel_folder(folder: &[u8]) -> bool {
    let folder = Path::new(OsStr::from_bytes(folder));
    folder.join("libmlx-fi.so").exists()
        || (folder.ends_with("libfabric/lib/prov") && !folder.exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_data_path_stays_listed() {
        assert_eq!(required("", ""), "authkey");
        assert_eq!(required("tcp,verbs;ofi_rxm", ""), "authkey");
        assert_eq!(required("tcp,off_coll", ""), "authkey,off_coll");
        assert_eq!(required("^shm,off_coll", ""), "authkey");
    }

    #[test]
    fn the_chosen_offload_is_not_hidden() {
        for listed in ["", "tcp,off_x", "^shm"] {
            assert_eq!(required(listed, "off_x"), "authkey,off_coll,off_x");
        }
        assert_eq!(required("", "off_x,tcp"), "authkey,off_coll,off_x");
    }

    #[test]
    fn other_plugins_are_kept() {
        let joined = |listed: &str| path(Path::new("/ours"), listed.as_ref()).unwrap();
        assert_eq!(joined(""), "/ours");
        assert_eq!(joined("/vendor:/ours"), "/ours:/vendor");
        assert_eq!(joined("/image/intel/mpi/libfabric/lib/prov"), "/ours");
        assert_eq!(joined("@/vendor"), "@/ours:/vendor");
        assert_eq!(joined("+/vendor/libx-fi.so:/more"), "/ours:+/vendor/libx-fi.so:/more");
        assert!(path(Path::new("/a:b"), "".as_ref()).is_err());
    }

    #[test]
    fn only_names_are_let_through() {
        assert_eq!(
            AllowedProviders::parse(" TCP, verbs;ofi_rxm,").unwrap().0,
            ["tcp", "verbs;ofi_rxm"]
        );
        for list in ["^authkey", "tcp verbs", "tcp\nexport A=1"] {
            assert!(AllowedProviders::parse(list).is_err(), "{list}");
        }
    }
}

//! The host's fast network adapters that authkey can't use.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

/// Where the kernel lists devices by class.
pub const CLASSES: &str = "/sys/class";

/// An adapter that a job would use without authkey, and doesn't use with it.
#[derive(Debug, PartialEq)]
pub struct UnusedAdapter {
    /// The device's name.
    pub device: String,
    /// What it is.
    pub kind: AdapterKind,
}

/// A kind of adapter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AdapterKind {
    /// One whose provider has no connections to authorize, by its name.
    Connectionless(&'static str),
    /// InfiniBand or RoCE, for which the verbs provider offers nothing with an IP address.
    Verbs,
}

impl UnusedAdapter {
    /// What to do about it.
    pub fn remedy(&self) -> &'static str {
        match self.kind {
            AdapterKind::Connectionless(_) => "run without authkey for its speed",
            AdapterKind::Verbs => {
                "give it an IP address (IPoIB), and use a libfabric that has verbs"
            }
        }
    }
}

impl fmt::Display for UnusedAdapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = &self.device;
        match self.kind {
            AdapterKind::Connectionless(name) => {
                write!(f, "authkey can't protect the provider of the {name} adapter {device:?}")
            }
            AdapterKind::Verbs => {
                write!(f, "verbs offers no IP endpoint on the RDMA adapter {device:?}")
            }
        }
    }
}

/// The first such adapter under `classes`, given whether the core in use is verbs.
pub fn unused(classes: &Path, uses_verbs: bool) -> Option<UnusedAdapter> {
    let slingshot = entries(&classes.join("cxi"))
        .into_iter()
        .map(|device| (device, AdapterKind::Connectionless("Slingshot")));
    let rdma = entries(&classes.join("infiniband")).into_iter().filter_map(|device| {
        let driver = fs::read_link(device.join("device/driver")).unwrap_or_default();
        let kind = match driver.file_name().and_then(|name| name.to_str()) {
            Some("efa") => AdapterKind::Connectionless("EFA"),
            Some("hfi1") => AdapterKind::Connectionless("Omni-Path"),
            _ if uses_verbs => return None,
            _ => AdapterKind::Verbs,
        };
        has_active_port(&device).then_some((device, kind))
    });
    let (device, kind) = slingshot.chain(rdma).next()?;
    Some(UnusedAdapter { device: device.file_name()?.to_string_lossy().into_owned(), kind })
}

fn has_active_port(device: &Path) -> bool {
    let is_active = |port: &PathBuf| {
        fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"))
    };
    entries(&device.join("ports")).iter().any(is_active)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn found(class: &str, driver: &str, state: &str, uses_verbs: bool) -> Option<AdapterKind> {
        let classes = tempfile::tempdir().unwrap();
        let device = classes.path().join(class).join("adapter0");
        for folder in ["device", "ports/1"] {
            fs::create_dir_all(device.join(folder)).unwrap();
        }
        symlink(format!("../../bus/pci/drivers/{driver}"), device.join("device/driver")).unwrap();
        fs::write(device.join("ports/1/state"), state).unwrap();
        unused(classes.path(), uses_verbs).map(|adapter| adapter.kind)
    }

    #[test]
    fn a_connectionless_fabric_is_unused_under_any_core() {
        for (class, driver, name) in [
            ("infiniband", "efa", "EFA"),
            ("infiniband", "hfi1", "Omni-Path"),
            ("cxi", "cxi_ss1", "Slingshot"),
        ] {
            for uses_verbs in [false, true] {
                let kind = found(class, driver, "4: ACTIVE\n", uses_verbs);
                assert_eq!(kind, Some(AdapterKind::Connectionless(name)));
            }
        }
    }

    #[test]
    fn infiniband_is_unused_only_if_it_is_up_and_the_core_is_not_verbs() {
        assert_eq!(
            found("infiniband", "mlx5_core", "4: ACTIVE\n", false),
            Some(AdapterKind::Verbs)
        );
        assert_eq!(found("infiniband", "mlx5_core", "4: ACTIVE\n", true), None);
        assert_eq!(found("infiniband", "mlx5_core", "1: DOWN\n", false), None);
    }
}

//! The host's fast network adapters that authkey can't use.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

/// Where the kernel lists devices by class.
pub const CLASSES: &str = "/sys/class";

/// An adapter that a job would use without authkey, and doesn't use with it.
#[derive(Debug, PartialEq)]
pub struct UnusedAdapter {
    device: String,
    /// The name of its fabric, if that fabric's provider has no connections to authorize. Otherwise
    /// it is InfiniBand or RoCE, for which the verbs provider offers nothing with an IP address.
    connectionless: Option<&'static str>,
}

impl UnusedAdapter {
    pub fn remedy(&self) -> &'static str {
        match self.connectionless {
            Some(_) => "run without authkey for its speed",
            None => "give it an IP address (IPoIB), and use a libfabric that has verbs",
        }
    }
}

impl fmt::Display for UnusedAdapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = &self.device;
        match self.connectionless {
            Some(name) => {
                write!(f, "authkey can't protect the provider of the {name} adapter {device:?}")
            }
            None => write!(f, "verbs offers no IP endpoint on the RDMA adapter {device:?}"),
        }
    }
}

/// The first unused adapter under `classes`, given whether the core in use is verbs.
pub fn unused(classes: &Path, uses_verbs: bool) -> Option<UnusedAdapter> {
    let adapter = |device: &Path, connectionless| {
        let device = device.file_name()?.to_string_lossy().into_owned();
        Some(UnusedAdapter { device, connectionless })
    };
    if let Some(device) = entries(&classes.join("cxi")).first() {
        return adapter(device, Some("Slingshot"));
    }
    for device in entries(&classes.join("infiniband")) {
        let driver = fs::read_link(device.join("device/driver")).unwrap_or_default();
        let connectionless = match driver.file_name().and_then(|name| name.to_str()) {
            Some("efa") => Some("EFA"),
            Some("hfi1") => Some("Omni-Path"),
            _ => None,
        };
        if (connectionless.is_some() || !uses_verbs) && has_active_port(&device) {
            return adapter(&device, connectionless);
        }
    }
    None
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

    fn found(
        class: &str,
        driver: &str,
        state: &str,
        uses_verbs: bool,
    ) -> Option<Option<&'static str>> {
        let classes = tempfile::tempdir().unwrap();
        let device = classes.path().join(class).join("adapter0");
        for folder in ["device", "ports/1"] {
            fs::create_dir_all(device.join(folder)).unwrap();
        }
        symlink(format!("../../bus/pci/drivers/{driver}"), device.join("device/driver")).unwrap();
        fs::write(device.join("ports/1/state"), state).unwrap();
        unused(classes.path(), uses_verbs).map(|adapter| adapter.connectionless)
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
                assert_eq!(kind, Some(Some(name)));
            }
        }
    }

    #[test]
    fn infiniband_is_unused_only_if_it_is_up_and_the_core_is_not_verbs() {
        assert_eq!(found("infiniband", "mlx5_core", "4: ACTIVE\n", false), Some(None));
        assert_eq!(found("infiniband", "mlx5_core", "4: ACTIVE\n", true), None);
        assert_eq!(found("infiniband", "mlx5_core", "1: DOWN\n", false), None);
    }
}

//! Finds the interfaces whose RDMA is done by hardware, and so never meets the kernel's IPsec.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::{fs, io};

use authkey_io::adapters::CLASSES;

/// This host's addresses. One that has hardware RDMA comes with its interface.
pub(crate) type OwnAddresses = BTreeMap<Ipv4Addr, Option<String>>;

pub(crate) fn own_addresses() -> io::Result<OwnAddresses> {
    let describe = |interface: if_addrs::Interface| {
        let IpAddr::V4(address) = interface.ip() else { return None };
        // An alias has its interface's name before a colon.
        let name = interface.name.split(':').next()?.to_owned();
        Some((address, has_hardware_rdma(CLASSES.as_ref(), &name).then_some(name)))
    };
    Ok(if_addrs::get_if_addrs()?.into_iter().filter_map(describe).collect())
}

/// `classes` is where the kernel lists devices by class.
fn has_hardware_rdma(classes: &Path, interface: &str) -> bool {
    // Only soft-RoCE has this file. A VLAN or a bond is found by the GIDs that are bound to it.
    let is_hardware = |device: &PathBuf| !device.join("parent").exists();
    let ports = entries(classes.join("infiniband"))
        .filter(is_hardware)
        .flat_map(|device| entries(device.join("ports")));
    let mut bound = ports.flat_map(|port| entries(port.join("gid_attrs/ndevs")));
    classes.join("net").join(interface).join("device/infiniband").exists()
        || bound.any(|gid| fs::read_to_string(gid).is_ok_and(|name| name.trim() == interface))
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_soft_roce_goes_through_the_kernel() {
        let classes = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("infiniband/mlx5_0/ports/1/gid_attrs/ndevs/3", "bond0.7\n"),
            ("net/ib0/device/infiniband/mlx5_1", ""),
            ("infiniband/rxe0/ports/1/gid_attrs/ndevs/0", "eth0\n"),
            ("infiniband/rxe0/parent", "eth0\n"),
        ] {
            let path = classes.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let found =
            ["bond0.7", "ib0", "eth0", "eth1"].map(|name| has_hardware_rdma(classes.path(), name));
        assert_eq!(found, [true, true, false, false]);
    }
}

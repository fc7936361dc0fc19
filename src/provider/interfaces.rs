//! Decides in which order network interfaces are offered.

use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::sync::OnceLock;

use authkey_io::rank;
use libfabric::Info;

use crate::credentials;

/// How container and virtual machine managers start the names of their interfaces.
const VIRTUAL_PREFIXES: [&str; 17] = [
    "br-", "cali", "cilium", "cni", "docker", "flannel", "incusbr", "kube", "lxcbr", "lxdbr",
    "nerdctl", "podman", "vboxnet", "veth", "virbr", "vmnet", "weave",
];

/// From the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Ipv4,
    Ipv6,
    LinkLocal,
    Loopback,
    /// Its manager rewrites the source of connections from it, which no proof survives.
    Virtual,
    /// Peers refuse an address that is not in the node's certificate.
    Uncertified,
}

/// Puts first the entries that can work, and otherwise keeps libfabric's order.
///
/// An MPI rank is offered no others, because Open MPI deals all the entries out among a node's ranks
/// (`opal_common_ofi_select_provider`). If the core `needs_one_interface`, it is offered only one.
pub fn order(entries: &mut Vec<Info>, needs_one_interface: bool) {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let address = |entry: &Info| entry.view().source().map(|source| source.ip());
    let class = |entry: &Info| match address(entry) {
        Some(ip) if !ip.is_unspecified() => {
            let interface = interfaces.iter().find(|interface| interface.ip() == ip);
            classify(ip, interface.map(|interface| interface.name.as_str()))
        }
        _ => Class::Ipv4,
    };
    entries.sort_by_cached_key(class);
    if rank::own().is_some()
        && let Some((best, first)) = entries.first().map(|entry| (class(entry), address(entry)))
    {
        entries.retain(|entry| {
            class(entry) == best && (!needs_one_interface || address(entry) == first)
        });
    }
}

fn classify(ip: IpAddr, interface: Option<&str>) -> Class {
    static CERTIFIED: OnceLock<Option<Vec<IpAddr>>> = OnceLock::new();
    if ip.is_loopback() {
        return Class::Loopback;
    }
    let certified = CERTIFIED.get_or_init(credentials::certified_addresses);
    match ip {
        _ if certified.as_ref().is_some_and(|all| !all.contains(&ip)) => Class::Uncertified,
        _ if interface.is_some_and(is_virtual) => Class::Virtual,
        IpAddr::V4(ip) if ip.is_link_local() => Class::LinkLocal,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => Class::LinkLocal,
        IpAddr::V4(_) => Class::Ipv4,
        IpAddr::V6(_) => Class::Ipv6,
    }
}

/// A bridge is judged by its ports: it is real if one is an adapter, or rests on one as a bond does.
/// Whatever else the kernel doesn't show as a bridge is judged by its name.
fn is_virtual(interface: &str) -> bool {
    let all = Path::new("/sys/class/net");
    let names = |folder: &Path| {
        let entries = fs::read_dir(folder).ok()?.flatten();
        Some(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()))
    };
    let is_real = |port: String| {
        let mut details = names(&all.join(port)).into_iter().flatten();
        details.any(|name| name == "device" || name.starts_with("lower_"))
    };
    match names(&all.join(interface).join("brif")) {
        Some(mut ports) => !ports.any(is_real),
        None => VIRTUAL_PREFIXES.iter().any(|prefix| interface.starts_with(prefix)),
    }
}

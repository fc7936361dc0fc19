//! Whether IPsec, as it is configured, would cut this node off from a file system's server.

use std::fs;
use std::net::IpAddr;

use authkey_cluster::config::IpsecConfig;

use super::finding::Finding;

/// `own` has the node's addresses. It needs only the file, so it can be run before IPsec is on.
pub fn check(config: &IpsecConfig, own: &[IpAddr]) -> Option<Finding> {
    let mounts = fs::read("/proc/self/mounts").ok()?;
    let mounts = String::from_utf8_lossy(&mounts);
    let is_cut_off =
        |server: &IpAddr| config.network_of(*server).is_some() && !own.contains(server);
    let (folder, server) = servers(&mounts).find(|(_, server)| is_cut_off(server))?;
    Some(Finding::warning(
        "ipsec",
        format!(
            "{folder:?} is mounted from {server}, which IPsec lets this node reach only on `clear_ports`"
        ),
        "list that server in `except` under [ipsec]",
    ))
}

/// Lustre and Ceph name their servers in the source, and NFS and SMB in an option.
fn servers(mounts: &str) -> impl Iterator<Item = (&str, IpAddr)> {
    mounts.lines().flat_map(|line| {
        let mut fields = line.split(' ');
        let [source, folder, _, options] = [(); 4].map(|()| fields.next().unwrap_or_default());
        let named = options.split(',').filter_map(|option| option.strip_prefix("addr="));
        let words = source.split([',', ':', '@', '/']).chain(named);
        words.filter_map(move |word| Some((folder, word.parse().ok()?)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_found_in_sources_and_options() {
        let mounts = "/dev/sda1 / ext4 rw 0 0\n\
            nas:/home /home nfs4 rw,vers=4.2,clientaddr=10.1.0.7,addr=10.1.0.2 0 0\n\
            10.1.0.3@tcp:10.1.0.4@tcp:/fs /scratch lustre rw,flock 0 0\n\
            10.1.0.5:6789,10.1.0.6:6789:/ /data ceph rw 0 0\n";
        let found = servers(mounts).map(|(folder, server)| format!("{folder}={server}"));
        assert_eq!(
            Vec::from_iter(found).join(" "),
            "/home=10.1.0.2 /scratch=10.1.0.3 /scratch=10.1.0.4 /data=10.1.0.5 /data=10.1.0.6"
        );
    }
}

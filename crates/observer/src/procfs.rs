//! What `/proc` shows of processes. One that has gone, or hides itself, shows nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::process;

use authkey_io::listener_label;

/// A process decides how long its `environ` and `maps` are.
const MAX_FILE_LEN: u64 = 16 << 20;
/// The devices through which a process reaches a fast fabric.
const DEVICES: [&str; 4] = ["/dev/infiniband/uverbs", "/dev/hfi1", "/dev/ipath", "/dev/cxi"];

/// This process's id in `/proc`, which may belong to another pid namespace than the process.
pub fn own_pid() -> u32 {
    let link = fs::read_link("/proc/self").unwrap_or_default();
    link.to_string_lossy().parse().unwrap_or_else(|_| process::id())
}

/// This process and its descendants.
pub fn descendants() -> io::Result<Vec<u32>> {
    // A kernel may be built without these files.
    fs::metadata("/proc/thread-self/children")?;
    let mut all = vec![process::id()];
    let mut next = 0;
    while let Some(&pid) = all.get(next) {
        for task in threads(pid) {
            let children = read(pid, &format!("task/{task}/children"));
            all.extend(children.split_whitespace().flat_map(str::parse::<u32>));
        }
        next += 1;
    }
    Ok(all)
}

/// This process's children. Unlike [`descendants`] this reads every process on the host, so it is
/// slow, but it works on any kernel and misses no child while others exit.
pub fn children() -> impl Iterator<Item = u32> {
    let parent = process::id().to_string();
    numbers_in("/proc".into()).filter(move |pid| status(*pid, "PPid:").as_ref() == Some(&parent))
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbers_in(format!("/proc/{pid}/task")).collect()
}

/// A field of `/proc/PID/status`. The kernel escapes any newline in a process's name.
pub fn status(pid: u32, name: &str) -> Option<String> {
    read(pid, "status").lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}

/// The real uid.
pub fn uid(pid: u32) -> Option<u32> {
    status(pid, "Uid:")?.split_whitespace().next()?.parse().ok()
}

pub fn read(pid: u32, file: &str) -> String {
    let mut bytes = Vec::new();
    let file = File::open(format!("/proc/{pid}/{file}"));
    let _ = file.and_then(|file| file.take(MAX_FILE_LEN).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

pub fn read_link(pid: u32, link: &str) -> String {
    fs::read_link(format!("/proc/{pid}/{link}")).unwrap_or_default().to_string_lossy().into()
}

/// What a process has open.
#[derive(Default)]
pub struct Descriptors {
    /// Each socket's descriptor, by its inode.
    pub sockets: BTreeMap<u32, u32>,
    pub provider_ports: BTreeSet<u16>,
    /// One of [`DEVICES`].
    pub device: Option<String>,
}

impl Descriptors {
    pub fn of(pid: u32) -> Self {
        let mut all = Self::default();
        for fd in numbers_in(format!("/proc/{pid}/fd")) {
            let link = read_link(pid, &format!("fd/{fd}"));
            if let Some(inode) = socket_inode(&link) {
                all.sockets.insert(inode, fd);
            } else if let Some(port) = listener_label::port(&link) {
                all.provider_ports.insert(port);
            } else if DEVICES.iter().any(|device| link.starts_with(device)) {
                all.device = Some(link);
            }
        }
        all
    }

    pub fn uses_provider(&self) -> bool {
        self.provider_ports.contains(&listener_label::IN_USE)
    }
}

pub fn is_still_socket(pid: u32, fd: u32, inode: u32) -> bool {
    socket_inode(&read_link(pid, &format!("fd/{fd}"))) == Some(inode)
}

fn socket_inode(link: &str) -> Option<u32> {
    link.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn numbers_in(folder: String) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

//! Waits until a file in a folder may have changed.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use authkey_io::{Waker, Wakeup};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{Dev, major, minor};

/// The shortest wait, and the length of every wait where the kernel can't report a change.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The magic numbers of ext4, XFS, Btrfs, ZFS and tmpfs. On these every change passes through this
/// kernel. On others, such as NFS, inotify would miss the changes of another host.
const LOCAL_FILE_SYSTEMS: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0x0102_1994];

const CHANGES: WatchFlags = WatchFlags::MOVE
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::DELETE_SELF);

pub(super) struct FolderWatch {
    folder: PathBuf,
    waker: Waker,
    inotify: Option<OwnedFd>,
    /// The watch that was in place when the last wait ended.
    watch: Option<i32>,
}

impl FolderWatch {
    pub(super) fn new(folder: &Path, waker: Waker) -> Self {
        Self { folder: folder.to_owned(), waker, inotify: None, watch: None }
    }

    /// Returns soon after any change since it last returned, and after about `timeout` in any case.
    pub(super) fn wait(&mut self, timeout: Duration) {
        if self.waker.wait(&[], Some(POLL_INTERVAL)) != Wakeup::Woken {
            let previous = self.watch;
            self.watch = self.add_watch();
            // A new watch has missed whatever came before it, so only an old one is waited on.
            if let Some(inotify) = &self.inotify
                && self.watch.is_some()
                && self.watch == previous
            {
                self.waker.wait(&[inotify.as_fd()], Some(timeout.saturating_sub(POLL_INTERVAL)));
            }
        }
        if let Some(inotify) = &self.inotify {
            // Events that don't fit in this buffer only end the next wait early.
            let _ = rustix::io::read(inotify, &mut [0; 4096]);
        }
    }

    /// Watches the folder that has the name now, if it is local and the user's quota allows.
    fn add_watch(&mut self) -> Option<i32> {
        let magic = rustix::fs::statfs(&self.folder).ok()?.f_type as u32;
        let device = rustix::fs::stat(&self.folder).ok()?.st_dev;
        if !LOCAL_FILE_SYSTEMS.contains(&magic)
            || is_9p(&std::fs::read("/proc/self/mountinfo").ok()?, device)
        {
            return None;
        }
        if self.inotify.is_none() {
            self.inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        inotify::add_watch(self.inotify.as_ref()?, &self.folder, CHANGES).ok()
    }
}

/// A 9p mount reports the magic number of its server's file system, and so would pass for local.
fn is_9p(mountinfo: &[u8], device: Dev) -> bool {
    let device = format!("{}:{}", major(device), minor(device));
    let mounts = String::from_utf8_lossy(mountinfo);
    mounts.lines().any(|line| line.split(' ').nth(2) == Some(&device) && line.contains(" - 9p "))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::sync::mpsc::{self, Receiver};
    use std::thread;

    use tempfile::TempDir;

    use super::*;

    const WAKE_TIMEOUT: Duration = Duration::from_secs(20);

    /// Reports the end of each wait of a watch that never times out.
    fn wakings(folder: &Path) -> (Waker, Receiver<()>) {
        let waker = Waker::new().unwrap();
        let (woken, wakings) = mpsc::channel();
        let mut watch = FolderWatch::new(folder, waker.clone());
        thread::spawn(move || {
            while woken.send(()).is_ok() {
                watch.wait(Duration::from_secs(3600));
            }
        });
        (waker, wakings)
    }

    fn falls_asleep(wakings: &Receiver<()>) -> bool {
        (0..10).any(|_| wakings.recv_timeout(3 * POLL_INTERVAL).is_err())
    }

    #[test]
    fn on_a_local_disk_only_a_change_or_the_waker_wakes_it() {
        let scratch = TempDir::new_in("/dev/shm").unwrap();
        let [folder, aside] = ["home", "aside"].map(|name| scratch.path().join(name));
        let file = folder.join("ledger");
        fs::create_dir(&folder).unwrap();
        let (waker, wakings) = wakings(&folder);
        let changes: [&dyn Fn() -> std::io::Result<()>; 7] = [
            &|| fs::write(&aside, "new").and_then(|()| fs::rename(&aside, &file)),
            &|| fs::write(&file, "in place"),
            &|| fs::set_permissions(&file, Permissions::from_mode(0o666)),
            &|| fs::remove_file(&file),
            &|| fs::rename(&folder, &aside).and_then(|()| fs::create_dir(&folder)),
            &|| fs::write(&file, "in the new folder"),
            &|| {
                waker.wake();
                Ok(())
            },
        ];
        for (number, change) in changes.iter().enumerate() {
            assert!(falls_asleep(&wakings), "before change {number}");
            change().unwrap();
            assert_eq!(wakings.recv_timeout(WAKE_TIMEOUT), Ok(()), "change {number}");
        }
    }

    #[test]
    fn a_9p_mount_is_known_by_its_device() {
        let mounts = b"21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
            30 21 0:25 / /caf\xe9 rw,relatime - 9p scratch rw,trans=virtio\n";
        let is = |(major, minor)| is_9p(mounts, rustix::fs::makedev(major, minor));
        assert_eq!([(0, 25), (8, 1), (0, 2)].map(is), [true, false, false]);
    }

    #[test]
    fn on_any_other_file_system_it_keeps_waking() {
        let (_waker, wakings) = wakings("/proc".as_ref());
        for _ in 0..5 {
            wakings.recv_timeout(WAKE_TIMEOUT).unwrap();
        }
    }
}

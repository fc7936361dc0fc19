//! A clock that a step of the wall clock does not move.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use authkey_io::file::{self, Access};
use authkey_io::lock;
use authkey_proto::{CLOCK_JITTER, Clock, Format};
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { name: "clock", tag: *b"AKCK", version: 1, max_len: 512 };
/// A stored time after the year 9000 is damage, and could not be put in a certificate.
const MAX_TIME: Duration = Duration::from_secs(7030 * 365 * 24 * 60 * 60);
/// How old the stored reading may get under [`SteadyClock::checkpoint`].
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);

/// The time by which rights expire. It starts at the wall clock's, and then advances with the
/// host's uptime. A file lets later processes continue it.
#[derive(Debug)]
pub struct SteadyClock {
    host: Arc<dyn Clock>,
    path: PathBuf,
    boot: String,
    /// The reading that was last stored, from which it counts.
    base: Mutex<Reading>,
}

/// A steady clock's time, and its host's clocks at that moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Reading {
    time: SystemTime,
    wall: SystemTime,
    uptime: Duration,
    boot: String,
}

impl SteadyClock {
    /// Continues the clock that is stored at `path`, or the one that another host has
    /// [published](Self::publish) at `shared`. Without either it starts at the wall clock's time.
    pub fn open(host: Arc<dyn Clock>, path: PathBuf, shared: Option<&Path>) -> Self {
        Self::open_in(boot_id(), host, path, shared)
    }

    fn open_in(boot: String, host: Arc<dyn Clock>, path: PathBuf, shared: Option<&Path>) -> Self {
        let stored = [Reading::load(&path), shared.and_then(Reading::load)].into_iter().flatten();
        let newest = stored.max_by_key(|reading| (reading.boot == boot, reading.time));
        let (wall, uptime) = (host.wall(), host.uptime());
        let time = match newest {
            Some(reading) if reading.boot == boot => reading.time_at(uptime),
            Some(reading) => {
                // A host whose wall clock is wrong must not take the others with it.
                let published = shared.and_then(time_by_file_system);
                published.unwrap_or_else(|| reading.time_in_another_boot(wall)).max(reading.time)
            }
            None => wall,
        };
        let base = Reading { time, wall, uptime, boot: boot.clone() };
        base.store(&path);
        Self { host, path, boot, base: base.into() }
    }

    /// Moves forward to the wall clock's time. Other processes learn of that only when it is next
    /// published or checkpointed, so a command that changes nothing moves nobody else.
    pub fn advance_to_wall(&self) {
        let mut base = lock(&self.base);
        let Reading { time, wall, .. } = self.read(&base);
        if wall < UNIX_EPOCH + MAX_TIME {
            base.time += wall.duration_since(time).unwrap_or_default();
        }
    }

    /// Follows a clock that read `time` in answer to a question sent at the uptime `asked`.
    ///
    /// That clock now reads at least `time`, and at most the round trip more. This one moves only
    /// as far as it must to be in that range, so whoever delays an answer can't set it back. It
    /// returns how far it moved.
    pub fn follow(&self, time: SystemTime, asked: Duration) -> Duration {
        self.adjust(|now| {
            let round_trip = self.host.uptime().saturating_sub(asked);
            now.clamp(time, time.checked_add(round_trip).unwrap_or(time))
        })
    }

    /// Moves forward to the time that was last published at `shared`, if it is behind that.
    pub fn catch_up(&self, shared: &Path) {
        if let Some(reading) = Reading::load(shared) {
            self.advance_to(reading.time);
        }
    }

    /// Moves forward to `time`, if it is behind that.
    pub fn advance_to(&self, time: SystemTime) {
        self.adjust(|now| now.max(time));
    }

    /// The steady time and the wall time in the contents of a clock's file.
    pub fn times_in(file: &[u8]) -> Option<(SystemTime, SystemTime)> {
        FORMAT.decode(file).ok().map(|Reading { time, wall, .. }| (time, wall))
    }

    /// Writes its time to `shared`. The caller holds a lock that keeps other writers out.
    pub fn publish(&self, shared: &Path) {
        self.catch_up(shared);
        let reading = self.read(&lock(&self.base));
        reading.store(&self.path);
        // The file system's clock gives the reading's age. The file's date would not survive a copy.
        Reading { wall: file_system_time(shared).unwrap_or(reading.wall), ..reading }.store(shared);
    }

    /// Stores its time every few seconds, so that after a reboot it doesn't start much earlier.
    pub fn checkpoint(&self) {
        let mut base = lock(&self.base);
        let reading = self.read(&base);
        if reading.uptime.saturating_sub(base.uptime) >= CHECKPOINT_INTERVAL {
            *base = reading.clone();
            drop(base);
            // Unlike `store`, this must outlast a power cut. A full disk is reported elsewhere.
            let _ = FORMAT.encode(&reading).map(|bytes| file::replace(&self.path, &bytes));
        }
    }

    fn adjust(&self, change: impl FnOnce(SystemTime) -> SystemTime) -> Duration {
        let mut base = lock(&self.base);
        let reading = self.read(&base);
        let time = change(reading.time);
        let distance = time.duration_since(reading.time).unwrap_or_else(|back| back.duration());
        if distance > CLOCK_JITTER && time < UNIX_EPOCH + MAX_TIME {
            let moved = Reading { time, ..reading };
            *base = moved.clone();
            // Every request reads the clock, and must not wait for the disk.
            drop(base);
            moved.store(&self.path);
        }
        distance
    }

    fn read(&self, base: &Reading) -> Reading {
        let (wall, uptime) = (self.host.wall(), self.host.uptime());
        Reading { time: base.time_at(uptime), wall, uptime, boot: self.boot.clone() }
    }
}

impl Clock for SteadyClock {
    fn now(&self) -> SystemTime {
        lock(&self.base).time_at(self.host.uptime())
    }

    fn wall(&self) -> SystemTime {
        self.host.wall()
    }

    fn uptime(&self) -> Duration {
        self.host.uptime()
    }
}

impl Reading {
    /// A file that can't be read counts as none, which leaves the wall clock to go by.
    fn load(path: &Path) -> Option<Self> {
        let reading: Self =
            FORMAT.decode(&file::read(path, Access::Any, FORMAT.max_len).ok()?).ok()?;
        (reading.time < UNIX_EPOCH + MAX_TIME).then_some(reading)
    }

    /// A failure is ignored, since a full disk must not stop a revocation. Nor is the disk waited
    /// for: within one boot, every process sees the new file at once.
    fn store(&self, path: &Path) {
        let write = || -> io::Result<()> {
            let mut draft = file::draft(path, None)?;
            draft.write_all(&FORMAT.encode(self).map_err(io::Error::other)?)?;
            draft.persist(path)?;
            Ok(())
        };
        let _ = write();
    }

    fn time_at(&self, uptime: Duration) -> SystemTime {
        self.time + uptime.saturating_sub(self.uptime)
    }

    /// Only the wall clock can tell how long ago this was. A forward step that the steady clock
    /// left out is still left out, and a wall clock that is behind doesn't take it back.
    fn time_in_another_boot(&self, wall: SystemTime) -> SystemTime {
        let lag = self.wall.duration_since(self.time).unwrap_or_default();
        wall.checked_sub(lag).map_or(self.time, |time| time.max(self.time))
    }
}

/// The time that is published at `shared`, plus the time since then.
fn time_by_file_system(shared: &Path) -> Option<SystemTime> {
    let published = Reading::load(shared)?;
    let age = file_system_time(shared)?.duration_since(published.wall).unwrap_or_default();
    published.time.checked_add(age)
}

/// The date of a new file beside `path`. Where hosts share a file system its server dates the files,
/// so this doesn't depend on any host's wall clock.
fn file_system_time(path: &Path) -> Option<SystemTime> {
    file::draft(path, None).ok()?.as_file().metadata().ok()?.modified().ok()
}

/// Names what the uptime counts from: this boot, as this process's time namespace sees it.
fn boot_id() -> String {
    let Ok(boot) = fs::read_to_string("/proc/sys/kernel/random/boot_id") else {
        // No other process is then taken to be of this boot.
        return hex::encode(authkey_io::host::random::<16>().unwrap_or_default());
    };
    boot + &fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default()
}

#[cfg(test)]
mod tests;

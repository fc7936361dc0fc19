use tempfile::TempDir;

use super::*;

const START: u64 = 1_800_000_000;
const DAY: u64 = 86_400;

/// A host whose wall clock and uptime, in seconds, move only when told.
#[derive(Debug)]
struct Host {
    clocks: Mutex<(u64, u64)>,
    scratch: TempDir,
}

impl Clock for Host {
    fn now(&self) -> SystemTime {
        at(lock(&self.clocks).0)
    }

    fn uptime(&self) -> Duration {
        Duration::from_secs(lock(&self.clocks).1)
    }
}

impl Host {
    fn new() -> Arc<Self> {
        Arc::new(Self { clocks: (START, 100).into(), scratch: TempDir::new().unwrap() })
    }

    fn set(&self, wall: u64, uptime: u64) {
        *lock(&self.clocks) = (wall, uptime);
    }

    fn path(&self) -> PathBuf {
        self.scratch.path().join("clock")
    }

    fn open(self: &Arc<Self>, boot: &str, shared: Option<&Path>) -> SteadyClock {
        SteadyClock::open_in(boot.into(), self.clone(), self.path(), shared)
    }
}

fn at(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(seconds)
}

#[test]
fn only_uptime_moves_it_for_this_process_and_for_later_ones() {
    for wall in [START + DAY, START - DAY] {
        let host = Host::new();
        let clock = host.open("first", None);
        host.set(wall, 130);
        assert_eq!([clock.now(), host.open("first", None).now()], [at(START + 30); 2]);
        assert_eq!(clock.to_wall(at(START + 40)), at(wall + 10));
        assert_eq!(clock.at_wall(at(wall + 10)), at(START + 40));
    }
}

#[test]
fn a_reboot_neither_takes_it_back_nor_makes_up_a_step() {
    // The wall clock before and after the reboot, and the time that follows.
    for (before, after, expected) in [
        (START + 30, START + 90, START + 90),
        (START + 30, START - DAY, START + 30),
        (START + DAY, START + DAY + 60, START + 90),
        (START - DAY, START - DAY + 60, START + 30),
        (START - DAY, START + 90, START + 90),
    ] {
        let host = Host::new();
        let clock = host.open("first", None);
        host.set(before, 130);
        clock.checkpoint();
        host.set(after, 5);
        assert_eq!(host.open("second", None).now(), at(expected), "{before} {after}");
    }
}

#[test]
fn it_follows_an_answer_but_a_late_one_does_not_set_it_back() {
    // What the answer says, how long it took, and the time that follows.
    for (answer, took, expected) in [
        (START + DAY, 0, START + DAY),
        (START - DAY, 2, START - DAY + 2),
        (START - 30, 30, START),
        (START - 30, 0, START - 30),
    ] {
        let host = Host::new();
        let clock = host.open("first", None);
        clock.follow(at(answer), Duration::from_secs(100 - took));
        assert_eq!([clock.now(), host.open("first", None).now()], [at(expected); 2]);
    }
}

#[test]
fn a_host_that_is_behind_catches_up_and_takes_nobody_back() {
    let (ahead, behind) = (Host::new(), Host::new());
    let shared = ahead.scratch.path().join("shared");
    behind.set(START - DAY, 7);
    let (first, second) = (ahead.open("a", Some(&shared)), behind.open("b", Some(&shared)));
    second.publish(&shared);
    first.publish(&shared);
    assert_eq!([first.now(), second.now()], [at(START), at(START - DAY)]);
    second.publish(&shared);
    first.catch_up(&shared);
    assert_eq!([first.now(), second.now()], [at(START); 2]);
}

#[test]
fn a_new_host_adds_the_published_times_age_whatever_any_wall_clock_says() {
    let walls = [START - DAY, START, START + 9 * DAY];
    for (publishers, own) in walls.into_iter().flat_map(|first| walls.map(|own| (first, own))) {
        let (old, new) = (Host::new(), Host::new());
        let shared = old.scratch.path().join("shared");
        let clock = old.open("a", None);
        old.set(publishers, 100);
        clock.publish(&shared);
        // Two days later the folder is copied, which dates the file anew.
        let published = Reading::load(&shared).unwrap();
        Reading { wall: published.wall - Duration::from_secs(2 * DAY), ..published }.store(&shared);
        new.set(own, 7);
        let time = new.open("b", Some(&shared)).now();
        assert!((at(START + 2 * DAY)..at(START + 3 * DAY)).contains(&time), "{publishers} {own}");
    }
}

#[test]
fn a_step_that_was_taken_over_moves_other_processes_only_once_it_is_published() {
    let host = Host::new();
    let clock = host.open("first", None);
    host.set(START + DAY, 100);
    clock.advance_to_wall();
    assert_eq!([clock.now(), host.open("first", None).now()], [at(START + DAY), at(START)]);
    clock.publish(&host.scratch.path().join("shared"));
    assert_eq!(host.open("first", None).now(), at(START + DAY));
}

#[test]
fn a_file_that_is_damaged_leaves_the_wall_clock() {
    let host = Host::new();
    host.open("first", None);
    let whole = fs::read(host.path()).unwrap();
    let absurd = Reading { time: at(u64::MAX / 4), ..Reading::load(&host.path()).unwrap() };
    host.set(START + DAY, 100);
    for (bytes, expected) in [
        (&whole[..], START),
        (&whole[..whole.len() - 1], START + DAY),
        (&FORMAT.encode(&absurd).unwrap()[..], START + DAY),
    ] {
        fs::write(host.path(), bytes).unwrap();
        assert_eq!(host.open("first", None).now(), at(expected));
    }
}

//! Brings the filter's paths in line with what the ports are to let through.

mod journal;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use authkey_filter::{Error, Filter, Layout, MAX_PATHS, Path, PathChange, Paths};
use authkey_net::Interface;

use self::journal::Journal;
use crate::lag::SLACK;
use crate::post::Post;
use crate::station::Station;

/// The most paths that are renewed in one go, during which new orders wait.
const RENEWALS: usize = 512;
/// A path is renewed when that adds one part in this many to what it has left...
const WORTHWHILE: u32 = 15;
/// ...or at least this long before its end.
const MARGIN: Duration = Duration::from_secs(30);

pub(crate) struct Guard {
    pub(crate) filter: Filter,
    /// What the trail says that each port lets through. Until it is here, a port keeps the paths
    /// that an earlier process left.
    posts: BTreeMap<Interface, Option<Post>>,
    /// When the next of each port's paths is to be renewed.
    due: BTreeMap<Interface, SystemTime>,
    /// The ports that lack paths since the filter was full.
    starved: Vec<Interface>,
}

/// How a port's paths differ from what they should be.
#[derive(Default)]
struct Difference {
    /// Those to be closed, or to end sooner.
    cuts: Vec<PathChange>,
    missing: Vec<PathChange>,
    /// Those to end later, each with the time by which to see to that.
    renewals: Vec<(SystemTime, PathChange)>,
}

impl Guard {
    pub(crate) fn new(filter: Filter) -> Self {
        Self { filter, posts: [].into(), due: [].into(), starved: Vec::new() }
    }

    /// Changes the layout. The ports for which `is_rebound` holds lose their paths first.
    pub(crate) fn rearrange(
        &mut self,
        station: &Station,
        layout: Layout,
        is_rebound: impl Fn(&Interface) -> bool,
    ) -> Result<(), Error> {
        for port in station.client.config.enforcer.ports.iter().filter(|port| is_rebound(port)) {
            let journal = Journal { station, filter: &self.filter, port };
            match self.posts.insert(port.clone(), None) {
                Some(old) => drop(journal.record(old.as_ref(), None)),
                None => journal.record_leftovers(&self.compare(port, None).cuts),
            }
        }
        let mut paths = self.filter.paths().clone();
        paths.retain(|path, _| !is_rebound(&path.port));
        self.filter.replace(layout, paths)
    }

    /// Closes and opens paths, so that each port lets through its `post`, or with none nothing. A
    /// path that can't be recorded is not opened, and the next call tries again.
    pub(crate) fn enforce(
        &mut self,
        station: &Station,
        post: impl Fn(&Interface) -> Option<Post>,
    ) -> Result<(), Error> {
        let (mut cuts, mut missing) = (Vec::new(), Vec::new());
        let starved = std::mem::take(&mut self.starved);
        for port in &station.client.config.enforcer.ports {
            let (old, new) = (self.posts.get(port), post(port));
            if old == Some(&new) && !starved.contains(port) {
                continue;
            }
            let journal = Journal { station, filter: &self.filter, port };
            let (is_first, new) =
                (old.is_none(), journal.record(old.and_then(Option::as_ref), new));
            let difference = self.compare(port, new.as_ref());
            if is_first {
                journal.record_leftovers(&difference.cuts);
            }
            self.posts.insert(port.clone(), new);
            self.schedule(port, &difference.renewals);
            cuts.extend(difference.cuts);
            missing.extend(difference.missing);
        }
        let cut = self.filter.update(cuts);
        let room = MAX_PATHS.saturating_sub(self.filter.paths().len()).min(missing.len());
        self.starved.extend(missing.drain(room..).map(|(path, _)| path.port));
        self.starved.dedup();
        cut.and(self.filter.update(missing))
    }

    pub(crate) fn is_full(&self) -> bool {
        !self.starved.is_empty()
    }

    pub(crate) fn has_renewals(&self, now: SystemTime) -> bool {
        self.due.values().any(|due| *due <= now)
    }

    /// Renews some of the paths that are due. A lease's renewal concerns them all at once.
    pub(crate) fn renew(&mut self, now: SystemTime) -> Result<(), Error> {
        let mut changes = Vec::new();
        let due = self.due.iter().filter(|(_, due)| **due <= now).map(|(port, _)| port.clone());
        for port in due.collect::<Vec<_>>() {
            let post = self.posts.get(&port).and_then(Option::as_ref);
            let Difference { missing, mut renewals, .. } = self.compare(&port, post);
            if !self.is_full() {
                // These ended before their turn came.
                changes.extend(missing);
            }
            let room = RENEWALS.saturating_sub(changes.len());
            let ripe = renewals.extract_if(.., |(due, _)| *due <= now).take(room);
            changes.extend(ripe.map(|(_, change)| change));
            self.schedule(&port, &renewals);
            if changes.len() >= RENEWALS {
                break;
            }
        }
        self.filter.update(changes)
    }

    fn compare(&self, port: &Interface, post: Option<&Post>) -> Difference {
        let wanted = post.map(|post| post.paths(port, self.filter.layout()));
        let (mut wanted, mut difference) = (wanted.unwrap_or_default(), Difference::default());
        for (path, end) in paths_of(self.filter.paths(), port) {
            let new = wanted.remove(path);
            match new.map(|new| new.duration_since(*end)) {
                Some(Ok(Duration::ZERO)) => {}
                Some(Ok(gain)) => {
                    let due = end.checked_sub(gain.saturating_mul(WORTHWHILE).max(MARGIN));
                    let due = due.unwrap_or(SystemTime::UNIX_EPOCH);
                    difference.renewals.push((due, (path.clone(), new)));
                }
                // The ends that were read from the kernel are rough.
                Some(Err(loss)) if loss.duration() <= SLACK => {}
                _ => difference.cuts.push((path.clone(), new)),
            }
        }
        difference.missing = wanted.into_iter().map(|(path, end)| (path, Some(end))).collect();
        difference
    }

    fn schedule(&mut self, port: &Interface, renewals: &[(SystemTime, PathChange)]) {
        match renewals.iter().map(|(due, _)| *due).min() {
            Some(due) => self.due.insert(port.clone(), due),
            None => self.due.remove(port),
        };
    }
}

fn paths_of<'a>(
    paths: &'a Paths,
    port: &'a Interface,
) -> impl Iterator<Item = (&'a Path, &'a SystemTime)> {
    let first = Path { port: port.clone(), peer: Ipv4Addr::UNSPECIFIED.into() };
    paths.range(first..).take_while(move |(path, _)| path.port == *port)
}

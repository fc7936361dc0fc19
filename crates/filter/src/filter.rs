//! Keeps the kernel in step with a policy.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::SystemTime;

use authkey_net::at_most;

use crate::{Backend, DropKind, Drops, Error, Layout, Path, PathChange, Paths};

pub const MAX_PATHS: usize = 1 << 20;

/// A policy in force. Dropping it leaves the rules in the kernel, where each path ends on time.
///
/// Calls block while `nft` or `tc` runs. If one fails in the kernel, the filter still holds the
/// policy that was asked for, and [`Self::maintain`] tries again to put all of it in force.
pub struct Filter {
    backend: Box<dyn Backend>,
    layout: Layout,
    paths: Paths,
    /// Whether the kernel is known to hold `layout`, and those of `paths` that aren't `waiting`.
    in_step: bool,
    /// The new paths that the kernel has yet to take, and why the hardware last refused them.
    waiting: BTreeSet<Path>,
    refusal: String,
    /// The counters at their last reading.
    counted: BTreeMap<DropKind, u64>,
}

impl Filter {
    /// Guards the layout's ports. The paths that an earlier process left on them go on until their
    /// own ends, and all else is denied. A port where the rules would not hold is closed, and left
    /// to [`Self::last_error`].
    pub fn start(mut backend: Box<dyn Backend>, layout: Layout) -> Result<Self, Error> {
        let paths = admitted(&layout, backend.read_paths()?);
        backend.install(&layout, &paths)?;
        let (waiting, refusal, counted) = Default::default();
        Ok(Self { backend, layout, paths, in_step: true, waiting, refusal, counted })
    }

    /// Why a port or some paths carry nothing, while the rest of the policy is in force: the port
    /// is missing or off its bridge, or the hardware refuses the paths.
    pub fn last_error(&self) -> Option<Error> {
        let refused = || (!self.waiting.is_empty()).then(|| Error::Offload(self.refusal.clone()));
        self.backend.last_error().or_else(refused).filter(|_| self.in_step)
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Paths that have ended are listed until the next [`Self::maintain`].
    pub fn paths(&self) -> &Paths {
        &self.paths
    }

    /// Makes this the whole policy, and sends the kernel only what differs. Paths that have ended,
    /// or that the layout doesn't [admit](Layout::admits), are left out.
    pub fn replace(&mut self, layout: Layout, paths: Paths) -> Result<(), Error> {
        let paths = admitted(&layout, paths);
        at_most(MAX_PATHS, paths.len(), "paths")?;
        let changes = difference(&self.paths, &paths);
        self.in_step &= layout == self.layout;
        self.layout = layout;
        self.apply(changes)
    }

    /// Opens, renews and closes some paths, at a cost that doesn't grow with the others. The last
    /// change to a path counts, and what [`Self::replace`] leaves out stays closed.
    pub fn update(&mut self, changes: impl IntoIterator<Item = PathChange>) -> Result<(), Error> {
        let now = SystemTime::now();
        let changes: Vec<PathChange> = BTreeMap::from_iter(changes)
            .into_iter()
            .filter(|(path, _)| self.layout.admits(path))
            .map(|(path, end)| (path, end.filter(|end| *end > now)))
            .filter(|(path, end)| self.paths.get(path) != end.as_ref())
            .collect();
        let closed = changes.iter().filter(|(_, end)| end.is_none()).count();
        let opened = changes.iter().filter(|(path, _)| !self.paths.contains_key(path)).count();
        at_most(MAX_PATHS, self.paths.len() + opened - closed, "paths")?;
        self.apply(changes)
    }

    /// Clears away the paths that have ended, and makes up for a call that failed. Call it about
    /// once a second: offloaded paths end only here, or in [`crate::remove_expired_rules`]. What
    /// the hardware still refuses is left to [`Self::last_error`].
    pub fn maintain(&mut self) -> Result<(), Error> {
        let now = SystemTime::now();
        let is_due =
            |(path, end): &(&Path, &SystemTime)| **end <= now || self.waiting.contains(path);
        let due = self.paths.iter().filter(is_due);
        let changes = due.map(|(path, end)| (path.clone(), (*end > now).then_some(*end)));
        match self.apply(changes.collect()) {
            Err(Error::Offload(_)) if self.in_step => Ok(()),
            outcome => outcome,
        }
    }

    /// What was dropped since the last call. It fails if someone has removed the rules, and the
    /// next [`Self::maintain`] then puts them back. It also follows ports that come and go.
    pub fn drops(&mut self) -> Result<Drops, Error> {
        let mut drops = self.backend.drops(&self.layout).inspect_err(|_| self.in_step = false)?;
        self.in_step &= !self.backend.is_outdated();
        let before = mem::replace(&mut self.counted, drops.counts.clone());
        for (kind, count) in &mut drops.counts {
            *count = count.checked_sub(before.get(kind).copied().unwrap_or(0)).unwrap_or(*count);
        }
        drops.counts.retain(|_, count| *count > 0);
        Ok(drops)
    }

    fn apply(&mut self, changes: Vec<PathChange>) -> Result<(), Error> {
        for (path, end) in &changes {
            let Some(end) = end else {
                self.paths.remove(path);
                self.waiting.remove(path);
                continue;
            };
            if self.paths.insert(path.clone(), *end).is_none() {
                self.waiting.insert(path.clone());
            }
        }
        if self.in_step {
            let outcome = self.send(changes);
            if self.in_step {
                return outcome;
            }
        }
        self.reinstall()
    }

    /// New paths go last, in a call of their own, so that a refused one holds up no other job.
    fn send(&mut self, changes: Vec<PathChange>) -> Result<(), Error> {
        let (new, old): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|(path, _)| self.waiting.contains(path));
        self.in_step = false;
        if !old.is_empty() {
            self.backend.update(&self.layout, &old)?;
        }
        let outcome = if new.is_empty() { Ok(()) } else { self.backend.update(&self.layout, &new) };
        match &outcome {
            Ok(()) => {
                for (path, _) in &new {
                    self.waiting.remove(path);
                }
            }
            Err(Error::Offload(message)) => self.refusal.clone_from(message),
            Err(_) => return outcome,
        }
        self.in_step = true;
        outcome
    }

    /// Installs the layout again, assuming nothing about the kernel. Only the policy's paths stay.
    fn reinstall(&mut self) -> Result<(), Error> {
        let mut keep = self.backend.read_paths()?;
        keep.retain(|path, _| self.paths.contains_key(path));
        self.backend.install(&self.layout, &keep)?;
        self.counted.clear();
        self.waiting = self.paths.keys().filter(|path| !keep.contains_key(path)).cloned().collect();
        self.send(difference(&keep, &self.paths))
    }
}

fn admitted(layout: &Layout, mut paths: Paths) -> Paths {
    let now = SystemTime::now();
    paths.retain(|path, end| *end > now && layout.admits(path));
    paths
}

fn difference(old: &Paths, new: &Paths) -> Vec<PathChange> {
    let closed = old.keys().filter(|path| !new.contains_key(path)).map(|path| (path.clone(), None));
    let opened = new.iter().filter(|(path, end)| old.get(path) != Some(end));
    closed.chain(opened.map(|(path, end)| (path.clone(), Some(*end)))).collect()
}

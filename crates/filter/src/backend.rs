//! What a filter needs from the kernel.

use crate::{Drops, Error, Layout, PathChange, Paths};

/// One way to put a policy into the kernel. A [`Filter`](crate::Filter) drives it.
pub trait Backend: Send {
    /// Reads the paths that are in the kernel, whichever process put them there.
    fn read_paths(&mut self) -> Result<Paths, Error>;

    /// Replaces the layout, and leaves no port open meanwhile. Of the paths in the kernel, those in
    /// `keep` go on undisturbed, and the others end.
    fn install(&mut self, layout: &Layout, keep: &Paths) -> Result<(), Error>;

    /// Opens, renews and closes paths of the installed layout, each named once. After
    /// [`Error::Offload`] the other paths are as they were, and the call may be made again.
    fn update(&mut self, layout: &Layout, changes: &[PathChange]) -> Result<(), Error>;

    /// Reads the counters, which only grow until the next `install`, and catches up with ports
    /// that have come or gone.
    fn drops(&mut self, layout: &Layout) -> Result<Drops, Error>;

    /// Whether `drops` has found a port that only another `install` can put to use.
    fn is_outdated(&self) -> bool {
        false
    }

    /// Why some port of the installed layout carries nothing.
    fn last_error(&self) -> Option<Error> {
        None
    }

    /// Whether any process has put a layout in force.
    fn has_rules(&mut self) -> Result<bool, Error>;

    /// Removes every rule, which leaves the ports unguarded. Gives whether there was any.
    fn remove(&mut self) -> Result<bool, Error>;

    /// The commands that would put this policy into an empty kernel. None is run.
    fn render(&self, layout: &Layout, paths: &Paths) -> String;
}

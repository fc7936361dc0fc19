//! What a filter needs from the kernel.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::SystemTime;

use authkey_net::Interface;

use crate::{Drops, Error, Layout};

/// Leave for one port's host to exchange fabric traffic with one address, both ways.
///
/// Two guarded hosts need a path each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path {
    /// The guarded port.
    pub port: Interface,
    /// The address at the other end.
    pub peer: IpAddr,
}

/// Paths, each with the time at which it ends.
pub type Paths = BTreeMap<Path, SystemTime>;

/// A path and its new end, which may be sooner or later than the old one. None closes it now.
pub type PathChange = (Path, Option<SystemTime>);

/// One way to put a policy into the kernel. A [`Filter`](crate::Filter) drives it.
pub trait Backend: Send {
    /// Reads the paths that are in the kernel, whichever process put them there.
    fn live(&mut self) -> Result<Paths, Error>;

    /// Replaces the layout, with no moment open. Of the paths that are live, those in `keep` go on
    /// undisturbed, and the others end.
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

    /// Removes the rules of ended paths that the kernel can't end by itself. It needs no layout, so
    /// a timer can run it while the enforcer is dead.
    fn expire(&mut self) -> Result<(), Error>;

    /// Removes every rule, which leaves the ports unguarded.
    fn remove(&mut self) -> Result<(), Error>;

    /// The commands that would put this policy into an empty kernel. Touches nothing.
    fn render(&self, layout: &Layout, paths: &Paths) -> String;
}

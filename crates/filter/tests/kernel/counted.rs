//! Counts a back end's installations, each of which holds up every port's changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use authkey_filter::{Backend, Drops, Error, Layout, PathChange, Paths};

pub struct Counted(Box<dyn Backend>, Arc<AtomicUsize>);

impl Counted {
    pub fn wrap(backend: Box<dyn Backend>) -> (Box<dyn Backend>, Arc<AtomicUsize>) {
        let installs = Arc::<AtomicUsize>::default();
        (Box::new(Self(backend, installs.clone())), installs)
    }
}

impl Backend for Counted {
    fn read_paths(&mut self) -> Result<Paths, Error> {
        self.0.read_paths()
    }

    fn install(&mut self, layout: &Layout, keep: &Paths) -> Result<(), Error> {
        self.1.fetch_add(1, Ordering::Relaxed);
        self.0.install(layout, keep)
    }

    fn update(&mut self, layout: &Layout, changes: &[PathChange]) -> Result<(), Error> {
        self.0.update(layout, changes)
    }

    fn drops(&mut self, layout: &Layout) -> Result<Drops, Error> {
        self.0.drops(layout)
    }

    fn is_outdated(&self) -> bool {
        self.0.is_outdated()
    }

    fn last_error(&self) -> Option<Error> {
        self.0.last_error()
    }

    fn has_rules(&mut self) -> Result<bool, Error> {
        self.0.has_rules()
    }

    fn remove(&mut self) -> Result<bool, Error> {
        self.0.remove()
    }

    fn render(&self, layout: &Layout, paths: &Paths) -> String {
        self.0.render(layout, paths)
    }
}

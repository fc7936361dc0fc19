//! A back end that keeps what it is given, and outlives an enforcer as a kernel does.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use authkey_filter::{Backend, Drops, Error, Layout, Path, PathChange, Paths};
use authkey_net::Interface;

#[derive(Clone, Default)]
pub struct Kernel(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    pub layout: Option<Layout>,
    pub paths: Paths,
    pub drops: Drops,
    pub is_broken: bool,
    pub missing: Option<Interface>,
    /// Each path that was opened anew, or cut short, since this was last emptied.
    pub disruptions: Vec<String>,
    /// Each state that it has been in.
    pub history: Vec<(Layout, Vec<String>)>,
}

fn name(path: &Path) -> String {
    format!("{}>{}", path.port, path.peer).replace("192.0.2.", "")
}

impl State {
    fn forget_ended(&mut self) {
        self.paths.retain(|_, end| *end > SystemTime::now());
    }

    fn changed(&mut self) {
        let paths = self.paths.keys().map(name).collect();
        self.history.push((self.layout.clone().unwrap(), paths));
    }
}

impl Kernel {
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().unwrap();
        state.forget_ended();
        state
    }

    /// Its open paths, as in `p1>2 p1>3`.
    pub fn open(&self) -> String {
        self.state().paths.keys().map(name).collect::<Vec<_>>().join(" ")
    }

    /// The ports that have a host.
    pub fn bound(&self) -> String {
        let layout = self.state().layout.clone().expect("nothing is guarded");
        let bound = layout.ports().iter().filter(|port| !port.macs.is_empty());
        bound.map(|port| port.interface.to_string()).collect::<Vec<_>>().join(" ")
    }

    fn working(&self) -> Result<MutexGuard<'_, State>, Error> {
        Some(self.state())
            .filter(|state| !state.is_broken)
            .ok_or(Error::Offload("it is full".into()))
    }
}

impl Backend for Kernel {
    fn read_paths(&mut self) -> Result<Paths, Error> {
        Ok(self.working()?.paths.clone())
    }

    fn install(&mut self, layout: &Layout, keep: &Paths) -> Result<(), Error> {
        let mut state = self.working()?;
        let paths = std::mem::take(&mut state.paths).into_iter();
        let (kept, lost): (Paths, Paths) = paths.partition(|(path, _)| keep.contains_key(path));
        state.paths = kept;
        state.disruptions.extend(lost.keys().map(name));
        (state.layout, state.drops) = (Some(layout.clone()), Drops::default());
        state.changed();
        Ok(())
    }

    fn update(&mut self, _: &Layout, changes: &[PathChange]) -> Result<(), Error> {
        let mut state = self.working()?;
        for (path, end) in changes {
            let old = state.paths.remove(path);
            state.paths.extend(end.map(|end| (path.clone(), end)));
            if old.is_some() != end.is_some() {
                state.disruptions.push(name(path));
            }
        }
        state.changed();
        Ok(())
    }

    fn drops(&mut self, _: &Layout) -> Result<Drops, Error> {
        let drops = &mut self.working()?.drops;
        Ok(Drops { counts: drops.counts.clone(), peers: drops.peers.split_off(0) })
    }

    fn last_error(&self) -> Option<Error> {
        self.state().missing.clone().map(Error::Missing)
    }

    fn has_rules(&mut self) -> Result<bool, Error> {
        unreachable!("only a faulty configuration makes it ask")
    }

    fn remove(&mut self) -> Result<bool, Error> {
        unreachable!("a running enforcer never takes its rules away")
    }

    fn render(&self, _: &Layout, _: &Paths) -> String {
        unreachable!("only a dry run prints rules")
    }
}

//! Turns a layout and changes into scripts for `tc`, and remembers each path's handles.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use authkey_net::Interface;

use super::cookie::{Cookie, nanos};
use super::hook::{Hook, Rule};
use super::shortcuts::{Shortcuts, trap};
use super::{Offload, software};
use crate::tool::emit;
use crate::{Error, Layout, Path, PathChange, Paths};

/// Commands, in the order in which they must run.
#[derive(Default)]
pub(super) struct Scripts {
    pub(super) closing: String,
    /// If this fails the next is not run, so what the hardware refuses stays closed.
    pub(super) hardware: String,
    pub(super) software: String,
    /// The paths that had no rules before.
    new: Vec<Path>,
    /// For each line of `hardware`, the command that undoes it if its path is new.
    undo: Vec<String>,
}

/// One installation of a layout.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) generation: u32,
    pub(super) layout: Layout,
    offload: Offload,
    /// The first of each path's handles. Its rules have the next ones, in order.
    handles: HashMap<Path, u32>,
    next_handle: u32,
    /// The ports that were on no bridge, or have since left it or gone. No rule names them, and
    /// their addresses are still refused from the wire.
    unserved: BTreeSet<Interface>,
}

impl Plan {
    /// The scripts build the generation's chains, then lead each hook into them. Only the ports
    /// that `bridges` has get rules.
    pub(super) fn new(
        generation: u32,
        offload: &Offload,
        layout: &Layout,
        bridges: &BTreeMap<Interface, Interface>,
        paths: &Paths,
    ) -> Result<(Self, Scripts), Error> {
        let mut plan = Self {
            generation,
            layout: layout.clone(),
            offload: offload.clone(),
            handles: HashMap::new(),
            next_handle: 1,
            unserved: layout
                .interfaces()
                .filter(|port| !bridges.contains_key(port))
                .cloned()
                .collect(),
        };
        let mut scripts = Scripts::default();
        if offload.is_required() {
            scripts.hardware.extend(bridges.keys().chain(offload.uplink()).map(trap));
        }
        let allow_list = plan.allow_list();
        let first = plan.reserve(allow_list.len())?;
        for (rule, handle) in plan.numbered(allow_list, first) {
            put(&mut scripts, &rule, handle, None);
        }
        let ports = layout.ports().iter().enumerate();
        let ports = ports.filter(|(_, port)| bridges.contains_key(&port.interface));
        software::chains(&mut scripts.software, layout, ports.clone(), generation);
        for (path, end) in paths {
            plan.change(&mut scripts, path, Some(*end))?;
        }
        for bridge in BTreeSet::from_iter(bridges.values()) {
            let ports = ports.clone().filter(|(_, port)| bridges[&port.interface] == *bridge);
            software::guard_bridge(&mut scripts.software, bridge, ports, generation);
            software::open(&mut scripts.software, &Hook::ingress(bridge), generation);
        }
        for hook in bridges.keys().flat_map(Hook::both) {
            software::open(&mut scripts.software, &hook, generation);
        }
        Ok((plan, scripts))
    }

    pub(super) fn changes(&mut self, changes: &[PathChange]) -> Result<Scripts, Error> {
        let mut scripts = Scripts::default();
        for (path, end) in changes {
            self.change(&mut scripts, path, *end)?;
        }
        Ok(scripts)
    }

    /// The hardware refused `scripts` after so many `lines`. This forgets their new paths, and
    /// gives a script that removes the rules of those paths that were added.
    pub(super) fn roll_back(&mut self, scripts: &Scripts, lines: usize) -> String {
        for path in &scripts.new {
            self.handles.remove(path);
        }
        scripts.undo.iter().take(lines).map(String::as_str).collect()
    }

    pub(super) fn serves(&self, port: &Interface) -> bool {
        self.layout.port(port).is_some() && !self.unserved.contains(port)
    }

    /// Removes the paths' rules and the shortcuts that name a port. If it is gone, so are those
    /// that were on it.
    pub(super) fn withdraw(&mut self, port: &Interface, is_gone: bool) -> String {
        let Some(bound) = self.layout.port(port) else { return String::new() };
        let mut rules = self.numbered(self.allow_list(), 1);
        for (path, first) in &self.handles {
            if path.port == *port || bound.addresses.contains(&path.peer) {
                rules.extend(self.numbered(self.rules(path), *first));
            }
        }
        self.handles.retain(|path, _| path.port != *port);
        self.unserved.insert(port.clone());
        rules.retain(|(rule, _)| rule.devices().any(|device| device == port));
        rules.retain(|(rule, _)| !(is_gone && rule.hook.device == *port));
        rules.iter().map(|(rule, handle)| removal(rule, *handle)).collect()
    }

    /// Gives rules their handles, and leaves out those that name a port which isn't served.
    fn numbered(&self, rules: Vec<Rule>, first: u32) -> Vec<(Rule, u32)> {
        let is_served = |rule: &Rule| !rule.devices().any(|device| self.unserved.contains(device));
        rules.into_iter().zip(first..).filter(|(rule, _)| is_served(rule)).collect()
    }

    /// The allow-list's shortcuts, which take the first handles.
    fn allow_list(&self) -> Vec<Rule> {
        self.shortcuts().map_or_else(Vec::new, |all| all.allow_list())
    }

    fn rules(&self, path: &Path) -> Vec<Rule> {
        let layout = &self.layout;
        let Some(port) = layout.port(&path.port) else { return Vec::new() };
        let mut rules =
            self.shortcuts().map_or_else(Vec::new, |all| all.path(port, path.peer.into()));
        rules.extend(software::path(layout, port, path.peer, self.generation));
        rules
    }

    fn change(
        &mut self,
        scripts: &mut Scripts,
        path: &Path,
        end: Option<SystemTime>,
    ) -> Result<(), Error> {
        if !self.serves(&path.port) || !self.layout.admits(path) {
            return Ok(());
        }
        let rules = self.rules(path);
        // A gate whose time has already come would stay open until its next cycle.
        match (self.handles.remove(path), end.filter(|end| *end > SystemTime::now())) {
            (known, Some(end)) => {
                let first = known.map_or_else(|| self.reserve(rules.len()), Ok)?;
                self.handles.insert(path.clone(), first);
                scripts.new.extend(known.is_none().then(|| path.clone()));
                for (rule, handle) in self.numbered(rules, first) {
                    put(scripts, &rule, handle, Some(end));
                    if rule.redirect.is_some() {
                        scripts.undo.push(if known.is_none() {
                            removal(&rule, handle)
                        } else {
                            String::new()
                        });
                    }
                }
            }
            (Some(first), None) => {
                let rules = self.numbered(rules, first);
                scripts.closing.extend(rules.iter().map(|(rule, handle)| removal(rule, *handle)));
            }
            (None, None) => {}
        }
        Ok(())
    }

    /// Handles are not used twice. When they run out, the failure makes the filter install again.
    fn reserve(&mut self, count: usize) -> Result<u32, Error> {
        let first = self.next_handle;
        let next = u32::try_from(count).ok().and_then(|count| first.checked_add(count));
        let full =
            || Error::Invalid("the policy has more rules than tc can number; use fewer".into());
        self.next_handle = next.filter(|next| *next < 1 << 31).ok_or_else(full)?;
        Ok(first)
    }

    fn shortcuts(&self) -> Option<Shortcuts<'_>> {
        let flag = if self.offload.is_required() { "skip_sw" } else { "skip_hw" };
        self.offload.uplink().map(|uplink| Shortcuts { layout: &self.layout, uplink, flag })
    }
}

fn removal(Rule { hook, place, .. }: &Rule, handle: u32) -> String {
    format!("filter del {hook} {place} handle {handle} flower\n")
}

/// Adds a rule, or replaces it in one step.
fn put(scripts: &mut Scripts, rule: &Rule, handle: u32, end: Option<SystemTime>) {
    let Rule { hook, place, protocol, keys, redirect, .. } = rule;
    let (script, action) = match redirect {
        Some(device) => (&mut scripts.hardware, format!("mirred egress redirect dev {device}")),
        // A gate passes everything until its schedule starts, and this schedule is always closed.
        None => {
            let start = end.map_or(0, nanos);
            let gate = format!(
                "gate clockid REALTIME base-time {start}ns sched-entry close 1000000000ns pass"
            );
            (&mut scripts.software, gate)
        }
    };
    let cookie = end.map(|end| format!(" {}", Cookie::Path(end))).unwrap_or_default();
    emit!(
        script,
        "filter replace {hook} {place} handle {handle} protocol {protocol} flower {keys} \
         action {action}{cookie}"
    );
}

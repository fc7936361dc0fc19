//! Opens, renews and closes the filter's paths, so that each port reaches what the policy allows.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use authkey_authority_client::Client;
use authkey_filter::{Error, Filter, Layout, MAX_PATHS, Path, PathChange};
use authkey_net::Interface;

use crate::clock_offset::MAX_JITTER;
use crate::path_audit::PathAudit;
use crate::policy::PortAccess;

/// The most paths that are renewed in one call, during which a new policy has to wait.
const MAX_RENEWALS: usize = 512;
/// A path is renewed once the time that it has left is at most this many times what it would gain.
const RENEWAL_RATIO: u32 = 15;
/// In any case, it is renewed this long before its end.
const RENEWAL_MARGIN: Duration = Duration::from_secs(30);

pub(crate) struct PathSync {
    pub(crate) filter: Filter,
    /// What the audit trail says that each port may reach. Until a port has an entry, it keeps the
    /// paths that an earlier process left.
    audited: BTreeMap<Interface, Option<PortAccess>>,
    /// When the next of each port's paths is to be renewed.
    due: BTreeMap<Interface, SystemTime>,
    /// The ports that lack paths because the filter was full.
    incomplete: Vec<Interface>,
}

/// How a port's paths differ from what they should be.
#[derive(Default)]
struct Difference {
    /// The paths that must close, or end sooner.
    shortened: Vec<PathChange>,
    missing: Vec<PathChange>,
    /// The paths that must end later, each with the time at which to renew it.
    renewals: Vec<(SystemTime, PathChange)>,
}

impl PathSync {
    pub(crate) fn new(filter: Filter) -> Self {
        Self { filter, audited: [].into(), due: [].into(), incomplete: Vec::new() }
    }

    /// A port that `has_new_host` loses its paths before the new layout is in force.
    pub(crate) fn change_layout(
        &mut self,
        client: &Client,
        layout: Layout,
        has_new_host: impl Fn(&Interface) -> bool,
    ) -> Result<(), Error> {
        for port in client.config.enforcer.ports.iter().filter(|port| has_new_host(port)) {
            let audit = PathAudit { client, filter: &self.filter, port };
            match self.audited.insert(port.clone(), None) {
                Some(old) => audit.audit_closed(old.as_ref(), None),
                None => audit.audit_inherited(&self.compare(port, None).shortened),
            }
        }
        let mut paths = self.filter.paths().clone();
        paths.retain(|path, _| !has_new_host(&path.port));
        self.filter.replace(layout, paths)
    }

    /// Closes and opens paths, so that each port has its `access`, or without one reaches nothing.
    /// A path that can't be audited is not opened, and the next call tries again.
    pub(crate) fn enforce(
        &mut self,
        client: &Client,
        access: impl Fn(&Interface) -> Option<PortAccess>,
    ) -> Result<(), Error> {
        let mut all = Difference::default();
        let incomplete = std::mem::take(&mut self.incomplete);
        for port in &client.config.enforcer.ports {
            let audited = self.audited.get(port);
            let mut new = access(port);
            if audited == Some(&new) && !incomplete.contains(port) {
                continue;
            }
            let old = audited.and_then(Option::as_ref);
            let audit = PathAudit { client, filter: &self.filter, port };
            audit.audit_closed(old, new.as_ref());
            if let Some(new) = &mut new {
                audit.audit_opened(old, new);
            }
            let difference = self.compare(port, new.as_ref());
            if audited.is_none() {
                audit.audit_inherited(&difference.shortened);
            }
            self.audited.insert(port.clone(), new);
            self.schedule(port, &difference.renewals);
            all.shortened.extend(difference.shortened);
            all.missing.extend(difference.missing);
        }
        let shortening = self.filter.update(all.shortened);
        let room = MAX_PATHS.saturating_sub(self.filter.paths().len()).min(all.missing.len());
        self.incomplete.extend(all.missing.drain(room..).map(|(path, _)| path.port));
        self.incomplete.dedup();
        shortening.and(self.filter.update(all.missing))
    }

    pub(crate) fn is_full(&self) -> bool {
        !self.incomplete.is_empty()
    }

    pub(crate) fn has_renewals(&self, now: SystemTime) -> bool {
        self.due.values().any(|due| *due <= now)
    }

    /// Renews only some of the paths that are due, since one renewed grant can make many due.
    pub(crate) fn renew(&mut self, now: SystemTime) -> Result<(), Error> {
        let mut changes = Vec::new();
        let due = self.due.iter().filter(|(_, due)| **due <= now).map(|(port, _)| port.clone());
        for port in due.collect::<Vec<_>>() {
            let access = self.audited.get(&port).and_then(Option::as_ref);
            let Difference { missing, mut renewals, .. } = self.compare(&port, access);
            if !self.is_full() {
                // These paths ran out before they could be renewed.
                changes.extend(missing);
            }
            let room = MAX_RENEWALS.saturating_sub(changes.len());
            let due_now = renewals.extract_if(.., |(due, _)| *due <= now).take(room);
            changes.extend(due_now.map(|(_, change)| change));
            self.schedule(&port, &renewals);
            if changes.len() >= MAX_RENEWALS {
                break;
            }
        }
        self.filter.update(changes)
    }

    fn compare(&self, port: &Interface, access: Option<&PortAccess>) -> Difference {
        let mut wanted =
            access.map(|access| access.paths(port, self.filter.layout())).unwrap_or_default();
        let mut difference = Difference::default();
        let first = Path { port: port.clone(), peer: Ipv4Addr::UNSPECIFIED.into() };
        for (path, end) in
            self.filter.paths().range(first..).take_while(|(path, _)| path.port == *port)
        {
            let new = wanted.remove(path);
            match new.map(|new| new.duration_since(*end)) {
                Some(Ok(Duration::ZERO)) => {}
                Some(Ok(gain)) => {
                    let due =
                        end.checked_sub(gain.saturating_mul(RENEWAL_RATIO).max(RENEWAL_MARGIN));
                    let due = due.unwrap_or(SystemTime::UNIX_EPOCH);
                    difference.renewals.push((due, (path.clone(), new)));
                }
                // The ends that were read from the kernel are not exact.
                Some(Err(loss)) if loss.duration() <= MAX_JITTER => {}
                _ => difference.shortened.push((path.clone(), new)),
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

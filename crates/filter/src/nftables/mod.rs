//! The nftables back end: the policy is one table of the bridge family, changed in transactions.

mod fallback;
mod listing;
mod names;
mod render;

use std::time::SystemTime;

use self::fallback::Fallback;
use self::names::{DROP_SET, PORT_TABLE, TABLE, dropped_peer_set};
use crate::placement::Placement;
use crate::rules::Family;
use crate::tool::{self, emit};
use crate::{Backend, Direction, DropReason, Drops, Error, Layout, PathChange, Paths};

/// Guards ports of Linux bridges with `nft`. The kernel ends each path on time.
#[derive(Debug, Default)]
pub struct Nftables {
    /// The sum of the no-path counters when the dropped peers were last read.
    no_path_drops: u64,
    /// The placement that the ports' own table was last made for.
    placement: Option<Placement>,
    fallback: Option<Fallback>,
}

impl Nftables {
    /// The bridge's table names the ports, so only the ports' own table changes when they move.
    fn follow_ports(&mut self, layout: &Layout) -> Result<(), Error> {
        Placement::with_current(layout, |placement| {
            if self.placement.as_ref() == Some(placement) {
                return Ok(());
            }
            let old = tool::run("nft", &["list chains netdev"], "")?;
            let describe =
                |port| (port, placement.indexes[port], placement.bridged.contains_key(port));
            let install = |has_egress| {
                let rules = render::ports(placement.present().map(describe), has_egress);
                commit(&rules.script).map(|()| rules)
            };
            let rules = match install(true) {
                Err(Error::Refused(_, message)) if lacks_egress(&message) => install(false)?,
                outcome => outcome?,
            };
            commit(&rules.delete_others(PORT_TABLE, listing::table(&old, PORT_TABLE)))?;
            self.placement = Some(placement.clone());
            Ok(())
        })
    }
}

impl Backend for Nftables {
    fn read_paths(&mut self) -> Result<Paths, Error> {
        let now = SystemTime::now();
        listing::paths(&list_table()?, now)
    }

    fn install(&mut self, layout: &Layout, keep: &Paths) -> Result<(), Error> {
        let now = SystemTime::now();
        let table = list_table()?;
        let ended =
            listing::paths(&table, now)?.into_keys().filter(|path| !keep.contains_key(path));
        let ended: Vec<PathChange> = ended.map(|path| (path, None)).collect();
        let rules = render::layout(layout, &table);
        commit(&[rules.script.as_str(), &render::changes(&ended, now)].concat())?;
        self.no_path_drops = 0;
        Fallback::keep(&mut self.fallback, layout)?;
        commit(&rules.delete_others(TABLE, &table))?;
        self.placement = None;
        self.follow_ports(layout)
    }

    fn update(&mut self, _: &Layout, changes: &[PathChange]) -> Result<(), Error> {
        commit(&render::changes(changes, SystemTime::now()))
    }

    fn drops(&mut self, layout: &Layout) -> Result<Drops, Error> {
        // A table that was flushed keeps its sets and chains.
        let ports = tool::run("nft", &["--terse", "list ruleset netdev"], "")?;
        if !listing::table(&ports, PORT_TABLE).contains("drop\n") {
            self.placement.take_if(|placement| placement.present().next().is_some());
        }
        self.follow_ports(layout)?;
        Fallback::keep(&mut self.fallback, layout)?;
        if !has_entry_rule()? {
            return Err(Error::Invalid(format!(
                "the rules of the table {TABLE} are gone; let nothing else change it"
            )));
        }
        let mut drops = Drops::default();
        for (counter, packets) in listing::counts(&list_set(DROP_SET)?)? {
            drops.counts.extend(counter.kind(layout).map(|kind| (kind, packets)));
        }
        let no_path = drops.counts.iter().filter(|(kind, _)| kind.reason == DropReason::NoPath);
        let no_path_drops = no_path.map(|(_, packets)| packets).sum();
        if no_path_drops != self.no_path_drops {
            let mut flush = String::new();
            for set in Family::ALL.map(dropped_peer_set) {
                for (counter, peer) in listing::dropped_peers(&list_set(set)?, set)? {
                    drops.peers.extend(counter.kind(layout).map(|kind| (kind, peer)));
                }
                emit!(flush, "flush set {TABLE} {set}");
            }
            commit(&flush)?;
            self.no_path_drops = no_path_drops;
        }
        Ok(drops)
    }

    fn last_error(&self) -> Option<Error> {
        self.placement.as_ref()?.last_error().or_else(|| self.fallback.as_ref()?.last_error())
    }

    fn has_rules(&mut self) -> Result<bool, Error> {
        has_entry_rule()
    }

    fn remove(&mut self) -> Result<bool, Error> {
        self.fallback = None;
        let tables = tool::run("nft", &["list tables"], "")?;
        let is_ours = |line: &str| {
            line.strip_prefix("table ").is_some_and(|name| [TABLE, PORT_TABLE].contains(&name))
        };
        commit(&[TABLE, PORT_TABLE].map(render::delete).concat())
            .map(|()| tables.lines().any(is_ours))
    }

    fn render(&self, layout: &Layout, paths: &Paths) -> String {
        let paths = render::paths(paths, SystemTime::now());
        let ports = render::ports(layout.interfaces().map(|port| (port, 0, true)), true);
        render::layout(layout, "").script + &paths + &ports.script
    }
}

/// These are the errors that Linux before 5.16, and `nft` before 1.0.1, give for the egress hook.
fn lacks_egress(message: &str) -> bool {
    ["Operation not supported", "unknown chain hook"].iter().any(|words| message.contains(words))
}

/// Runs the script as one transaction.
fn commit(script: &str) -> Result<(), Error> {
    if !script.is_empty() {
        tool::run("nft", &["-f", "-"], script)?;
    }
    Ok(())
}

/// The text is empty if there is no table.
fn list_table() -> Result<String, Error> {
    let ruleset = tool::run("nft", &["list ruleset bridge"], "")?;
    Ok(listing::table(&ruleset, TABLE).to_owned())
}

/// To list the rule that every host's frames enter by, `nft` would fetch every path or every rule.
/// So this asks whether the map that only that rule uses could be deleted.
fn has_entry_rule() -> Result<bool, Error> {
    let map = render::port_map(Direction::FromHost);
    match tool::run("nft", &["--check", &format!("delete map {TABLE} {map}")], "") {
        Err(Error::Refused(_, message)) if message.contains("Device or resource busy") => Ok(true),
        Err(Error::Refused(_, message)) if message.contains("No such file or directory") => {
            Ok(false)
        }
        outcome => outcome.map(|_| false),
    }
}

/// Unlike most listings, this doesn't make `nft` fetch every path.
fn list_set(name: &str) -> Result<String, Error> {
    tool::run("nft", &[&format!("list set {TABLE} {name}")], "")
}

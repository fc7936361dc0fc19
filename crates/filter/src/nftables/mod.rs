//! The nftables back end: the policy is one table of the bridge family, changed in transactions.

mod listing;
mod render;

use std::time::SystemTime;

use crate::drops::Counter;
use crate::placement::Placement;
use crate::rules::Family;
use crate::tool::{self, emit};
use crate::{Backend, Direction, DropReason, DroppedPeer, Drops, Error, Layout, PathChange, Paths};

const TABLE: &str = "bridge authkey";
const PORT_TABLE: &str = "netdev authkey";
const DROPS: &str = "drops_v1";

/// The sets outlive the process, so a change to what they hold needs new names.
fn path_set(family: Family) -> &'static str {
    family.pick("paths4_v1", "paths6_v1")
}

fn stranger_set(family: Family) -> &'static str {
    family.pick("strangers4_v1", "strangers6_v1")
}

/// Guards ports of Linux bridges with `nft`. The kernel ends each path on time.
#[derive(Debug, Default)]
pub struct Nftables {
    /// The sum of the no-path counters when the strangers were last read.
    sampled_at: u64,
    /// What the ports' own table was last made for.
    placement: Option<Placement>,
}

impl Nftables {
    /// Touches nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bridge's table goes by name, so only the ports' own table has to follow them.
    fn follow(&mut self, layout: &Layout) -> Result<(), Error> {
        Placement::settle(layout, |placement| {
            if self.placement.as_ref() != Some(placement) {
                let old = tool::run("nft", &["list chains netdev"], "")?;
                let make = |has_egress| {
                    let seat = |it| (it, placement.indexes[it], placement.bridged.contains_key(it));
                    let rules = render::ports(placement.present().map(seat), has_egress);
                    commit(&rules.script).map(|()| rules)
                };
                let rules = match make(true) {
                    Err(Error::Refused(_, said)) if lacks_egress(&said) => make(false),
                    outcome => outcome,
                }?;
                commit(&rules.leftovers(PORT_TABLE, listing::table(&old, PORT_TABLE)))?;
                self.placement = Some(placement.clone());
            }
            Ok(())
        })
    }
}

impl Backend for Nftables {
    fn live(&mut self) -> Result<Paths, Error> {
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
        self.sampled_at = 0;
        commit(&rules.leftovers(TABLE, &table))?;
        self.placement = None;
        self.follow(layout)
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
        self.follow(layout)?;
        if !has_entry_rule()? {
            return Err(Error::Invalid(format!(
                "the rules of the table {TABLE} are gone; let nothing else change it"
            )));
        }
        let counts = listing::counts(&list_set(DROPS)?)?.into_iter();
        let counts: Vec<_> = counts.filter_map(|(id, packets)| id.read(layout, packets)).collect();
        let refused = counts.iter().filter(|count| count.reason == DropReason::NoPath);
        let refused = refused.map(|count| count.packets).sum();
        let dropped_peers =
            if refused == self.sampled_at { Vec::new() } else { take_strangers(layout)? };
        self.sampled_at = refused;
        Ok(Drops { counts, dropped_peers })
    }

    fn last_error(&self) -> Option<Error> {
        self.placement.as_ref()?.last_error()
    }

    fn expire(&mut self) -> Result<(), Error> {
        // Every element has its timeout in the kernel.
        Ok(())
    }

    fn remove(&mut self) -> Result<(), Error> {
        commit(&[TABLE, PORT_TABLE].map(render::delete).concat())
    }

    fn render(&self, layout: &Layout, paths: &Paths) -> String {
        let paths = render::paths(paths, SystemTime::now());
        let ports = render::ports(layout.interfaces().map(|port| (port, 0, true)), true);
        render::layout(layout, "").script + &paths + &ports.script
    }
}

/// What Linux before 5.16 says to the egress hook, and what `nft` before 1.0.1 does.
fn lacks_egress(said: &str) -> bool {
    ["Operation not supported", "unknown chain hook"].iter().any(|words| said.contains(words))
}

fn take_strangers(layout: &Layout) -> Result<Vec<DroppedPeer>, Error> {
    let (mut dropped_peers, mut flush) = (Vec::new(), String::new());
    for set in Family::ALL.map(stranger_set) {
        let named = |(id, peer): (Counter, _)| {
            id.read(layout, 0).map(|at| DroppedPeer {
                port: at.port,
                direction: at.direction,
                peer,
            })
        };
        dropped_peers
            .extend(listing::dropped_peers(&list_set(set)?, set)?.into_iter().filter_map(named));
        emit!(flush, "flush set {TABLE} {set}");
    }
    commit(&flush).map(|()| dropped_peers)
}

/// Runs the script as one transaction.
fn commit(script: &str) -> Result<(), Error> {
    if !script.is_empty() {
        tool::run("nft", &["-f", "-"], script)?;
    }
    Ok(())
}

/// Empty if there is no table.
fn list_table() -> Result<String, Error> {
    let ruleset = tool::run("nft", &["list ruleset bridge"], "")?;
    Ok(listing::table(&ruleset, TABLE).to_owned())
}

/// To list that rule, `nft` would fetch either every path or every rule. So this asks whether the
/// map that only it uses could be deleted.
fn has_entry_rule() -> Result<bool, Error> {
    let map = render::port_map(Direction::FromHost);
    match tool::run("nft", &["--check", &format!("delete map {TABLE} {map}")], "") {
        Err(Error::Refused(_, said)) if said.contains("Device or resource busy") => Ok(true),
        Err(Error::Refused(_, said)) if said.contains("No such file or directory") => Ok(false),
        outcome => outcome.map(|_| false),
    }
}

/// Unlike most listings, this doesn't make `nft` fetch every path.
fn list_set(name: &str) -> Result<String, Error> {
    tool::run("nft", &[&format!("list set {TABLE} {name}")], "")
}

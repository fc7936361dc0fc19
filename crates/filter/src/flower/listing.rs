//! Reads what `tc` lists. Its JSON is not well formed for every action, so this reads its text.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::SystemTime;

use authkey_net::Interface;

use super::cookie::Cookie;
use super::hook::{CHAINS_PER_GENERATION, Hook, TAGGED_PATH_PRIORITY};
use crate::drops::Counter;
use crate::tool::{self, emit, word_after};
use crate::{Error, Path, Paths};

#[derive(Default)]
pub(super) struct HookRules {
    /// The generation that our entry leads to, if the hook has our entry.
    pub(super) entry: Option<u32>,
    pub(super) chains: BTreeSet<u32>,
    /// Which of our priorities are in use in chain 0.
    pub(super) priorities: BTreeSet<u32>,
    pub(super) timed: Vec<TimedRule>,
}

/// One of a path's rules or shortcuts.
pub(super) struct TimedRule {
    pub(super) chain: u32,
    pub(super) priority: u32,
    pub(super) handle: u32,
    pub(super) end: SystemTime,
    destination: Option<IpAddr>,
}

#[derive(Default)]
pub(super) struct Listing {
    /// Both hooks of every interface that has a `clsact`.
    pub(super) hooks: BTreeMap<Hook, HookRules>,
    /// The interfaces that have an `ingress` qdisc in its place.
    pub(super) with_ingress_qdisc: BTreeSet<Interface>,
}

impl Listing {
    pub(super) fn read() -> Result<Self, Error> {
        Self::of(|_| true)
    }

    /// A device whose qdisc goes away meanwhile has no rules left, and is passed over.
    pub(super) fn of(is_wanted: impl Fn(&Interface) -> bool) -> Result<Self, Error> {
        let [mut devices, with_ingress_qdisc] =
            qdiscs()?.map(|all| all.into_iter().filter(&is_wanted).collect());
        loop {
            let error = match read_hooks(&devices) {
                Ok(hooks) => return Ok(Self { hooks, with_ingress_qdisc }),
                Err(error) => error,
            };
            let [left, _] = qdiscs()?;
            if devices.is_subset(&left) {
                return Err(error);
            }
            devices = &devices & &left;
        }
    }

    /// The hooks that have our entry.
    pub(super) fn ours(&self) -> impl Iterator<Item = (&Hook, &HookRules)> {
        self.hooks.iter().filter(|(_, found)| found.entry.is_some())
    }

    /// A generation that has left no chain and no entry.
    pub(super) fn unused_generation(&self) -> u32 {
        let chains = self.hooks.values().flat_map(|found| &found.chains);
        let mut used: BTreeSet<_> = chains.map(|chain| chain / CHAINS_PER_GENERATION).collect();
        used.extend(self.hooks.values().filter_map(|found| found.entry));
        (1..).find(|generation| !used.contains(generation)).unwrap_or(1)
    }

    /// Removes our rules in chain 0 up to this priority.
    pub(super) fn clear(&self, script: &mut String, last: u32) {
        for (hook, found) in self.ours() {
            for priority in found.priorities.range(..=last) {
                emit!(script, "filter del {hook} prio {priority}");
            }
        }
    }

    /// The paths in the chains that are in force.
    pub(super) fn paths(&self) -> Paths {
        let mut paths = Paths::new();
        for (hook, found) in self.ours().filter(|(hook, _)| !hook.egress) {
            let in_force = |rule: &&TimedRule| {
                rule.chain != 0 && Some(rule.chain / CHAINS_PER_GENERATION) == found.entry
            };
            paths.extend(found.timed.iter().filter(in_force).filter_map(|rule| {
                Some((Path { port: hook.device.clone(), peer: rule.destination? }, rule.end))
            }));
        }
        paths
    }
}

impl HookRules {
    /// `answers` has the listing of the chains, and then that of each priority from 1.
    fn parse(answers: &[String]) -> Self {
        let chains = answers[0].lines().filter(|line| line.starts_with("chain "));
        let chains = chains.filter_map(|line| line.split_whitespace().last()?.parse().ok());
        let mut found = Self { chains: chains.collect(), ..Self::default() };
        for (priority, answer) in (1..).zip(&answers[1..]) {
            for rule in answer.split("\nfilter ").skip(1) {
                found.add_rule(priority, rule);
            }
        }
        found
    }

    /// Gives `None` for a rule with no cookie of ours, such as the line that heads each priority.
    fn add_rule(&mut self, priority: u32, rule: &str) -> Option<()> {
        let chain = word_after(rule, "chain")?.parse().ok()?;
        if chain == 0 {
            self.priorities.insert(priority);
        }
        match Cookie::find(rule)? {
            Cookie::Entry(generation) => self.entry = Some(generation),
            Cookie::Path(end) => {
                let handle = word_after(rule, "handle")?.strip_prefix("0x")?;
                let handle = u32::from_str_radix(handle, 16).ok()?;
                let destination = word_after(rule, "dst_ip").and_then(|word| word.parse().ok());
                self.timed.push(TimedRule { chain, priority, handle, end, destination });
            }
            Cookie::Drop(..) => {}
        }
        Some(())
    }
}

/// The counters of one generation's rules, which also show how many of its rules are left.
#[derive(Default)]
pub(super) struct Counters {
    /// How many hooks lead to it.
    pub(super) entries: usize,
    /// The counts include those that are zero.
    pub(super) counts: BTreeMap<Counter, u64>,
}

impl Counters {
    pub(super) fn read(generation: u32) -> Result<Self, Error> {
        let listing = tool::run("tc", &["-stats", "actions", "list", "action", "gact"], "")?;
        let mut counters = Self::default();
        for action in listing.split("action order ") {
            match Cookie::find(action) {
                Some(Cookie::Entry(of)) if of == generation => counters.entries += 1,
                Some(Cookie::Drop(of, counter)) if of == generation => {
                    let packets =
                        word_after(action, "bytes").and_then(|word| word.parse::<u64>().ok());
                    *counters.counts.entry(counter).or_default() += packets
                        .ok_or_else(|| Error::Listing("tc", "an action has no count".into()))?;
                }
                _ => {}
            }
        }
        Ok(counters)
    }
}

/// The interfaces that have a `clsact`, and those that have an `ingress` qdisc.
fn qdiscs() -> Result<[BTreeSet<Interface>; 2], Error> {
    let listing = tool::run("tc", &["qdisc", "show"], "")?;
    Ok(["clsact", "ingress"].map(|qdisc| {
        let lines = listing.lines().filter(|line| word_after(line, "qdisc") == Some(qdisc));
        lines.filter_map(|line| word_after(line, "dev")?.parse().ok()).collect()
    }))
}

fn read_hooks(devices: &BTreeSet<Interface>) -> Result<BTreeMap<Hook, HookRules>, Error> {
    let hooks = Vec::from_iter(devices.iter().flat_map(Hook::both));
    let questions = hooks.iter().flat_map(|hook| {
        let rules = (1..=TAGGED_PATH_PRIORITY).map(move |n| format!("filter show {hook} prio {n}"));
        [format!("chain show {hook}")].into_iter().chain(rules).map(move |ask| (hook, ask))
    });
    let answers = ask_each(questions.collect())?;
    let found = answers.chunks(1 + TAGGED_PATH_PRIORITY as usize).map(HookRules::parse);
    Ok(hooks.into_iter().zip(found).collect())
}

/// Runs the commands for all the devices in one `tc`. Its answers don't name the device, so each
/// is set off by the listing of a qdisc.
fn ask_each(questions: Vec<(&Hook, String)>) -> Result<Vec<String>, Error> {
    if questions.is_empty() {
        return Ok(Vec::new());
    }
    let mut script = String::new();
    for (hook, command) in &questions {
        emit!(script, "qdisc show dev {}\n{command}", hook.device);
    }
    let listing = tool::run("tc", &["-batch", "-"], &script)?;
    let answers: Vec<String> = listing.split("qdisc clsact ").skip(1).map(String::from).collect();
    if answers.len() != questions.len() {
        return Err(Error::Listing("tc", "a qdisc went away meanwhile".into()));
    }
    Ok(answers)
}

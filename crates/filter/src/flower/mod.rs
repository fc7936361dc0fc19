//! The tc back end: the whole policy in software, and shortcuts past it for a NIC to offload.
//!
//! tc has no transactions. So a layout is built in chains that nothing leads to, and then each
//! hook's one entry rule is replaced.

mod batch;
mod cookie;
mod hook;
mod keys;
mod listing;
mod plan;
mod shortcuts;
mod software;

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem};

use authkey_net::Interface;
use rustix::thread::{MembarrierCommand, membarrier};

use self::batch::{batch, failed_line};
use self::hook::{Hook, TRAP_PRIORITY};
use self::listing::{Counters, Listing, TimedRule};
use self::plan::{Plan, Scripts};
pub use self::shortcuts::Offload;
use crate::links::Links;
use crate::placement::Placement;
use crate::tool::{self, emit};
use crate::{Backend, DropKind, DropReason, Drops, Error, Layout, PathChange, Paths};

/// A port that joins a bridge takes a new installation, which holds up the other ports' changes and
/// interrupts their shortcuts. A host may be able to bring that about, so it is done at most this
/// often.
const REJOIN_INTERVAL: Duration = Duration::from_secs(60);

/// Guards ports of Linux bridges with `tc`. It owns the `clsact` of each port, of its bridge and
/// of the uplink. The kernel ends each path on time, but not its shortcuts.
#[derive(Debug)]
pub struct Flower {
    offload: Offload,
    /// Where the ports were at the last reading.
    placement: Placement,
    plan: Option<Plan>,
    /// When the layout was last installed for the sake of a port that had joined a bridge.
    rejoined: Option<Instant>,
}

impl Flower {
    pub fn new(offload: Offload) -> Self {
        Self { offload, placement: Placement::default(), plan: None, rejoined: None }
    }

    /// Marks these devices as ours, and closes those of the ports that weren't yet.
    fn claim(
        &self,
        script: &mut String,
        listing: &Listing,
        ports: &[&Interface],
        others: &[&Interface],
    ) {
        for device in ports.iter().chain(others) {
            // Open vSwitch leaves such a qdisc, which takes the place of a `clsact`.
            if listing.with_ingress_qdisc.contains(device) {
                emit!(script, "qdisc del dev {device} ingress");
            }
            if !listing.hooks.contains_key(&Hook::ingress(device)) {
                emit!(script, "qdisc add dev {device} clsact");
            }
            for hook in Hook::both(device) {
                let found = listing.hooks.get(&hook);
                if found.is_some_and(|found| found.entry.is_some()) {
                    continue;
                }
                if found.is_some_and(|found| found.chains.contains(&0)) {
                    emit!(script, "filter del {hook} chain 0");
                }
                if ports.contains(device) {
                    software::entry(script, &hook, 0, "drop");
                } else if !hook.egress {
                    software::entry(script, &hook, 0, "pass");
                }
            }
        }
    }

    fn batch(&self, script: &str) -> Result<(), Error> {
        batch(script, &self.placement.indexes)
    }

    fn batch_for_hardware(&self, script: &str) -> Result<(), Error> {
        self.batch(script).map_err(|error| match error {
            Error::Refused(_, message) => Error::Offload(message),
            error => error,
        })
    }

    fn run(&self, scripts: &Scripts) -> Result<(), Error> {
        if scripts.hardware.is_empty() {
            return self.batch(&[scripts.closing.as_str(), &scripts.software].concat());
        }
        self.batch(&scripts.closing)?;
        self.batch_for_hardware(&scripts.hardware)?;
        self.batch(&scripts.software)
    }

    /// Lets nothing through these ports, in the kernel or in the NIC.
    fn close(&self, ports: &[&Interface]) -> Result<(), Error> {
        if ports.is_empty() {
            return Ok(());
        }
        let listing = Listing::of(|device| ports.contains(&device))?;
        let mut script = String::new();
        self.claim(&mut script, &listing, ports, &[]);
        for hook in ports.iter().flat_map(|port| Hook::both(port)) {
            software::entry(&mut script, &hook, 0, "drop");
        }
        // A port that was recreated during an installation has shortcuts that no plan knows of.
        listing.clear(&mut script, TRAP_PRIORITY - 1);
        self.batch(&script)?;
        // Each port is tried. One that is on no bridge may refuse, as nothing forwards for it.
        let mut outcome = Ok(());
        for port in ports.iter().filter(|_| self.offload.is_required()) {
            let trapped = self.batch_for_hardware(&shortcuts::trap(port));
            if self.placement.bridged.contains_key(port) {
                outcome = outcome.and(trapped);
            }
        }
        outcome
    }

    /// Closes the ports that have moved or were recreated, and leaves the others' rules alone.
    fn follow_ports(&mut self, layout: &Layout) -> Result<(), Error> {
        let now = Placement::read(layout, self.offload.is_required())?;
        if self.placement == now {
            return Ok(());
        }
        // The plan is taken out, because after a failure here it would not match the kernel.
        let mut plan = self.plan.take().ok_or_else(not_installed)?;
        let old = mem::replace(&mut self.placement, now);
        let now = &self.placement;
        let is_recreated = |port| old.indexes.get(port) != now.indexes.get(port);
        let has_moved = |port: &&Interface| old.attachment(port) != now.attachment(port);
        for port in layout.interfaces().filter(has_moved) {
            let script = plan.withdraw(port, is_recreated(port));
            if is_recreated(port) {
                // These rules can match nothing now, and some may never have been added.
                let _ = tool::run("tc", &["-force", "-batch", "-"], &script);
            } else {
                batch(&script, &old.indexes)?;
            }
        }
        let ports =
            Vec::from_iter(now.present().filter(|port| has_moved(port) || is_recreated(port)));
        // The filter must not mistake this error for the refusal of a path.
        self.close(&ports).map_err(|error| Error::Invalid(error.to_string()))?;
        self.plan = Some(plan);
        Ok(())
    }

    /// A port that is on a bridge, and closed until the next installation.
    fn waiting_port(&self) -> Option<&Interface> {
        let plan = self.plan.as_ref()?;
        self.placement.bridged.keys().find(|port| !plan.serves(port))
    }

    fn build(&mut self, layout: &Layout, keep: &Paths) -> Result<(), Error> {
        let Placement { bridged, misplaced, .. } = &self.placement;
        let listing = Listing::read()?;
        let mut script = String::new();
        self.claim(&mut script, &listing, &Vec::from_iter(self.placement.present()), &[]);
        self.batch(&script)?;
        self.close(&Vec::from_iter(misplaced.keys()))?;
        let listing = &if misplaced.is_empty() { listing } else { Listing::read()? };

        let uplink = self.offload.uplink();
        if let Some(uplink) = uplink.filter(|uplink| layout.port(uplink).is_some()) {
            return Err(Error::Invalid(format!(
                "{uplink} is both the uplink and a guarded port; make it one of them"
            )));
        }
        let others = Vec::from_iter(BTreeSet::from_iter(bridged.values().chain(uplink)));
        let (plan, mut scripts) =
            Plan::new(listing.unused_generation(), &self.offload, layout, bridged, keep)?;
        self.claim(&mut scripts.closing, listing, &[], &others);
        // Until the new shortcuts are in, their traffic goes through software.
        listing.clear(&mut scripts.closing, TRAP_PRIORITY - u32::from(self.offload.is_required()));
        self.run(&scripts)?;
        self.plan = Some(plan);
        // A frame that is still in the old chains would pass if the next one were gone. This waits
        // for every such frame. Under `nohz_full` it fails, which leaves the time `tc` takes to
        // start.
        let _ = membarrier(MembarrierCommand::Global);

        let mut unused = String::new();
        for (hook, found) in listing.ours() {
            if layout.port(&hook.device).is_some() || others.contains(&&hook.device) {
                for chain in found.chains.range(1..) {
                    emit!(unused, "filter del {hook} chain {chain}");
                }
            } else if !hook.egress {
                emit!(unused, "qdisc del dev {} clsact", hook.device);
            }
        }
        self.batch(&unused)
    }
}

impl Backend for Flower {
    fn read_paths(&mut self) -> Result<Paths, Error> {
        Ok(Listing::read()?.paths())
    }

    fn install(&mut self, layout: &Layout, keep: &Paths) -> Result<(), Error> {
        if self.is_outdated() {
            self.rejoined = Some(Instant::now());
        }
        self.plan = None;
        let built = Placement::read(layout, self.offload.is_required()).and_then(|placement| {
            self.placement = placement;
            self.build(layout, keep)
        });
        if built.is_err() && self.plan.is_none() {
            // The old rules may allow what the new layout doesn't.
            let listing = Listing::read()?;
            let mut script = String::new();
            let is_claimed = |port: &&Interface| listing.hooks.contains_key(&Hook::ingress(port));
            let closed = self.close(&Vec::from_iter(layout.interfaces().filter(is_claimed)));
            Listing::read()?.clear(&mut script, TRAP_PRIORITY - 1);
            self.batch(&script).and(closed)?;
        }
        built
    }

    fn update(&mut self, layout: &Layout, changes: &[PathChange]) -> Result<(), Error> {
        self.follow_ports(layout)?;
        let scripts = self.plan.as_mut().ok_or_else(not_installed)?.changes(changes)?;
        let outcome = self.run(&scripts);
        if let (Err(Error::Offload(message)), Some(plan)) = (&outcome, &mut self.plan) {
            let taken =
                failed_line(message).ok_or_else(|| Error::Refused("tc", message.clone()))?;
            batch(&plan.roll_back(&scripts, taken), &self.placement.indexes)?;
        }
        outcome
    }

    fn drops(&mut self, layout: &Layout) -> Result<Drops, Error> {
        let plan = self.plan.as_ref().ok_or_else(not_installed)?;
        let counters = Counters::read(plan.generation)?;
        let mut drops = Drops::default();
        for (counter, packets) in counters.counts {
            drops.counts.extend(counter.kind(&plan.layout).map(|kind| (kind, packets)));
        }
        // This comes second, so that a port which vanished meanwhile isn't mistaken for lost rules.
        self.follow_ports(layout)?;
        let plan = self.plan.as_ref().ok_or_else(not_installed)?;
        let served = || self.placement.bridged.iter().filter(|(port, _)| plan.serves(port));
        let bridges = BTreeSet::from_iter(served().map(|(_, bridge)| bridge)).len();
        // Each side of each port has a counter for this reason, so a missing one shows lost rules.
        let is_side = |kind: &&DropKind| kind.reason == DropReason::Mac && plan.serves(&kind.port);
        let sides = 2 * served().count();
        if drops.counts.keys().filter(is_side).count() < sides || counters.entries < sides + bridges
        {
            return Err(not_installed());
        }
        Ok(drops)
    }

    fn is_outdated(&self) -> bool {
        self.waiting_port().is_some()
            && self.rejoined.is_none_or(|last| last.elapsed() >= REJOIN_INTERVAL)
    }

    fn last_error(&self) -> Option<Error> {
        self.placement.last_error().or_else(|| {
            let port = self.waiting_port()?;
            Some(Error::Invalid(format!(
                "{port} has joined its bridge, and stays closed until {} s after the last port \
                 did; wait, or restart the enforcer",
                REJOIN_INTERVAL.as_secs()
            )))
        })
    }

    fn has_rules(&mut self) -> Result<bool, Error> {
        Ok(Listing::read()?.ours().next().is_some())
    }

    fn remove(&mut self) -> Result<bool, Error> {
        self.plan = None;
        let known = Links::read()?.indexes();
        let mut script = String::new();
        for (hook, _) in Listing::read()?.ours().filter(|(hook, _)| !hook.egress) {
            emit!(script, "qdisc del dev {} clsact", hook.device);
        }
        batch(&script, &known).map(|()| !script.is_empty())
    }

    /// The ports' bridge is called `BRIDGE`, since only the kernel knows its name.
    fn render(&self, layout: &Layout, paths: &Paths) -> String {
        let rendered = "BRIDGE".parse().map_err(Error::from).and_then(|bridge: Interface| {
            let ports: Vec<_> = layout.interfaces().collect();
            let others: Vec<_> = self.offload.uplink().into_iter().chain([&bridge]).collect();
            let mut script = String::new();
            self.claim(&mut script, &Listing::default(), &ports, &others);
            let bridged = ports.iter().map(|&port| (port.clone(), bridge.clone())).collect();
            let (_, scripts) = Plan::new(1, &self.offload, layout, &bridged, paths)?;
            Ok(script + &scripts.hardware + &scripts.software)
        });
        rendered.unwrap_or_else(|error| format!("# {error}\n"))
    }
}

/// Removes the rules of ended paths, since the kernel doesn't end shortcuts by itself. This needs
/// no layout, so a timer can run it while the enforcer is dead.
pub fn remove_expired_rules() -> Result<(), Error> {
    let remove = || {
        let known = Links::read()?.indexes();
        let mut script = String::new();
        for (hook, found) in Listing::read()?.ours() {
            for TimedRule { chain, priority, handle, end, .. } in &found.timed {
                if *end <= SystemTime::now() {
                    emit!(
                        script,
                        "filter del {hook} chain {chain} prio {priority} handle {handle} flower"
                    );
                }
            }
        }
        batch(&script, &known)
    };
    // A running enforcer may have removed a rule first, so a failure gets a second try.
    match remove().or_else(|_| remove()) {
        // A machine that uses nftables need not have `tc`.
        Err(Error::Run(_, why)) if why.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn not_installed() -> Error {
    Error::Invalid(
        "the ports' tc rules are not all in place; let nothing else change their qdiscs".into(),
    )
}

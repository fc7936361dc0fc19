//! The tc back end: the whole policy in software, and shortcuts past it for a NIC to offload.
//!
//! tc has no transactions. So a layout is built in chains that nothing leads to, and then each
//! hook's one entry rule is replaced.

mod batch;
mod cookie;
mod keys;
mod plan;
mod shortcuts;
mod slot;
mod software;
mod survey;

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};
use std::{io, mem};

use authkey_net::Interface;
use rustix::thread::{MembarrierCommand, membarrier};

use self::batch::{batch, failed_line};
use self::plan::{Plan, Scripts};
use self::slot::{Hook, TRAP_PRIORITY};
use self::survey::{Census, Survey, Timed};
use crate::links::Links;
use crate::placement::Placement;
use crate::tool::{self, emit};
use crate::{Backend, DropReason, Drops, Error, Layout, PathChange, Paths};

/// A port that joins a bridge takes a new installation, which holds up the other ports' orders and
/// interrupts their shortcuts. A host may be able to bring that about, so it is done this seldom.
const REJOIN_PAUSE: Duration = Duration::from_secs(60);

/// Whether allowed traffic is forwarded by the NIC.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Offload {
    /// The kernel judges, and the bridge forwards, every frame.
    Off,
    /// The NIC must take every shortcut (`skip_sw`).
    Required {
        /// The representor of the wire.
        uplink: Interface,
    },
    /// The kernel runs the same shortcuts, so that they can be tried with no such NIC.
    Rehearsed {
        /// The bridge's port to the wire.
        uplink: Interface,
    },
}

impl Offload {
    fn is_required(&self) -> bool {
        matches!(self, Self::Required { .. })
    }

    fn uplink(&self) -> Option<&Interface> {
        match self {
            Self::Off => None,
            Self::Required { uplink } | Self::Rehearsed { uplink } => Some(uplink),
        }
    }
}

/// Guards ports of Linux bridges with `tc`. It owns the `clsact` of each port, of its bridge and
/// of the uplink. The kernel ends each path on time, but not its shortcuts.
#[derive(Debug)]
pub struct Flower {
    offload: Offload,
    /// As it was last seen.
    placement: Placement,
    plan: Option<Plan>,
    /// When the layout was last installed for the sake of a port that had joined a bridge.
    rejoined: Option<Instant>,
}

impl Flower {
    /// Touches nothing yet.
    pub fn new(offload: Offload) -> Self {
        Self { offload, placement: Placement::default(), plan: None, rejoined: None }
    }

    /// Marks these devices as ours, and closes those of the ports that weren't yet.
    fn claim(
        &self,
        script: &mut String,
        survey: &Survey,
        ports: &[&Interface],
        others: &[&Interface],
    ) {
        for device in ports.iter().chain(others) {
            // Open vSwitch leaves such a qdisc, which takes the place of a `clsact`.
            if survey.taken.contains(device) {
                emit!(script, "qdisc del dev {device} ingress");
            }
            if !survey.hooks.contains_key(&Hook::ingress(device)) {
                emit!(script, "qdisc add dev {device} clsact");
            }
            for hook in Hook::both(device) {
                let found = survey.hooks.get(&hook);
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
            Error::Refused(_, said) => Error::Offload(said),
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
        let (survey, mut script) = (Survey::of(|device| ports.contains(&device))?, String::new());
        self.claim(&mut script, &survey, ports, &[]);
        ports.iter().for_each(|port| software::close(&mut script, port));
        // A port that was made anew during an installation has shortcuts that no plan knows of.
        survey.clear(&mut script, TRAP_PRIORITY - 1);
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

    /// Closes the ports that have moved or were made anew, and leaves the others' rules alone.
    fn follow(&mut self, layout: &Layout) -> Result<(), Error> {
        let now = Placement::read(layout, self.offload.is_required())?;
        if self.placement == now {
            return Ok(());
        }
        // After a failure here, it would no longer know what the kernel holds.
        let mut plan = self.plan.take().ok_or_else(not_installed)?;
        let old = mem::replace(&mut self.placement, now);
        let now = &self.placement;
        let is_remade = |port| old.indexes.get(port) != now.indexes.get(port);
        let has_moved = |port: &&Interface| old.seat(port) != now.seat(port);
        for port in layout.interfaces().filter(has_moved) {
            let script = plan.withdraw(port, is_remade(port));
            match is_remade(port) {
                // These can match nothing now, and may have been passed over as the port went.
                true => drop(tool::run("tc", &["-force", "-batch", "-"], &script)),
                false => batch(&script, &old.indexes)?,
            }
        }
        let ports = Vec::from_iter(now.present().filter(|it| has_moved(it) || is_remade(it)));
        // Whoever made the call must not take this for the refusal of a path.
        self.close(&ports).map_err(|error| Error::Invalid(error.to_string()))?;
        self.plan = Some(plan);
        Ok(())
    }

    /// A port that is on a bridge, and closed until the next installation.
    fn newcomer(&self) -> Option<&Interface> {
        let plan = self.plan.as_ref()?;
        self.placement.bridged.keys().find(|port| !plan.serves(port))
    }

    fn build(&mut self, layout: &Layout, keep: &Paths) -> Result<(), Error> {
        let Placement { bridged, misplaced, .. } = &self.placement;
        let (survey, mut script) = (Survey::take()?, String::new());
        self.claim(&mut script, &survey, &Vec::from_iter(self.placement.present()), &[]);
        self.batch(&script)?;
        self.close(&Vec::from_iter(misplaced.keys()))?;
        let survey = &if misplaced.is_empty() { survey } else { Survey::take()? };

        let uplink = self.offload.uplink();
        if let Some(uplink) = uplink.filter(|uplink| layout.port(uplink).is_some()) {
            return Err(Error::Invalid(format!(
                "{uplink} is both the uplink and a guarded port; make it one of them"
            )));
        }
        let others = Vec::from_iter(BTreeSet::from_iter(bridged.values().chain(uplink)));
        let (plan, mut scripts) =
            Plan::new(survey.unused_generation(), &self.offload, layout, bridged, keep)?;
        self.claim(&mut scripts.closing, survey, &[], &others);
        // Until the new shortcuts are in, their traffic goes through software.
        survey.clear(&mut scripts.closing, TRAP_PRIORITY - u32::from(self.offload.is_required()));
        self.run(&scripts)?;
        self.plan = Some(plan);
        // A frame that is still in the old chains would pass if the next one were gone. This waits
        // for every such frame. Under `nohz_full` it fails, which leaves the time `tc` takes to start.
        let _ = membarrier(MembarrierCommand::Global);

        let mut unused = String::new();
        for (hook, found) in survey.ours() {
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
    fn live(&mut self) -> Result<Paths, Error> {
        Ok(Survey::take()?.paths())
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
            let (survey, mut script) = (Survey::take()?, String::new());
            let is_claimed = |port: &&Interface| survey.hooks.contains_key(&Hook::ingress(port));
            let closed = self.close(&Vec::from_iter(layout.interfaces().filter(is_claimed)));
            Survey::take()?.clear(&mut script, TRAP_PRIORITY - 1);
            self.batch(&script).and(closed)?;
        }
        built
    }

    fn update(&mut self, layout: &Layout, changes: &[PathChange]) -> Result<(), Error> {
        self.follow(layout)?;
        let scripts = self.plan.as_mut().ok_or_else(not_installed)?.changes(changes)?;
        let outcome = self.run(&scripts);
        if let (Err(Error::Offload(said)), Some(plan)) = (&outcome, &mut self.plan) {
            let taken = failed_line(said).ok_or_else(|| Error::Refused("tc", said.clone()))?;
            batch(&plan.take_back(&scripts, taken), &self.placement.indexes)?;
        }
        outcome
    }

    fn drops(&mut self, layout: &Layout) -> Result<Drops, Error> {
        let plan = self.plan.as_ref().ok_or_else(not_installed)?;
        let Census { entries, counts } = Census::take(plan.generation)?;
        let mut counts: Vec<_> =
            counts.into_iter().filter_map(|(id, count)| id.read(&plan.layout, count)).collect();
        // After the census, so that a port which went meanwhile isn't taken for lost rules.
        self.follow(layout)?;
        let plan = self.plan.as_ref().ok_or_else(not_installed)?;
        let served = || self.placement.bridged.iter().filter(|(port, _)| plan.serves(port));
        let bridges = BTreeSet::from_iter(served().map(|(_, bridge)| bridge)).len();
        // Each side of each port has a rule for this reason.
        let sides =
            counts.iter().filter(|it| it.reason == DropReason::Mac && plan.serves(&it.port));
        let expected = 2 * served().count();
        if sides.count() < expected || entries < expected + bridges {
            return Err(not_installed());
        }
        counts.retain(|count| count.packets > 0);
        Ok(Drops { counts, dropped_peers: Vec::new() })
    }

    fn is_outdated(&self) -> bool {
        self.newcomer().is_some() && self.rejoined.is_none_or(|last| last.elapsed() >= REJOIN_PAUSE)
    }

    fn last_error(&self) -> Option<Error> {
        self.placement.last_error().or_else(|| {
            let port = self.newcomer()?;
            Some(Error::Invalid(format!(
                "{port} has joined its bridge, and stays closed until {} s after the last port \
                 did; wait, or restart the enforcer",
                REJOIN_PAUSE.as_secs()
            )))
        })
    }

    fn expire(&mut self) -> Result<(), Error> {
        let sweep = || {
            let known = Links::read()?.indexes();
            let (survey, now) = (Survey::take()?, SystemTime::now());
            let mut script = String::new();
            for (hook, found) in survey.ours() {
                for rule in found.timed.iter().filter(|rule| rule.end <= now) {
                    let Timed { chain, priority, handle, .. } = rule;
                    emit!(
                        script,
                        "filter del {hook} chain {chain} prio {priority} handle {handle} flower"
                    );
                }
            }
            batch(&script, &known)
        };
        // A live enforcer may have removed one first.
        match sweep().or_else(|_| sweep()) {
            // A machine that uses nftables need not have `tc`.
            Err(Error::Run(_, why))
                if why.kind() == io::ErrorKind::NotFound && self.offload == Offload::Off =>
            {
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn remove(&mut self) -> Result<(), Error> {
        self.plan = None;
        let (known, mut script) = (Links::read()?.indexes(), String::new());
        for (hook, _) in Survey::take()?.ours().filter(|(hook, _)| !hook.egress) {
            emit!(script, "qdisc del dev {} clsact", hook.device);
        }
        batch(&script, &known)
    }

    /// The ports' bridge is called `BRIDGE`, since only the kernel knows its name.
    fn render(&self, layout: &Layout, paths: &Paths) -> String {
        let rendered = "BRIDGE".parse().map_err(Error::from).and_then(|bridge: Interface| {
            let ports: Vec<_> = layout.interfaces().collect();
            let others: Vec<_> = self.offload.uplink().into_iter().chain([&bridge]).collect();
            let mut script = String::new();
            self.claim(&mut script, &Survey::default(), &ports, &others);
            let bridged = ports.iter().map(|&port| (port.clone(), bridge.clone())).collect();
            let (_, scripts) = Plan::new(1, &self.offload, layout, &bridged, paths)?;
            Ok(script + &scripts.hardware + &scripts.software)
        });
        rendered.unwrap_or_else(|error| format!("# {error}\n"))
    }
}

fn not_installed() -> Error {
    Error::Invalid(
        "the ports' tc rules are not all in place; let nothing else change their qdiscs".into(),
    )
}

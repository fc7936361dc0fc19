//! What happens with the passing of time.

use std::mem;
use std::time::Duration;

use authkey_audit::Event;
use authkey_io::lock;
use authkey_proto::{CLOCK_JITTER, CLOCK_SKEW, Clock};
use tracing::warn;

use super::Desk;
use crate::books::jobs::{Change, Changes, Facts};
use crate::store::Batch;
use crate::{CLOCK_FILE, Error};

/// How long the nodes of a job that has ended may still report that it used the provider.
const LAST_WORD: Duration = Duration::from_secs(60);

impl Desk {
    pub(crate) fn sweep(&self) -> Result<(), Error> {
        self.sweep_clock();
        self.sweep_jobs().and(self.sweep_keys())
    }

    /// A forward step of the wall clock may make up for time that the kernel didn't count, as in a
    /// paused virtual machine. It is taken over once that can end no job, or at once if the clock
    /// started so far behind that a running job has yet to begin.
    fn sweep_clock(&self) {
        self.clock.checkpoint();
        let now = self.clock.now();
        let step = self.clock.wall().duration_since(now).unwrap_or_default();
        if step > CLOCK_JITTER {
            let books = self.books();
            let mut running = books.jobs.all.values().filter(|job| job.runs()).peekable();
            if running.peek().is_none() || running.any(|job| job.facts.since > now + CLOCK_SKEW) {
                self.clock.advance_to_wall();
                warn!(
                    "the cluster's time moved {:.1} s forward, to this host's wall clock. If that \
                     clock is wrong: set it, stop the authority while no job runs, and remove {:?}",
                    step.as_secs_f64(),
                    self.config.authority.state.join(CLOCK_FILE),
                );
            }
        }
    }

    fn sweep_jobs(&self) -> Result<(), Error> {
        let (mut books, now) = (self.books(), self.clock.now());
        mem::take(&mut books.newsroom.postponed).iter().for_each(|job| books.tell_of(job));
        let (mut changes, mut closed, mut stale) = (Changes::new(), Vec::new(), Vec::new());
        let last_word = LAST_WORD.min(self.lease() / 2);
        for (name, job) in &books.jobs.all {
            let facts = &job.facts;
            // A node that leaves by itself has said all that it has to.
            let all_spoke = !facts.own && job.absent.len() == job.seats.len();
            let mut change =
                |facts| changes.insert(name.clone(), Change { facts, ..Change::of(job) });
            match facts.ended {
                None if facts.until <= now => {
                    drop(change(Facts { ended: Some(now), ..facts.clone() }))
                }
                Some(ended)
                    if !facts.closed && (facts.used || all_spoke || ended + last_word <= now) =>
                {
                    change(Facts { closed: true, ..facts.clone() });
                    closed.push(name.clone());
                }
                // Once its last grant has expired, no node needs telling of its old seats.
                Some(ended) if facts.closed && ended.max(facts.until) + self.lease() <= now => {
                    stale.push(name.clone())
                }
                _ => {}
            }
        }
        // Recorded first: after a crash it is better said twice than never.
        closed.iter().for_each(|name| self.close(name, &books.jobs.all[name]));
        books.set_jobs(changes, Batch::default())?;
        books.forget_jobs(stale)
    }

    fn sweep_keys(&self) -> Result<(), Error> {
        let _rotating = lock(&self.rotating);
        let keyring = self.books().keyring.clone();
        let Some(next) = keyring.advance(self.clock.now()).transpose()? else { return Ok(()) };
        let stage = match next.rotation() {
            Some(_) => "the new key signs",
            None => "the old key is no longer trusted",
        };
        self.set_keyring(next)?;
        self.note(self.record(Event::Admin).detailed(stage));
        Ok(())
    }
}

//! Keeps memory and the database in step.
//!
//! A change is decided between [`State::begin`] and [`State::commit`], while no other instance writes.

use std::mem;
use std::time::{Duration, Instant};

use authkey_cluster::wire::Revision;
use authkey_proto::Clock;
use rusqlite::ErrorCode;
use tracing::{error, info};

use super::{State, load_contents};
use crate::error::{Error, Result};
use crate::model::{Change, Contents, Recovery, Stamp, add_recent};
use crate::store::News;

const SETTLE_INTERVAL: Duration = Duration::from_secs(60);

impl State {
    /// Applies the changes that other instances have made.
    pub fn catch_up(&mut self) -> Result<()> {
        self.age_stamps();
        if !self.store.is_shared() && !self.is_incomplete {
            return Ok(());
        }
        let began = Instant::now();
        let outcome = self.read_news();
        self.note_contact(outcome.map(|()| began))
    }

    /// Keeps other instances from writing, and catches up.
    pub fn begin(&mut self) -> Result<()> {
        if !self.store.is_shared() {
            return Ok(());
        }
        // Catching up unlocks if it has to begin a recovery.
        while !self.store.is_locked() {
            if let Err(error) = self.store.lock() {
                return self.note_contact(Err(error));
            }
            self.catch_up()?;
        }
        Ok(())
    }

    /// Stores `changes`, applies them, and lets other instances write again.
    pub fn commit(&mut self, changes: Vec<Change>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        self.begin()?;
        let stamp = self.next_stamp();
        self.write(&changes, stamp)?;
        self.apply(changes, stamp)
    }

    /// The same for changes that take rights away, which a full disk must not stop. They may use the
    /// space that was set aside. An instance that has its database to itself applies them even if
    /// that fails, and [`check_stored`](Self::check_stored) then says so.
    pub fn commit_revocation(&mut self, changes: Vec<Change>) -> Result<()> {
        self.begin()?;
        self.commit_urgently(changes, self.next_stamp())
    }

    fn commit_urgently(&mut self, changes: Vec<Change>, stamp: Stamp) -> Result<()> {
        let before = self.stamp.revision;
        let mut outcome = self.write(&changes, stamp);
        if outcome.is_err() && self.store.release_reserve() {
            self.begin()?;
            // Otherwise another instance has written in between, and the changes are out of date.
            if self.stamp.revision == before {
                outcome = self.write(&changes, stamp);
            }
        }
        // A change that breaks a constraint could never be stored, and would hold up every later one.
        let is_disks_fault = |error: &rusqlite::Error| {
            error.sqlite_error_code() != Some(ErrorCode::ConstraintViolation)
        };
        if matches!(&outcome, Err(Error::Sqlite(error)) if is_disks_fault(error)) {
            self.unstored.extend(changes.iter().cloned());
            outcome = Ok(());
        }
        outcome.and_then(|()| self.apply(changes, stamp))
    }

    pub fn check_stored(&self) -> Result<()> {
        match &self.write_failure {
            Some(why) if !self.unstored.is_empty() => Err(Error::Invalid(format!(
                "the revocation is in force, but will be stored only once this is mended: {why}"
            ))),
            _ => Ok(()),
        }
    }

    /// After a failure, tries whether changes can be stored again.
    pub fn retry_write(&mut self) -> Result<()> {
        if self.write_failure.is_none() {
            return Ok(());
        }
        self.begin()?;
        let stamp = self.next_stamp();
        self.write(&[], stamp)?;
        self.apply(Vec::new(), stamp)
    }

    /// Begins a new generation, because the database had `lost` and has gone back to `kept`.
    pub fn begin_recovery(
        &mut self,
        kept: Stamp,
        lost: Revision,
        mut changes: Vec<Change>,
    ) -> Result<()> {
        let cause = "the database had lost its latest changes".into();
        changes.push(Change::Recovery(Recovery { cause, kept, began: None }));
        let revision = self.stamp.next_generation(lost, self.clock.wall());
        self.commit_urgently(changes, Stamp { revision, ..self.next_stamp() })
    }

    /// The stamp that the next change will have.
    pub fn next_stamp(&self) -> Stamp {
        let revision = Revision { serial: self.stamp.revision.serial + 1, ..self.stamp.revision };
        Stamp { revision, time: self.clock.now(), wall: self.clock.wall() }
    }

    fn write(&mut self, changes: &[Change], stamp: Stamp) -> Result<()> {
        let outcome = if self.unstored.is_empty() {
            self.store.commit(changes, stamp)
        } else {
            self.store.commit(&[&self.unstored, changes].concat(), stamp)
        };
        let failure = outcome.as_ref().err().map(ToString::to_string);
        match (mem::replace(&mut self.write_failure, failure.clone()), failure) {
            (Some(_), None) => {
                info!("the authority can store changes again");
                self.writable_since = stamp.time;
                self.unstored.clear();
            }
            (old, Some(why)) if old.as_ref() != Some(&why) => error!("{why}"),
            _ => {}
        }
        outcome
    }

    fn note_contact(&mut self, outcome: Result<Instant>) -> Result<()> {
        if self.availability.check().is_err() {
            self.writable_since = self.clock.now();
        }
        self.availability.set(outcome.as_ref().copied().map_err(ToString::to_string));
        outcome.map(drop)
    }

    fn read_news(&mut self) -> Result<()> {
        let news =
            if self.is_incomplete { News::Reload } else { self.store.news_since(self.stamp)? };
        if let News::Changes(changes, stamp) = news {
            return self.apply(changes, stamp);
        }
        let contents = load_contents(&mut self.store)?;
        self.take_contents(contents, matches!(news, News::Diverged))
    }

    /// A stamp from a minute or two ago, or else the one that the database had when it was read. A
    /// database that has silently lost changes is taken to have kept those up to this one.
    pub fn settled_stamp(&self) -> Stamp {
        self.earlier_stamps[0].1
    }

    fn age_stamps(&mut self) {
        let now = self.clock.now();
        let [_, (taken, newer)] = self.earlier_stamps;
        if taken + SETTLE_INTERVAL <= now {
            self.earlier_stamps = [(taken, newer), (now, self.stamp)];
        }
    }

    /// Replaces what memory holds. If the database has gone back, this begins a recovery.
    pub(super) fn take_contents(
        &mut self,
        mut contents: Contents,
        has_diverged: bool,
    ) -> Result<()> {
        let known = self.stamp.revision;
        let has_gone_back =
            |now: Revision| now < known || (has_diverged && now.generation == known.generation);
        if has_gone_back(contents.stamp.revision) && !self.store.is_locked() {
            // Another instance may be the first to notice.
            self.store.lock()?;
            contents = load_contents(&mut self.store)?;
        }
        let stamp = contents.stamp;
        let old = mem::take(&mut self.records);
        self.apply(contents.into_changes(), stamp)?;
        self.records.boot_policy_began = old.boot_policy_began;
        let settled = self.settled_stamp();
        self.earlier_stamps = [(self.clock.now(), stamp); 2];
        self.watchers.notify_all();
        if !has_gone_back(stamp.revision) {
            return Ok(());
        }
        let kept = if has_diverged { settled } else { stamp };
        let mut recent = self.records.recent_revocations.to_vec();
        let lost = old.recent_revocations.iter().filter(|entry| {
            kept.revision <= entry.0 && !self.records.recent_revocations.contains(entry)
        });
        add_recent(&mut recent, lost.cloned());
        self.begin_recovery(kept, known, vec![Change::RecentRevocations(recent)]).inspect_err(
            |_| {
                self.stamp.revision = known;
                self.is_incomplete = true;
            },
        )
    }
}

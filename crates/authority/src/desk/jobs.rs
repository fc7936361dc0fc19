//! How jobs start, last and end: by the scheduler's word, their user's, and their nodes'.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::MutexGuard;
use std::time::{Duration, Instant, SystemTime};

use authkey_audit::{Event, Record};
use authkey_cluster::NodeList;
use authkey_cluster::wire::{JobAttempt, JobComponent, NodeReport, Response, SchedulerRequest};
use authkey_proto::DenyReason::{Malformed, NoGrant};
use authkey_proto::{Clock, JobId, NodeName};

use super::{Desk, Visit};
use crate::Error;
use crate::books::Books;
use crate::books::jobs::{Change, Changes, Facts, Job, Seat};
use crate::error::ensure;
use crate::store::Batch;

/// The most jobs of one user's own that run, and that are remembered.
const MAX_OWN: usize = 64;
const MAX_REMEMBERED: usize = 4096;
/// The most runs that hold one such job in its life.
const MAX_HOLDS: usize = 256;
/// How many more names such a job may list than there are nodes, since names may repeat.
const SPARE_NAMES: usize = 1024;
/// How long a job that is finishing is kept for its last messages. One host can stall its end.
const LONGEST_FINISH: Duration = Duration::from_secs(600);

/// A user, their name for a job, and the run that holds it.
type Hold<'a> = (u32, &'a JobId, u32);

/// Word that one number of a job has these nodes.
struct Booking<'a> {
    uid: u32,
    own: bool,
    attempt: JobAttempt,
    nodes: &'a BTreeSet<NodeName>,
    /// If the job has ended, this is a new run whatever its number says.
    is_start: bool,
}

impl Desk {
    pub(super) fn answer_scheduler(
        &self,
        visit: &mut Visit,
        request: SchedulerRequest,
    ) -> Result<Response, Error> {
        let mut changes = Changes::new();
        match request {
            SchedulerRequest::BeginReconcile => {
                visit.survey_began = Some(Instant::now());
                return Ok(Response::Lease(self.lease()));
            }
            SchedulerRequest::Start(part) => {
                let mut books = self.books();
                self.take_part(&books, &mut changes, &part, true)?;
                books.set_jobs(changes, Batch::default())?;
                let job = books.jobs.all.get_mut(&scheduled(part.job));
                job.ok_or(Malformed)?.announced = Some(Instant::now());
            }
            SchedulerRequest::Reconcile(parts) => {
                let began = visit.survey_began.take().ok_or(Malformed)?;
                self.survey(&mut self.books(), began, &parts)?;
            }
        }
        Ok(Response::Done)
    }

    fn survey(
        &self,
        books: &mut Books,
        began: Instant,
        parts: &[JobComponent],
    ) -> Result<(), Error> {
        let (mut changes, now) = (Changes::new(), self.clock.now());
        let is_newer = |job: &Job| job.announced.is_some_and(|announced| began <= announced);
        let running = parts.iter().filter(|part| part.nodes.is_some());
        let running: BTreeSet<_> = running.map(|part| part.job).collect();
        for part in parts {
            if let Some(job) = books.jobs.all.get_mut(&scheduled(part.job)) {
                let is_finishing = !running.contains(&part.job) && !is_newer(job);
                job.finishing = is_finishing.then(|| job.finishing.unwrap_or(now));
            }
        }
        let mut failure = Ok(());
        for part in parts {
            if !books.jobs.all.get(&scheduled(part.job)).is_some_and(is_newer) {
                // One job that can't start must not keep the others from being renewed or ended.
                failure = failure.and(self.take_part(books, &mut changes, part, false));
            }
        }
        let listed: BTreeSet<_> = parts.iter().map(|part| part.attempt.id).collect();
        let reconciled =
            books.jobs.all.iter().filter(|(_, it)| !it.facts.own && it.runs() && !is_newer(it));
        for (name, job) in reconciled {
            for id in job.facts.runs.keys().filter(|id| !listed.contains(id)) {
                let change = changes.entry(name.clone()).or_insert_with(|| Change::of(job));
                match change.facts.runs.keys().any(|other| listed.contains(other)) {
                    true => vacate(change, job, *id, job.seats.keys(), now),
                    false => change.facts.ended = Some(now),
                }
            }
        }
        books.set_jobs(changes, Batch::default())?;
        books.reconciled = Some(now);
        failure
    }

    fn take_part(
        &self,
        books: &Books,
        changes: &mut Changes,
        part: &JobComponent,
        is_start: bool,
    ) -> Result<(), Error> {
        let name = scheduled(part.job);
        let Some(nodes) = &part.nodes else {
            if let Some(job) = books.jobs.all.get(&name).filter(|job| job.runs()) {
                let change = changes.entry(name).or_insert_with(|| Change::of(job));
                let until = self.clock.now() + self.lease();
                let limit = job.finishing.map(|since| since + LONGEST_FINISH);
                change.facts.until = limit.map_or(until, |limit| limit.min(until));
            }
            return Ok(());
        };
        let hosts: NodeList = nodes.parse()?;
        let booking = Booking {
            uid: part.uid,
            own: false,
            attempt: part.attempt,
            nodes: hosts.names(),
            is_start,
        };
        self.book(books, changes, name, booking)
    }

    /// Starts or renews a job. Within one run, a node that has left doesn't come back.
    fn book(
        &self,
        books: &Books,
        changes: &mut Changes,
        name: JobId,
        Booking { uid, own, attempt, nodes, is_start }: Booking<'_>,
    ) -> Result<(), Error> {
        let (job, now) = (books.jobs.all.get(&name), self.clock.now());
        let known = changes.get(&name).map(|it| &it.facts).or(job.map(|it| &it.facts));
        let goes_on = known.is_some_and(|it| {
            let is_requeued = it.runs.get(&attempt.id).is_some_and(|run| *run != attempt.run);
            it.uid == uid && !is_requeued && !(is_start && it.ended.is_some())
        });
        if !goes_on {
            let record = Record { job: Some(name.clone()), uid, ..self.record(Event::JobStart) };
            self.permit(record.detailed(format_args!("{} nodes", nodes.len())))?;
            job.filter(|job| !job.facts.closed).inspect(|job| self.close(&name, job));
            let runs = BTreeMap::new();
            let facts = Facts {
                uid,
                own,
                runs,
                since: now,
                until: now,
                ended: None,
                used: false,
                closed: false,
            };
            // The last run's grants may be live still, so its nodes stay on record as absent.
            let emptied = |(node, seat): (&NodeName, &Seat)| {
                let is_back = books.nodes.get(node).is_some_and(|it| it.enrolment.is_some());
                (node.clone(), Seat { attempts: BTreeMap::new(), ousted: seat.ousted && !is_back })
            };
            let seats = job.iter().flat_map(|job| &job.seats).map(emptied).collect();
            changes.insert(name.clone(), Change { facts, seats });
        }
        let change = match (changes.entry(name), job) {
            (entry, Some(job)) => entry.or_insert_with(|| Change::of(job)),
            (std::collections::btree_map::Entry::Occupied(entry), None) => entry.into_mut(),
            (_, None) => return Err(NoGrant.into()),
        };
        change.facts.runs.insert(attempt.id, attempt.run);
        for node in nodes {
            change.seat(job, node).attempts.entry(attempt.id).or_insert(true);
        }
        if let Some(job) = job {
            vacate(change, job, attempt.id, job.seats.keys().filter(|it| !nodes.contains(it)), now);
        }
        // A job that ended only because nobody spoke for it in time carries on.
        if change.seats.values().any(|seat| seat.absence().is_none()) {
            (change.facts.until, change.facts.ended) = (now + self.lease(), None);
            change.facts.closed = false;
        }
        Ok(())
    }

    pub(super) fn hold(
        &self,
        mut books: MutexGuard<'_, Books>,
        visit: &mut Visit,
        here: &NodeName,
        (uid, name, run_id): Hold<'_>,
        others: &str,
    ) -> Result<Response, Error> {
        // The prefix keeps a user from taking the name of a job that some key lists.
        let name: JobId = format!("u{uid}.{name}").parse().map_err(|_| {
            Error::Invalid(format!(
                "with `u{uid}.` in front the job's name is too long; shorten it"
            ))
        })?;
        visit.concern = Some((Some(name.clone()), uid));
        books.users.check(uid, here)?;
        // A user writes the list, and all else waits while it is expanded.
        let hosts = NodeList::within(&format!("{here},{others}"), books.nodes.len() + SPARE_NAMES)?;
        for node in hosts.names() {
            books.users.check(uid, node)?;
            ensure!(
                books.nodes.get(node).is_some_and(|it| it.enrolment.is_some()),
                "{node} is not an enrolled node; name hosts as `authkey node list` does"
            );
        }
        if books.policy.is_revoked(uid, &name, self.clock.now()) {
            return Err(authkey_proto::DenyReason::JobRevoked.into());
        }
        let running = books.jobs.all.get(&name).filter(|job| job.runs());
        let theirs = books.jobs.all.values().filter(|job| job.facts.own && job.facts.uid == uid);
        let has_room = match running {
            Some(job) => job.facts.runs.len() < MAX_HOLDS || job.facts.runs.contains_key(&run_id),
            None => {
                theirs.clone().count() < MAX_REMEMBERED
                    && theirs.filter(|it| it.runs()).count() < MAX_OWN
            }
        };
        ensure!(has_room, "you have too many jobs of your own, or runs of this one; let some end");
        let (mut changes, attempt) = (Changes::new(), JobAttempt { id: run_id, run: 0 });
        let booking = Booking { uid, own: true, attempt, nodes: hosts.names(), is_start: true };
        self.book(&books, &mut changes, name.clone(), booking)?;
        books.set_jobs(changes, Batch::default())?;
        Ok(Response::UserJobRegistered(name, self.lease()))
    }

    pub(super) fn release(
        &self,
        mut books: MutexGuard<'_, Books>,
        visit: &mut Visit,
        here: &NodeName,
        (uid, name, run_id): Hold<'_>,
    ) -> Result<Response, Error> {
        visit.concern = Some((Some(name.clone()), uid));
        let job = books.jobs.all.get(name).filter(|it| it.facts.own && it.facts.uid == uid);
        let job = job.filter(|job| job.seats.contains_key(here)).ok_or(NoGrant)?;
        let (mut change, used) = (Change::of(job), job.facts.used);
        vacate(&mut change, job, run_id, job.seats.keys(), self.clock.now());
        books.set_jobs([(name.clone(), change)].into(), Batch::default())?;
        Ok(Response::Used(used))
    }

    /// A node speaks only of its own seats.
    pub(super) fn take_report(
        &self,
        mut books: MutexGuard<'_, Books>,
        visit: &Visit,
        node: &NodeName,
        NodeReport { used, finished, head }: NodeReport,
    ) -> Result<Response, Error> {
        let (mut changes, mut batch, now) = (Changes::new(), Batch::default(), self.clock.now());
        for (name, job) in books.jobs.on(node) {
            let mut change = Change::of(job);
            change.facts.used |= used.contains(name);
            for attempt in job.slots_on(node).intersection(&finished) {
                vacate(&mut change, job, attempt.id, [node].into_iter(), now);
            }
            changes.insert(name.clone(), change);
        }
        if let Some(head) = head.filter(|head| head.is_well_formed())
            && let Some(odd) = books.add_head(node, head, now, &mut batch)?
        {
            self.note(self.record_of(Event::AuditGap, visit).detailed(odd));
        }
        books.set_jobs(changes, batch)?;
        Ok(Response::Done)
    }

    /// Audits the end of a job's run.
    pub(super) fn close(&self, name: &JobId, job: &Job) {
        let record =
            |event| Record { job: Some(name.clone()), uid: job.facts.uid, ..self.record(event) };
        self.note(record(Event::JobEnd));
        let nodes = job.seats.values().filter(|seat| !seat.attempts.is_empty()).count();
        if nodes > 1 && !job.facts.used {
            self.note(record(Event::Unprotected).detailed(format_args!("{nodes} nodes")));
        }
    }
}

/// Takes the number `id` from `nodes`. A job that is left with no node has ended.
fn vacate<'a>(
    change: &mut Change,
    job: &Job,
    id: u32,
    nodes: impl Iterator<Item = &'a NodeName>,
    now: SystemTime,
) {
    for node in nodes {
        change.seat(Some(job), node).attempts.entry(id).and_modify(|held| *held = false);
    }
    let is_seated = change.seats.values().any(|seat| seat.absence().is_none())
        || job.nodes().any(|node| !change.seats.contains_key(node));
    if !is_seated {
        change.facts.ended.get_or_insert(now);
    }
}

/// The name of the scheduler's job of this number.
fn scheduled(number: u32) -> JobId {
    number.to_string().parse().expect("digits name a job")
}

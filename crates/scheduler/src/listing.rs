//! Gathers the evidence by which the authority renews and ends jobs.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use authkey_cluster::wire::{JobListing, JobState};

use crate::interface::{Error, Scheduler};

/// The most jobs that are looked up one by one in a round, which bounds the load on the scheduler.
const MAX_LOOKUPS: usize = 64;
/// No further job is looked up after this long, so that the others are still renewed in time.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Lists the running jobs that want grants, and those in `followed`. A followed job that the scheduler's
/// list lacks is looked up by itself. If there are many, `round` chooses which.
pub fn gather(
    scheduler: &dyn Scheduler,
    followed: &[u32],
    round: usize,
) -> Result<JobListing, Error> {
    let mut listing = JobListing { components: scheduler.list_jobs()?, ..JobListing::default() };
    let mut listed: HashSet<_> = listing.components.iter().map(|job| job.attempt.id).collect();
    let missing: Vec<_> = followed.iter().filter(|number| !listed.contains(number)).collect();
    let first = round.wrapping_mul(MAX_LOOKUPS) % missing.len().max(1);
    let began = Instant::now();
    for &&number in missing.iter().cycle().skip(first).take(missing.len().min(MAX_LOOKUPS)) {
        match scheduler.look_up(number) {
            Ok(Some(mut found)) => {
                found.retain(|component| listed.insert(component.attempt.id));
                listing.components.extend(found);
            }
            Ok(None) => listing.forgotten.push(number),
            // Users choose some of these numbers, so none may keep the other jobs from being renewed.
            Err(_) => {}
        }
        if began.elapsed() > LOOKUP_TIMEOUT {
            break;
        }
    }
    let followed: HashSet<_> = followed.iter().collect();
    listing.components.retain(|component| {
        let is_running = matches!(component.state, JobState::Running(_));
        (component.wants_grants && is_running) || followed.contains(&component.attempt.id)
    });
    Ok(listing)
}

#[cfg(test)]
mod tests {
    use authkey_cluster::wire::{JobAttempt, JobComponent};

    use super::*;

    /// It lists jobs 1 to 3, hides job 4 from its list, says nothing of job 5, fails on job 0, and has
    /// no others.
    #[derive(Debug)]
    struct Queue;

    fn component(id: u32, state: JobState, wants_grants: bool) -> JobComponent {
        JobComponent { job: id, attempt: JobAttempt { id, run: 0 }, uid: 1, state, wants_grants }
    }

    fn running(id: u32, wants_grants: bool) -> JobComponent {
        component(id, JobState::Running("n1".into()), wants_grants)
    }

    impl Scheduler for Queue {
        fn list_jobs(&self) -> Result<Vec<JobComponent>, Error> {
            Ok(vec![running(1, true), running(2, false), component(3, JobState::NotRunning, true)])
        }

        fn look_up(&self, number: u32) -> Result<Option<Vec<JobComponent>>, Error> {
            Ok(match number {
                0 => return Err(Error("invalid".into())),
                4 => Some(vec![running(4, true)]),
                5 => Some(Vec::new()),
                _ => None,
            })
        }

        fn is_starting(&self, _: u32) -> Result<bool, Error> {
            unreachable!()
        }

        fn requeue(&self, _: u32, _: bool) -> Result<(), Error> {
            unreachable!()
        }
    }

    #[test]
    fn only_a_job_that_the_scheduler_denies_having_is_forgotten() {
        let numbers = |followed: &[u32]| {
            let listing = gather(&Queue, followed, 0).unwrap();
            (Vec::from_iter(listing.components.iter().map(|job| job.job)), listing.forgotten)
        };
        assert_eq!(numbers(&[]), (vec![1], vec![]));
        assert_eq!(numbers(&[0, 1, 2, 3, 4, 5, 6]), (vec![1, 2, 3, 4], vec![6]));
    }

    #[test]
    fn every_missing_job_gets_its_turn() {
        let followed = Vec::from_iter(100..100 + 2 * MAX_LOOKUPS as u32);
        let rounds = [0, 1].map(|round| gather(&Queue, &followed, round).unwrap().forgotten);
        assert_eq!((rounds[0].len(), rounds.concat()), (MAX_LOOKUPS, followed));
    }
}

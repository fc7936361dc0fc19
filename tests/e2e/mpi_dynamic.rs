//! MPI jobs that grow, meet other jobs, and lose their rights under traffic.

mod launch;

use std::time::{Duration, Instant};

use authkey_audit::{Event, Record};
use authkey_proto::shared::SharedKey;
use authkey_proto::{DenyReason, Method};

use self::launch::{Mpi, Rounds, Running};
use crate::support::*;

/// Runs `test` for all three libraries at once, each on a site of its own.
fn each_mpi(test: impl Fn(&Site, &str) + Sync) {
    let _turn = take_turn();
    at_once(["openmpi4", "openmpi5", "mpich"], |library| test(&Site::new(), library));
}

fn authkey(site: &Site, words: &str) -> String {
    let mut command = Job::bare().env("AUTHKEY_HOME", site.home()).command(built("authkey"));
    run(command.args(words.split(' '))).succeeded().stdout
}

/// A key for the jobs `sim` and `viewer`.
fn shared_key(site: &Site) -> SharedKey {
    authkey(site, "key create --job sim --job viewer").trim().parse().unwrap()
}

fn under(site: &Site, name: &str, key: SharedKey) -> Job {
    site.run(&["--job", name, "--key", &key.to_string()])
}

/// The records of `event` that concern a peer in the job `name`.
fn concerning(job: &Job, event: Event, name: &str) -> Vec<Record> {
    let mut records = job.records(event);
    records.retain(|record| record.peer_job.as_ref().is_some_and(|job| job.as_str() == name));
    records
}

/// Two ranks of `sim` that wait in `MPI_Comm_accept`.
struct AcceptingJob<'a> {
    mpi: &'a Mpi,
    job: Job,
    ranks: Running,
    port: String,
    rounds: Rounds,
}

impl<'a> AcceptingJob<'a> {
    fn start(site: &Site, mpi: &'a Mpi, key: SharedKey) -> Self {
        let (job, rounds) = (under(site, "sim", key), Rounds::new(site));
        let port = site.fresh("port").display().to_string();
        let mut ranks = mpi.start(&job, "join", &["accept", &port, &rounds.path]);
        ranks.until("it opens a port", || {
            std::fs::read_to_string(&port).is_ok_and(|name| name.ends_with('\n'))
        });
        Self { mpi, job, ranks, port, rounds }
    }

    fn call_from(&self, job: &Job) -> Running {
        self.mpi.start(job, "join", &["connect", &self.port, &self.rounds.path])
    }

    /// Has `viewer` join, and checks that authkey carries every pair of ranks between the two, though
    /// they share a host and each uses shared memory within itself.
    fn join(&mut self, site: &Site, key: SharedKey) -> (Job, Running) {
        let viewer = under(site, "viewer", key);
        let mut ranks = self.call_from(&viewer);
        self.rounds.await_more(&mut ranks);
        for (job, other) in [(&self.job, "viewer"), (&viewer, "sim")] {
            let allowed = concerning(job, Event::Allow, other);
            assert!(allowed.len() >= 2 * 2, "{allowed:?}");
            for record in allowed {
                assert_eq!((record.method, record.key_id), (Some(Method::Tpm), Some(key.id())));
            }
        }
        (viewer, ranks)
    }
}

#[test]
fn spawned_ranks_belong_to_the_job() {
    each_mpi(|site, library| {
        let job = site.job("job").env("AUTHKEY_SHM", "0");
        let rounds = Rounds::new(site);
        rounds.stop();
        assert_eq!(
            Mpi::alone(library).start(&job, "spawn", &[&rounds.path]).succeeds(),
            "spawn ok ranks=4\n"
        );
        assert_eq!((job.records(Event::Open).len(), job.records(Event::Deny)), (4, vec![]));
        // Both ends of each of the six pairs.
        assert!(concerning(&job, Event::Allow, "job").len() >= 2 * 6);
    });
}

#[test]
fn a_job_on_a_shared_keys_list_joins_and_no_other() {
    each_mpi(|site, library| {
        let (mpi, key) = (Mpi::with_server(site, library), shared_key(site));
        let mut sim = AcceptingJob::start(site, &mpi, key);

        // `authkey run --key` would refuse before MPI starts, so this job sets the key itself.
        let unlisted = site.job("unlisted");
        let arguments = ["connect", &sim.port, &sim.rounds.path];
        let setting = format!("FI_AUTHKEY_DEFAULT_KEY={key}");
        mpi.start_with(&unlisted, &[&setting], "join", &arguments)
            .aborts_for(DenyReason::NotListed);
        unlisted.await_denial(DenyReason::NotListed);
        assert_eq!(unlisted.records(Event::Allow), []);

        // Open MPI's launchers pair two jobs before any rank dials, so that accept is spent.
        let renewed = |sim: AcceptingJob<'_>| {
            assert_eq!(sim.rounds.count(), 0);
            drop(sim);
            AcceptingJob::start(site, &mpi, key)
        };
        if library != "mpich" {
            sim = renewed(sim);
        }

        // Being listed opens nothing to a job that doesn't use the key.
        let keyless = site.job("viewer");
        sim.call_from(&keyless).aborts_for(DenyReason::OtherJob);
        assert_eq!(concerning(&keyless, Event::Allow, "sim"), []);
        assert_eq!(concerning(&sim.job, Event::Allow, "viewer"), []);
        keyless.await_denial(DenyReason::OtherJob);
        assert_eq!(sim.rounds.count(), 0);
        assert!(sim.ranks.is_running());

        if library != "mpich" {
            sim = renewed(sim);
        }
        let (viewer, viewer_ranks) = sim.join(site, key);
        sim.rounds.stop();
        viewer_ranks.succeeds();
        assert_eq!(sim.ranks.succeeds(), "join ok ranks=4\n");
        assert_eq!(viewer.records(Event::Deny), []);
    });
}

#[test]
fn revoking_a_shared_key_under_traffic_aborts_both_jobs() {
    each_mpi(|site, library| {
        let (mpi, key) = (Mpi::with_server(site, library), shared_key(site));
        let mut sim = AcceptingJob::start(site, &mpi, key);
        let (viewer, mut viewer_ranks) = sim.join(site, key);

        // The control: another key of the same two jobs ends, and they outlast the time for a cut.
        authkey(site, &format!("key revoke {}", shared_key(site)));
        sim.rounds.await_more_after(Instant::now() + Duration::from_secs(2), &mut viewer_ranks);
        assert_eq!([sim.job.records(Event::Cut), viewer.records(Event::Cut)], [[], []]);

        authkey(site, &format!("key revoke {key}"));
        // One job may lose its connections to the other's abort before its own agent knows.
        let stderr = viewer_ranks.aborts() + &sim.ranks.aborts();
        assert!(stderr.contains(DenyReason::KeyRevoked.cause()), "{stderr}");
        assert_cut(&[&viewer, &sim.job], DenyReason::KeyRevoked);
    });
}

#[test]
fn a_revoked_job_aborts_and_another_runs_on_through_renewals() {
    const LIFETIME: Duration = Duration::from_secs(4);
    each_mpi(|site, library| {
        let (mpi, lifetime) = (Mpi::alone(library), format!("{}s", LIFETIME.as_secs()));
        let [(revoked, mut revoked_ranks, revoked_rounds), (spared, mut ranks, rounds)] =
            ["revoked", "spared"].map(|name| {
                let job = site.run(&["--no-shm", "--job", name, "--grant-lifetime", &lifetime]);
                let rounds = Rounds::new(site);
                let ranks = mpi.start(&job, "traffic", &[&rounds.path]);
                (job, ranks, rounds)
            });
        rounds.await_more(&mut ranks);
        let first_grant_ended = Instant::now() + LIFETIME;
        let connections = spared.records(Event::Allow);

        revoked_rounds.await_more(&mut revoked_ranks);
        assert_ne!(concerning(&revoked, Event::Allow, "revoked"), []);
        authkey(site, "revoke --job revoked");
        revoked_ranks.aborts_for(DenyReason::JobRevoked);
        assert_cut(&[&revoked], DenyReason::JobRevoked);

        rounds.await_more_after(first_grant_ended, &mut ranks);
        rounds.stop();
        assert_eq!(ranks.succeeds(), "traffic ok ranks=2\n");
        assert!(connections.len() >= 2 && spared.records(Event::Allow) == connections);
        assert_eq!([spared.records(Event::Cut), spared.records(Event::Deny)], [[], []]);
    });
}

#[test]
fn revoking_ends_a_job_that_uses_only_shared_memory() {
    let _turn = take_turn();
    for libraries in MPI_LIBRARIES.chunks(3) {
        at_once(libraries, |library| {
            let site = Site::new();
            let job = site.job("job");
            let rounds = Rounds::new(&site);
            let mut ranks = Mpi::alone(library).start(&job, "traffic", &[&rounds.path]);
            rounds.await_more(&mut ranks);
            assert_eq!(job.records(Event::Allow), []);
            authkey(&site, "revoke --job job");
            ranks.aborts_for(DenyReason::JobRevoked);
        });
    }
}

#[track_caller]
fn assert_cut(jobs: &[&Job], reason: DenyReason) {
    let cuts: Vec<_> = jobs.iter().flat_map(|job| job.records(Event::Cut)).collect();
    assert!(!cuts.is_empty() && cuts.iter().all(|cut| cut.reason == Some(reason)), "{cuts:?}");
}

//! Several schedulers share an authority, and each has only the jobs with its prefix.

use authkey_authority_client::{CallError, ask};
use authkey_cluster::wire::{AdminRequest, JobRef, NodeRequest, Response, SchedulerRequest};
use authkey_proto::DenyReason::{GrantExpired, JobEnded, NoGrant, NotInGrant, NotPermitted};
use authkey_proto::JobId;
use authkey_simulator::IdentityClient;

use crate::cluster::{ALICE, BOB, GRACE, LEASE, TestCluster, eventually, refusal};

fn name(text: &str) -> JobId {
    text.parse().unwrap()
}

fn start(scheduler: &IdentityClient, job: &str, uid: u32, nodes: &str) -> Result<bool, CallError> {
    let request = SchedulerRequest::StartNamed { job: name(job), uid, nodes: nodes.into() };
    Ok(matches!(scheduler.call(request)?, Response::Done))
}

fn end(job: &str, is_requeue: bool) -> SchedulerRequest {
    SchedulerRequest::EndNamed { jobs: vec![name(job)], is_requeue }
}

fn not_running(scheduler: &IdentityClient, request: SchedulerRequest) -> Vec<JobId> {
    ask!(scheduler, request, Response::NotRunning(jobs) => jobs).unwrap()
}

#[test]
fn a_named_job_is_started_renewed_shrunk_and_ended() {
    let mut cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|node| cluster.enrol(node));
    let (mut flux, id) =
        (cluster.admin().add_scheduler("flux").unwrap(), format!("flux:{}", u64::MAX));
    let job = name(&id);
    assert_eq!(refusal(n1.grant(&job)), NoGrant);
    assert!(
        start(&flux, &id, ALICE, "n[1-2]").unwrap() && !start(&flux, &id, ALICE, "n2 n1").unwrap()
    );
    n2.call(NodeRequest::CheckJob(JobRef::Name(job.clone()))).unwrap();
    assert!(start(&flux, &id, ALICE, "n1").unwrap());
    assert_eq!(refusal(n2.grant(&job)), NotInGrant);

    cluster.start().unwrap();
    let n1 = cluster.node("n1");
    flux.address = cluster.address();
    cluster.advance(2 * LEASE);
    assert_eq!(n1.grant(&job).unwrap().check_live(cluster.now()), Err(GrantExpired));
    let renewal = || SchedulerRequest::RenewNamed(vec![job.clone(), name("flux:2")]);
    assert_eq!(not_running(&flux, renewal()), [name("flux:2")]);
    n1.grant(&job).unwrap().check_live(cluster.now()).unwrap();

    assert_eq!(not_running(&flux, end(&id, true)), []);
    assert_eq!(not_running(&flux, renewal()).len(), 2, "a late list brings nothing back");
    assert_eq!(refusal(n1.grant(&job)), JobEnded);
    assert!(start(&flux, &id, ALICE, "n[1-2]").unwrap());
    cluster.node("n2").grant(&job).unwrap();
}

#[test]
fn no_scheduler_ends_or_reports_the_jobs_of_another() {
    let cluster = TestCluster::running();
    let [n1, n2] = ["n1", "n2"].map(|node| cluster.enrol(node));
    let slurm = cluster.scheduler();
    let [gpu, lsf] = ["gpu", "lsf"].map(|prefix| cluster.admin().add_scheduler(prefix).unwrap());
    slurm.start(7, ALICE, "n1").unwrap();
    gpu.start(7, BOB, "n2").unwrap();
    gpu.start(8, BOB, "n2").unwrap();
    start(&lsf, "lsf:7", BOB, "n1").unwrap();
    let followed = |scheduler: &IdentityClient| {
        ask!(scheduler, SchedulerRequest::BeginReconcile, Response::Followed { numbers, .. } => numbers).unwrap()
    };
    assert_eq!([&slurm, &gpu].map(followed), [vec![7], vec![7, 8]]);

    for (scheduler, job) in
        [(&lsf, "7"), (&lsf, "gpu:7"), (&lsf, "u1000.lsf:7"), (&slurm, "lsf:7"), (&slurm, "7")]
    {
        assert_eq!(refusal(start(scheduler, job, BOB, "n1")), NotPermitted);
        assert_eq!(refusal(scheduler.call(end(job, false))), NotPermitted);
    }
    gpu.call(SchedulerRequest::ReportFailure("squeue hangs".into())).unwrap();
    slurm.reconcile(Vec::new(), vec![7, 8]).unwrap();
    assert_eq!(cluster.overview().scheduler_failure.unwrap(), "gpu: squeue hangs");
    assert_eq!(refusal(n1.grant(&name("7"))), JobEnded);
    n1.grant(&name("lsf:7")).unwrap();
    n2.grant(&name("gpu:7")).unwrap();
    n2.call(NodeRequest::CheckJob(JobRef::Number(7))).unwrap();

    gpu.reconcile(vec![IdentityClient::running(8, BOB, "n2")], vec![7]).unwrap();
    assert_eq!(refusal(n2.grant(&name("gpu:7"))), JobEnded);
    assert_eq!((cluster.overview().jobs, cluster.overview().scheduler_failure), (2, None));
}

#[test]
fn a_revocation_lasts_through_a_requeue_and_passes_to_no_later_job() {
    let cluster = TestCluster::running();
    let [gpu, lsf] = ["gpu", "lsf"].map(|prefix| cluster.admin().add_scheduler(prefix).unwrap());
    gpu.reconcile(Vec::new(), Vec::new()).unwrap();
    let revoke =
        |job, lifetime| cluster.admin().call(AdminRequest::RevokeJob(name(job), lifetime)).unwrap();
    let lift = |job| {
        matches!(
            cluster.admin().call(AdminRequest::ReinstateJob(name(job))).unwrap(),
            Response::Done
        )
    };
    for job in ["gpu:7", "lsf:7", "lsf:8", "lsf:9"] {
        revoke(job, LEASE);
    }
    lsf.call(end("lsf:7", true)).unwrap();
    lsf.call(end("lsf:8", false)).unwrap();
    assert_eq!(["lsf:7", "lsf:8"].map(lift), [true, false]);

    // Slurm says when a job is gone, so until then its revocation outlasts its time.
    start(&lsf, "lsf:1", ALICE, "n1").unwrap();
    cluster.advance(2 * LEASE + GRACE);
    eventually(|| cluster.overview().jobs == 0);
    assert_eq!(["gpu:7", "lsf:9"].map(lift), [true, false]);
}

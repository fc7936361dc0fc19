//! The signing key: its rotation, and its life in a TPM.

use std::fs;

use authkey_authority_client::CallError;
use authkey_cluster::wire::{AdminRequest, Response};
use authkey_tpm::{Swtpm, SwtpmState};

use crate::cluster::{ALICE, LEASE, TestCluster, eventually};

#[test]
fn a_new_key_is_trusted_before_it_signs_and_the_old_one_after() {
    let cluster = TestCluster::running();
    let (n1, scheduler, old) = (cluster.enrol("n1"), cluster.scheduler(), cluster.roots());
    let (old_key, job) = (cluster.overview().key, scheduler.start(7, ALICE, "n1").unwrap());
    // The node and the scheduler know only the old root throughout.
    let renew = || scheduler.start(7, ALICE, "n1").and_then(|_| n1.grant(&job)).unwrap();
    let since = n1.snapshot().unwrap().jobs[0].since;
    let advance = |quarters| {
        for _ in 0..quarters {
            cluster.advance(LEASE / 4);
            renew();
        }
    };

    cluster.admin().call(AdminRequest::Rotate { now: false }).unwrap();
    let again = cluster.admin().call(AdminRequest::Rotate { now: false });
    assert!(matches!(again, Ok(Response::NoChange)));
    let (both, first) = (n1.snapshot().unwrap().roots, renew());
    assert!(both.iter().count() == 2 && first.is_signed_by(&old));

    advance(4);
    eventually(|| cluster.overview().key != old_key);
    let second = renew();
    assert!(second.is_signed_by(&both) && !second.is_signed_by(&old));
    assert!(first.is_signed_by(&n1.snapshot().unwrap().roots));

    advance(8);
    eventually(|| cluster.overview().rotation.is_none());
    let snapshot = n1.snapshot().unwrap();
    assert!(second.is_signed_by(&snapshot.roots) && !first.is_signed_by(&snapshot.roots));
    assert_eq!(snapshot.jobs[0].since, since, "the job ran on");
}

#[test]
fn a_key_can_be_replaced_at_once() {
    let cluster = TestCluster::running();
    let (n1, job) = (cluster.enrol("n1"), cluster.scheduler().start(7, ALICE, "n1").unwrap());
    let (before, grant) = (n1.snapshot().unwrap(), n1.grant(&job).unwrap());
    assert!(grant.is_signed_by(&before.roots));
    cluster.admin().call(AdminRequest::Rotate { now: true }).unwrap();
    let after = n1.snapshot().unwrap();
    assert!(!grant.is_signed_by(&after.roots));
    assert!(n1.grant(&job).unwrap().is_signed_by(&after.roots));
    assert_ne!(before.certificate, after.certificate);
}

#[test]
fn a_client_trusts_no_other_authority() {
    let (cluster, other) = (TestCluster::running(), TestCluster::running());
    let mut n1 = cluster.enrol("n1");
    other.enrol("n1").snapshot().unwrap();
    n1.authority = other.admin().address;
    assert!(matches!(n1.snapshot(), Err(CallError::Untrusted(_))));
}

#[test]
fn a_key_in_a_tpm_signs_and_is_of_no_use_without_that_tpm() {
    let mut cluster = TestCluster::stopped();
    // In an empty folder swtpm makes up its seeds, which is quicker than manufacturing it.
    let [ours, another] = ["ours", "another"].map(|name| {
        fs::create_dir(cluster.path(name)).unwrap();
        Swtpm::start(&SwtpmState::open(&cluster.path(name)).unwrap()).unwrap()
    });
    let device = cluster.path("device");
    let plug = |tpm: &Swtpm| {
        let _ = fs::remove_file(&device);
        std::os::unix::fs::symlink(tpm.device(), &device).unwrap();
    };
    plug(&ours);
    cluster.config.authority.tpm = Some(device.clone());
    cluster.start().unwrap();
    let (roots, job) = (cluster.roots(), cluster.scheduler().start(7, ALICE, "n1").unwrap());
    assert!(cluster.overview().key_in_tpm);
    let n1 = cluster.enrol("n1");
    assert!(n1.grant(&job).unwrap().is_signed_by(&roots));

    fs::remove_file(&device).unwrap();
    assert!(n1.grant(&job).unwrap_err().to_string().contains("could not sign"));
    plug(&another);
    let error = cluster.start().unwrap_err();
    assert!(matches!(error, authkey_authority::Error::Trust(authkey_trust::Error::OtherKey)));

    plug(&ours);
    cluster.start().unwrap();
    assert!(cluster.node("n1").grant(&job).unwrap().is_signed_by(&roots));
    cluster.admin().call(AdminRequest::Rotate { now: true }).unwrap();
    let grant = cluster.node("n1").grant(&job).unwrap();
    assert!(cluster.overview().key_in_tpm);
    assert!(grant.is_signed_by(&cluster.roots()) && !grant.is_signed_by(&roots));
}

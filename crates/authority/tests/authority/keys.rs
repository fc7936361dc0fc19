//! The signing key: its rotation, and its life in a TPM.

use std::fs;

use authkey_authority_client::CallError;
use authkey_cluster::wire::AdminRequest;
use authkey_tpm::{Swtpm, SwtpmState};

use crate::site::{ALICE, LEASE, Site, eventually};

#[test]
fn a_new_key_is_trusted_before_it_signs_and_the_old_one_after() {
    let site = Site::running();
    let (n1, scheduler, old) = (site.enrol("n1"), site.scheduler(), site.roots());
    let (old_key, job) = (site.overview().key, scheduler.start(7, ALICE, "n1").unwrap());
    // The node and the scheduler know only the old root throughout.
    let renew = || scheduler.start(7, ALICE, "n1").and_then(|_| n1.grant(&job)).unwrap();
    let since = n1.snapshot().unwrap().jobs[0].since;
    let advance = |quarters| {
        for _ in 0..quarters {
            site.advance(LEASE / 4);
            renew();
        }
    };

    site.admin().call(AdminRequest::Rotate { now: false }).unwrap();
    let again = site.admin().call(AdminRequest::Rotate { now: false });
    assert!(again.unwrap_err().to_string().contains("still under way"));
    let (both, first) = (n1.snapshot().unwrap().roots, renew());
    assert!(both.iter().count() == 2 && first.is_signed_by(&old));

    advance(4);
    eventually(|| site.overview().key != old_key);
    let second = renew();
    assert!(second.is_signed_by(&both) && !second.is_signed_by(&old));
    assert!(first.is_signed_by(&n1.snapshot().unwrap().roots));

    advance(8);
    eventually(|| site.overview().rotation.is_none());
    let news = n1.snapshot().unwrap();
    assert!(second.is_signed_by(&news.roots) && !first.is_signed_by(&news.roots));
    assert_eq!(news.jobs[0].since, since, "the job ran on");
}

#[test]
fn a_key_can_be_replaced_at_once() {
    let site = Site::running();
    let (n1, job) = (site.enrol("n1"), site.scheduler().start(7, ALICE, "n1").unwrap());
    let (before, grant) = (n1.snapshot().unwrap(), n1.grant(&job).unwrap());
    assert!(grant.is_signed_by(&before.roots));
    site.admin().call(AdminRequest::Rotate { now: true }).unwrap();
    let after = n1.snapshot().unwrap();
    assert!(!grant.is_signed_by(&after.roots));
    assert!(n1.grant(&job).unwrap().is_signed_by(&after.roots));
    assert_ne!(before.certificate, after.certificate);
}

#[test]
fn a_caller_trusts_no_other_authority() {
    let (site, other) = (Site::running(), Site::running());
    let mut n1 = site.enrol("n1");
    other.enrol("n1").snapshot().unwrap();
    n1.authority = other.admin().address;
    assert!(matches!(n1.snapshot(), Err(CallError::Untrusted(_))));
}

#[test]
fn a_key_in_a_tpm_signs_and_is_of_no_use_without_that_tpm() {
    let mut site = Site::stopped();
    // In an empty folder swtpm makes up its seeds, which is quicker than manufacturing it.
    let [ours, another] = ["ours", "another"].map(|name| {
        fs::create_dir(site.path(name)).unwrap();
        Swtpm::start(&SwtpmState::open(&site.path(name)).unwrap()).unwrap()
    });
    let device = site.path("device");
    let plug = |tpm: &Swtpm| {
        let _ = fs::remove_file(&device);
        std::os::unix::fs::symlink(tpm.device(), &device).unwrap();
    };
    plug(&ours);
    site.config.authority.tpm = Some(device.clone());
    site.start().unwrap();
    let (roots, job) = (site.roots(), site.scheduler().start(7, ALICE, "n1").unwrap());
    assert!(site.overview().key_in_tpm);
    let n1 = site.enrol("n1");
    assert!(n1.grant(&job).unwrap().is_signed_by(&roots));

    fs::remove_file(&device).unwrap();
    assert!(n1.grant(&job).unwrap_err().to_string().contains("could not sign"));
    plug(&another);
    let error = site.start().unwrap_err();
    assert!(matches!(error, authkey_authority::Error::Trust(authkey_trust::Error::OtherKey)));

    plug(&ours);
    site.start().unwrap();
    assert!(site.node("n1").grant(&job).unwrap().is_signed_by(&roots));
    site.admin().call(AdminRequest::Rotate { now: true }).unwrap();
    let grant = site.node("n1").grant(&job).unwrap();
    assert!(site.overview().key_in_tpm);
    assert!(grant.is_signed_by(&site.roots()) && !grant.is_signed_by(&roots));
}

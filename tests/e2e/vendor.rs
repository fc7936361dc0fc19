//! A vendor's plugins, of which `tests/c/vendor` has stand-ins: a core, and an offload of collectives.

use std::ffi::OsString;
use std::{env, fs};

use authkey_audit::Event;
use authkey_proto::DenyReason;

use crate::support::*;

const COLLECTIVES: Stack = Stack { library: Library::V2_6, kind: "rdm" };

fn plugin_folders() -> OsString {
    env::join_paths([built("libauthkey_fi.so").parent().unwrap(), &program("vendor")]).unwrap()
}

fn on_vendor(job: Job) -> Job {
    job.env("FI_PROVIDER_PATH", plugin_folders()).env("FI_AUTHKEY_CORE", "vendor")
}

/// For a job under `authkey run`, which must keep the vendor's folder.
fn with_vendor_core(job: Job) -> Job {
    job.env("FI_PROVIDER_PATH", program("vendor")).through(["env", "FI_AUTHKEY_CORE=vendor"])
}

fn member(site: &Site, job: &str) -> Job {
    with_vendor_core(site.job(job))
}

#[test]
fn a_plugin_carries_members_and_refuses_another_job() {
    let site = Site::new();
    each_stack(|stack| {
        let job = member(&site, "ours");
        let (mut caller, mut target) = (job.peer(stack), job.peer(stack));
        for answer in member(&site, "theirs").peer(stack).try_everything(&target, 60_000) {
            assert_eq!(&answer.is("failed")["errno"], EACCES);
        }
        target.assert_untouched();
        assert_ne!(job.records(Event::Deny), []);

        caller.assert_reaches(&mut target);
        assert_ne!(job.records(Event::Allow), []);
        for peer in [caller, target] {
            assert!(peer.finish().contains("vendor: endpoint"));
        }
    });
}

/// Revokes a writer that never learns of it, and checks that the target's end shuts it out. If
/// `fails_at_first`, the target's core refuses to do so for a while.
fn cut_writer(stack: Stack, fails_at_first: bool) {
    const WARNING: &str = "the core failed to shut down the connection with";
    let site = Site::new();
    let key = site.shared_key(&["target", "writer"]);
    let switch = site.path("shutdown-fails");
    let sharing = |job| with_vendor_core(site.sharing(job, &key));
    let job = sharing("target").env("VENDOR_SHUTDOWN_FAILS", &switch);
    let mut target = job.peer(stack);
    let mut writer = sharing("writer").peer(stack);
    writer.assert_reaches(&mut target);
    let write = format!("write {} {} 60000", target.address, target.region);

    // If the cut is late the agent tries too, and its report names the peer.
    let own_reports = || {
        let mut records = job.records(Event::Unprotected);
        records.retain(|record| record.peer_job.is_none());
        records
    };

    let _frozen = Frozen::agent_of(&writer);
    if fails_at_first {
        fs::write(&switch, "").unwrap();
    }
    run(&mut site.authkey(&["key", "revoke", &key, "--job", "writer"])).succeeded();
    target.await_cut(DenyReason::KeyRevoked);

    if fails_at_first {
        eventually("the shutdown is tried again", || {
            target.stderr().matches("vendor: shutdown fails").count() >= 2
        });
        eventually("a record", || !own_reports().is_empty());
        let records = own_reports();
        let [record] = &records[..] else { panic!("not one record") };
        let detail = record.detail.as_ref().unwrap();
        assert!(detail.contains(WARNING) && detail.contains(&format!("error {}", libc::EIO)));
        assert!(target.stderr().contains(detail), "{}", target.stderr());
        // The warning is true. Under rxm it is not for long, because rxm closes the endpoint.
        if !stack.is_rdm() {
            writer.ask(&format!("{write} exposed")).is("ok");
            eventually("the write lands", || {
                target.ask("status")["region"] == hex::encode("exposed")
            });
        }
        fs::remove_file(&switch).unwrap();
    }

    if stack.is_rdm() {
        eventually("the writer is cut", || {
            writer.ask(&format!("{write} leaking")).word == "failed"
        });
        writer.ask(&format!("{write} refused")).is("failed");
        assert_ne!(target.ask("status")["region"], hex::encode("refused"));
    } else {
        // Another write would need a new endpoint, which the writer can't open without its agent.
        eventually("the writer is cut", || &writer.ask("cuts")["shutdowns"] != "0");
    }
    let reports = usize::from(fails_at_first);
    assert_eq!(target.stderr().matches(WARNING).count(), reports, "{}", target.stderr());
    assert_eq!(own_reports().len(), reports);
}

#[test]
fn a_cut_that_the_core_refuses_is_reported_and_repeated_until_it_succeeds() {
    // The stand-in hands its work to tcp, which in libfabric 1.17 can't safely be shut down
    // from another thread.
    at_once(["rdm", "msg"], |kind| {
        for fails_at_first in [false, true] {
            cut_writer(Stack { library: Library::V2_6, kind }, fails_at_first);
        }
    });
}

#[test]
fn a_cut_that_the_agent_cannot_make_for_a_stopped_process_is_reported() {
    let site = Site::new();
    let key = site.shared_key(&["target", "writer"]);
    let [job, writers] = ["target", "writer"].map(|job| with_vendor_core(site.sharing(job, &key)));
    let stack = Stack { library: Library::V2_6, kind: "msg" };
    let mut target = job.peer(stack);
    let mut writer = writers.peer(stack);
    writer.assert_reaches(&mut target);

    let stopped = Frozen::program_of(&target);
    run(&mut site.authkey(&["key", "revoke", &key, "--job", "writer"])).succeeded();
    eventually("a record", || !job.records(Event::Unprotected).is_empty());
    assert_eq!(job.records(Event::Unprotected)[0].peer_job, "writer".parse().ok());
    assert_eq!(job.records(Event::Cut), []);

    drop(stopped);
    target.await_cut(DenyReason::KeyRevoked);
    eventually("the cut's record", || job.records(Event::Cut).len() == 1);
}

#[test]
fn a_plugin_carries_mpi() {
    let _turn = take_turn();
    let site = Site::new();
    for library in ["openmpi4", "mpich"] {
        let job = member(&site, library).env("AUTHKEY_SHM", "0");
        let alltoall = program(&format!("{library}/alltoall"));
        let ran = run(launcher(&job, library).args(["-n", "2"]).arg(alltoall)).succeeded();
        assert_eq!(ran.stdout, "alltoall ok ranks=2\n");
        assert!(ran.stderr.contains("vendor: endpoint"), "{ran:?}");
        assert_ne!(job.records(Event::Allow), []);
    }
}

#[test]
fn a_plugin_built_for_an_earlier_libfabric_serves_the_programs_of_its_time() {
    let site = Site::new();
    let job = on_vendor(site.key("k")).env("VENDOR_MINOR", "17");
    each_stack(|stack| {
        let mut caller = job.peer(stack);
        caller.assert_reaches(&mut job.peer(stack));
        assert!(caller.finish().contains("vendor: endpoint"));
    });
}

#[test]
fn a_plugin_that_is_older_than_the_program_is_an_error_with_the_remedy() {
    let site = Site::new();
    let job = on_vendor(site.key("k")).env("VENDOR_MINOR", "6");
    each_stack(|stack| {
        let Err((_, stderr)) = job.try_peer(stack) else { panic!("it started") };
        assert!(stderr.contains("get a later build of that plugin"), "{stderr}");
    });
}

#[test]
fn a_plugin_that_is_not_chosen_is_not_used() {
    let site = Site::new();
    let job = site.key("k").env("FI_PROVIDER_PATH", plugin_folders());
    let mut caller = job.peer(Stack::RDM);
    caller.assert_reaches(&mut job.peer(Stack::RDM));
    assert_eq!(caller.finish(), "");
}

#[test]
fn a_plugin_that_is_missing_is_an_error_with_the_remedy() {
    let site = Site::new();
    let job = site.key("k").env("FI_AUTHKEY_CORE", "vendor");
    let Err((_, stderr)) = job.try_peer(Stack::RDM) else { panic!("it started") };
    assert!(stderr.contains("FI_PROVIDER_PATH"), "{stderr}");
    on_vendor(job).peer(Stack::RDM).finish();
}

/// Runs the collectives' case, and gives its stderr.
fn offloading(job: Job) -> String {
    let job =
        job.env("FI_PROVIDER_PATH", plugin_folders()).env("FI_OFFLOAD_COLL_PROVIDER", "off_vendor");
    let ran = run(&mut job.test_program("features", &["collectives"], COLLECTIVES)).succeeded();
    assert_ne!(job.records(Event::Allow), []);
    ran.stderr
}

#[test]
fn collectives_go_to_the_offload_provider() {
    let site = Site::new();
    let listed = |job: Job| job.env("FI_PROVIDER", "authkey,off_coll,off_vendor");
    for job in [listed(site.key("k")), listed(on_vendor(site.key("k"))), site.job("job")] {
        let stderr = offloading(job);
        assert_eq!(stderr.matches("off_vendor: allreduce").count(), 2, "{stderr}");
        assert!(!stderr.contains("FI_PROVIDER"), "{stderr}");
    }
}

#[test]
fn an_offload_provider_that_fi_provider_hides_is_reported() {
    let stderr = offloading(Site::new().key("k").env("FI_PROVIDER", "authkey,off_coll"));
    assert!(!stderr.contains("off_vendor: allreduce"), "{stderr}");
    assert!(stderr.contains("FI_PROVIDER=authkey,off_coll,off_vendor"), "{stderr}");
}

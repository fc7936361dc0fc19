//! A site's or a user's own settings for MPI and libfabric don't abort a job, or take it elsewhere.

use std::fs;

use authkey_audit::Event;

use crate::support::*;

const REPLACED: &str = "authkey: to protect this job, replaced ";

/// Runs a job on both hosts, checks that authkey carried it, and gives its stderr.
fn carried(site: &Site, job: &Job, library: &str) -> String {
    let ran = run(&mut across(job, library, "a,b", "mesh")).succeeded();
    assert_eq!(ran.stdout, "mesh ok ranks=2\n");
    assert!(site.connections_between_hosts(job) >= 1, "{ran:?}");
    ran.stderr
}

#[test]
fn parameter_files_are_overridden_and_the_users_is_named_once() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let etc = site.path("etc");
    fs::create_dir(&etc).unwrap();
    let sites =
        "mtl_ofi_provider_exclude = tcp\nbtl_ofi_provider_include = psm2\nmtl = ofi\npml = cm\n";
    fs::write(etc.join("openmpi-mca-params.conf"), sites).unwrap();
    at_once(["openmpi4", "openmpi5"], |library| {
        let home = site.fresh("user");
        fs::create_dir_all(home.join(".openmpi")).unwrap();
        let job = || site.run(&[]).env("HOME", &home).env("OPAL_SYSCONFDIR", &etc);
        fs::write(home.join(".openmpi/mca-params.conf"), "# btl = tcp\nbtl_tcp_links = 2\n")
            .unwrap();
        assert!(!carried(&site, &job(), library).contains(REPLACED));

        fs::write(home.join(".openmpi/mca-params.conf"), "btl = self,tcp\r\n").unwrap();
        let stderr = carried(&site, &job(), library);
        assert_eq!(stderr.matches(REPLACED).count(), 1, "{stderr}");
        assert!(stderr.contains("replaced OMPI_MCA_btl=self,tcp with ^tcp,"), "{stderr}");
    });
}

#[test]
fn variables_are_overridden_and_named_once() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let preferred = format!("+{}", program("vendor/libcore-fi.so").display());
    at_once(["openmpi4", "openmpi5", "mpich"], |library| {
        let job = site
            .run(&[])
            .env("OMPI_MCA_pml", "ucx")
            .env("OMPI_MCA_mtl_ofi_provider_include", "psm2")
            .env("OMPI_MCA_btl_ofi_provider_exclude", "authkey")
            .env("MPIR_CVAR_CH4_NETMOD", "ucx")
            .env("FI_PROVIDER", "tcp")
            .env("FI_PROVIDER_PATH", &preferred);
        let stderr = carried(&site, &job, library);
        assert_eq!(stderr.matches(REPLACED).count(), 1, "{stderr}");
        for choice in
            ["FI_PROVIDER=tcp with authkey", "OMPI_MCA_pml=ucx with ob1", "NETMOD=ucx with ofi"]
        {
            assert!(stderr.contains(choice), "{stderr}");
        }
    });
}

#[test]
fn intel_mpi_runs_with_the_settings_of_its_own_scripts() {
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let libraries = dependency("intel/lib");
    let job = site.run(&[]).env("FI_PROVIDER_PATH", &libraries).env("I_MPI_OFI_PROVIDER", "tcp");
    let job = job.through(["env".into(), format!("LD_LIBRARY_PATH={}", libraries.display())]);
    carried(&site, &job, "intel");
}

#[test]
fn a_mistyped_choice_starts_nothing() {
    let site = Site::new();
    for (name, good, bad) in
        [("AUTHKEY_SHM", "off", "2"), ("AUTHKEY_ALLOW_PROVIDERS", "tcp", "^shm")]
    {
        let job = |value| site.run(&["--allow-unused", "--method", "key"]).env(name, value);
        run(&mut job(good).command("true")).succeeded();
        let ran = run(&mut job(bad).command("true"));
        assert!(ran.code == Some(125) && ran.stderr.contains(name), "{ran:?}");
    }
}

#[test]
fn another_provider_is_refused_unless_it_is_let_through_and_then_it_is_reported() {
    const NAME: &str = "tcp;ofi_rxm";
    let _turn = take_turn();
    let site = Site::with_two_hosts();
    let client = |job: Job| job.option("--provider", NAME);
    let (answer, _) = client(site.run(&[])).try_peer(Stack::RDM).err().expect("it started");
    assert_eq!(&answer["call"], "fi_getinfo");

    let allowing = |options| site.run(options).env("AUTHKEY_ALLOW_PROVIDERS", NAME);
    let job = client(allowing(&["--allow-unused"]));
    let (mut storage, mut peer) = (Job::bare().peer(Stack::RDM), job.peer(Stack::RDM));
    peer.assert_reaches(&mut storage);
    let notice = format!("lets {NAME} through, and traffic on that is unprotected");
    assert!(peer.finish().contains(&notice));
    let [record] = &job.records(Event::Unprotected)[..] else { panic!("not one record") };
    assert!(record.detail.as_ref().unwrap().contains(&notice));

    // These two keep their own traffic on the provider. MPICH doesn't, which fails the job.
    at_once(["openmpi4", "intel"], |library| {
        carried(&site, &allowing(&[]), library);
    });
    let ran = run(&mut across(&allowing(&[]), "mpich", "a,b", "mesh"));
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(123), "mesh ok ranks=2\n"), "{ran:?}");
}

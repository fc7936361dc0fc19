//! Loading the provider, its settings, and failing at once without a credential.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use authkey_io::host;

use crate::support::*;

const ENOKEY: &str = "266";

#[track_caller]
fn assert_fails(job: &Job, stack: Stack, call: &str, errno: &str, remedy: &str) {
    let Err((answer, stderr)) = job.try_peer(stack) else { panic!("it started") };
    assert!(&answer["call"] == call && &answer["errno"] == errno, "{answer:?}: {stderr}");
    assert_eq!(stderr.matches("authkey: ").count(), 1, "{stderr}");
    assert!(stderr.contains(remedy), "{stderr}");
}

#[test]
fn without_a_credential_start_up_fails_with_the_remedy() {
    let site = Site::new();
    let exposed = site.key_file("exposed");
    fs::set_permissions(&exposed, fs::Permissions::from_mode(0o644)).unwrap();
    each_stack(|stack| {
        for (job, remedy) in [
            (site.provider(), "authkey run -- COMMAND"),
            (site.provider().env("FI_AUTHKEY_METHODS", "key"), "authkey keygen"),
            (site.provider().env("FI_AUTHKEY_KEY_FILE", site.path("missing")), "authkey keygen"),
            (site.provider().env("FI_AUTHKEY_KEY_FILE", &exposed), "chmod 600"),
            // A listed method that fails is not replaced by a weaker one.
            (site.key("k").env("FI_AUTHKEY_METHODS", "tpm,key"), "authkey run -- COMMAND"),
            (site.key("k").env("FI_AUTHKEY_METHODS", "munge"), "tpm, key and none"),
            (site.key("k").env("FI_AUTHKEY_AUDIT", "/dev/null"), "FI_AUTHKEY_AUDIT"),
        ] {
            assert_fails(&job, stack, "fi_domain", ENOKEY, remedy);
        }
        assert_eq!(site.key("k").peer(stack).finish(), "");
    });
}

#[test]
fn another_users_socket_is_not_trusted_as_the_agent() {
    if host::uid() != 0 {
        assert!(std::env::var_os("CI").is_none(), "CI must run this test as root");
        return eprintln!("skipped: only root can start another user's process");
    }
    let (site, folder) = (Site::new(), tempfile::tempdir_in("/tmp").unwrap());
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    let socket = folder.path().join("socket");
    // This agent tells every process that it belongs to the job "j".
    let mock = r#"use IO::Socket::UNIX; my $s = IO::Socket::UNIX->new(Local => $ARGV[0], Listen => 1);
        print "ready\n"; close STDOUT; my $c = $s->accept; print $c pack("N/a", "\1\1j"); 1 while <$c>"#;
    for uid in [65534, 0] {
        let mut agent = Command::new("perl")
            .args(["-e", mock])
            .arg(&socket)
            .uid(uid)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        assert_eq!(first_line(&mut agent), "ready");
        let job = site.provider().env("FI_AUTHKEY_AGENT", &socket);
        if uid == 0 {
            job.peer(Stack::MSG).finish();
        } else {
            assert_fails(&job, Stack::MSG, "fi_domain", ENOKEY, "belongs to another user");
        }
        await_output(agent);
        fs::remove_file(&socket).unwrap();
    }
}

#[test]
fn an_unusable_core_is_named_and_never_replaced() {
    let site = Site::new();
    for core in ["nonesuch", "udp", "sockets", "authkey", "tcp;ofi_rxm"] {
        let job = site.key("k").env("FI_AUTHKEY_CORE", core);
        assert_fails(&job, Stack::RDM, "fi_getinfo", &libc::ENODATA.to_string(), "FI_AUTHKEY_CORE");
    }
    site.key("k").peer(Stack::RDM).finish();
}

#[test]
fn on_tcp_an_old_net_core_and_ipv6_work() {
    let site = Site::new();
    for stack in [Stack::RDM, Stack::MSG] {
        let on_net = || site.key("k").env("FI_AUTHKEY_CORE", "net");
        let mut peer = on_net().peer(stack);
        peer.assert_reaches(&mut on_net().peer(stack));
        assert!(peer.stderr().contains("using tcp"));
        let ipv6 = site.member("tpm").option("--addr", "::1");
        ipv6.peer(stack).assert_reaches(&mut ipv6.peer(stack));
    }
}

#[test]
fn fi_info_shows_the_settings_and_one_name() {
    let job = Site::new().provider();
    let settings = run(job.command("fi_info").arg("-e")).succeeded().stdout;
    for name in ["CORE", "METHODS", "KEY_FILE", "AGENT", "AUDIT", "JOB"] {
        assert!(settings.contains(&format!("# FI_AUTHKEY_{name}: String\n# authkey: ")), "{name}");
    }

    let offers = run(&mut job.command("fi_info")).succeeded().stdout;
    assert!(
        offers
            .lines()
            .filter(|line| line.starts_with("provider:"))
            .all(|line| line == "provider: authkey"),
        "{offers}"
    );
    assert!(
        offers.contains("FI_EP_RDM") && offers.contains("FI_EP_MSG") && !offers.contains("DGRAM"),
        "{offers}"
    );
}

#[test]
fn installed_but_not_selected_it_offers_and_says_nothing() {
    let job = Site::new().provider();
    let unselected = run(job.command("fi_info").env_remove("FI_PROVIDER")).succeeded();
    assert!(
        !unselected.stdout.contains("authkey") && unselected.stderr.is_empty(),
        "{unselected:?}"
    );
    let named =
        run(job.command("fi_info").env_remove("FI_PROVIDER").args(["-p", "authkey"])).succeeded();
    assert!(named.stdout.contains("provider: authkey"));
}

#[test]
fn the_library_links_no_tss() {
    let linked = run(Command::new("ldd").arg(built("libauthkey_fi.so"))).succeeded().stdout;
    assert!(linked.contains("libfabric") && !linked.contains("tss2"), "{linked}");
}

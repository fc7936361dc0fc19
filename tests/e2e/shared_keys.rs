//! Keys that cross jobs.

use std::process::Command;

use authkey_audit::Event;
use authkey_io::host;
use authkey_proto::DenyReason;

use crate::support::*;

#[test]
fn listed_jobs_reach_each_other_under_the_key_and_know_whom_they_reach() {
    let site = Site::new();
    let key = site.shared_key(&["server", "client"]);
    each_stack(|stack| {
        // One sets it in its hints, and the other is an unmodified program.
        let server = site.job("server").option("--domain-key", &key);
        let (mut serving, mut calling) =
            (server.peer(stack), site.sharing("client", &key).peer(stack));
        calling.assert_reaches(&mut serving);

        let (to_server, to_client) = (serving.address, calling.address);
        for (asker, address, job) in
            [(&mut serving, to_client, "client"), (&mut calling, to_server, "server")]
        {
            let peer = asker.ask(&format!("who {address}")).is("peer");
            assert_eq!(
                [&peer["method"], &peer["job"], &peer["uid"], &peer["node"]],
                ["tpm", job, &host::uid().to_string(), &host::node_name()]
            );
        }
        let allowed = &server.records(Event::Allow)[0];
        assert_eq!(allowed.peer_job, "client".parse().ok());

        // Being on the list opens none of the job's other keys.
        let mut private = site.job("server").peer(stack);
        assert_eq!(&calling.send(private.address, "x").is("failed")["errno"], EACCES);
        private.assert_untouched();
        site.job("server").peer(stack).assert_reaches(&mut private);
    });
}

#[test]
fn a_server_learns_who_is_calling_before_it_accepts() {
    let site = Site::new();
    let key = site.shared_key(&["server", "client"]);
    let mut server = site.sharing("server", &key).manual_peer(Stack::MSG);
    let mut client = site.sharing("client", &key).peer(Stack::MSG);
    client.tell(&format!("connect {} 60000 -", server.address));
    server.next_request();
    assert_eq!(&server.ask("who -").is("peer")["job"], "client");
    server.accept(&[]);
    client.read_answer().is("connected");
}

#[test]
fn the_bytes_of_a_shared_key_are_useless_to_a_job_that_is_not_listed() {
    let site = Site::new();
    each_stack(|stack| {
        let key = site.shared_key(&["server"]);
        let (server, outsider) =
            (site.sharing("server", &key), || site.job("outsider").option("--domain-key", &key));
        let mut target = server.peer(stack);
        let (answer, stderr) = outsider().try_peer(stack).err().expect("it started");
        assert!(&answer["errno"] == "266" && stderr.contains("authkey key allow"), "{stderr}");

        // Nor does it help to have an agent that says otherwise.
        let forged = site.fresh("home");
        run(Command::new("cp").arg("-a").arg(site.home()).arg(&forged)).succeeded();
        let allow = ["key", "allow", &key, "--job", "outsider"];
        run(site.authkey(&allow).env("AUTHKEY_HOME", &forged)).succeeded();
        let mut intruder = outsider().env("AUTHKEY_HOME", &forged).peer(stack);
        for answer in intruder.try_everything(&target, 60_000) {
            assert_eq!(&answer.is("failed")["errno"], EACCES);
        }
        server.await_denial(DenyReason::NotListed);
        target.assert_untouched();

        run(&mut site.authkey(&allow)).succeeded();
        outsider().peer(stack).assert_reaches(&mut target);
    });
}

#[test]
fn memory_that_names_no_key_is_never_opened_to_another_job() {
    let site = Site::new();
    let key = site.shared_key(&["job"]);
    let (answer, stderr) =
        site.job("job").option("--ep-key", &key).try_peer(Stack::RDM).err().expect("it started");
    assert_eq!(answer["errno"], libc::EKEYREJECTED.to_string(), "{stderr}");
    site.job("job").option("--ep-key", "the job's own").peer(Stack::RDM).finish();
}

#[test]
fn a_default_key_that_is_no_shared_key_or_has_no_agent_is_refused() {
    let site = Site::new();
    let key = site.shared_key(&["job"]);
    let refusal = |text: &str| site.key("k").env("FI_AUTHKEY_DEFAULT_KEY", text).refusal();
    assert!(refusal("a password").contains("as `authkey key create` prints it"));
    assert!(refusal(&key).contains("shared keys need the tpm method"));
    site.sharing("job", &key).peer(Stack::MSG).finish();
}

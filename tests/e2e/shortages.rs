//! A caller that has run out of descriptors or threads, or may use only one port.

use std::net::SocketAddr;

use authkey_audit::Event;

use crate::support::*;

fn msg_stacks() -> [Stack; 2] {
    Library::ALL.map(|library| Stack { library, kind: "msg" })
}

/// The errno with which each of the caller's connects ended, and its stderr.
#[track_caller]
fn call(job: &Job, mode: &str, to: SocketAddr, stack: Stack) -> (Vec<i32>, String) {
    let ran = run(&mut job.test_program("caller", &[mode, &to.to_string()], stack)).succeeded();
    (ran.stdout.lines().map(|line| line.parse().unwrap()).collect(), ran.stderr)
}

#[test]
fn on_tcp_a_connect_says_so_whichever_descriptor_it_lacks() {
    let site = Site::new();
    at_once(msg_stacks(), |stack| {
        let target = site.member("tpm").peer(stack);
        let member = site.member("tpm");
        let (mut errnos, stderr) = call(&member, "descriptors", target.address, stack);
        errnos.dedup();
        assert_eq!(errnos, [libc::EMFILE, 0], "{stderr}");
        assert_eq!(member.records(Event::Deny), []);
    });
}

#[test]
fn on_tcp_an_agent_that_is_out_of_reach_for_lack_of_a_descriptor_denies_nothing() {
    let site = Site::new();
    let (agent, member) = site.agent();
    let mut caller = member.peer(Stack::MSG);
    let to = caller.address;
    drop(agent);
    assert_eq!(&caller.connect(to, b"").is("refused")["errno"], EACCES);

    // The endpoint's own socket takes the last one.
    caller.leave_descriptors(1);
    assert_eq!(caller.connect(to, b"").is("refused")["errno"], libc::EMFILE.to_string());
    assert!(caller.stderr().contains("ulimit -n"), "{}", caller.stderr());
}

#[test]
fn on_tcp_a_connect_that_lacks_a_thread_is_not_told_to_try_again() {
    let site = Site::new();
    let target = site.key("k").peer(Stack::MSG);
    let (errnos, stderr) = call(&site.key("k"), "threads", target.address, Stack::MSG);
    assert!(errnos == [libc::ENOMEM] && stderr.contains("ulimit -u"), "{errnos:?} {stderr}");
    assert_eq!(call(&site.key("k"), "plain", target.address, Stack::MSG).0, [0]);
}

#[test]
fn on_tcp_a_caller_passes_a_firewall_that_admits_only_its_chosen_port() {
    const FIREWALL: &str = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && nft \"
        add table filter; add chain filter in { type filter hook input priority 0; }
        add rule filter in tcp dport 5000 tcp sport != 8800-8899 reject with tcp reset
        add rule filter in tcp flags & fin == fin $0\" && exec \"$@\"";
    let site = Site::new();
    let call_through = |stack, fins| {
        let namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", FIREWALL, fins];
        let target = site.key("k").inside(namespace).option("--port", 5000).peer(stack);
        let pid = target.pid().to_string();
        let enter = ["nsenter", "--preserve-credentials", "--user", "--net", "--target", &pid];
        for (mode, ip, port, errno) in [
            ("plain", "127.0.0.1", 8800, 0),
            ("plain", "0.0.0.0", 8801, 0),
            ("handle", "127.0.0.1", 8802, 0),
            ("plain", "127.0.0.1", 8900, libc::ECONNREFUSED),
        ] {
            let member = site.key("k").inside(enter).option("--addr", ip).option("--port", port);
            assert_eq!(call(&member, mode, target.address, stack).0, [errno], "port {port}");
        }
    };
    // Without FINs a knock's orderly close doesn't end, as on a slow network for a while. Both ends'
    // must go: a listener that has closed, and hears of no close, refuses the caller's next connect.
    for fins in ["accept", "drop"] {
        at_once(msg_stacks(), |stack| call_through(stack, fins));
    }
}

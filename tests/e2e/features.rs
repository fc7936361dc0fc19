//! Everything that the lower stack offers works, and is advertised as the lower stack does.

use std::process::Stdio;
use std::sync::atomic::{AtomicU16, Ordering};

use authkey_audit::Event;

use crate::support::*;

/// These make no connection, so they leave no `allow`.
const CONNECTIONLESS: [&str; 5] =
    ["eq-user-events", "eq-wait-fd", "eq-sread", "no-listener", "close-connecting"];

fn every_feature_works(library: Library) {
    let site = Site::new();
    let stack = Stack { library, kind: "rdm" };
    let cases = run(Job::bare().command(program("features")).arg("list")).succeeded().stdout;
    assert!(cases.lines().count() > 20);
    // The cases alternate between the two methods.
    for (case, method) in cases.lines().zip(["tpm", "key"].into_iter().cycle()) {
        let job = site.member(method).env("FI_PROVIDER", "authkey,off_coll");
        let ran = run(&mut job.test_program("features", &[case], stack));
        assert_eq!(ran.code, Some(0), "{case} under {method}: {ran:?}");
        assert!(CONNECTIONLESS.contains(&case) || !job.records(Event::Allow).is_empty(), "{case}");
        assert_eq!(job.records(Event::Deny), [], "{case}");
    }
}

#[test]
fn every_feature_works_on_libfabric_1_17() {
    every_feature_works(Library::V1_17);
}

#[test]
fn every_feature_works_on_libfabric_2_6() {
    every_feature_works(Library::V2_6);
}

/// Has glibc overwrite the job's freed memory, so that any use of it crashes.
fn overwriting_freed_memory(job: Job) -> Job {
    job.env("MALLOC_PERTURB_", "165").env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
}

#[test]
fn a_wait_is_safe_and_is_woken_after_other_endpoints_have_closed() {
    let site = Site::new();
    let job = overwriting_freed_memory(site.key("k"));
    for stack in Stack::all_rdm() {
        for case in ["reopen-sread", "reopen-counter", "reopen-poll-list", "reopen-wait-set"] {
            run(&mut job.test_program("features", &[case], stack)).succeeded();
        }
    }
}

#[test]
fn a_connection_closes_safely_with_messages_unread() {
    let site = Site::new();
    let member = overwriting_freed_memory(site.key("k"));
    let messages = ["first", "second", "third"];
    for stack in Stack::all_rdm() {
        let mut receiver = member.peer(stack);
        let send_unread = |receiver: &mut Peer| {
            let mut sender = member.peer(stack);
            sender.send(receiver.address, "hello").is("ok");
            assert_eq!(receiver.receive(), b"hello");
            receiver.ask("pace 600000").is("ok");
            for message in messages {
                sender.send(receiver.address, message).is("ok");
            }
            sender
        };

        // The sender closes first, and its messages still arrive.
        send_unread(&mut receiver).finish();
        receiver.ask("pace 0").is("ok");
        for message in messages {
            assert_eq!(receiver.receive(), message.as_bytes());
        }

        let sender = send_unread(&mut receiver);
        receiver.finish();
        sender.finish();
    }
}

#[test]
fn collectives_that_fi_provider_hides_are_an_error_with_the_remedy() {
    let stack = Stack { library: Library::V2_6, kind: "rdm" };
    let ran = run(&mut Site::new().key("k").test_program("features", &["collectives"], stack));
    assert!(ran.code == Some(1) && ran.stderr.contains("FI_PROVIDER=authkey,off_coll"), "{ran:?}");
}

#[test]
fn attributes_and_extensions_are_those_of_the_bare_stack() {
    let site = Site::new();
    each_stack(|stack| {
        for arguments in [&["describe"][..], &["describe", "--hmem"]] {
            let describe = |job: Job| run(&mut job.test_program("features", arguments, stack));
            let (bare, ours) = (describe(Job::bare()), describe(site.key("k")));
            assert_eq!((ours.code, &ours.stdout), (bare.code, &bare.stdout));
            // A core may offer no device memory, and then both must fail alike.
            if !arguments.contains(&"--hmem") {
                assert!(bare.succeeded().stdout.lines().count() > 10);
            }
        }
    });
}

#[test]
fn connection_data_leaves_room_for_the_proof() {
    let site = Site::new();
    let room = |peer: &mut Peer| peer.ask("cmsize")["bytes"].parse::<usize>().unwrap();
    let mut peer = site.key("k").peer(Stack::MSG);
    let size = room(&mut peer);
    assert_eq!(size, room(&mut Job::bare().peer(Stack::MSG)) - 31);
    peer.connect(peer.address, &vec![7; size]).is("connected");
    assert_eq!(
        peer.connect(peer.address, &vec![7; size + 1]).is("failed")["errno"],
        libc::EINVAL.to_string()
    );
}

/// Open MPI's one-sided calls rely on this, and can't tell from our name that rxm is below.
#[test]
fn on_tcp_a_delivery_complete_write_waits_for_the_target() {
    let site = Site::new();
    each_stack(|stack| {
        let (mut writer, mut target) = (site.key("k").peer(stack), site.key("k").peer(stack));
        writer.assert_reaches(&mut target);
        target.ask("sleep 1500").is("sleeping");
        writer.ask(&format!("write {} {} 200 late", target.address, target.region)).is("timeout");
    });
}

#[test]
fn on_tcp_fi_pingpong_passes() {
    let site = Site::new();
    // The kernel gives these ports to no other test, because they are below its ephemeral range.
    let next_port = AtomicU16::new(29_500);
    each_stack(|stack| {
        let port = next_port.fetch_add(1, Ordering::Relaxed);
        let (server, client) = (site.job("pingpong"), site.job("pingpong"));
        let command = |job: &Job| {
            let mut command = job.command("fi_pingpong");
            stack.library.select(
                command.args(["-p", "authkey", "-e", stack.kind, "-c", "-I", "10", "-S", "65536"]),
            );
            command
        };
        let serving = command(&server)
            .args(["-B", &port.to_string()])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        eventually("the server listens", || {
            let sockets = ["tcp", "tcp6"]
                .map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap())
                .concat();
            sockets
                .lines()
                .any(|line| line.contains(&format!(":{port:04X} ")) && line.contains(" 0A "))
        });
        run(command(&client).args(["-P", &port.to_string(), "127.0.0.1"])).succeeded();
        Ran::from(await_output(serving)).succeeded();
        assert!(
            !server.records(Event::Allow).is_empty() && !client.records(Event::Allow).is_empty()
        );
    });
}

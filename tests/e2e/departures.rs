//! A peer that leaves, or comes back, harms nobody who stays.

use std::fmt;
use std::net::SocketAddr;

use authkey_audit::Event;

use crate::support::*;

const LARGE: usize = 1 << 20;
/// rxm would send this many bytes in segments.
const MEDIUM: usize = 65_536;
const ECONNRESET: &str = "104";
const ECONNREFUSED: &str = "111";
const FI_ETRUNC: &str = "265";

/// A server and its clients, which either share a key or are of one job.
struct Service {
    site: Site,
    key: Option<String>,
    stack: Stack,
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.stack, if self.key.is_some() { "shared key" } else { "one job" })
    }
}

impl Service {
    fn between_jobs(stack: Stack) -> Self {
        let site = Site::new();
        Self { key: Some(site.shared_key(&["server", "client", "other"])), site, stack }
    }

    fn job(&self, name: &str) -> Job {
        let job = match &self.key {
            Some(key) => self.site.sharing(name, key),
            None => self.site.key("key"),
        };
        // Whatever is freed is overwritten, so that a later use of it crashes.
        job.env("MALLOC_PERTURB_", "165")
    }

    fn start(&self, name: &str) -> Peer {
        self.start_at(name, 0)
    }

    fn start_at(&self, name: &str, port: u16) -> Peer {
        self.start_in(&self.job(name).option("--port", port))
    }

    fn start_in(&self, job: &Job) -> Peer {
        Peer::try_start(&mut job.test_program("scripted", &[], self.stack)).unwrap()
    }
}

fn between_jobs(test: impl Fn(&Service) + Sync) {
    at_once(Stack::all_rdm(), |stack| test(&Service::between_jobs(stack)));
}

fn between_jobs_and_within_one(test: impl Fn(&Service) + Sync) {
    between_jobs(&test);
    at_once(Stack::all_rdm(), |stack| test(&Service { site: Site::new(), key: None, stack }));
}

/// Sends a message that `to` has yet to claim.
#[track_caller]
fn offer(from: &mut Peer, to: &mut Peer, size: usize, tag: u32) {
    from.ask(&format!("post {} {size} {tag}", to.address)).is("ok");
    to.ask(&format!("peek {tag}")).is("ok");
}

#[track_caller]
fn deliver(from: &mut Peer, to: &mut Peer, size: usize, tag: u32) -> Answer {
    offer(from, to, size, tag);
    let message = to.ask(&format!("claim {size} {tag}")).is("ok");
    assert_eq!(message["size"], size.to_string());
    message
}

/// Kills `peer`, and waits until `survivor` knows that nobody is there. Gives the port.
#[track_caller]
fn kill(peer: Peer, survivor: &mut Peer) -> u16 {
    let address = peer.address;
    peer.kill();
    eventually("a send is refused", || {
        let answer = survivor.ask(&format!("post {address} 1 0"));
        answer.word == "failed" && &answer["errno"] == ECONNREFUSED
    });
    address.port()
}

#[test]
fn a_departed_peers_large_messages_fail_and_its_small_ones_arrive() {
    between_jobs_and_within_one(|service| {
        let [mut server, mut client, mut other] =
            ["server", "client", "other"].map(|job| service.start(job));
        deliver(&mut client, &mut server, LARGE, 1);
        for (size, tag) in [(LARGE, 2), (MEDIUM, 3), (100, 4), (LARGE, 5)] {
            offer(&mut client, &mut server, size, tag);
        }
        kill(client, &mut server);
        // rxm would give the freed connection to this peer.
        deliver(&mut other, &mut server, LARGE, 6);

        for claim in [format!("claim {LARGE} 2"), format!("claim {MEDIUM} 3")] {
            assert_eq!(&server.ask(&claim).is("failed")["errno"], ECONNRESET);
        }
        server.ask("claim 100 4").is("ok");
        // The last message is still unclaimed.
        server.finish();
    });
}

#[test]
fn a_truncated_message_harms_no_later_one() {
    between_jobs_and_within_one(|service| {
        let [mut server, mut client] = ["server", "client"].map(|job| service.start(job));
        offer(&mut client, &mut server, MEDIUM, 1);
        assert_eq!(&server.ask("claim 40000 1").is("failed")["errno"], FI_ETRUNC);
        deliver(&mut client, &mut server, MEDIUM, 1);
        kill(client, &mut server);
        server.finish();
    });
}

#[test]
fn a_message_from_two_buffers_can_be_truncated_anywhere() {
    between_jobs(|service| {
        let [mut server, mut client] = ["server", "client"].map(|job| service.start(job));
        for room in [1, MEDIUM / 2, MEDIUM - 1, MEDIUM] {
            client.ask(&format!("post-halves {} {MEDIUM} 1", server.address)).is("ok");
            let answer = server.ask(&format!("claim {room} 1"));
            assert_eq!(answer.word == "ok", room == MEDIUM, "{answer:?}");
            client.ask("await").is("ok");
        }
    });
}

/// On tcp 1.17 the truncation ends the connection.
#[test]
fn an_endpoint_reaches_itself_after_a_truncation() {
    at_once(Stack::all_rdm(), |stack| {
        let mut peer = Service { site: Site::new(), key: None, stack }.start("job");
        peer.ask(&format!("post {} 1 0", peer.address)).is("ok");
        peer.ask("claim 1 0").is("ok");
        peer.ask(&format!("post {} 100 1 pause", peer.address)).is("ok");
        assert_eq!(&peer.ask("claim 50 1").is("failed")["errno"], FI_ETRUNC);
        // These end once the sender's side knows what became of the connection.
        peer.ask("await");
        peer.ask("await");
        peer.ask(&format!("post {} 100 2", peer.address)).is("ok");
        peer.ask("claim 100 2").is("ok");
    });
}

/// On tcp 1.17, rxm would lose a place in its queue of 64 receives to each of these.
#[test]
fn small_messages_can_be_truncated_without_end() {
    between_jobs(|service| {
        let [mut server, mut client] = ["server", "client"].map(|job| service.start(job));
        let rounds = if core() == "tcp" { 70 } else { 1 };
        for room in [0, 50].repeat(rounds) {
            deliver(&mut client, &mut server, 1, 0);
            client.ask("await").is("ok");
            // The receive is posted before the server sees the message.
            server.ask("pause").is("ok");
            client.ask(&format!("post {} 100 1", server.address)).is("ok");
            client.ask("await").is("ok");
            assert_eq!(&server.ask(&format!("claim {room} 1")).is("failed")["errno"], FI_ETRUNC);
            // This gets through once the client's side knows what became of the connection.
            let read = format!("read {} {} 1", server.address, server.region);
            eventually("the server is reached", || client.ask(&read).word == "ok");
        }
        server.finish();
    });
}

/// tcp 1.17 would free the read twice, and then give its place to two later receives at once.
#[test]
fn a_cut_in_the_middle_of_a_read_harms_no_later_peer_on_tcp() {
    between_jobs(|service| {
        let [mut server, mut client] = ["server", "client"].map(|job| service.start(job));
        // This is more than a new socket holds.
        offer(&mut client, &mut server, 4 * LARGE, 1);
        client.ask("pause").is("ok");
        server.ask("expect 1").is("ok");
        for _ in 0..3 {
            client.ask("step").is("ok");
        }
        server.ask("step").is("ok");
        let key = service.key.as_ref().unwrap();
        run(&mut service.site.authkey(&["key", "revoke", key, "--job", "client"])).succeeded();
        eventually("the server cuts", || server.stderr().contains("was cut"));
        server.ask("await").is("failed");

        let mut others = [(); 3].map(|()| service.start("other"));
        for tag in 2..200 {
            let other = &mut others[tag as usize % 3];
            deliver(other, &mut server, 100, tag);
            other.ask("await").is("ok");
        }
        server.finish();
    });
}

#[test]
fn what_waits_for_a_departed_peers_reply_fails() {
    between_jobs(|service| {
        let [mut server, mut client] = ["server", "client"].map(|job| service.start(job));
        let add = format!("add {} {}", client.address, client.region);
        deliver(&mut server, &mut client, LARGE, 1);
        server.ask(&add).is("ok");
        server.ask("await").is("ok");
        server.ask("await").is("ok");

        offer(&mut server, &mut client, LARGE, 2);
        client.ask("pause").is("ok");
        server.ask(&add).is("ok");
        client.kill();
        for _ in 0..2 {
            assert_eq!(&server.ask("await").is("failed")["errno"], ECONNRESET);
        }
        server.finish();
    });
}

#[test]
fn everything_closes_although_a_large_send_was_never_claimed() {
    between_jobs_and_within_one(|service| {
        let [mut server, mut client] = ["server", "client"].map(|job| service.start(job));
        offer(&mut server, &mut client, LARGE, 1);
        offer(&mut client, &mut server, LARGE, 1);
        client.finish();
        server.finish();
    });
}

#[test]
fn an_unclaimed_message_is_never_read_from_a_peer_that_has_come_back() {
    between_jobs_and_within_one(|service| {
        let [mut server, mut client] = ["server", "client"].map(|job| service.start(job));
        for server_dials in [true, false] {
            offer(&mut client, &mut server, LARGE, 1);
            let port = kill(client, &mut server);
            client = service.start_at("client", port);
            if server_dials {
                deliver(&mut server, &mut client, LARGE, 2);
            }
            offer(&mut client, &mut server, LARGE, 3);
            assert_eq!(&server.ask(&format!("claim {LARGE} 1")).is("failed")["errno"], ECONNRESET);
            server.ask(&format!("claim {LARGE} 3")).is("ok");
            client.ask("await").is("ok");
        }
        server.finish();
    });
}

#[test]
fn a_reopened_endpoint_connects_with_one_allow() {
    between_jobs(|service| {
        let job = service.job("server");
        let (mut server, mut client) = (service.start_in(&job), service.start("client"));
        for tag in 0..5 {
            // The end of the last connection comes behind messages that the server has yet to read.
            client.ask(&format!("post {} 100 {tag}", server.address)).is("ok");
            server.ask(&format!("claim 100 {tag}")).is("ok");
            server.ask("pause").is("ok");
            client.ask(&format!("post {} 100 9", server.address)).is("ok");
            if core() == "verbs" {
                client.ask("await").is("ok");
                client.ask("await").is("ok");
            }
            client.ask("reopen").is("ok");
            client.tell(&format!("post {} 0 8", server.address));
            server.ask("claim 0 8").is("ok");
            server.ask("claim 100 9").is("ok");
            client.read_answer().is("ok");
            client.ask("await").is("ok");
        }
        client.finish();
        eventually("every close is recorded", || job.records(Event::Close).len() == 6);
        assert_eq!(job.records(Event::Allow).len(), 6);
    });
}

#[test]
fn a_message_is_never_taken_for_another_jobs() {
    between_jobs(|service| {
        let [mut server, mut client, mut other] =
            ["server", "client", "other"].map(|job| service.start(job));
        for peer in [&client, &other] {
            server.ask(&format!("know {}", peer.address)).is("ok");
        }
        assert_eq!(&deliver(&mut client, &mut server, 100, 1)["job"], "client");
        offer(&mut client, &mut server, 100, 2);
        offer(&mut client, &mut server, 100, 3);
        let port = kill(client, &mut server);

        // rxm would give the freed connection to this peer, and with it the earlier messages.
        assert_eq!(&deliver(&mut other, &mut server, 100, 4)["job"], "other");
        assert_eq!(&server.ask("claim 100 2").is("ok")["job"], "client");

        let mut successor = service.start_at("other", port);
        offer(&mut successor, &mut server, 100, 5);
        assert_eq!(&server.ask("claim 100 3").is("ok")["job"], "?");
        eventually("the successor is vouched for", || {
            &deliver(&mut successor, &mut server, 100, 6)["job"] == "other"
        });
    });
}

/// `struct rxm_pkt` with a tag and no payload. It names rxm's first connection as its sender.
fn rxm_packet((kind, control): (u8, u8), tag: u8) -> Vec<u8> {
    let mut packet = vec![0; 64];
    (packet[0], packet[1], packet[24]) = (4, kind, control);
    (packet[32], packet[34], packet[56]) = (2, 1, tag);
    packet
}

#[test]
fn a_packet_counts_as_its_connections_whatever_it_says() {
    const WHOLE: (u8, u8) = (0, 0);
    const LAST_SEGMENT: (u8, u8) = (1, 3);
    const REPLY_TO_NOTHING: (u8, u8) = (3, 0);
    between_jobs(|service| {
        let job = service
            .job("server")
            .env("FI_OFI_RXM_USE_SRX", "1")
            .env("FI_OFI_RXM_MSG_RX_SIZE", "16");
        let (mut server, mut client) = (service.start_in(&job), service.start("client"));
        server.ask(&format!("know {}", client.address)).is("ok");
        assert_eq!(&deliver(&mut client, &mut server, 0, 1)["job"], "client");

        let mut forger = service.job("other").peer(Stack { kind: "msg", ..service.stack });
        // `union rxm_cm_data`, little-endian, from port 257, with no flow control and buffers of 16 KiB.
        let mut request = [0; 24];
        request[..10].copy_from_slice(&[1, 2, 4, 3, 1, 1, 2, 0, 0, 0x40]);
        server.ask(&format!("know {}", SocketAddr::new(forger.address.ip(), 257))).is("ok");
        let mut too_short = rxm_packet(WHOLE, 3);
        too_short[40] = 50;
        let forged = [rxm_packet(LAST_SEGMENT, 3), rxm_packet(REPLY_TO_NOTHING, 3), too_short];
        for (ends, packet) in (1..).zip(forged) {
            forger.connect(server.address, &request).is("connected");
            forger.send_bytes(&server.address.to_string(), &rxm_packet(WHOLE, 2));
            assert_eq!(&server.ask("claim 0 2").is("ok")["job"], "other");
            forger.ask(&format!("sendhex {} 1000 {}", server.address, hex::encode(packet)));
            eventually("the forger is disconnected", || {
                forger.ask("cuts")["shutdowns"] == ends.to_string()
            });
        }
        // A forged message would have been the first with this tag, and of another size.
        deliver(&mut client, &mut server, 100, 3);
        assert!(server.stderr().contains("sent a message in segments"), "{}", server.stderr());
        server.finish();
    });
}

#[test]
fn a_peer_cannot_read_beyond_a_region() {
    between_jobs(|service| {
        let [server, mut client] = ["server", "client"].map(|job| service.start(job));
        let mut read =
            |size| client.ask(&format!("read {} {} {size}", server.address, server.region));
        read(8).is("ok");
        read(9).is("failed");
    });
}

#[test]
fn a_client_that_sleeps_is_woken_when_its_connection_is_ready() {
    between_jobs(|service| {
        let [server, mut client] = ["server", "client"].map(|job| service.start(job));
        for _ in 0..if core() == "verbs" { 3 } else { 30 } {
            client.ask(&format!("sleepy-post {}", server.address)).is("ok");
            client.ask("reopen").is("ok");
        }
    });
}

#[test]
fn running_out_of_descriptors_fails_the_send_on_tcp() {
    between_jobs(|service| {
        let [mut server, mut client] = ["server", "client"].map(|job| service.start(job));
        let post = format!("post {} 1 0", server.address);
        client.ask("limit 0").is("ok");
        let mut failures = 0;
        // Each step of making a connection gets its turn to find no descriptor.
        while let answer = client.ask(&post)
            && answer.word != "ok"
        {
            assert_eq!(&answer["errno"], "24", "after {failures} failures");
            failures += 1;
            client.ask(&format!("limit {failures}")).is("ok");
        }
        assert!(failures > 1 && client.stderr().contains("ulimit -n"), "{}", client.stderr());
        server.ask("claim 1 0").is("ok");
    });
}

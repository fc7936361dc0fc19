//! How paths and layouts begin, change and end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use authkey_filter::{Filter, Paths};
use authkey_net::Port;

use crate::frame::{Frame, SYN};
use crate::namespace::feed;
use crate::network::Place::{A, B, Wire};
use crate::network::TIMEOUT;
use crate::testbed::{NewBackend, Testbed, guard, lasting, layout, layout_of};

pub fn sleep_past(end: SystemTime) {
    thread::sleep(end.duration_since(SystemTime::now()).unwrap_or_default());
}

pub fn paths_end_on_time_with_no_enforcer(backend: NewBackend) {
    let testbed = Testbed::new();
    let peers = ["10.0.0.3", "10.0.0.4", "10.0.0.5"];
    let [ending, shortened, renewed] = peers.map(|peer| A.path(peer));
    let open = |peer| {
        let ways = [Frame::between(A, Wire).dst(peer), Frame::between(Wire, A).src(peer).vlan(5)];
        ways.map(|frame| testbed.arrives(&frame))
    };

    let started = Instant::now();
    let mut filter = Filter::start(backend(), layout()).unwrap();
    assert_eq!(peers.map(open), [[false; 2]; 3]);
    filter.replace(layout(), lasting([shortened.clone()], 600)).unwrap();
    // A life that leaves time for a restart, however slow the machine.
    let pace = started.elapsed();
    let end = SystemTime::now() + Duration::from_secs(1) + 4 * pace;
    filter.update([&ending, &shortened, &renewed].map(|path| (path.clone(), Some(end)))).unwrap();
    filter.update([(renewed, Some(end + 60 * TIMEOUT))]).unwrap();
    drop(filter);

    let adopted = Filter::start(backend(), layout()).unwrap().paths().clone();
    assert_eq!(peers.map(open), [[true; 2]; 3]);
    let late = pace + Duration::from_millis(100);
    assert!(adopted.len() == 3 && adopted[&ending] < end + late, "{adopted:?}, not {end:?}");

    sleep_past(end + late);
    assert_eq!(peers.map(open), [[false; 2], [false; 2], [true; 2]]);
    // What the allow-list gives outlasts a path to the same peer.
    authkey_filter::remove_expired_rules().unwrap();
    assert!(testbed.arrives(&Frame::between(A, Wire).tcp(40000, 22, SYN)));
    assert!(testbed.arrives(&Frame::between(Wire, A).vlan(5).tcp(40000, 22, SYN)));

    let mut filter = Filter::start(backend(), layout()).unwrap();
    assert_eq!(filter.paths().len(), 1);
    filter.replace(layout(), lasting([ending], 600)).unwrap();
    assert_eq!(peers.map(open), [[true; 2], [false; 2], [false; 2]]);
}

pub fn churn_loses_nothing_and_opens_nothing(backend: NewBackend) {
    let testbed = Testbed::new();
    let with_others = |round: u64| -> Paths {
        let others = (round * 5..round * 5 + 10).map(|n| A.path(&format!("10.0.1.{n}")));
        lasting(others.chain([A.path("10.0.0.3")]), 600 + round)
    };
    let mut filter = guard(backend(), with_others(0));
    let mut wider = A.bound();
    wider.vlans.insert(7.try_into().unwrap());

    let done = AtomicBool::new(false);
    let (out, inward) = (Frame::between(A, Wire), Frame::between(Wire, A));
    let traffic = || {
        let (mut rounds, started) = (0, Instant::now());
        while !done.load(Ordering::Relaxed) && started.elapsed() < 12 * TIMEOUT {
            assert!(!testbed.arrives_before(&out.dst("10.0.0.7"), &out));
            assert!(!testbed.arrives_before(&inward.src("10.0.0.7"), &inward));
            rounds += 1;
            thread::sleep(Duration::from_micros(200));
        }
        rounds
    };
    thread::scope(|scope| {
        let traffic = scope.spawn(traffic);
        for round in 1..=5 {
            filter.replace(layout(), with_others(round)).unwrap();
        }
        filter.replace(layout_of(vec![wider]), with_others(6)).unwrap();
        Filter::start(backend(), layout()).unwrap();
        done.store(true, Ordering::Relaxed);
        assert!(traffic.join().unwrap() > 10);
    });
    assert!(testbed.arrives(&out.dst("10.0.1.30")) && !testbed.arrives(&out.dst("10.0.1.29")));
}

/// A frame that is inside the rules as they are replaced must still be filtered.
pub fn a_stream_finds_no_gap_between_layouts(backend: NewBackend) {
    let testbed = Testbed::new();
    let forged = Frame::between(A, Wire).src_mac(B.mac());
    let mut filter = Filter::start(backend(), layout()).unwrap();
    let layouts = [vec![A.bound()], vec![Port::closed(B.bound().interface), A.bound()]];
    let layouts = layouts.map(layout_of).into_iter().cycle();
    let started = Instant::now();
    assert!(!testbed.leaks_during(&forged, || {
        for layout in layouts.take_while(|_| started.elapsed() < TIMEOUT / 2) {
            filter.replace(layout, Paths::new()).unwrap();
        }
    }));
    drop(filter);
    assert!(testbed.leaks_during(&forged, || {
        backend().remove().unwrap();
        thread::sleep(TIMEOUT / 20);
    }));
}

pub fn follows_the_layout_and_mends_itself(backend: NewBackend) {
    let testbed = Testbed::new();
    let (from_a, from_b) = (Frame::between(A, Wire), Frame::between(B, Wire));
    let (forged, paths) = (from_a.src("10.0.0.7"), lasting([A.path("10.0.0.3")], 600));

    // A dry run changes nothing, and what it prints is the policy.
    let script = backend().render(&layout(), &paths);
    assert!(testbed.arrives(&forged));
    let (program, flag, removals): (_, _, &[_]) = if script.starts_with("add table") {
        (
            "nft",
            "-f",
            &[
                "flush ruleset\n",
                "flush table bridge authkey\n",
                "flush chain bridge authkey from_hosts\n",
            ],
        )
    } else {
        ("tc", "-batch", &["filter del dev a ingress\n"])
    };
    feed(program, &[flag, "-"], &script);
    assert!(!testbed.arrives_before(&forged, &from_a) && !testbed.arrives(&from_b));

    // A port that leaves the layout is no longer guarded, and an unbound one is closed.
    let mut filter =
        Filter::start(backend(), layout_of(vec![Port::closed(A.bound().interface)])).unwrap();
    assert!(filter.paths().is_empty());
    assert!(!testbed.arrives_before(&from_a.arp(), &from_b));
    assert!(!testbed.arrives_before(&from_a, &from_b));

    filter.replace(layout_of(vec![A.bound()]), paths).unwrap();
    // Under nftables, a port that has lost its rules is closed.
    let is_closed = program == "nft";
    if is_closed {
        await_fallback();
    }
    backend().remove().unwrap();
    assert_eq!(testbed.is_lost(&forged), is_closed);
    assert!(filter.drops().is_err());
    filter.maintain().unwrap();
    assert!(!testbed.arrives_before(&forged, &from_a));

    // Rules can go while their table or their qdisc stays.
    for removal in removals {
        filter.drops().unwrap();
        feed(program, &[flag, "-"], removal);
        assert!(testbed.is_lost(&forged) == is_closed && filter.drops().is_err(), "{removal}");
        filter.maintain().unwrap();
        assert!(!testbed.arrives_before(&forged, &from_a), "{removal}");
    }
}

fn await_fallback() {
    let exists = || {
        std::process::Command::new("nft")
            .arg("list chain bridge authkey_fallback from_hosts")
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!((0..1000).any(|_| exists() || {
        thread::sleep(TIMEOUT / 100);
        false
    }));
}
